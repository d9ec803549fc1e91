"""Passes the counts of repairs and drops on: to the journal, and to the host's loggers."""

from __future__ import annotations

from mmddp_guard.failsafe import failsafe
from mmddp_guard.protection.drop_log import DropLog
from mmddp_guard.protection.progress import Progress
from mmddp_guard.step.repair_log import RepairLog
from mmddp_guard.watch.journal import JournalWriter, Note

WAIT_TIME = 'guard/wait_time'


class Meter:
    def __init__(
        self, repairs: RepairLog, drops: DropLog, progress: Progress, journal: JournalWriter | None
    ) -> None:
        self._repairs, self._drops, self._progress = repairs, drops, progress
        self._journal = journal
        self._counts, self._told = (0, 0), 0
        self._read_at = 0, self._waited

    @property
    def _waited(self) -> float:
        return 0.0 if self._journal is None else self._journal.waited

    @failsafe('repairs are not logged')
    def end_step(self) -> None:
        counts, told = (self._repairs.repaired_steps, self._drops.count), self._repairs.told
        if counts != self._counts and self._journal is not None:
            self._counts = counts
            self._journal.set_counts(*counts)
            if len(told) > self._told and self._repairs.speaks:
                self._told = len(told)
                self._journal.write(Note.REPAIRS, [text[:1500] for text in told])

    @failsafe('repairs are not logged', lambda _: {})
    def scalars(self) -> dict[str, float]:
        (steps, waited), self._read_at = self._read_at, (self._progress.steps_run, self._waited)
        return {
            'guard/repairs': self._repairs.repaired_steps,
            'guard/drops': self._drops.count,
            WAIT_TIME: (self._read_at[1] - waited) / max(self._read_at[0] - steps, 1),
        }
