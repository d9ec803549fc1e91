"""Says when the ranks compare their weights: at a point that all of them are known to reach."""

from __future__ import annotations

from mmddp_guard.step.listener import Listener, Listeners, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext


class Comparisons(Listener):
    """Starts a comparison every ``interval`` steps.

    That is at the end of a step if steps are marked. An inferred step ends at the next forward,
    which a rank may make alone, so there it is before the update.
    """

    def __init__(
        self, context: SyncContext, listeners: Listeners, interval: int, marks_steps: bool
    ) -> None:
        self._context, self._listeners = context, listeners
        self._interval, self._marks_steps = interval, marks_steps
        self._latest_run = 0

    def compare(self) -> None:
        """Run the checks of the weights now. Every rank must call it."""
        self._context.losses.collect()
        self._context.reporter.debug("comparing the ranks' weights")
        self._listeners.emit(Listener.compare_weights, self._context.progress.step)

    def _compare_if_due(self, step: StepRecord) -> None:
        earlier, self._latest_run = self._latest_run, max(self._latest_run, step.run)
        if self._latest_run // self._interval > earlier // self._interval:
            self.compare()

    def after_reduction(self, step: StepRecord) -> Results:
        # The update is the better time, since loops such as SAM's move the weights until then.
        if not self._marks_steps and step.is_open and not self._context.updates.optimizers:
            self._compare_if_due(step)
        return None

    def before_update(self, step: StepRecord) -> Results:
        if not self._marks_steps and step.is_open and self._context.updates.is_whole:
            self._compare_if_due(step)
        return None

    def finish_step(self, step: StepRecord) -> Results:
        if self._marks_steps:
            self._compare_if_due(step)
        return None
