"""Tensors."""

from __future__ import annotations

import contextlib
import operator
from typing import Any, Callable, Collection, Sequence

import torch
from torch import Tensor, nn

_VERSION = tuple(map(int, torch.__version__.split('.')[:2]))
# Under find_unused_parameters, older DDP gives zeros to a parameter whose gradient is undefined.
UNDEFINED_MEANS_UNUSED = _VERSION >= (1, 10)


def has_own_data(tensor: Any) -> bool:
    """False for None, a lazy layer's placeholder, a meta or sparse tensor, and a shard."""
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return (
        is_plain
        and not getattr(tensor, 'is_meta', False)
        and not tensor.is_quantized
        and tensor.layout is torch.strided
    )


def are_finite(batch: Sequence[Tensor]) -> Tensor:
    """For tensors of one device and dtype. Does not wait for the device."""
    if not batch[0].is_cuda and batch[0].element_size() >= 4 and hasattr(torch, '_foreach_norm'):
        is_finite = torch.isfinite(torch.stack(torch._foreach_norm(list(batch)))).all()
        if is_finite:  # the quickest way on the CPU, but a norm can overflow
            return is_finite
    if batch[0].is_cuda and _VERSION >= (2, 3):
        largest: Sequence[Tensor] = torch._foreach_norm(list(batch), float('inf'))  # one kernel
    else:
        widens = not batch[0].is_cuda and batch[0].element_size() < 4  # old torch lacks these
        wide = (tensor.float() if widens else tensor for tensor in batch)
        largest = [end for tensor in wide for end in (tensor.min(), tensor.max())]
    return torch.isfinite(torch.stack(list(largest))).all()


_version_of = operator.attrgetter('_version')


def edit_marks(tensors: Collection[Tensor]) -> list[tuple[int, int]]:
    """Each changes when its tensor is edited, unless that is done in place through ``.data``."""
    if {nn.Parameter}.issuperset(map(type, tensors)):
        with contextlib.suppress(RuntimeError):  # this runs on every step, so it stays in C
            return list(zip(map(_version_of, tensors), map(Tensor.data_ptr, tensors)))
    return [(t._version, t.data_ptr()) if has_own_data(t) else (0, 0) for t in tensors]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def edit_state_dict(module: nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    """Until the result is called. OpenMMLab's own ``get_state_dict`` runs such hooks too."""
    return module._register_state_dict_hook(hook).remove  # type: ignore[no-any-return]


def has_step_pre_hooks(optimizer: Any) -> bool:
    return bool(getattr(optimizer, '__dict__', {}).get('_optimizer_step_pre_hooks'))


def list_replicated_parameters(replica: nn.Module) -> None:
    """Make ``parameters()`` of one of ``DataParallel``'s replicas yield its copies."""
    for module in replica.modules():
        module._parameters.update(getattr(module, '_former_parameters', {}))


def loads_weights_only() -> bool:
    """Whether ``torch.load`` refuses other objects by default."""
    return _VERSION >= (2, 6)
