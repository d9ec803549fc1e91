"""What the journals tell of a run that has no verdict, such as one killed from outside."""

from __future__ import annotations

from typing import Mapping

from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.codec import Journal
from mmddp_guard.diagnosis.judge import judge
from mmddp_guard.diagnosis.records import CLOSED, FINISHED, Finding, Records
from mmddp_guard.diagnosis.waits import SETTLED_AFTER
from mmddp_guard.diagnosis.wording import counted

_ALIVE_WITHIN = 6  # a monitor rewrites its journal every two seconds


def is_fresh(journal: Journal, now: float) -> bool:
    return now - journal.written_at < _ALIVE_WITHIN


def derive(journals: Mapping[int, Journal]) -> Finding | None:
    """The verdict that the job was heading for, if its ranks had come to rest."""
    job = next(iter(journals.values())).job
    records = {rank: journal.record for rank, journal in journals.items()}
    judgement = judge(records, {}, job)
    if judgement.verdict is not None:
        return judgement.verdict
    delay = judgement.delay
    if delay is None or delay.waited < SETTLED_AFTER or has_finished(records):
        return None
    # The files were written at different moments. A rank on the move may have arrived since.
    at_rest = all(
        records[rank].seen.quiet >= SETTLED_AFTER
        for rank in delay.finding.culprits
        if rank in records
    )
    if not at_rest or (delay.finding.kind == 'stall' and not delay.finding.culprits):
        return None
    fix = 'the rank was at work. If it was meant to be, let the job run for longer.'
    return delay.finding._replace(fix=delay.finding.fix or fix)


def has_finished(records: Records) -> bool:
    return all(getattr(r.ending, 'how', '') in (CLOSED, FINISHED) for r in records.values())


def outcome(records: Records, is_running: bool) -> str:
    """How a run without a fault stands."""
    last = max(records.values(), key=lambda record: record.step)
    if has_finished(records):
        return f'ended normally after {counted(last.steps_run, "step")}'
    if is_running:
        return f'was running a moment ago, {places.describe_now(last)}'
    return f'was ended from outside {places.describe_now(last)}, and its journals show no fault'
