"""What a job and each of its ranks are doing, from their journals."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from mmddp_guard.diagnosis import places, stragglers
from mmddp_guard.diagnosis.judge import judge
from mmddp_guard.diagnosis.waits import SETTLED_AFTER, Wait, awaited_by, find_waits
from mmddp_guard.records.codec import Journal
from mmddp_guard.records.schema import CLOSED, FINISHED, Finding, Phase, Record, Records, State
from mmddp_guard.wording import counted, name_ranks

_MIN_WAIT, _LONG_SECONDS = 1.0, 10
_PHASES = {Phase.START: 'starting', Phase.BETWEEN: 'between steps'}
_ALIVE_WITHIN = 6  # a monitor rewrites its journal every two seconds


class Row(NamedTuple):
    rank: int
    step: int
    phase: str
    seconds: float | None
    waits_for: tuple[int, ...]
    repairs: int
    drops: int


class Status(NamedTuple):
    """Holds the state of a job and of its ranks.

    A job ``is_unheard`` if only its journals' age says that it has ended.

    It ``has_failed`` if it has a verdict, or ended in any other way than by finishing.
    """

    headline: str
    is_live: bool
    rows: list[Row]
    notes: list[str]
    is_unheard: bool = False
    has_failed: bool = False


def of(
    journals: Mapping[int, Journal], alive: Mapping[int, bool | None], verdict: str, now: float
) -> Status:
    """Return the job's status from its journals.

    ``alive`` is None for a silent rank of another node. ``verdict`` is its kind and summary.
    """
    records = {rank: journal.record for rank, journal in journals.items()}
    live = {r: record for r, record in records.items() if alive[r] and not record.has_left}
    # The files are written at different moments, so only a lasting wait is certain.
    waits = {
        rank: wait
        for rank, wait in find_waits(records).items()
        if rank in live and live[rank].seen.waited >= _MIN_WAIT and not verdict
    }
    ages = {rank: max(now - journal.written_at, 0) for rank, journal in journals.items()}
    rows = [
        _row(record, rank in live, waits.get(rank), ages[rank])
        for rank, record in sorted(records.items())
    ]
    unheard = [r for r, record in records.items() if alive[r] is None and record.ending is None]
    unheard = [rank for rank in unheard if not (verdict or records[rank].seen.death)]
    rows = [row._replace(phase='not heard from') if row.rank in unheard else row for row in rows]
    is_unheard = len(unheard) == len(records)
    if verdict:
        headline = f'stopped by a verdict, {verdict}'
    elif live:
        headline = _live_headline(records, live, waits)
    else:
        headline = _ended_headline(records, min(ages.values()), is_unheard)
    has_failed = bool(verdict) or not (live or has_finished(records))
    return Status(headline, bool(live), rows, _notes(journals, live, ages), is_unheard, has_failed)


def straggler_in(journals: Mapping[int, Journal]) -> stragglers.Straggler | None:
    entries = (entry for journal in journals.values() for entry in journal.record.entries)
    runs_ahead = any(entry.state is State.QUEUED for entry in entries)
    return stragglers.find(
        {rank: journal.timings for rank, journal in journals.items()}, runs_ahead
    )


def _row(record: Record, is_live: bool, wait: Wait | None, age: float) -> Row:
    seen, seconds = record.seen, None
    phase = _PHASES.get(record.phase, record.phase.name.lower())
    if is_live:
        phase = (
            'suspended' if seen.stopped else (not record.phase.in_step and seen.activity) or phase
        )
        seconds = seen.in_phase + age if seen.quiet >= SETTLED_AFTER else seen.in_phase
    elif record.ending is not None:
        phase = FINISHED if record.ending.how == CLOSED else record.ending.how
    else:
        phase = f'dead ({seen.death.signal})' if seen.death and seen.death.signal else 'dead'
    missing = tuple(sorted(wait.missing)) if wait else ()
    counts = record.repaired_steps, record.dropped_steps
    return Row(record.rank, record.step, phase, seconds, missing, *counts)


def _live_headline(records: Records, live: Records, waits: Mapping[int, Wait]) -> str:
    if all(record.seen.stopped for record in live.values()):
        return 'suspended'
    lacking = {rank: wait for rank, wait in waits.items() if wait.missing}
    late = awaited_by(lacking, lacking)
    if late:
        doing = places.grouped({rank: _doing(records, live, rank) for rank in late}, str)[-1]
        verb = 'is' if len(doing) == 1 else 'are'
        return f'waiting for {name_ranks(doing)}, which {verb} {_doing(records, live, doing[0])}'
    if lacking:
        return f'{name_ranks(lacking)} wait for each other'
    blocked = [wait.entry for wait in waits.values() if wait.entry.state is not State.QUEUED]
    if len(blocked) == len(live) > 1:
        return f'all ranks are inside {places.describe_entry(blocked[0])}'
    quiet = min(record.seen.quiet for record in live.values())
    if quiet >= _LONG_SECONDS and all(record.phase.in_step for record in live.values()):
        rank = min(live)
        return (
            f'no rank has moved on for {places.seconds(quiet)}, '
            f'and rank {rank} is {_doing(records, live, rank)}'
        )
    if any(record.phase.in_step or record.seen.quiet < _MIN_WAIT for record in live.values()):
        return 'training' if any(record.steps_run for record in live.values()) else 'starting'
    activities = [record.seen.activity for record in live.values() if record.seen.activity]
    first = live[min(live)]
    return max(activities, key=activities.count, default=_PHASES[first.phase])


def _doing(records: Records, live: Records, rank: int) -> str:
    if rank not in live:
        return 'gone' if rank in records else 'on another node, or without a journal'
    record, seen = live[rank], live[rank].seen
    if seen.stopped or seen.lock_file:
        return 'suspended' if seen.stopped else f'waiting for the lock file {seen.lock_file}'
    where = f'in {record.phase.name.lower()}' if record.phase.in_step else 'between steps'
    is_idle = seen.idle >= max(seen.quiet / 2, _MIN_WAIT)
    if seen.activity:
        return f'{seen.activity}, and idle' if is_idle else seen.activity
    return f'{"idle" if is_idle else "working"} {where}'


def _ended_headline(records: Records, age: float, is_unheard: bool) -> str:
    last, ago = max(records.values(), key=lambda record: record.step), places.seconds(age)
    if has_finished(records):
        return f'finished after {counted(last.step, "step")}, {ago} ago'
    if is_unheard:
        return (
            f'dead, or cut off from this disk: last heard from {ago} ago, '
            f'{places.describe_now(last)}. On its own node, status knows which'
        )
    return f'dead: ended from outside {places.describe_now(last)}, and last heard from {ago} ago'


def _notes(journals: Mapping[int, Journal], live: Records, ages: Mapping[int, float]) -> list[str]:
    straggler = straggler_in(journals)
    notes = [] if straggler is None else [straggler.describe()]
    silent = [rank for rank in live if ages[rank] > _LONG_SECONDS]
    if silent:
        age = places.seconds(max(ages[rank] for rank in silent))
        notes.append(f'The journals of {name_ranks(silent)} are up to {age} old.')
    absent = set(next(iter(journals.values())).job.nodes) - set(journals)
    if absent:
        notes.append(f'No journal of {name_ranks(absent)}. Without a shared disk, ask on its node.')
    return notes


def is_fresh(journal: Journal, now: float) -> bool:
    return now - journal.written_at < _ALIVE_WITHIN


def postmortem(journals: Mapping[int, Journal]) -> Finding | None:
    """Return the verdict that the job would have got, if its ranks had stopped making progress."""
    job = next(iter(journals.values())).job
    records = {rank: journal.record for rank, journal in journals.items()}
    judgement = judge(records, {}, job)
    if judgement.verdict is not None:
        return judgement.verdict
    delay = judgement.delay
    if delay is None or delay.waited < SETTLED_AFTER or has_finished(records):
        return None
    # The files were written at different moments. A running rank may have arrived since.
    are_settled = all(
        records[rank].seen.quiet >= SETTLED_AFTER
        for rank in delay.finding.culprits
        if rank in records
    )
    if not are_settled or (delay.finding.kind == 'stall' and not delay.finding.culprits):
        return None
    fix = 'the rank was at work. If it was meant to be, let the job run for longer.'
    return delay.finding._replace(fix=delay.finding.fix or fix)


def has_finished(records: Records) -> bool:
    return all(getattr(r.ending, 'how', '') in (CLOSED, FINISHED) for r in records.values())


def describe_outcome(records: Records, is_running: bool) -> str:
    """Describe the state of a run without a fault."""
    last = max(records.values(), key=lambda record: record.step)
    if has_finished(records):
        return f'ended normally after {counted(last.step, "step")}'
    if is_running:
        return f'was running a moment ago, {places.describe_now(last)}'
    return f'was ended from outside {places.describe_now(last)}, and its journals show no fault'
