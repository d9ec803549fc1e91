"""Finds proof that the ranks disagree, and the first collective at which they do."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Iterable, Mapping, NamedTuple

from mmddp_guard.diagnosis.digests import swapped
from mmddp_guard.diagnosis.waits import Wait, deadlocked, loose_lanes
from mmddp_guard.records.schema import MESSAGE, Call, Entry, Record, Records, State


class Divergence(NamedTuple):
    """Holds what each rank did where all should have done the same.

    Attributes:
        points: by rank. Ranks that have not come this far are left out.
        members: all ranks that take part.
    """

    lane: str
    points: dict[int, Entry]
    members: tuple[int, ...]


def in_lane(record: Record, lane: str) -> list[Entry]:
    return [e for e in record.entries if e.lane == lane and e.state is not State.VOID]


def _paired(records: Records) -> dict[tuple[str, int], dict[int, Entry]]:
    if any(record.unordered for record in records.values()):
        return {}
    loose = loose_lanes(records)
    paired: dict[tuple[str, int], dict[int, Entry]] = {}
    for rank, record in records.items():
        for entry in record.entries:
            if entry.state is not State.VOID and entry.lane not in loose:
                paired.setdefault((entry.lane, entry.number), {})[rank] = entry
    return paired


def _divergence(records: Records, lane: str, points: dict[int, Entry]) -> Divergence:
    holder = next(rank for rank, entry in points.items() if entry.lane == lane)
    members = records[holder].lanes[lane].members if lane in records[holder].lanes else ()
    return Divergence(lane, points, tuple(sorted({*members, *points}.intersection(records))))


def find_conflict(records: Records) -> Divergence | None:
    """Return the first calls that paired up and are incompatible."""
    paired = _paired(records)
    conflicts = [
        (min((e.step, e.phase) for e in points.values()), number, lane, points)
        for (lane, number), points in paired.items()
        if not _are_compatible(entry.call for entry in points.values())
    ]
    if not conflicts:
        return None
    _, number, lane, points = min(conflicts, key=lambda conflict: conflict[:3])
    if any(entry.unwinding for entry in points.values()):
        return _divergence(records, lane, points)
    # Calls from different steps may have paired up before, and matched by chance.
    for earlier in range(number - 1, -1, -1):
        moments = {entry.moment for entry in paired.get((lane, earlier), {}).values()}
        if len(moments) == 1 and min(moments) < min(entry.moment for entry in points.values()):
            break
        if len(moments) > 1:
            points = paired[lane, earlier]
        elif not moments:
            break
    return _divergence(records, lane, points)


def _are_compatible(calls: Iterable[Call]) -> bool:
    distinct = set(calls)
    ends = {call.operation: call for call in distinct}
    if ends.keys() == {'send', 'recv'}:  # gloo lets a message arrive in a larger tensor
        sent, capacity = (functools.reduce(operator.mul, ends[e].size, 1) for e in ('send', 'recv'))
        return ends['send'].dtype == ends['recv'].dtype and sent <= capacity
    return len({call.signature for call in distinct}) == 1


def find_swap(records: Records) -> list[Divergence]:
    """Return the positions of compatible calls that came in another order. Needs whole steps."""
    rows = [
        (lane, points)
        for (lane, _), points in sorted(_paired(records).items(), key=lambda item: item[0])
        if len({entry.site for entry in points.values()}) > 1
        and next(iter(points.values())).call.operation not in ('send', 'recv')
    ]

    windows = {}
    for lane, points in rows:
        first = min(points)
        windows[lane, points[first].moment, points[first].call.signature] = first
    for (lane, moment, signature), first in windows.items():
        numbers = {
            entry.number
            for entry in in_lane(records[first], lane)
            if (entry.moment, entry.call.signature) == (moment, signature)
        }
        columns = {
            rank: [entry for entry in in_lane(record, lane) if entry.number in numbers]
            for rank, record in records.items()
        }
        whole = {rank: column for rank, column in columns.items() if len(column) == len(numbers)}
        orders = dict.fromkeys(tuple(entry.site for entry in column) for column in whole.values())
        for ours, theirs in itertools.combinations(list(orders)[:16], 2):
            positions = swapped(ours, theirs)
            if positions:
                return [
                    _divergence(records, lane, {rank: whole[rank][i] for rank in whole})
                    for i in positions
                ]
    return []


def find_deadlock(records: Records, waits: Mapping[int, Wait]) -> Divergence | None:
    stuck = deadlocked(waits)
    if not stuck:
        return None
    # Those that nobody waits for are only blocked by the cycle, not part of it.
    awaited = set().union(*{waits[rank].missing for rank in stuck})
    return at_waits(records, {rank: waits[rank] for rank in stuck & awaited}, waits)


def at_waits(records: Records, cycle: Mapping[int, Wait], waits: Mapping[int, Wait]) -> Divergence:
    """Return the point at which these ranks wait, with all others that wait in the same places."""
    entries = [wait.entry for wait in cycle.values()]
    collectives = [entry for entry in entries if entry.call.operation != MESSAGE]
    first = min(collectives or entries, key=lambda entry: (entry.step, entry.phase))
    places = {(wait.entry.lane, wait.entry.number) for wait in cycle.values()}
    lane = next(records[r].lanes.get(first.lane) for r, w in cycle.items() if w.entry is first)
    members = set(records if lane is None else lane.members)
    concerned = members if len(members.intersection(cycle)) > 1 else {*cycle, *members}
    points = {
        rank: wait.entry
        for rank, wait in waits.items()
        if rank in concerned and (wait.entry.lane, wait.entry.number) in places
    }
    return _divergence(records, first.lane, points)
