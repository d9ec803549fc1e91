"""Diagnoses a job that makes no progress although no rank is known to wait for another."""

from __future__ import annotations

from mmddp_guard.diagnosis import activity, places
from mmddp_guard.diagnosis.waits import Delay
from mmddp_guard.records.schema import Absences, Finding, Job, Record, Records
from mmddp_guard.wording import name_ranks


def find_standstill(records: Records, absences: Absences, job: Job) -> Delay | None:
    running = {rank: record for rank, record in records.items() if not record.has_left}
    if not running:
        return None
    unmonitored = [rank for rank, absence in absences.items() if absence.closed]
    if any(record.seen.stopped for record in running.values()):
        # With all monitors in place, this is a job that has been suspended.
        return _stopped_beside(unmonitored, running, job) if unmonitored else None
    seconds = min(_seconds_without_progress(record, job) for record in running.values())
    if seconds < 1:
        return None

    first, everyones = running[min(running)], running.values()
    is_loading = all(map(activity.loading_seconds, everyones))
    is_idle = all(record.seen.idle >= seconds / 2 for record in everyones)
    is_fatal = all(_is_stuck(record, job) for record in everyones)
    if is_loading:
        what = 'waited for one batch'
        limit = places.seconds(job.stall_timeout)
        note = f'The job stops once that has taken {limit} in which no data was read.'
    elif is_idle:
        what, note = 'been idle', 'No rank waits for another, so the guard will not stop the job.'
    else:
        what, limit = 'made no progress', places.seconds(activity.SPIN_FACTOR * job.stall_timeout)
        note = f'The job stops after {limit} without I/O, GPU work or a new line on any rank.'
    who = 'every rank' if len(running) == len(job.nodes) else name_ranks(running)
    verb = 'have' if 1 < len(running) < len(job.nodes) else 'has'
    # A loader that is only slow needs no fix.
    is_starved = activity.starved_seconds(first) >= seconds / 2
    has_fix = is_fatal or is_starved or first.seen.lock_file
    finding = Finding(
        'stall',
        (),
        first.step,
        f'{who} {verb} {what} for {places.seconds(seconds)} {places.describe_now(first)}',
        [
            places.sides({r: activity.describe(record, seconds) for r, record in records.items()}),
            [] if is_fatal or job.starting else [note],
        ],
        activity.fix(first, job) if has_fix else '',
    )
    return Delay(finding, seconds, is_fatal)


def _seconds_without_progress(record: Record, job: Job) -> float:
    seen = record.seen
    # A short time on the same lines is usual for any computation.
    spinning = seen.spinning if seen.spinning >= job.stall_timeout else 0
    return min(seen.waited, max(seen.idle, spinning, activity.loading_seconds(record)))


def _is_stuck(record: Record, job: Job) -> bool:
    is_starved = activity.starved_seconds(record) >= job.stall_timeout
    return is_starved or activity.has_spun_too_long(record, job)


def _stopped_beside(unmonitored: list[int], records: Records, job: Job) -> Delay:
    """Describe a stopped rank for which others may be waiting, unseen."""
    stopped = {rank: record for rank, record in records.items() if record.seen.stopped}
    first = stopped[min(stopped)]
    seconds = first.seen.quiet - first.seen.waited
    lines = {rank: activity.describe(record, seconds) for rank, record in stopped.items()}
    lines.update({rank: ['has no monitor, and may be waiting'] for rank in unmonitored})
    finding = Finding(
        'stall',
        tuple(stopped),
        first.step,
        f'{name_ranks(stopped)} did not run for {places.seconds(seconds)} '
        + places.describe_now(first),
        [places.sides(lines)],
        activity.fix(first, job),
    )
    return Delay(finding, seconds, seconds >= job.stall_timeout)
