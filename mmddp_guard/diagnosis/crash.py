"""Separates the rank that failed first from the ranks with follow-on errors."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple

from mmddp_guard.diagnosis import damaged, known_errors, places
from mmddp_guard.diagnosis.waits import Wait, may_be_waiting
from mmddp_guard.records.schema import (
    EXITED,
    EXTENDED,
    INTERRUPTED,
    RAISED,
    Absences,
    Failure,
    Finding,
    Job,
    Record,
    Records,
    State,
)
from mmddp_guard.wording import name_ranks

_CANCEL_SIGNALS = ('SIGTERM', 'SIGHUP', 'SIGINT')
_TRACEBACK_LINES = 24
_UNKNOWN_CAUSE = 'the guard does not know why this line raised. Start from the traceback above.'
# A launcher signals all its ranks within this time.
_SIGNAL_SPREAD_SECONDS = 0.03


def is_interrupted(record: Record) -> bool:
    death = record.seen.death
    if record.ending is not None and record.ending.how == INTERRUPTED:
        return True
    return death is not None and record.ending is None and death.signal in _CANCEL_SIGNALS


def has_follow_on_error(record: Record) -> bool:
    return bool(follow_on_error(record))


def follow_on_error(record: Record) -> str:
    """Return this rank's error, if it only reports a communication failure."""
    return _follow_on(record).text


def has_follow_on_timeout(record: Record) -> bool:
    return _follow_on(record).is_timeout


class _FollowOn(NamedTuple):
    text: str = ''
    is_timeout: bool = False


def _follow_on(record: Record) -> _FollowOn:
    if record.has_left and record.failure is not None and record.failure.follow_on:
        headline = record.failure.headline
        return _FollowOn(headline, 'timed out' in headline.lower() or 'timeout' in headline.lower())
    if _has_kernel_error(record):
        return _FollowOn()
    lanes = record.lanes.values()
    timeouts = [lane.timeout for lane in lanes if lane.timeout and lane.on_timeout != EXTENDED]
    if is_aborted(record) and timeouts and record.seen.waited >= 0.9 * min(timeouts):
        if may_be_waiting(record):
            return _FollowOn("SIGABRT from NCCL's watchdog, at its timeout", is_timeout=True)
        return _FollowOn()
    if record.seen.nccl_error == 'TIMEOUT':
        return _FollowOn("a timeout from NCCL's watchdog", is_timeout=True)
    return _FollowOn(nccl_failure(record))


def nccl_failure(record: Record) -> str:
    """Return an error that NCCL found in a running collective. Only torch's log has its text."""
    death = record.seen.death
    if record.seen.nccl_error:
        return "an error from NCCL's watchdog"
    used_nccl = any(entry.state is State.QUEUED for entry in record.entries)
    if death and is_aborted(record) and death.in_native_thread and used_nccl:
        return 'SIGABRT in a thread outside Python' if may_be_waiting(record) else ''
    return ''


def _has_kernel_error(record: Record) -> bool:
    """Return whether the rank was aborted after one of its CUDA kernels failed.

    NCCL's watchdog also aborts a rank whose kernel has failed, while that rank reports it.
    """
    failure = record.failure
    return failure is not None and is_aborted(record) and known_errors.breaks_the_device(failure)


def is_aborted(record: Record) -> bool:
    """Return whether SIGABRT ended the rank.

    gloo aborts on a size mismatch, and NCCL's watchdog on an error or a timeout.
    """
    return record.seen.death is not None and record.seen.death.signal == 'SIGABRT'


def find_crashed(records: Records, waits: Mapping[int, Wait], job: Job) -> list[int]:
    """Return the ranks that failed by themselves, not because of a peer or with the whole job."""
    # An exit may be intended, whatever its status. It is a fault once it leaves others waiting.
    missed = {rank for wait in waits.values() if wait.binding for rank in wait.missing}
    if any(map(has_follow_on_error, records.values())):
        missed = set(records)
    raised = [
        rank
        for rank, record in records.items()
        if _has_ended(record, RAISED)
        or (_has_ended(record, EXITED) and (rank in missed or (record.failure and waits)))
    ]
    dead = [
        rank
        for rank, record in records.items()
        if record.seen.death and record.ending is None and not has_follow_on_error(record)
    ]
    killed = [rank for rank in dead if not is_interrupted(records[rank])]
    if len(killed) == len(records) > 1:
        killed = [rank for rank in killed if not _looks_cancelled(records[rank])]
    signalled_alone = [rank for rank in dead if _was_signalled_alone(records[rank], records, job)]
    return sorted([*raised, *killed] or signalled_alone)


def _has_ended(record: Record, how: str) -> bool:
    return getattr(record.ending, 'how', '') == how and not has_follow_on_error(record)


def _looks_cancelled(record: Record) -> bool:
    death = record.seen.death
    return death is not None and death.signal in ('SIGKILL', '') and not death.out_of_memory


def _was_signalled_alone(record: Record, records: Records, job: Job) -> bool:
    """Return whether SIGTERM or SIGHUP reached this rank alone, and its peers after it died."""
    death = record.seen.death
    if death is None or death.signal not in ('SIGTERM', 'SIGHUP'):
        return False
    later = max(death.at, (record.seen.signalled_at or death.at) + _SIGNAL_SPREAD_SECONDS)
    others = [other for other in records.values() if other is not record]
    same_node = [other for other in others if job.nodes[other.rank] == job.nodes[record.rank]]
    for other in same_node or others:
        theirs = other.seen.death
        if other.seen.signalled_at is not None and other.seen.signalled_at < later:
            return False
        if theirs is not None and is_interrupted(other) and theirs.at < later:
            return False
    return bool(others)


def explain(records: Records, crashed: Collection[int], waits: Mapping[int, Wait]) -> Finding:
    first = records[min(crashed)]
    headline, _, fix = _cause(first)
    lines = {rank: [_cause(records[rank])[0], *_cause(records[rank])[1]] for rank in crashed}
    alike = [rank for rank in crashed if lines[rank][0] == headline]
    failure = _fatal_error(first)
    step = failure.step if failure else first.step
    ended_step = failure and first.abandoned and first.abandoned.headline == failure.headline
    in_step = first.phase.in_step or bool(ended_step)
    paragraphs = [places.sides(lines)]
    sample = failure and damaged.named_in(failure)
    if failure is not None:
        paragraphs.append(_shortened(sample.traceback if sample else failure.traceback))
    if sample and sample.reason:
        paragraphs.append([f'The sample is not skipped, because {sample.reason}.'])
    if in_step and not sample and not (failure and known_errors.is_death_of_a_worker(failure)):
        paragraphs.append(places.describe_batches(records, crashed, step))
    secondary = [
        rank
        for rank, record in records.items()
        if rank not in crashed and (rank in waits or record.has_left)
    ]
    if secondary:
        paragraphs.append([f'Errors from {name_ranks(secondary)} only follow from this.'])
    what = headline if failure is None else f'raised {failure.type_name}'
    if sample:
        what = f'could not load {sample.subject}'
    summary = f'{name_ranks(alike)} {what} {places.describe_step(first, step, in_step)}'
    more_may_fail = len(crashed) + len(secondary) < len(records)
    finding = Finding('crash', tuple(sorted(crashed)), step, summary, paragraphs, fix)
    # What all ranks raise alike would most likely drop every step.
    skip_helps = _could_be_dropped(first) and len(alike) < len(records)
    if sample:
        skip_helps = not sample.reason
    return finding._replace(provisional=more_may_fail, skip_helps=skip_helps)


def _could_be_dropped(record: Record) -> bool:
    failure, abandoned = _fatal_error(record), record.abandoned
    if failure is None or record.steps_run < 2:  # nothing shows that any batch would pass
        return False
    known = known_errors.find(failure)
    if known is not None and not known.depends_on_batch:
        return False
    return abandoned is not None and abandoned.step == failure.step and not record.dropped


def _fatal_error(record: Record) -> Failure | None:
    is_cause = record.seen.death is None or record.ending is not None or _has_kernel_error(record)
    return record.failure if is_cause else None


def _cause(record: Record) -> tuple[str, list[str], str]:
    """Return a headline, the call site, and the fix."""
    death, ending, failure = record.seen.death, record.ending, _fatal_error(record)
    if failure is not None:
        known, sample = known_errors.find(failure), damaged.named_in(failure)
        if sample is not None:
            kind = f'{failure.type_name}: '  # which torch repeats for a worker's error
            headline = failure.headline.replace(kind * 2, kind)
            lines = [f'raised {headline}', *places.describe_site(failure.site)]
            return f'could not load {sample.subject}', lines, sample.fix
        fix = _UNKNOWN_CAUSE if known is None else known.fix
        return f'raised {failure.headline}', places.describe_site(failure.site), fix
    if ending is not None and ending.how == EXITED:
        fix = "look for the reason in this rank's output."
        return f'exited with status {ending.status}', places.describe_site(ending.site), fix
    place = places.describe_site(record.seen.stack) or _last_seen(record)
    if death is not None and death.out_of_memory:
        return (
            f'was killed by {death.signal or "SIGKILL"}, '
            "likely from the kernel's out-of-memory killer",
            place,
            'use less host memory (fewer loader workers, no cached data set), or ask for more.',
        )
    if death is not None and death.status is not None:
        return f'exited with status {death.status}', place, "look in this rank's output."
    if death is not None and death.signal in ('SIGSEGV', 'SIGABRT', 'SIGILL', 'SIGFPE', 'SIGBUS'):
        fix = (
            'compiled code failed under this line. Check its inputs, and that mmcv and other '
            'extensions were built for this torch and CUDA.'
        )
        if death.signal == 'SIGBUS':
            fix = f'give /dev/shm more room (docker run --shm-size). If it has enough, {fix}'
        return f'was killed by {death.signal}', place, fix
    signal = death.signal if death is not None and death.signal else 'SIGKILL, most likely'
    fix = "the signal came from outside. Look at the scheduler's limits and log, and at dmesg."
    return f'was killed by {signal}', place, fix


def _last_seen(record: Record) -> list[str]:
    if not record.entries:
        return []
    entry = record.entries[-1]
    return [f'some time after {places.describe_entry(entry)}', *places.describe_site(entry.site, 0)]


def _shortened(traceback: str) -> list[str]:
    lines = traceback.rstrip().split('\n')
    if len(lines) <= _TRACEBACK_LINES:
        return lines
    return [lines[0], '  ...', *lines[2 - _TRACEBACK_LINES :]]


def find_lost(records: Records, absences: Absences, waits: Mapping[int, Wait]) -> list[int]:
    """Return the ranks that died together with their monitors. A dead monitor alone is no fault."""
    closed = {rank for rank, absence in absences.items() if absence.closed}
    failed = [record for record in records.values() if has_follow_on_error(record)]
    if failed:
        return sorted(closed.intersection(failed[0].seen.severed) or closed)
    in_step = [wait for wait in waits.values() if wait.entry.phase.in_step]
    severed = {p for wait in in_step for p in records[wait.rank].seen.severed if p in wait.missing}
    return sorted(closed & severed)


def explain_lost(
    records: Records, lost: Collection[int], waits: Mapping[int, Wait], job: Job
) -> Finding:
    survivor = records[min(waits or records)]
    nodes = {job.nodes[rank] for rank in lost}
    # Without the first rank's monitor, a rank knows only of itself. Its own node is not lost.
    others = nodes - {job.nodes[rank] for rank in records}
    if others:
        lost = [rank for rank in lost if job.nodes[rank] in others]
    who = f'node {", ".join(sorted(others))} ({name_ranks(lost)})' if others else name_ranks(lost)
    lines = {rank: places.doing(wait.entry) for rank, wait in waits.items()}
    lines.update({rank: ['vanished, and so did the monitor beside it'] for rank in lost})
    return Finding(
        'crash',
        tuple(sorted(lost)),
        survivor.step,
        f'{who} was lost {places.describe_now(survivor)}',
        [places.sides(lines)],
        'its processes were killed together. Look there for a reboot, a pre-emption or a memory '
        "limit: in the scheduler's log, and in dmesg.",
        provisional=True,
    )
