"""Tensors."""

from __future__ import annotations

import contextlib
import operator
from typing import Any, Collection, Sequence

import torch
from torch import Tensor, nn


def has_own_data(tensor: Any) -> bool:
    """False for None, a lazy layer's placeholder, a meta tensor, and a shard or other wrapper."""
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and not getattr(tensor, 'is_meta', False) and not tensor.is_quantized


def are_finite(batch: Sequence[Tensor]) -> Tensor:
    """For tensors of one device and dtype. Does not wait for the device."""
    if batch[0].is_cuda and tuple(map(int, torch.__version__.split('.')[:2])) >= (2, 3):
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
    return [
        (t._version, t.data_ptr()) if has_own_data(t) and not t.is_sparse else (0, 0)
        for t in tensors
    ]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def list_replicated_parameters(replica: nn.Module) -> None:
    """Make ``parameters()`` of one of ``DataParallel``'s replicas yield its copies."""
    for module in replica.modules():
        module._parameters.update(getattr(module, '_former_parameters', {}))


def loads_weights_only() -> bool:
    """Whether ``torch.load`` refuses other objects by default."""
    return tuple(map(int, torch.__version__.split('.')[:2])) >= (2, 6)
