"""Lays the ranks' last collectives side by side, and finds the row in which they part."""

from __future__ import annotations

from typing import Hashable, NamedTuple

from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.waits import find_waits
from mmddp_guard.records.schema import MESSAGE, Entry, Records, State

_BEFORE, _AFTER = 6, 3


class Alignment(NamedTuple):
    """``columns`` are groups of ranks that did the same, and each row has a cell for each."""

    columns: list[list[int]]
    rows: list[list[Entry | None]]
    marked: int | None


def align(records: Records, verdict_text: str, step: int) -> Alignment:
    """Without a verdict nothing is marked, as the journals were written at different moments."""
    paired: dict[tuple[str, int], dict[int, Entry]] = {}
    for rank, record in records.items():
        for entry in record.entries:
            if entry.state is not State.VOID and entry.lane.startswith('group'):
                paired.setdefault((entry.lane, entry.number), {})[rank] = entry
    keys = sorted(paired, key=lambda key: (min(_moment(e) for e in paired[key].values()), key))
    rows = [paired[key] for key in keys]
    marked = _first_difference(records, rows, verdict_text, step) if verdict_text else None
    end = len(rows) if marked is None else marked + 1 + _AFTER
    start = max(min(end, len(rows)) - 1 - _BEFORE - _AFTER, 0)
    rows = rows[start:end]
    waits = {
        r: w.entry for r, w in find_waits(records).items() if w.entry.call.operation == MESSAGE
    }
    rows += [waits] * bool(waits and verdict_text)
    columns = places.grouped(records, lambda own: tuple(_look(row.get(own.rank)) for row in rows))
    cells = [[row.get(ranks[0]) for ranks in columns] for row in rows]
    return Alignment(columns, cells, None if marked is None else marked - start)


def _moment(entry: Entry) -> tuple[int, int]:
    return entry.step, entry.phase


def _look(entry: Entry | None) -> Hashable:
    return entry and (entry.call.signature, tuple(places.own_frames(entry.site)[:1]))


def _first_difference(
    records: Records, rows: list[dict[int, Entry]], text: str, step: int
) -> int | None:
    """Correct branches differ too, so a line that the verdict names comes first."""
    differing = []
    for index, row in enumerate(rows):
        rank, entry = min(row.items())
        # A rank's journal may simply not reach back this far.
        behind = [
            other
            for other in records[rank].lanes[entry.lane].members
            if other in records and _calls(records, other, entry.lane) <= entry.number
        ]
        is_recent = max(own.step for own in row.values()) >= step
        if is_recent and (behind or len(set(map(_look, row.values()))) > 1):
            frames = (places.own_frames(own.site)[:1] for own in row.values())
            is_named = any(f'at {f.path}:{f.line} ' in text for own in frames for f in own)
            differing.append((not is_named, index))
    return min(differing)[1] if differing else None


def _calls(records: Records, rank: int, lane: str) -> int:
    lanes = records[rank].lanes
    return lanes[lane].calls if lane in lanes else 0
