"""Derives a finding from all ranks' records, checking causes before their symptoms."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from mmddp_guard.diagnosis import crash, divergence, drops, mismatch, nonfinite, places
from mmddp_guard.diagnosis.stall import find_delay, has_timed_out, needed_ranks
from mmddp_guard.diagnosis.waits import Delay, Wait, find_waits
from mmddp_guard.records.schema import (
    CLOSED,
    FINISHED,
    MESSAGE,
    START_LANE,
    Absences,
    Entry,
    Finding,
    Job,
    Record,
    Records,
)

_START_UP_SECONDS = 1.0


class Judgement(NamedTuple):
    """Says what to do about a job. All fields are empty for a healthy job.

    Attributes:
        verdict: the job must stop.
        delay: the ranks wait, and the job may go on.
        left_waiting: these ranks wait for one that Ctrl+C or a signal to the whole job has ended.
    """

    verdict: Finding | None = None
    delay: Delay | None = None
    left_waiting: tuple[int, ...] = ()


def judge(records: Records, absences: Absences, job: Job) -> Judgement:
    found = [record.finding for _, record in sorted(records.items()) if record.finding]
    if found:
        return Judgement(with_batches(found[0], records))
    waits = find_waits(records)
    proven = _with_earlier_drop(_proven_fault(records, absences, waits, job), records)
    proven = proven and drops.with_skip_advice(proven, job.can_skip, job.front_end)
    if job.starting and proven is not None:
        waited = max((records[rank].seen.waited for rank in waits), default=0)
        if proven.kind == 'crash' and needed_ranks(records, waits).isdisjoint(proven.culprits):
            proven = None
        elif waited < _START_UP_SECONDS or not _were_all_traced(records, job):
            return Judgement(delay=Delay(proven, waited, False))
    if proven is not None:
        return Judgement(proven)

    # The watchdog would abort these ranks long before stall_timeout.
    failed = [rank for rank, record in sorted(records.items()) if crash.nccl_failure(record)]
    if failed and not any(map(has_timed_out, records.values())) and not _is_interrupted(records):
        return Judgement(_transport_failure(records, failed[0], waits))

    delay = find_delay(records, absences, waits, job)
    cancelled = {rank for rank, record in records.items() if _is_cancelled(record)}
    if cancelled and not job.starting:
        blocked = [
            rank
            for rank, wait in waits.items()
            if not records[rank].has_left and (not wait.missing or wait.missing & cancelled)
        ]
        return Judgement(delay=delay, left_waiting=tuple(blocked))
    # The death behind a broken connection may not have been seen yet.
    broken = [rank for rank, record in records.items() if crash.has_follow_on_error(record)]
    if (
        delay is not None
        and delay.fatal
        and (delay.finding.kind == 'transport' or not job.starting)
    ):
        return Judgement(delay.finding._replace(provisional=bool(broken)))
    if broken and not job.starting:
        return Judgement(_transport_failure(records, broken[0], waits))
    return Judgement(delay=delay)


def _were_all_traced(records: Records, job: Job) -> bool:
    """Return whether every rank was traced from ``init_process_group`` on.

    A rank that imported the guard late has made collectives that were not recorded.
    """
    return all(rank in records and START_LANE in records[rank].lanes for rank in job.nodes)


def with_batches(finding: Finding, records: Records) -> Finding:
    """Add the ranks' batches to the finding.

    A rank that finds a fault knows only its own images.
    """
    if finding.kind == 'drift':
        return finding
    batches = places.describe_batches(records, finding.culprits or records, finding.step)
    if finding.blames_batch:
        ranks = [rank for rank in finding.culprits or records if rank in records]
        images = [image for rank in ranks for image in records[rank].batch_at(finding.step).images]
        advice = nonfinite.what_to_look_for({truth for _, truth in images})
        finding = finding._replace(fix=f'{advice} {finding.fix}', blames_batch=False)
    return finding._replace(paragraphs=[*finding.paragraphs, batches])


def _with_earlier_drop(finding: Finding | None, records: Records) -> Finding | None:
    dropped = max((record.dropped for record in records.values()), default=0)
    if finding is None or finding.kind != 'mismatch' or not dropped:
        return finding
    note = (
        f"Step {dropped} was dropped. A model's Python state, such as a counter of iterations, is "
        'not rolled back, and may differ between the ranks since then.'
    )
    return finding._replace(paragraphs=[*finding.paragraphs, [note]])


def _is_cancelled(record: Record) -> bool:
    has_died = record.seen.death is not None and not record.ending
    return crash.is_interrupted(record) or (has_died and not crash.has_follow_on_error(record))


def _is_interrupted(records: Records) -> bool:
    return any(map(crash.is_interrupted, records.values()))


def _proven_fault(
    records: Records, absences: Absences, waits: Mapping[int, Wait], job: Job
) -> Finding | None:
    interrupted = _is_interrupted(records)
    conflict = divergence.find_conflict(records)
    retry = None if conflict is None else mismatch.retried(records, conflict)
    if retry is not None:
        return retry
    if conflict is not None:
        # A barrier in a `finally` block or an exit handler is part of the crash.
        points = conflict.points
        unwinding = [rank for rank in points if _is_unwinding(records[rank], points[rank])]
        if not unwinding:
            return mismatch.explain(records, conflict)
        if not interrupted:
            return crash.explain(records, unwinding, waits)

    objection = any(record.objection for record in records.values())
    if objection or all(record.has_left for record in records.values()):
        swap = divergence.find_swap(records)
        if swap:
            return mismatch.swap(records, swap)

    crashed = crash.find_crashed(records, waits, job)
    missed = _missed_after_leaving(records, waits)
    if missed is not None and all(crash.is_aborted(records[rank]) for rank in crashed):
        return missed
    if crashed and not objection:
        return crash.explain(records, crashed, waits)
    if interrupted:
        return None
    lost = crash.find_lost(records, absences, waits)
    if lost:
        return crash.explain_lost(records, lost, waits, job)
    deadlock = divergence.find_deadlock(records, waits)
    if deadlock is not None:
        return mismatch.retried(records, deadlock) or mismatch.explain(records, deadlock)
    return mismatch.objected(records, waits) if objection else None


def _is_unwinding(record: Record, entry: Entry) -> bool:
    """Return whether the rank made this collective while it handled its failure.

    False in an ``except`` block that earlier steps ran too: that one is normal control flow.
    """
    is_usual = any(e.site == entry.site and e.step < entry.step for e in record.entries)
    return entry.unwinding and record.failure is not None and not is_usual


def _missed_after_leaving(records: Records, waits: Mapping[int, Wait]) -> Finding | None:
    if any(record.unordered for record in records.values()):
        return None
    done = {r for r in records if getattr(records[r].ending, 'how', '') in (CLOSED, FINISHED)}
    needing, gone = {}, set()
    for rank, wait in waits.items():
        lacking = {p for p in wait.missing & done if _never_joins(records[p], wait, records[rank])}
        if lacking:
            needing[rank] = wait
            gone |= lacking
    if not gone:
        return None
    failed = [rank for rank in gone if records[rank].failure is not None]
    return (
        crash.explain(records, failed, waits) if failed else mismatch.left(records, gone, needing)
    )


def _never_joins(peer: Record, wait: Wait, waiter: Record) -> bool:
    """Return whether ``peer`` will never join the call that ``waiter`` waits in.

    After ``close()`` a rank may still make collectives, unrecorded. It runs no more steps.
    """
    if wait.entry.call.operation == MESSAGE:
        return True
    if not (wait.binding or waiter.has_left):
        return False
    if waiter.ending is not None and not crash.has_follow_on_error(waiter):
        return False
    has_ended = peer.seen.death is not None or getattr(peer.ending, 'how', '') == FINISHED
    return has_ended or wait.entry.phase.in_step


def _transport_failure(records: Records, rank: int, waits: Mapping[int, Wait]) -> Finding:
    record = records[rank]
    site = record.failure.site if record.failure else record.seen.stack
    fix = 'no rank had failed before, so check the network, and rerun with NCCL_DEBUG=INFO.'
    what = 'the connection between the ranks broke'
    if crash.nccl_failure(record):
        site = waits[rank].entry.site if rank in waits else site
        fix = (
            f"read the watchdog's reason in the output of rank {rank}. Unless that is a CUDA "
            'error, check the network, and rerun with NCCL_DEBUG=INFO.'
        )
        if not record.seen.nccl_error:
            what = f'rank {rank} was aborted during a collective'
            fix = (
                f'read the last lines of the output of rank {rank}, which have the reason. A guess '
                "is NCCL's watchdog, but any C++ thread can abort a process. If it was the "
                'watchdog, and no CUDA error, check the network, and rerun with NCCL_DEBUG=INFO.'
            )
    lines = [f'got {crash.follow_on_error(record)}', *places.describe_site(site)]
    return Finding(
        'transport',
        (),
        record.step,
        f'{what} {places.describe_now(record)}',
        [places.sides({rank: lines})],
        fix,
        provisional=True,
    )
