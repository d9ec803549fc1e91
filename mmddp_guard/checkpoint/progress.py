"""Writes a run's start, its first step, its checkpoints and its end into the history."""

from __future__ import annotations

import contextlib
import os

from mmddp_guard.checkpoint import restart
from mmddp_guard.records import history, jobs, resumable
from mmddp_guard.step.listener import Listener, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext


class HistoryWriter(Listener):
    lost = "the job's history has gaps, and a restart may miss a checkpoint"

    def __init__(self, context: SyncContext, events: history.History) -> None:
        self._context, self._history = context, events
        self._saved: tuple[str, os.stat_result, int] | None = None  # since the last step ended
        jobs.this_process.note_guard(events, is_first_rank=context.channel.rank == 0)
        jobs.this_process.writers.append(self._note_frameworks_checkpoint)
        context.patches.on_undo(
            lambda: jobs.this_process.writers.remove(self._note_frameworks_checkpoint)
        )

    def end_step(self, step: StepRecord) -> Results:
        if step.run == 1 and self._context.channel.rank == 0:
            self._note_first_step(step.number)
        jobs.this_process.has_stepped = True
        if self._saved is not None:
            self._follow_rename()
        return None

    def _note_first_step(self, number: int) -> None:
        process = jobs.this_process
        questions = process.questions[process.next_start().training]
        if not process.has_stepped:
            # Asking for a checkpoint after the DDP wrap may have begun a new training.
            process.note_guard(self._history, is_first_rank=True)
            if not questions:
                restart.warn_of_unused_checkpoint(self._history.work_dir)
        self._history.add(history.FIRST_STEP, number, text=str(questions))

    def after_save(self, step: StepRecord, path: str) -> Results:
        if not os.path.isfile(path) or resumable.lacks_optimizer(path):
            return None
        if not self._context.weights.nonfinite_buffers():
            self._history.add(history.CHECKPOINT, step.number, path, resumable.BY_SCRIPT)
            self._saved = path, os.stat(path), step.number
        return None

    def _follow_rename(self) -> None:
        """Note the final name of a file that the script has saved under a temporary one."""
        assert self._saved is not None
        (path, status, step), self._saved = self._saved, None
        if os.path.exists(path):
            return
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(path)) as entries:
            for entry in entries:
                is_same = entry.inode() == status.st_ino
                if is_same and entry.stat().st_mtime_ns == status.st_mtime_ns:
                    self._history.add(history.CHECKPOINT, step, entry.path, resumable.BY_SCRIPT)

    def _note_frameworks_checkpoint(self, path: str) -> None:
        step = self._context.progress.step
        if step.run and not self._context.weights.nonfinite_buffers():
            self._history.add(history.CHECKPOINT, step.number, path)

    def finish_run(self, step: StepRecord) -> Results:
        if self._saved is not None:
            self._follow_rename()
        if self._context.channel.rank == 0:
            self._history.add(history.FINISHED, step.number)
        return None
