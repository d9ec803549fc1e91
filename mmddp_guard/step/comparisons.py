"""Says when the ranks compare their weights: at a point that all of them are known to reach."""

from __future__ import annotations

from mmddp_guard.step.listener import Listener, Listeners, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext


class Comparisons(Listener):
    """Starts a comparison after every ``interval`` steps.

    It takes the weights as the next step begins. By then a loop that updates on one rank has
    broadcast them, and one such as SAM's has not moved them yet. A rank may begin an inferred step
    alone, so there the ranks exchange what they have noted only after the step's reduction.
    """

    def __init__(
        self, context: SyncContext, listeners: Listeners, interval: int, marks_steps: bool
    ) -> None:
        self._context, self._listeners = context, listeners
        self._interval, self._marks_steps = interval, marks_steps
        self._latest = StepRecord()
        self._noted_after: StepRecord | None = None
        self._due_after = interval

    def compare(self, step: StepRecord | None = None) -> None:
        """Run the checks of the weights now. Every rank must call it."""
        self._context.losses.collect()
        self._context.reporter.debug("comparing the ranks' weights")
        self._listeners.emit(Listener.compare_weights, step or self._context.progress.step)

    def begin_step(self, step: StepRecord) -> Results:
        if step.run <= self._due_after:
            return None
        self._due_after = ((step.run - 1) // self._interval + 1) * self._interval
        if self._marks_steps:
            self.compare(self._latest)
        else:
            self._noted_after = self._latest
            self._listeners.emit(Listener.note_weights, self._latest)
        return None

    def after_reduction(self, step: StepRecord) -> Results:
        if self._noted_after is not None and step.is_open:
            noted_after, self._noted_after = self._noted_after, None
            self.compare(noted_after)
        return None

    def end_step(self, step: StepRecord) -> Results:
        self._latest = step
        return None
