"""What a loss value may be, and one rank's means and total. No communication."""

from __future__ import annotations

import functools
import numbers
import sys
from typing import Mapping, Union, cast

import torch
from torch import Tensor, nn

from mmddp_guard.records.schema import TOTAL as TOTAL

Value = Union[Tensor, float]


def is_number(value: object) -> bool:
    numpy = sys.modules.get('numpy')
    return isinstance(value, numbers.Real) or (numpy is not None and isinstance(value, numpy.bool_))


def as_floating(tensor: Tensor) -> Tensor:
    """Return the tensor as floats, since counts and flags have no ``mean()`` of their own."""
    return tensor if tensor.is_floating_point() else tensor.float()


def present_parts(value: object) -> list[object]:
    """Return a value as a list without ``None``. An empty one means "absent on this rank"."""
    parts = value if isinstance(value, (list, tuple)) else [value]
    return [part for part in parts if part is not None]


def means_by_key(losses: object, rank: int) -> dict[str, Value]:
    """Return the mean under each key that is present. A list gives the sum of its parts' means."""
    if losses is None:
        return {}
    if not isinstance(losses, Mapping):
        raise TypeError(
            f'mmddp_guard: on rank {rank} the losses are of type {type(losses).__name__}. '
            'Return a dict, such as dict(loss=value).'
        )
    means: dict[str, Value] = {}
    for key, value in losses.items():
        if not isinstance(key, str):
            raise TypeError(
                f'mmddp_guard: on rank {rank} the loss key {key!r} is of type '
                f'{type(key).__name__}. Keys must be strings.'
            )
        if value.__class__ is Tensor and not value.dim() and value.is_floating_point():
            means[key] = value
            continue
        parts = [_mean(part, key, rank) for part in present_parts(value)]
        if parts:
            means[key] = sum(parts[1:], parts[0])
    return means


def _mean(part: object, key: str, rank: int) -> Value:
    if isinstance(part, Tensor) and not part.is_complex():
        tensor = as_floating(part)
        return tensor.mean() if tensor.dim() else tensor
    if is_number(part):
        return float(cast(float, part))
    kind = f'Tensor of {part.dtype}' if isinstance(part, Tensor) else type(part).__name__
    raise TypeError(
        f'mmddp_guard: on rank {rank} the loss {key!r} holds a value of type {kind}. '
        'A loss is a real tensor, a number, None, or a flat list or tuple of those.'
    )


def total_of(means: Mapping[str, Value]) -> Value:
    """Sum the losses in OpenMMLab's order, so that a healthy run rounds the same way."""
    return sum(mean for key, mean in means.items() if TOTAL in key)


def as_tensor(value: Value, device: torch.device) -> Tensor:
    # full() fills on the device, where tensor() would wait for a copy.
    return value if isinstance(value, Tensor) else torch.full((), float(value), device=device)


def differentiable(total: Value, device: torch.device) -> Tensor:
    """Return the total as a tensor that has a ``grad_fn``, so that ``backward()`` works on it."""
    tensor = as_tensor(total, device)
    if tensor.device.type == 'cpu':
        tensor = tensor.to(device)
    if tensor.grad_fn is not None or not torch.is_grad_enabled():
        return tensor
    return tensor + _zero_leaf(tensor.device)


@functools.lru_cache(maxsize=None)
def _zero_leaf(device: torch.device) -> Tensor:
    """Return a zero that requires a gradient.

    It is a Parameter, so that the guard of another model does not take it for a bare constant.

    It is kept alive because old torch forgets the type of a tensor that only a graph holds.
    """
    return nn.Parameter(torch.zeros((), device=device))
