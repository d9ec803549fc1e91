"""Diagnoses waits without a proven mismatch: a slow rank, a stuck rank, or a dead link."""

from __future__ import annotations

import re
from typing import Collection, Mapping

from mmddp_guard.diagnosis import activity, places
from mmddp_guard.diagnosis.crash import follow_on_error, has_follow_on_timeout
from mmddp_guard.diagnosis.standstill import find_standstill
from mmddp_guard.diagnosis.waits import (
    Delay,
    Wait,
    awaited_by,
    blocked_seconds,
    loose_lanes,
    replaced_timeout,
    verdict_deadline,
    waits_for_its_gpu,
)
from mmddp_guard.records.schema import (
    EXTENDED,
    SILENT_AFTER,
    Absences,
    Finding,
    Job,
    Lane,
    Record,
    Records,
    State,
)
from mmddp_guard.wording import name_ranks

_NEAR_TIMEOUT = 0.75
_GROUP = re.compile(r'group \S+')


def find_delay(
    records: Records, absences: Absences, waits: Mapping[int, Wait], job: Job
) -> Delay | None:
    # A stopped rank waits for nobody. When all are stopped, the job is only suspended.
    waits = {rank: wait for rank, wait in waits.items() if not records[rank].seen.stopped}
    lacking = {rank: wait for rank, wait in waits.items() if wait.missing}
    awaited = awaited_by(lacking, lacking)
    silent = {
        rank: absence.silent_for
        for rank, absence in absences.items()
        if not absence.closed and absence.silent_for >= min(SILENT_AFTER, job.stall_timeout)
    }
    if silent and waits:
        return _unreachable(records, silent, waits, job)
    late = {rank for rank in awaited if rank in records and not _is_hung(records, waits, rank)}
    if late:
        return _stall(records, late, lacking, job)
    hung = {rank: wait for rank, wait in waits.items() if _is_hung(records, waits, rank)}
    behind = _behind_on_the_gpu(records, hung)
    waiters = lacking or {rank: wait for rank, wait in hung.items() if rank not in behind}
    if behind and waiters:
        return _stall(records, behind, waiters, job)
    if hung:
        members = {m for rank, wait in hung.items() for m in _members(records[rank], wait)}
        stopped = {rank for rank in members if rank in records and records[rank].seen.stopped}
        return _stall(records, stopped, hung, job) if stopped else _hang(records, hung, job)
    if lacking:
        return _stall(records, awaited, lacking, job)
    return _untraced_wait(records, job) or find_standstill(records, absences, job)


def _members(record: Record, wait: Wait) -> tuple[int, ...]:
    return _lane(record, wait).members


def _lane(record: Record, wait: Wait) -> Lane:
    return record.lanes.get(wait.entry.lane, Lane(()))


def needed_ranks(records: Records, waits: Mapping[int, Wait]) -> set[int]:
    """Return the ranks without which some wait cannot end.

    A rank that has launched a collective is still needed until its GPU has run it.
    """
    needed = {rank for wait in waits.values() for rank in wait.missing}
    for rank, wait in waits.items():
        if not records[rank].has_left and _is_hung(records, waits, rank):
            needed.update(_members(records[rank], wait))
    return needed


def _is_hung(records: Records, waits: Mapping[int, Wait], rank: int) -> bool:
    """Return whether the rank is blocked in a collective that all ranks have entered."""
    if rank not in waits or waits[rank].missing:
        return False
    if waits[rank].entry.state is not State.QUEUED:
        return True
    # A GPU that is merely busy gets through its queue within seconds.
    seen = records[rank].seen
    return seen.device_pending is not None and seen.device_pending >= min(seen.waited / 3, 10)


def _behind_on_the_gpu(records: Records, hung: Collection[int]) -> set[int]:
    """Return the hung ranks whose GPU is behind the others'.

    A rank sends its losses once its GPU has them. So one that has sent more is further on.
    """
    behind: set[int] = set()
    for name in {
        name for record in records.values() for name in record.lanes if name.endswith(': losses')
    }:
        sent = {
            rank: record.lanes[name].calls
            for rank, record in records.items()
            if name in record.lanes
        }
        members, most = records[min(sent)].lanes[name].members, max(sent.values())
        behind.update(rank for rank in members if sent.get(rank, 0) < most)
    return behind.intersection(hung)


def _longest(records: Records, waits: Mapping[int, Wait]) -> tuple[Record, float]:
    record = max((records[rank] for rank in sorted(waits)), key=lambda r: r.seen.waited)
    return record, max(record.seen.waited, *(_timed_out_after(records[r], waits[r]) for r in waits))


def _is_about_to_abort(records: Records, waits: Mapping[int, Wait]) -> bool:
    return any(
        records[rank].seen.waited >= verdict_deadline(_lane(records[rank], wait))
        for rank, wait in waits.items()
    )


def has_timed_out(record: Record) -> bool:
    """Return whether the timeout of the group ran out."""
    return has_follow_on_timeout(record) and not _hit_timeout_of_wait(record)


def _hit_timeout_of_wait(record: Record) -> bool:
    return 'Operation timed out!' in follow_on_error(record)


def _timed_out_after(record: Record, wait: Wait) -> float:
    return (_lane(record, wait).timeout or 0) if has_timed_out(record) else 0


def _waiting_lines(waits: Mapping[int, Wait]) -> dict[int, list[str]]:
    return {rank: places.doing(wait.entry) for rank, wait in waits.items()}


def _errors(records: Records, waits: Mapping[int, Wait]) -> list[str]:
    """Describe the first error that torch itself raised in these waits."""
    errors = ((rank, follow_on_error(records[rank])) for rank in sorted(waits))
    return [f'rank {rank} then got {error}' for rank, error in errors if error][:1]


def _stall(records: Records, late: Collection[int], waits: Mapping[int, Wait], job: Job) -> Delay:
    waiter, waited = _longest(records, waits)
    known = [records[rank] for rank in sorted(late) if rank in records]
    replaced = replaced_timeout(records, job)
    stuck = [
        record
        for record in known
        if (waited >= job.stall_timeout and activity.is_stuck(record, job.stall_timeout))
        or min(waited, blocked_seconds(record)) >= replaced
        or (waited >= job.stall_timeout and activity.has_spun_too_long(record, job))
    ]
    blamed = stuck or known
    culprits = tuple(record.rank for record in blamed) or tuple(sorted(late))
    lines = _waiting_lines(waits)
    lines.update({rank: ['has no monitor, so nothing is known of it'] for rank in culprits})
    lines.update({record.rank: activity.describe(record, waited) for record in blamed})
    first = blamed[0] if blamed else waiter
    # Without a late rank they wait in a cycle, in calls whose order is not known for certain.
    fatal = bool(stuck) or (
        not late and min(records[rank].seen.waited for rank in waits) >= job.stall_timeout
    )
    fatal = fatal or (not known and waited >= replaced)  # nothing shows that they work
    lane, must_end = _lane(waiter, waits[waiter.rank]), _is_about_to_abort(records, waits)
    timeout, is_extended = lane.timeout, lane.on_timeout == EXTENDED
    near = timeout is not None and waited >= _NEAR_TIMEOUT * timeout
    works = bool(blamed) and not activity.is_stuck(first, min(waited, job.stall_timeout) / 2)
    errors = _errors(records, waits)
    notes = list(errors)
    fix = (
        activity.fix(first, job)
        if blamed
        else 'make every rank call the same collectives, in the same order.'
    )
    if any(has_timed_out(records[rank]) for rank in waits):
        fix = f"torch's own timeout ended the wait. To allow more, raise {job.timeout_setting}."
    elif any(_hit_timeout_of_wait(records[rank]) for rank in waits):
        fix = 'the timeout passed to wait() ended the wait. To allow more, raise it.'
    elif near and not fatal and not is_extended:
        otherwise = f' If not, {fix}' if blamed and not works else ''
        fix = (
            f"torch's own timeout ends this wait at {places.seconds(timeout or 0)}. "
            f'If the wait is expected, raise {job.timeout_setting}.{otherwise}'
        )
    elif works and not fatal:
        fix = ''
        if not job.starting:
            notes.append(activity.what_would_stop_it(job))
        if near:
            notes.append(
                f"torch's default timeout of {places.seconds(timeout or 0)} is lifted, so the job "
                'goes on for as long as that rank works.'
            )
    whom = name_ranks(culprits) if culprits else 'each other'
    in_step = [record.rank for record in blamed if record.phase.in_step]
    finding = Finding(
        'stall',
        culprits,
        first.step if first.phase.in_step else waiter.step,
        f'{name_ranks(waits)} waited {places.seconds(waited)} for {whom} '
        + places.describe_now(first if first.phase.in_step else waiter),
        [places.sides(lines), notes, places.describe_batches(records, in_step, first.step)],
        fix,
    )
    return Delay(finding, waited, fatal or must_end or bool(errors), near)


def _hang(records: Records, waits: Mapping[int, Wait], job: Job) -> Delay:
    waiter, _ = _longest(records, waits)
    waited = min(max(records[r].seen.waited, _timed_out_after(records[r], waits[r])) for r in waits)
    members = _members(waiter, waits[waiter.rank])
    errors = _errors(records, waits)
    # A long wait for a late rank is no hang, in the moment between that rank's arrival and its end.
    past = [records[rank] for rank in members if rank in records and rank not in waits]
    past = [record for record in past if job.starting or not (record.has_left or record.seen.death)]
    waited = waited if errors else min([waited, *(record.seen.waited for record in past)])
    queued = waits[waiter.rank].entry.state is State.QUEUED
    note = (
        ['The GPU has not finished this collective, or one launched before it.'] if queued else []
    )
    ending = 'it failed' if errors else f'it has not ended in {places.seconds(waited)}'
    finding = Finding(
        'transport',
        (),
        waiter.step,
        f'{name_ranks(members or waits)} reached the same collective '
        f'{places.describe_now(waiter)}, and {ending}',
        [places.sides(_waiting_lines(waits)), [*note, *errors]],
        _transport_fix(job),
    )
    is_due = waited >= job.stall_timeout or _is_about_to_abort(records, waits)
    return Delay(finding, waited, is_due or bool(errors))


def _transport_fix(job: Job) -> str:
    if len(set(job.nodes.values())) > 1:
        return (
            'the code agrees, so the link between the ranks is at fault. Check the network and '
            'NCCL_SOCKET_IFNAME, and rerun with NCCL_DEBUG=INFO.'
        )
    return (
        'the code agrees, so the link between the ranks is at fault. On cards without NVLink, such '
        'as the RTX 4090, try NCCL_P2P_DISABLE=1. Otherwise rerun with NCCL_DEBUG=INFO.'
    )


def _unreachable(
    records: Records, silent: Mapping[int, float], waits: Mapping[int, Wait], job: Job
) -> Delay | None:
    blocked = {r: w for r, w in waits.items() if w.missing or _is_hung(records, waits, r)}
    if not blocked:
        return None
    waiter, waited = _longest(records, blocked)
    errors = _errors(records, blocked)
    waited = min(waited, *silent.values())
    nodes = {job.nodes[rank] for rank in silent} - {job.nodes[rank] for rank in records}
    ranks = [rank for rank in silent if job.nodes[rank] in nodes] or list(silent)
    who = f'node {", ".join(sorted(nodes))} ({name_ranks(ranks)})' if nodes else name_ranks(ranks)
    finding = Finding(
        'transport',
        (),
        waiter.step,
        f'{who} has not answered for {places.seconds(waited)}, {places.describe_now(waiter)}',
        [places.sides(_waiting_lines(blocked)), errors],
        'the link is cut, or the other side is down or frozen. Check that node, then the network.',
    )
    is_due = waited >= job.stall_timeout or _is_about_to_abort(records, blocked)
    return Delay(finding, waited, is_due or bool(errors))


def _untraced_wait(records: Records, job: Job) -> Delay | None:
    """Find a stall in which no rank works, and an open collective shows as no wait.

    torch would end this.
    """
    limit = replaced_timeout(records, job)
    alive = {rank: r for rank, r in records.items() if r.seen.death is None}
    times = [min(r.seen.waited, max(r.seen.idle, blocked_seconds(r))) for r in alive.values()]
    if not alive or min(times) < limit:
        return None
    loose = loose_lanes(records)
    calls = {
        (name, lane.calls)
        for record in records.values()
        for name, lane in record.lanes.items()
        if lane.on_timeout == EXTENDED and _GROUP.fullmatch(name)
        if not record.has_left and name not in loose
    }
    is_uneven = len(calls) > len({name for name, _ in calls})
    if not (is_uneven or any(waits_for_its_gpu(r, limit) for r in alive.values())):
        return None
    first = alive[min(alive)]
    finding = Finding(
        'stall',
        (),
        first.step,
        f'no rank has made progress for {places.seconds(min(times))} {places.describe_now(first)}',
        [
            places.sides(
                {rank: activity.describe(record, min(times)) for rank, record in alive.items()}
            )
        ],
        'make every rank call the same collectives, also asynchronous ones, and those of other '
        'threads and of extensions.',
    )
    return Delay(finding, min(times), True)
