"""Who waits for whom, and which of those waits can never end."""

from __future__ import annotations

import math
from typing import Iterable, Iterator, Mapping, NamedTuple

from mmddp_guard.records.schema import (
    ABORTS,
    EXTENDED,
    MESSAGE,
    Call,
    Entry,
    Finding,
    Job,
    Lane,
    Record,
    Records,
    State,
)

# The ranks are read one after another, and a broadcast may end before all have joined it.
SETTLED_AFTER = 0.4
# A launch returns at once, unless NCCL has to connect first. That waits for all members.
_LAUNCH_BLOCKS_AFTER = 5.0
_MAX_MARGIN = 30.0  # an emergency checkpoint gets 20 s


class Wait(NamedTuple):
    """Describes a rank's wait.

    If nobody is ``missing``, all have arrived and it still has not ended.

    Attributes:
        entry: the collective, or a placeholder for one of the guard's messages.
        binding: the rank can do nothing more until the missing ranks arrive.
    """

    rank: int
    entry: Entry
    missing: frozenset[int]
    binding: bool


class Delay(NamedTuple):
    """Describes a wait that has not ended yet.

    Attributes:
        finding: worded for what is known now.
        fatal: it has lasted long enough, and is of the kind, to stop the job.
        near_timeout: it is about to reach torch's own timeout.
    """

    finding: Finding
    waited: float
    fatal: bool
    near_timeout: bool = False


def is_open(entry: Entry, record: Record) -> bool:
    """Return whether the rank, or its GPU, may be blocked by this collective."""
    if entry.background or len(record.lanes[entry.lane].members) < 2:
        return False
    if entry.state is State.QUEUED:
        if record.ending is not None and record.failure is None:
            return False
        return record.seen.device_pending is None or record.seen.device_pending >= 0
    if entry.state is State.FAILED:  # where a rank was when torch gave up
        return record.has_left and entry is record.entries[-1]
    return entry.state in (State.CALLING, State.WAITING)


def may_be_waiting(record: Record) -> bool:
    return record.awaiting is not None or any(is_open(e, record) for e in record.entries)


def find_waits(records: Records) -> dict[int, Wait]:
    """Return each waiting rank's first wait that lacks a rank, or else its latest wait."""
    arrivals = _Arrivals(records)
    waits = {}
    for rank, record in records.items():
        for wait in _waits_of(record, arrivals):
            waits[rank] = wait
            if wait.missing:
                break
    return waits


def _waits_of(record: Record, arrivals: _Arrivals) -> Iterator[Wait]:
    seen = record.seen
    settled = seen.waited >= SETTLED_AFTER and not seen.stopped and arrivals.are_final
    for entry in record.entries:
        if is_open(entry, record):
            binding = settled and entry.lane not in arrivals.loose
            if entry.state is State.CALLING:
                binding = binding and seen.waited >= _LAUNCH_BLOCKS_AFTER
            missing = arrivals.missing(entry, record) - {record.rank}
            yield Wait(record.rank, entry, missing, binding)
    awaiting = record.awaiting
    if awaiting is not None:
        call = Call(MESSAGE, operator=awaiting.goal)
        number = min((number for _, number in awaiting.needs), default=0)
        entry = Entry(awaiting.lane, number, call, awaiting.site, record.step, record.phase)
        missing = frozenset(
            peer for peer, number in awaiting.needs if arrivals.made(peer, awaiting.lane) <= number
        )
        yield Wait(record.rank, entry._replace(state=State.WAITING), missing, settled)


class _Arrivals:
    def __init__(self, records: Records) -> None:
        self.are_final = not any(r.unordered or r.recovering for r in records.values())
        self.loose = loose_lanes(records)
        self._made = {rank: _calls_made(record) for rank, record in records.items()}
        self._missing: dict[tuple[str, int], frozenset[int]] = {}

    def made(self, rank: int, lane: str) -> int:
        return self._made.get(rank, {}).get(lane, 0)

    def missing(self, entry: Entry, record: Record) -> frozenset[int]:
        key = (entry.lane, entry.number)
        if key not in self._missing:
            members = record.lanes[entry.lane].members
            late = (rank for rank in members if self.made(rank, entry.lane) <= entry.number)
            self._missing[key] = frozenset(late)
        return self._missing[key]


def _calls_made(record: Record) -> dict[str, int]:
    made = {name: lane.calls for name, lane in record.lanes.items()}
    for entry in record.entries:
        if entry.state is State.FILLING:
            made[entry.lane] = min(made[entry.lane], entry.number)
    return made


def loose_lanes(records: Records) -> set[str]:
    return {name for r in records.values() for name, lane in r.lanes.items() if lane.loose}


def deadlocked(waits: Mapping[int, Wait]) -> set[int]:
    """Return the ranks that wait for each other in a cycle, or for a rank that does."""
    stuck = {rank for rank, wait in waits.items() if wait.binding}
    while True:
        free = {rank for rank in stuck if waits[rank].missing.isdisjoint(stuck)}
        if not free:
            return stuck
        stuck -= free


def awaited_by(waiters: Iterable[int], waits: Mapping[int, Wait]) -> set[int]:
    """Return the ranks at the ends of the chains of waiting that start from these."""
    reached: set[int] = set()
    frontier = set(waiters)
    while frontier:
        reached |= frontier
        distinct = {waits[rank].missing for rank in frontier if rank in waits}
        frontier = set().union(*distinct) - reached
    return {rank for rank in reached if rank not in waits or not waits[rank].missing}


def verdict_deadline(lane: Lane | None) -> float:
    """Return the seconds of waiting after which a verdict is due.

    That is just before torch aborts the waiting rank, which would leave it no time to save.
    """
    if lane is None or lane.timeout is None or lane.on_timeout != ABORTS:
        return math.inf
    return lane.timeout - min(lane.timeout / 4, max(lane.timeout / 20, 3), _MAX_MARGIN)


def replaced_timeout(records: Records, job: Job) -> float:
    """Return the seconds after which torch's default timeout would have ended a wait.

    Past it, a rank must show work.
    """
    lanes = (lane for record in records.values() for lane in record.lanes.values())
    defaults = [lane.timeout or 0 for lane in lanes if lane.on_timeout == EXTENDED]
    return max(job.stall_timeout, *defaults) if defaults else math.inf


def blocked_seconds(record: Record) -> float:
    """Return the seconds without progress.

    The rank may be busy-waiting, so CPU use proves nothing.
    """
    seen = record.seen
    return min(seen.waited, max(seen.in_call, seen.device_stuck))


def waits_for_its_gpu(record: Record, seconds: float) -> bool:
    seen = record.seen
    in_synchronize = seen.in_call if seen.stack.via == 'synchronize' else 0.0
    return min(seen.waited, max(in_synchronize, seen.device_stuck)) >= seconds
