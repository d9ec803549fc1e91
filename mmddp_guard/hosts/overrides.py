"""Runs a user's own loss parser on losses that differ between ranks."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from mmddp_guard.guard import Guard
from mmddp_guard.hosts.stock_form import names_a_loss, stock_form
from mmddp_guard.step.loss_values import TOTAL, as_tensor, is_number, present_parts

Parse = Callable[[Mapping[str, Any]], Any]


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
        self._communicates = self._has_run = False
        self._sums_loss_keys = False  # rather than keys of its own choice, such as cls and box

    def run(self, parse: Parse, losses: Mapping[str, Any]) -> Any:
        """Every rank must call it."""
        collectives = self._guard.collectives
        if collectives is None:
            return parse(self.in_stock_form(losses))
        own = tuple(key for key, value in losses.items() if present_parts(value))
        keys = self._gather(own) if self._communicates or not self._has_run else {}
        self._has_run = True

        def require_same_keys(*_: Any) -> None:
            self._communicates = True
            keys.update(keys or self._gather(own))
            if any(theirs != own for theirs in keys.values()):
                raise _KeysDiffer

        with contextlib.suppress(_KeysDiffer):
            if self._communicates:
                require_same_keys()
            with collectives.listening(require_same_keys):
                return parse(self.in_stock_form(losses))
        return self._run_padded(parse, losses, keys)

    def in_stock_form(self, losses: Mapping[str, Any]) -> Mapping[str, Any]:
        self._sums_loss_keys |= names_a_loss(losses)
        return stock_form(losses, self._guard.device, self._sums_loss_keys)

    def _gather(self, own: Sequence[str]) -> dict[int, tuple[str, ...]]:
        keys = self._guard.gather_keys(own)
        self._sums_loss_keys |= any(map(names_a_loss, keys.values()))
        return keys

    def _run_padded(
        self, parse: Parse, losses: Mapping[str, Any], keys: Mapping[int, tuple[str, ...]]
    ) -> Any:
        holders: dict[str, int] = {}
        for rank in sorted(keys):
            for key in keys[rank]:
                holders[key] = holders.get(key, 0) + 1
        own, zero = set(keys[self._guard.rank]), as_tensor(0, self._guard.device)
        padded = {key: losses[key] if key in own else zero for key in holders}
        absent_everywhere = {key: value for key, value in losses.items() if key not in padded}
        result = parse(self.in_stock_form({**padded, **absent_everywhere}))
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
