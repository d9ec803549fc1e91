"""Stops the job if the weights are no longer finite: at a comparison, a save, and the end."""

from __future__ import annotations

import logging
from typing import Iterator

from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.checks.excused_nan import only_warning
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.step.listener import Result, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.wording import by_module


class FiniteWeightsCheck(Check):
    lost = 'weights that are not finite may be saved'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._exchange = TimedExchange[bool](context.channel, 'finite weights')
        self._rounds = 0
        self._has_mentioned_buffers = False

    def compare_weights(self, step: StepRecord) -> Iterator[Result]:
        yield from self._check_on_all_ranks(step)
        if not self._has_mentioned_buffers and self.context.options.on_bad_step != 'warn':
            self._mention_buffers()

    def before_save(self, step: StepRecord) -> Results:
        names = self.context.weights.diverged_parameters()
        return [self._result(step, names, ())] if names else []

    def finish_run(self, step: StepRecord) -> Results:
        return self._check_on_all_ranks(step) if self.context.progress.update.total else []

    def _check_on_all_ranks(self, step: StepRecord) -> list[Result]:
        """Check this rank's weights. Only a rank with a NaN waits to hear which others have one."""
        self._rounds += 1
        names = self.context.weights.diverged_parameters()
        if not names:
            self._exchange.tell(self._rounds, True)
            return []
        are_finite = self._exchange.exchange(self._rounds, False).by_rank()
        affected = tuple(rank for rank in are_finite if not are_finite[rank])
        return [self._result(step, names, affected if any(are_finite.values()) else ())]

    def _result(self, step: StepRecord, names: list[str], culprits: tuple[int, ...]) -> Result:
        finding = nonfinite.in_weights(step.number, step.when, names, culprits)
        return only_warning(finding) if self.context.options.on_bad_step == 'warn' else finding

    def _mention_buffers(self) -> None:
        """Warn of buffers that are not finite. They feed no update, so the job is not stopped."""
        names = self.context.weights.nonfinite_buffers()
        if names:
            self._has_mentioned_buffers = True
            logging.getLogger('mmddp_guard').warning(
                'mmddp_guard: rank %d has buffers that are no longer finite, which spoils '
                "evaluation. on_bad_step='skip' prevents that.\n  %s",
                self.context.channel.rank,
                '\n  '.join(by_module(names, 6)),
            )
