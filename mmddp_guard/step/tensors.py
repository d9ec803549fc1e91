"""Looks at many tensors at once: whether they are finite, and their checksums."""

from __future__ import annotations

import copy
import ctypes
import operator
import zlib
from typing import Any, Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from mmddp_guard import torch_compat

Named = Iterable['tuple[str, Tensor]']


def _floats(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    dense = (t.coalesce().values() if t.is_sparse else t for t in tensors if t is not None)
    return [
        t.detach() if t.requires_grad else t for t in dense if t.is_floating_point() and t.numel()
    ]


def _are_alike(tensors: list[Any]) -> bool:
    """Dense floats of one device and dtype. Runs no Python for each."""
    if set(map(type, tensors)) != {Tensor} or len(set(map(_kind_of, tensors))) > 1:
        return False
    first = tensors[0]
    is_plain = (
        torch_compat.has_own_data(first) and first.is_floating_point() and not first.requires_grad
    )
    return is_plain and all(map(Tensor.numel, tensors))


_kind_of = operator.attrgetter('device', 'dtype', 'layout', 'requires_grad')


def start_finite_check(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Flags for ``all(map(bool, ...))``. Only reading them waits for the device."""
    given: list[Any] = list(tensors)
    if _are_alike(given):  # as gradients usually are, on every step
        return [torch_compat.are_finite(given)]
    batches: dict[Any, list[Tensor]] = {}
    for tensor in _floats(given):
        batches.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return [torch_compat.are_finite(batch) for batch in batches.values()]


def are_finite(tensors: Iterable[Tensor | None]) -> bool:
    return all(map(bool, start_finite_check(tensors)))


def nonfinite_names(named: Named, on_host: bool = False) -> list[str]:
    """``on_host`` launches no kernel, for a GPU that may be stuck."""
    pairs = [(name, tensor) for name, tensor in named if torch_compat.has_own_data(tensor)]
    if not on_host and are_finite(tensor for _, tensor in pairs):
        return []
    return [name for name, tensor in pairs if not are_finite([tensor.cpu() if on_host else tensor])]


def tensors_in(value: Any, name: str = '') -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(part, f'{name}.{key}' if isinstance(key, (str, int)) else name)


def moved_to_host(content: Any) -> Any:
    """For ``torch.save``, which in old torch copies on the default stream, where a GPU is stuck."""
    copies: dict[Any, Tensor] = {}

    def move(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_cuda:
            if not torch_compat.has_own_data(value):
                return value.cpu()
            tied = value.data_ptr(), value.dtype, value.shape, value.stride()
            if tied not in copies:
                copies[tied] = value.detach().cpu()
            return copies[tied]
        if isinstance(value, dict):
            moved = copy.copy(value)  # a state dict has attributes
            moved.update({key: move(part) for key, part in value.items()})
            return moved
        return type(value)(map(move, value)) if type(value) in (list, tuple) else value

    return move(content)


def checksum(tensor: Tensor) -> int:
    """Of the very bytes. A sum on the device would round differently on other hardware."""
    host = tensor.detach().cpu()
    host = host.contiguous()
    size = host.numel() * host.element_size()
    return zlib.crc32((ctypes.c_char * size).from_address(host.data_ptr())) if size else 0


def fingerprint(named: Named) -> int:
    return zlib.crc32(repr([(name, checksum(tensor)) for name, tensor in named]).encode())


def most_differ(old: Sequence[Any], new: Sequence[Any], parameters: Iterable[Tensor]) -> bool:
    """Of the marks of the trainable parameters. Clamping one or two is part of a normal step."""
    changed = [a != b for a, b, parameter in zip(old, new, parameters) if parameter.requires_grad]
    return 2 * sum(changed) > len(changed)
