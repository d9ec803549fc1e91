"""Warns of a NaN with which training goes on."""

from __future__ import annotations

from typing import Iterator

from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.records.schema import TOTAL, Finding
from mmddp_guard.step.decide import Decision, Excuse
from mmddp_guard.step.listener import Advice, Result
from mmddp_guard.step.losses import Exchange
from mmddp_guard.step.record import StepRecord
from mmddp_guard.wording import name_ranks, printable

_MOST_KEYS = 100


def only_warning(finding: Finding) -> Advice:
    """Return the one warning that ``on_bad_step='warn'`` gives for any NaN."""
    text = "Training goes on, as on_bad_step='warn' asks. This is said once."
    return Advice(printable(f'mmddp_guard: {finding.summary}. {text}'), 'nan')


class ExcusedNanCheck(Check):
    lost = 'a NaN with which training goes on is not mentioned'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._skipped = 0
        self._keys: set[str] = set()

    def on_excused_nan(self, step: StepRecord, decision: Decision) -> Iterator[Result]:
        finding = decision.finding
        if finding is None:  # the usual overflow, while a scaler finds its scale
            return
        if decision.excuse is Excuse.ONLY_WARNS:
            yield only_warning(finding)
        elif decision.excuse is Excuse.LOOP_HANDLED_IT:
            text = 'It reached no update, so training goes on. This is said once.'
            yield Advice(printable(f'mmddp_guard: {finding.summary}. {text}'), 'handled nan')
        else:
            self._skipped += 1
            if self._skipped & (self._skipped - 1) == 0:  # at growing intervals
                yield self._scaler_warning(step, decision)

    def _scaler_warning(self, step: StepRecord, decision: Decision) -> Advice:
        rank = min(decision.causes)
        images = step.batch.images[:4] if rank == self.context.channel.rank else ()
        text = (
            f'mmddp_guard: {name_ranks([rank])} {decision.causes[rank].what} at {step.label}'
            f'{"".join(f", {path}" for path, _ in images)}. The loss scaler skips such steps. '
            f'So far: {self._skipped}.'
        )
        return Advice(printable(text))

    def on_logged_values(self, exchange: Exchange) -> Iterator[Result]:
        for rank, values in exchange.nonfinite_values().items():
            if exchange.is_training and TOTAL in values:  # the commit rule deals with that
                continue
            for key, value in values.items():
                if key not in self._keys and len(self._keys) < _MOST_KEYS:
                    self._keys.add(key)
                    yield Advice(
                        f'mmddp_guard: {name_ranks([rank])} had {printable(key)} = {value}. It '
                        'feeds no gradient, so training goes on. This is said once for each key.'
                    )
