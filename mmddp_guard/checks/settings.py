"""Stops ahead of an update that the ranks would make with different learning rates or scales."""

from __future__ import annotations

import operator
from typing import Iterator

from mmddp_guard import backend
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import drift
from mmddp_guard.diagnosis.drift import Settings
from mmddp_guard.step.listener import PreventedDrift, Result
from mmddp_guard.step.record import StepRecord

_rate_of = operator.methodcaller('get', 'lr', 0.0)


class SettingsCheck(Check):
    """Each rank's report carries a hash of its settings. The values follow if those differ."""

    lost = 'different learning rates are noticed only as drift'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._exchange = TimedExchange[Settings](context.channel, 'settings')
        self._groups: dict[str, dict[str, object]] = {}
        self._layout: list[int] = []

    def digest(self) -> int:
        """Return a hash of numbers alone, which is the same in every process."""
        updates = self.context.updates
        if not self.context.weights.has_equal_gradients:
            return 0
        lists = [getattr(optimizer, 'param_groups', ()) for optimizer in updates.optimizers]
        layout = [*map(id, lists), *map(len, lists)]
        if layout != self._layout:
            self._layout, self._groups = layout, self._reduced_groups()
        rates = tuple(map(_rate_of, self._groups.values()))
        if not {float, int}.issuperset(map(type, rates)):
            rates = tuple(self._rates().values())
        return hash(
            (rates, backend.scale_marks(updates.scaler), updates.given_scale, self._start())
        )

    def on_unequal_digests(self, step: StepRecord, round_number: int) -> Iterator[Result]:
        if not self.context.weights.has_equal_gradients:
            return
        scaler = self.context.updates.scaler
        local = Settings(
            self._rates(), None if scaler is None else scaler.get_scale(), *self._start()
        )
        answers = self._exchange.exchange(round_number, local)
        if answers.differ:
            finding = drift.compare_settings(answers.by_rank(), step.number, step.when)
            if finding is not None:
                yield PreventedDrift(finding)

    def _start(self) -> tuple[()] | tuple[int, bool]:
        """Return at the first update the steps before this run, and if the optimizer knows any."""
        context, step = self.context, self.context.progress.step
        if context.progress.update.total:
            return ()
        has_state = any(getattr(first, 'state', None) for first in context.updates.optimizers[:1])
        return step.number - step.run if context.marks_steps else 0, has_state

    def _rates(self) -> dict[str, float]:
        """Return the learning rates, without those that are tensors on a GPU."""
        given = ((name, _rate_of(group)) for name, group in self._groups.items())
        return {name: float(rate or 0) for name, rate in given if not backend.is_on_device(rate)}

    def _reduced_groups(self) -> dict[str, dict[str, object]]:
        """Return the optimizers' groups that DDP reduces, by a name that is equal on all ranks."""
        weights = self.context.weights
        names = {id(p): n for n, p in weights.module.named_parameters() if n in weights.reduced}
        found = {}
        for index, group in enumerate(weights.groups()):
            first = next(filter(None, map(names.get, map(id, group['params']))), None)
            if first is not None:
                found[f'group {index} ({first})'] = group
        return found
