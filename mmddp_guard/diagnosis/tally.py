"""Compares the ranks' collectives from a few bytes, in the step and before the optimizer."""

from __future__ import annotations

import itertools
import struct
from typing import Iterator, Mapping, NamedTuple, Sequence

from mmddp_guard.diagnosis.records import Site
from mmddp_guard.diagnosis.swaps import swapped

_HEAD = struct.Struct('!HQQI')  # the size of the lane's name, calls, digest, number of sites


class Tally(NamedTuple):
    """One rank's collectives in one group.

    Attributes:
        digest: of all calls' arguments, in order.
        windows: for each of the latest calls, a digest of its arguments and of the step or the gap
            it was made in. Only calls that share it can trade places unnoticed.
        sites: for the same calls, a digest of the stack. Only their own rank has the ``legend``.
    """

    calls: int
    digest: int
    windows: tuple[int, ...] = ()
    sites: tuple[int, ...] = ()
    legend: Mapping[int, Site] = {}


Tallies = Mapping[int, Mapping[str, Tally]]  # by rank, then by lane


def encode(tallies: Mapping[str, Tally]) -> bytes:
    parts = []
    for lane, tally in sorted(tallies.items()):
        name, size = lane.encode(), len(tally.sites)
        parts += [_HEAD.pack(len(name), tally.calls, tally.digest, size), name]
        parts.append(struct.pack(f'!{2 * size}I', *tally.windows, *tally.sites))
    return b''.join(parts)


def decode(data: bytes) -> dict[str, Tally]:
    tallies, at = {}, 0
    while at < len(data):
        name_size, calls, digest, size = _HEAD.unpack_from(data, at)
        at += _HEAD.size + name_size
        numbers = struct.unpack_from(f'!{2 * size}I', data, at)
        tallies[data[at - name_size : at].decode()] = Tally(
            calls, digest, numbers[:size], numbers[size:]
        )
        at += 8 * size
    return tallies


def _columns(tallies: Tallies) -> Iterator[tuple[str, list[Tally]]]:
    for lane in sorted({lane for own in tallies.values() for lane in own}):
        yield lane, [tallies[rank][lane] for rank in sorted(tallies) if lane in tallies[rank]]


def calls_differ(tallies: Tallies, whole_lane: str) -> bool:
    """In ``whole_lane`` all have come equally far. Elsewhere a rank may be an async call ahead."""
    for lane, column in _columns(tallies):
        distinct = {(tally.calls, tally.digest) for tally in column}
        if len(distinct) > (1 if lane == whole_lane else len({calls for calls, _ in distinct})):
            return True
    return False


def differing_orders(tallies: Tallies) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Pairs of one step's sites on two ranks that differ in two places, as a swap would."""
    pairs = []
    for _, column in _columns(tallies):
        distinct = {(tally.calls, tally.sites): tally for tally in column}
        for a, b in itertools.combinations(list(distinct.values())[:16], 2):
            if (a.calls, len(a.sites)) != (b.calls, len(b.sites)):
                continue
            windows: dict[int, list[tuple[int, int]]] = {}
            for window, *sites in zip(a.windows, a.sites, b.sites):
                windows.setdefault(window, []).append((sites[0], sites[1]))
            for rows in windows.values():
                ours, theirs = zip(*rows)
                if sum(x != y for x, y in zip(ours, theirs)) > 1:
                    pairs.append((ours, theirs))
    return list(dict.fromkeys(pairs))


def is_swap(pair: Sequence[Sequence[int]], legend: Mapping[int, Site]) -> bool:
    ours, theirs = ([legend[digest] for digest in order] for order in pair)
    return bool(swapped(ours, theirs))
