"""Losses in the form that a user's parser, modelled on the stock one, can take."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor

from mmddp_guard.step.loss_values import TOTAL, as_floating, as_tensor, is_number, present_parts

_NO_DEFAULT = object()


def stock_form(
    losses: Mapping[str, Any], device: torch.device, sums_loss_keys: bool
) -> Mapping[str, Any]:
    """Tensors are copied, so that a parser which scales them in place can be run twice."""
    form = _StockForm()
    form.device = device
    form.absent = {key: value for key, value in losses.items() if not present_parts(value)}
    for key, value in losses.items():
        if key not in form.absent:
            copy = _map_parts(lambda x: x.clone() if isinstance(x, Tensor) else x, value)
            form[key] = _as_tensors(copy, device) if names_a_loss([key]) else copy
    if not form or (sums_loss_keys and not names_a_loss(form)):
        form[TOTAL] = as_tensor(0, device)  # else the sum is an int, without .item()
    return form


class _StockForm(OrderedDict):  # type: ignore[type-arg]
    """A loop over it sees tensors and lists of tensors, and no absent key.

    A parser that asks for an absent key or a metric by name knows what to expect, and gets what
    the model returned.
    """

    absent: Mapping[str, Any] = {}
    device = torch.device('cpu')

    def items(self) -> Any:
        return [(key, _as_tensors(self[key], self.device)) for key in self]

    def values(self) -> Any:
        return [value for _, value in self.items()]

    def __missing__(self, key: str) -> Any:
        return self.absent[key]

    def pop(self, key: str, default: Any = _NO_DEFAULT) -> Any:
        if key in self:
            return super().pop(key)
        return self.absent[key] if key in self.absent or default is _NO_DEFAULT else default


def _map_parts(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [convert(part) for part in present_parts(value)]
    return convert(value)


def _as_tensors(value: Any, device: torch.device) -> Any:
    """Values of other types stay, as the parser may know them."""

    def convert(part: Any) -> Any:
        if isinstance(part, Tensor):
            return as_floating(part) if part.numel() == 1 else part
        return as_tensor(part, device) if is_number(part) else part

    return _map_parts(convert, value)


def names_a_loss(keys: Iterable[Any]) -> bool:
    return any(TOTAL in str(key) for key in keys)
