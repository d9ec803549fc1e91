"""One history of a job, from the records of its starts: how each ended, and where the time went."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from mmddp_guard.diagnosis import crash, status
from mmddp_guard.records import history, schema
from mmddp_guard.records.codec import Journal, Json
from mmddp_guard.records.history import Event
from mmddp_guard.records.schema import Record, Records

RUNNING = 'running'
FINISHED = 'finished'
VERDICT = 'verdict'
TERMINATED = 'terminated'  # by SIGTERM
INTERRUPTED = 'interrupted'  # by Ctrl+C, or a signal that the script handles
FAILED = 'failed'  # by an error that got no verdict
KILLED = 'killed'
UNKNOWN = 'unknown'


class End(NamedTuple):
    """Says how a start has ended: ``state`` is one of the constants above, ``cause`` is prose."""

    state: str
    cause: str

    @property
    def is_fault(self) -> bool:
        return self.state in (VERDICT, FAILED, KILLED)


class Start(NamedTuple):
    """Describes one start of a job. Times are as ``time.time()`` counts.

    Attributes:
        ended: The last sign of life, also while it runs.
        first_step: None if it has finished no step, or has no history.
        last_step: The latest step that it has finished, or 0.
        step_seconds: The mean time from the end of one step to the end of the next.
        checkpoint: The path of the latest that it has saved.
        is_last_in_folder: False if its process has trained again, and overwritten its journals.
    """

    folder: Path
    number: int
    began: float
    ended: float
    end: End
    first_step: int | None
    last_step: int
    step_seconds: float
    checkpoint: str
    events: Sequence[Event]
    is_last_in_folder: bool = True

    @property
    def has_stopped_for_sigterm(self) -> bool:
        """Return whether the guard itself has ended it, so that no rank is to blame."""
        is_on_record = any(event.kind == history.TERMINATED for event in self.events)
        return is_on_record and self.end.state == TERMINATED


class Timeline(NamedTuple):
    """Holds a job's starts, oldest first."""

    name: str
    starts: Sequence[Start]

    @property
    def latest(self) -> Start:
        return self.starts[-1]

    @property
    def is_live(self) -> bool:
        return self.latest.end.state == RUNNING

    @property
    def seconds(self) -> float:
        return max(self.latest.ended - self.starts[0].began, 0)

    @property
    def steps(self) -> int:
        return next((start.last_step for start in reversed(self.starts) if start.last_step), 0)

    @property
    def training_seconds(self) -> float | None:
        """Return the time of the steps that no later start has repeated, if it is on record."""
        if all(start.first_step is None for start in self.starts):
            return None
        total, repeated_from = 0.0, math.inf
        for start in reversed(self.starts):
            if start.first_step is not None:
                kept = min(start.last_step + 1, repeated_from) - start.first_step
                total += min(max(kept, 0) * start.step_seconds, start.ended - start.began)
                repeated_from = min(repeated_from, start.first_step)
        return min(total, self.seconds)

    @property
    def training_share(self) -> float | None:
        training = self.training_seconds
        return None if training is None or not self.seconds else training / self.seconds

    def events(self, kind: str) -> list[Event]:
        """Return the first event of this kind about each file, or with each text if it has none."""
        firsts: dict[str, Event] = {}
        for start in self.starts:
            for event in start.events:
                if event.kind == kind:
                    firsts.setdefault(event.path or event.text, event)
        return list(firsts.values())


def end_of(
    events: Sequence[Event],
    records: Records,
    alive: Mapping[int, bool | None],
    verdict: Json | None,
) -> End:
    """Return how a start has ended. ``alive`` is None for a silent rank of another node."""
    kinds = {event.kind for event in events}
    if verdict is not None:
        return End(
            VERDICT, f'stopped by a verdict, {verdict.get("kind")}: {verdict.get("summary")}'
        )
    if any(alive[rank] and not record.has_left for rank, record in records.items()):
        return End(RUNNING, 'running')
    signals = {record.seen.death.signal for record in records.values() if record.seen.death}
    if history.TERMINATED in kinds:
        return End(TERMINATED, 'terminated by SIGTERM')
    for rank, record in sorted(records.items()):
        if record.ending is not None and record.ending.how == schema.EXITED:
            return End(FAILED, f'failed: rank {rank} exited with status {record.ending.status}')
    if any(map(crash.is_interrupted, records.values())):
        if 'SIGTERM' in signals:
            return End(TERMINATED, 'terminated by SIGTERM')
        return End(INTERRUPTED, 'interrupted by Ctrl+C or another signal')
    for rank, record in sorted(records.items()):
        how = record.ending.how if record.ending else ''
        # A `finally` block closes the guard while an error ends the script.
        if record.failure is not None and how in (schema.RAISED, schema.CLOSED):
            return End(FAILED, f'failed: rank {rank} raised {record.failure.headline}')
    if history.FINISHED in kinds or (records and status.has_finished(records)):
        return End(FINISHED, 'finished')
    if all(alive[rank] is None and not record.has_left for rank, record in records.items()):
        return End(UNKNOWN, 'no end is on record')
    return End(KILLED, 'ended from outside')


def last_step_of(events: Sequence[Event], records: Records) -> int:
    """Return the latest step that all ranks have finished."""
    ends = [event.step for event in events if event.kind in (history.FINISHED, history.TERMINATED)]
    if ends:
        return ends[-1]
    # A journal may be two seconds older than the history.
    passed = [e.step for e in events if e.kind in (history.FIRST_STEP, history.CHECKPOINT)]
    return max([min(map(_finished_step, records.values()), default=0), *passed])


def _finished_step(record: Record) -> int:
    has_raised = record.abandoned is not None and record.abandoned.step == record.step
    is_unfinished = record.phase.in_step or (has_raised and record.dropped != record.step)
    return max(record.step - 1, 0) if is_unfinished else record.step


def start_of(
    folder: Path,
    identity: history.Start,
    events: Sequence[Event],
    journals: Mapping[int, Journal],
    end: End,
) -> Start:
    records = {rank: journal.record for rank, journal in journals.items()}
    times = [event.time for event in events]
    ended = max([identity.began, *times, *(journal.written_at for journal in journals.values())])
    first = next((event for event in events if event.kind == history.FIRST_STEP), None)
    last_step, step_seconds = last_step_of(events, records), 0.0
    if first is not None and last_step > first.step:
        is_over = not journals or any(event.kind == history.FINISHED for event in events)
        stepped_at = max(times) if is_over else max(map(_last_moved_at, journals.values()))
        step_seconds = max(stepped_at - first.time, 0) / (last_step - first.step)
    saved = [event.path for event in events if event.kind == history.CHECKPOINT]
    return Start(
        folder,
        identity.number,
        identity.began,
        ended,
        end,
        None if first is None else first.step,
        last_step,
        step_seconds,
        saved[-1] if saved else '',
        events,
    )


def _last_moved_at(journal: Journal) -> float:
    """Return when the rank last entered or left a step. Its clocks stop when it dies."""
    seen = journal.record.seen
    return (journal.written_at if seen.death is None else seen.death.at) - seen.stage


def in_order(jobs: Sequence[Timeline]) -> list[Timeline]:
    """Sort jobs: the live ones first, newest first, and then the others by their end."""

    def place(job: Timeline) -> tuple[bool, float]:
        return job.is_live, job.starts[0].began if job.is_live else job.latest.ended

    return sorted(reversed(jobs), key=place, reverse=True)


def alongside(jobs: Sequence[Timeline]) -> list[Timeline]:
    """Return the first of the sorted jobs, and those that had not ended when a live one began.

    Without a live job, the first one counts in its place.
    """
    began = min(job.starts[0].began for job in jobs if job.is_live or job is jobs[0])
    return [job for job in jobs if job is jobs[0] or job.latest.ended > began]


def to_explain(jobs: Sequence[Timeline]) -> Timeline:
    """Choose among sorted jobs: of those that ran side by side, the latest to meet a fault."""
    return next((job for job in alongside(jobs) if job.latest.end.is_fault), jobs[0])
