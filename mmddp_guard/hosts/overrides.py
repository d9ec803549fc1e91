"""Runs a user's own loss parser on losses that differ between ranks."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from mmddp_guard.guard import Guard
from mmddp_guard.step.loss_values import TOTAL, as_floating, as_tensor, is_number, present_parts

Parse = Callable[[Mapping[str, Any]], Any]
_NO_DEFAULT = object()


class _PresentLosses(OrderedDict):  # type: ignore[type-arg]
    """Loops see only the keys that have a value. Asking for another by name gives what it held."""

    absent: Mapping[str, Any] = {}

    def __missing__(self, key: str) -> Any:
        return self.absent[key]

    def pop(self, key: str, default: Any = _NO_DEFAULT) -> Any:
        if key in self:
            return super().pop(key)
        return self.absent[key] if key in self.absent or default is _NO_DEFAULT else default


def in_stock_form(losses: Mapping[str, Any], device: torch.device) -> Mapping[str, Any]:
    """The losses as a parser modelled on the stock one can take them: tensors and lists of those.

    Values of other types stay, as the parser may know them. Tensors are copied, so that a parser
    which scales them in place can be run twice.
    """

    def convert(part: Any) -> Any:
        if isinstance(part, Tensor):
            return as_floating(part).clone()
        return as_tensor(part, device) if is_number(part) else part

    present = _PresentLosses()
    present.absent = {key: value for key, value in losses.items() if not present_parts(value)}
    for key, value in losses.items():
        if key not in present.absent:
            parts = [convert(part) for part in present_parts(value)]
            present[key] = parts if isinstance(value, (list, tuple)) else parts[0]
    if not any(TOTAL in str(key) for key in present):
        present[TOTAL] = as_tensor(0, device)  # else the sum is the int 0, which has no .device
    return present


class _KeysDiffer(BaseException):
    """Cancels a parser's collective. Not an ``Exception``, which the parser might catch."""


class OverrideRunner:
    """Gives the parser this rank's own losses wherever that is safe.

    It is not safe for a parser that launches collectives, usually one for each key: they pair up
    only if all ranks have the same keys in the same order. On a step where they do not, such a
    parser gets zeros under the keys that its rank lacks.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._communicates = False

    def run(self, parse: Parse, losses: Mapping[str, Any]) -> Any:
        guard = self._guard
        own = tuple(key for key, value in losses.items() if present_parts(value))
        keys: dict[int, tuple[str, ...]] = {}

        def compare_keys(*_: Any) -> None:
            if not keys:
                self._communicates = True
                keys.update(guard.gather_keys(own))
                if any(theirs != own for theirs in keys.values()):
                    raise _KeysDiffer

        if guard.collectives is None:
            return parse(in_stock_form(losses, guard.device))
        try:
            if self._communicates:
                compare_keys()
            with guard.collectives.listening(compare_keys):
                return parse(in_stock_form(losses, guard.device))
        except _KeysDiffer:
            pass
        return self._run_padded(parse, losses, keys)

    def _run_padded(
        self, parse: Parse, losses: Mapping[str, Any], keys: Mapping[int, tuple[str, ...]]
    ) -> Any:
        holders: dict[str, int] = {}
        for rank in sorted(keys):
            for key in keys[rank]:
                holders[key] = holders.get(key, 0) + 1
        padded = {key: losses[key] if key in keys[self._guard.rank] else 0 for key in holders}
        absent_everywhere = {key: value for key, value in losses.items() if key not in padded}
        result = parse(in_stock_form({**padded, **absent_everywhere}, self._guard.device))
        if is_parsed(result):
            # The zeros must not count in a key's mean over the ranks.
            log_vars = result[1]
            for key, count in holders.items():
                if key != TOTAL and key in log_vars and count < len(keys):
                    log_vars[key] = log_vars[key] * (len(keys) / count)
        return result


def is_parsed(result: Any) -> bool:
    """Whether a parser returned ``(loss, log_vars)``, as the stock ones do."""
    return (
        isinstance(result, tuple)
        and len(result) == 2
        and (isinstance(result[0], Tensor) or is_number(result[0]))
        and isinstance(result[1], dict)
    )
