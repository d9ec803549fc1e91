"""Fails a job that has dropped steps and ends without a single update."""

from __future__ import annotations

from typing import Iterator, Mapping

from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.diagnosis import drops
from mmddp_guard.step.listener import Result, Results
from mmddp_guard.step.record import StepRecord


class NoUpdateCheck(Check):
    lost = 'a job that drops all its steps may end as if it had trained'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._dropped = 0
        self._causes: Mapping[int, drops.Cause] = {}

    def after_drop(
        self, step: StepRecord, causes: Mapping[int, drops.Cause], error: BaseException | None
    ) -> Results:
        if causes:
            self._dropped, self._causes = self._dropped + 1, causes
        return None

    def finish_run(self, step: StepRecord) -> Iterator[Result]:
        # A loop without an optimizer may have updated its weights by hand.
        sees_updates = bool(self.context.updates.optimizers) or self._dropped == step.run
        if self._dropped and sees_updates and not self.context.progress.update.total:
            yield drops.never_updated(step.number, self._dropped, self._causes)
