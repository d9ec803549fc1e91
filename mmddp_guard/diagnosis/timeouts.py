"""When a wait must end because of a process group's timeout, whether or not a rank is stuck."""

from __future__ import annotations

import math

from mmddp_guard.diagnosis.records import ABORTS, EXTENDED, Job, Lane, Record, Records

_LONGEST_MARGIN = 30.0  # an emergency checkpoint gets 20 s


def verdict_deadline(lane: Lane | None) -> float:
    """Just before torch aborts the waiting rank, which would leave it no time to save."""
    if lane is None or lane.timeout is None or lane.on_timeout != ABORTS:
        return math.inf
    return lane.timeout - min(lane.timeout / 4, max(lane.timeout / 20, 3), _LONGEST_MARGIN)


def replaced_timeout(records: Records, job: Job) -> float:
    """Where torch's default timeout would have ended a wait. Past it, a rank must show work."""
    lanes = (lane for record in records.values() for lane in record.lanes.values())
    defaults = [lane.timeout or 0 for lane in lanes if lane.on_timeout == EXTENDED]
    return max(job.stall_timeout, *defaults) if defaults else math.inf


def blocked_seconds(record: Record) -> float:
    """For how long it has got nowhere, although it may use a whole core."""
    seen = record.seen
    return min(seen.waited, max(seen.in_call, seen.device_stuck))


def waits_for_its_gpu(record: Record, seconds: float) -> bool:
    seen = record.seen
    in_synchronize = seen.in_call * (seen.stack.via == 'synchronize')
    return min(seen.waited, max(in_synchronize, seen.device_stuck)) >= seconds
