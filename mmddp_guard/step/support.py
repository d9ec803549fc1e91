"""Tells the models whose gradients the guard can repair from those it cannot."""

from __future__ import annotations

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat

# Found by name, since none of them need be installed.
_WRAPPERS = {
    'FullyShardedDataParallel': 'FSDP',
    'FSDPModule': 'FSDP',
    'DeepSpeedEngine': 'DeepSpeed',
    'MMDeepSpeedEngineWrapper': 'DeepSpeed',
    'MMSeparateDistributedDataParallel': "MMEngine's separate-module wrapper",
}


def obstacle_to_repair(model: nn.Module) -> str | None:
    """What keeps gradient repair from working on this distributed model, if anything."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else [model]
    for kind in dict.fromkeys(map(type, parts)):
        for base in kind.__mro__:
            if base.__name__ in _WRAPPERS:
                return _WRAPPERS[base.__name__]
    if any(map(torch_compat.is_compiled, [*parts, vars(model).get('train_step')])):
        return 'torch.compile'
    if not (isinstance(model, DistributedDataParallel) and hasattr(model, 'reducer')):
        return f'{type(model).__name__}, which is not a DistributedDataParallel'
    if torch_compat.steps_in_backward(model):
        return 'an optimizer that steps inside backward'
    return torch_compat.reducer_mode(model)
