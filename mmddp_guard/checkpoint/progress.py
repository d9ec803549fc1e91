"""Writes a run's start, its first step, its checkpoints and its end into the history."""

from __future__ import annotations

from mmddp_guard.records import history, jobs
from mmddp_guard.step.listener import Listener, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext


class HistoryWriter(Listener):
    lost = "the job's history has gaps, and a restart may miss a checkpoint"

    def __init__(self, context: SyncContext, events: history.History) -> None:
        self._context, self._history = context, events
        jobs.this_process.note_guard(events, is_first_rank=context.channel.rank == 0)

    def end_step(self, step: StepRecord) -> Results:
        jobs.this_process.has_stepped = True
        if step.run == 1 and self._context.channel.rank == 0:
            self._history.add(history.FIRST_STEP, step.number)
        return None

    def after_save(self, step: StepRecord, path: str) -> Results:
        if not self._context.weights.nonfinite_buffers():
            self._history.add(history.CHECKPOINT, step.number, path)
        return None

    def finish_run(self, step: StepRecord) -> Results:
        if self._context.channel.rank == 0:
            self._history.add(history.FINISHED, step.number)
        return None
