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


def _parts(model: nn.Module) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else [model]


def _other_wrapper(model: nn.Module) -> str | None:
    bases = (base for kind in dict.fromkeys(map(type, _parts(model))) for base in kind.__mro__)
    return next((_WRAPPERS[base.__name__] for base in bases if base.__name__ in _WRAPPERS), None)


def is_sharded(model: nn.Module) -> bool:
    return _other_wrapper(model) in ('FSDP', 'DeepSpeed')


def obstacle_to_repair(model: nn.Module) -> str | None:
    """What keeps gradient repair from working on this distributed model, if anything."""
    wrapper = _other_wrapper(model)
    if wrapper is not None:
        return wrapper
    if any(map(torch_compat.is_compiled, [*_parts(model), vars(model).get('train_step')])):
        return 'torch.compile'
    if not (isinstance(model, DistributedDataParallel) and hasattr(model, 'reducer')):
        return f'{type(model).__name__}, which is not a DistributedDataParallel'
    if torch_compat.steps_in_backward(model):
        return 'an optimizer that steps inside backward'
    return torch_compat.reducer_mode(model)
