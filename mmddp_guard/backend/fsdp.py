"""FSDP2 (``fully_shard``), from torch 2.6, and ``ZeroRedundancyOptimizer``."""

from __future__ import annotations

import sys
import traceback
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from mmddp_guard.patching import Patches

FSDP_PACKAGE = 'torch.distributed.fsdp._fully_shard'
FsdpUnit = Any  # the parameters of one call of fully_shard, which are gathered and reduced together


def fsdp_class(module: str, name: str) -> object:
    """Return a class of FSDP2 by name, or None unless the program has imported FSDP2."""
    return getattr(sys.modules.get(f'{FSDP_PACKAGE}.{module}'), name, None)


def fsdp_units(model: object) -> dict[FsdpUnit, str]:
    """Return the model's FSDP units, with their names in ``named_modules()``.

    The result is empty unless the model itself is sharded.

    Also empty if its mesh lacks some ranks, which may have another model, as in a pipeline.
    """
    if FSDP_PACKAGE not in sys.modules or not hasattr(model, '_get_fsdp_state'):
        return {}
    units: dict[FsdpUnit, str] = {}
    for name, module in nn.Module.named_modules(model):  # type: ignore[arg-type]
        if hasattr(module, '_get_fsdp_state'):
            state = module._get_fsdp_state()
            groups = getattr(state, '_fsdp_param_groups', None)
            for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
                units.setdefault(group, name)
    sizes = (unit.mesh_info.mesh.size() for unit in units)
    return units if all(size == torch.distributed.get_world_size() for size in sizes) else {}


def starting_fsdp_root(state: Any) -> nn.Module | None:
    """Return the module of a unit whose forward is about to run, if that is the outermost."""
    is_outermost = state._is_root is not False and state._state_ctx.iter_forward_root is None
    return state._modules[0] if is_outermost else None


def unit_gradients(unit: FsdpUnit) -> dict[int, bool]:
    """Return, by index, whether each trained parameter has a gradient before the reduce-scatter."""
    if not unit.reduce_grads or getattr(unit, 'reduce_scatter_unused_params', False):
        return {}
    return {
        index: parameter.unsharded_accumulated_grad is not None
        or parameter.unsharded_param.grad is not None
        for index, parameter in enumerate(unit.fsdp_params)
        if hasattr(parameter, '_unsharded_param') and parameter.sharded_param.requires_grad
    }


def give_zero_gradient(unit: FsdpUnit, index: int) -> None:
    parameter = unit.fsdp_params[index]
    sums = (other.unsharded_accumulated_grad for other in unit.fsdp_params)
    dtype = next((total.dtype for total in sums if total is not None), None)
    if dtype is None:
        parameter.unsharded_param.grad = torch.zeros_like(parameter.unsharded_param)
    else:  # all of a unit's gradients must have one dtype
        parameter.unsharded_accumulated_grad = torch.zeros_like(
            parameter.unsharded_param, dtype=dtype
        )


def unit_parameter_name(unit: FsdpUnit, index: int) -> str:
    return str(unit.fsdp_params[index]._param_fqn)


def can_reset_fsdp(root: object) -> bool:
    return hasattr(root, 'reset_iter_state')


def reset_fsdp(root: Any, units: Sequence[FsdpUnit]) -> None:
    """Reset FSDP after a step that failed half-way.

    torch's own reset keeps the unsharded gradients.
    """
    for parameter in (parameter for unit in units for parameter in unit.fsdp_params):
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, '_unsharded_param'):
            parameter.unsharded_param.grad = None
    if can_reset_fsdp(root) and root._get_fsdp_state()._is_root:  # known from its first forward
        root.reset_iter_state()


def local_part(tensor: Any) -> Tensor:
    """Return this rank's shard of a ``DTensor``."""
    return getattr(tensor, '_local_tensor', tensor)  # type: ignore[no-any-return]


def is_zero(optimizer: object) -> bool:
    return hasattr(type(optimizer), 'consolidate_state_dict') and _zero_class(optimizer) is not None


def is_inside_zero_constructor(optimizer: object) -> bool:
    """Return whether ZeRO is making this optimizer, for its shard."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return not is_zero(optimizer) and any(c.co_name == '_init_local_optimizer' for c in codes)


def _zero_class(optimizer: object) -> Any:
    kinds = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith('torch.'))
    return next((kind for kind in kinds if kind.__name__ == 'ZeroRedundancyOptimizer'), None)


def zero_shard(optimizer: Any) -> dict[str, object]:
    return dict(optimizer.optim.state_dict())


def use_zero_shards(optimizer: object, shards: list[object], patches: Patches) -> None:
    """Make ``state_dict()`` give the whole state, without a collective."""
    whole = _zero_class(optimizer).state_dict  # a subclass may gather, or answer on rank 0 alone
    patches.set(optimizer, '_all_state_dicts', shards)
    patches.set(optimizer, 'consolidate_state_dict', lambda *_, **__: None)
    patches.set(optimizer, 'state_dict', lambda: whole(optimizer))
