"""Compares the ranks' collectives from a few bytes, in the step and before the optimizer."""

from __future__ import annotations

import collections
import itertools
import re
import struct
from typing import Hashable, Iterator, Mapping, NamedTuple, Sequence

from mmddp_guard.diagnosis.places import own_frames
from mmddp_guard.records.schema import Frame, Site

_HEADER = struct.Struct('!HQQI')  # the size of the lane's name, calls, digest, number of sites
_TARGET = re.compile(r'([\w.]+(?:\[.*?\])?)\s*=(?!=)')
_ZERO = r'0(\.0*)?(?![\w.])'
_PLACEHOLDER = re.compile(
    r'(?<!non)(?<!non_)(zero|empty)|dummy|fake|unused|ignored|discard|placeholder|^_\s*='
    rf'|\*\s*{_ZERO}|(?<![\w.]){_ZERO}\s*\*|([Tt]ensor\(\[?|full\w*\(.*, ){_ZERO}'
)
_MAX_DEPTH = 4


class CollectiveDigest(NamedTuple):
    """Summarises one rank's collectives in one group.

    Attributes:
        digest: of all calls' arguments, in order.
        windows: for each of the latest calls, a digest of its arguments and of the step or the gap
            it was made in. Only calls that share it can be swapped unnoticed.
        sites: for the same calls, a digest of the stack. Only their own rank has the ``legend``.
    """

    calls: int
    digest: int
    windows: tuple[int, ...] = ()
    sites: tuple[int, ...] = ()
    legend: Mapping[int, Site] = {}


Digests = Mapping[int, Mapping[str, CollectiveDigest]]  # by rank, then by lane


def encode(digests: Mapping[str, CollectiveDigest]) -> bytes:
    parts = []
    for lane, digest in sorted(digests.items()):
        name, size = lane.encode(), len(digest.sites)
        parts += [_HEADER.pack(len(name), digest.calls, digest.digest, size), name]
        parts.append(struct.pack(f'!{2 * size}I', *digest.windows, *digest.sites))
    return b''.join(parts)


def decode(data: bytes) -> dict[str, CollectiveDigest]:
    digests, at = {}, 0
    while at < len(data):
        name_size, calls, digest, size = _HEADER.unpack_from(data, at)
        at += _HEADER.size + name_size
        numbers = struct.unpack_from(f'!{2 * size}I', data, at)
        digests[data[at - name_size : at].decode()] = CollectiveDigest(
            calls, digest, numbers[:size], numbers[size:]
        )
        at += 8 * size
    return digests


def _by_lane(digests: Digests) -> Iterator[tuple[str, list[CollectiveDigest]]]:
    for lane in sorted({lane for by_lane in digests.values() for lane in by_lane}):
        yield lane, [digests[rank][lane] for rank in sorted(digests) if lane in digests[rank]]


def calls_differ(digests: Digests, whole_lane: str) -> bool:
    """Return whether the ranks made different collectives in any process group.

    Counts must match only in ``whole_lane``: elsewhere a rank may be an async call ahead.
    """
    for lane, of_ranks in _by_lane(digests):
        distinct = {(digest.calls, digest.digest) for digest in of_ranks}
        if len(distinct) > (1 if lane == whole_lane else len({calls for calls, _ in distinct})):
            return True
    return False


def differing_orders(digests: Digests) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Return pairs of two ranks' sites in one step that differ in two places, as a swap would."""
    pairs = []
    for _, of_ranks in _by_lane(digests):
        distinct = {(digest.calls, digest.sites): digest for digest in of_ranks}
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


def swapped(ours: Sequence[Site], theirs: Sequence[Site], or_suspected: bool = False) -> list[int]:
    """Return the positions, if any, at which two ranks made the same calls in another order.

    The sites are those of one step, with equal arguments, and the calls at equal positions were
    paired up. Two lines of one function in opposite orders are branches in a loop, and so at most
    *suspected*, by their names.
    """
    differing = [i for i, (a, b) in enumerate(zip(ours, theirs)) if a != b]
    if len(differing) < 2:
        return []
    # By source text, as the other order is usually written out on lines of its own.
    for depth in range(_MAX_DEPTH + 2):
        edges = [(_label(ours[i], depth), _label(theirs[i], depth), i) for i in differing]
        for positions in _cycles([edge for edge in edges if edge[0] != edge[1]]):
            if _is_fault(positions, ours, theirs, or_suspected):
                return sorted(positions)
    moved = (pair for pair in _shifts(ours, theirs) if _is_fault(pair, ours, theirs, or_suspected))
    return sorted(next(moved, ()))


def _shifts(ours: Sequence[Site], theirs: Sequence[Site]) -> Iterator[tuple[int, int]]:
    """Yield both positions of each line that the ranks ran once, at different places.

    That is one call less, and one more later.
    """
    counts = collections.Counter(ours), collections.Counter(theirs)
    place = {site: position for position, site in enumerate(theirs)}
    for position, site in enumerate(ours):
        if counts[0][site] == counts[1][site] == 1 and place[site] != position:
            yield position, place[site]


def _label(site: Site, depth: int) -> Hashable:
    if depth == 0:  # by the name that the result gets
        return next(filter(None, map(_target, own_frames(site)[:1])), site)
    if depth > _MAX_DEPTH:
        return site
    return tuple(frame.code for frame in site.frames[:depth])


def _cycles(edges: Sequence[tuple[Hashable, Hashable, int]]) -> Iterator[list[int]]:
    """Yield the cycles that share no edge, as the positions on their edges."""
    outgoing: dict[Hashable, collections.deque[tuple[Hashable, int]]] = {}
    for start, end, position in edges:
        outgoing.setdefault(start, collections.deque()).append((end, position))
    for start in outgoing:
        nodes: list[Hashable] = [start]
        positions: list[int] = []
        while nodes:
            if not outgoing.get(nodes[-1]):
                del nodes[-1], positions[-1:]
                continue
            end, position = outgoing[nodes[-1]].popleft()
            positions.append(position)
            if end in nodes:
                first = nodes.index(end)
                yield positions[first:]
                del nodes[first + 1 :], positions[first:]
            else:
                nodes.append(end)


def _is_fault(
    positions: Sequence[int], ours: Sequence[Site], theirs: Sequence[Site], or_suspected: bool
) -> bool:
    in_a_loop = {ours[i] for i in positions} == {theirs[i] for i in positions}
    for position in positions:
        branch = _branch_point(ours[position], theirs[position])
        if branch is None or any(_PLACEHOLDER.search(frame.code) for frame in branch):
            return False
        targets = [_target(frame) for frame in branch]
        if _same_function(*branch):
            # Branches are alternatives, unless they plainly compute different things.
            if targets[0] and targets[0] == targets[1]:
                return False
            calls = {frame.code.partition('=')[2].strip() for frame in branch}
            if in_a_loop and (not or_suspected or not all(targets) or len(calls) == 1):
                return False
        elif in_a_loop and max(ours.count(ours[position]), theirs.count(ours[position])) > 1:
            return False
    return True


def _branch_point(a: Site, b: Site) -> tuple[Frame, Frame] | None:
    """Return the two lines that show best where two stacks diverge."""
    only_in_a = [frame for frame in a.frames if frame not in b.frames]
    only_in_b = [frame for frame in b.frames if frame not in a.frames]
    if not (only_in_a and only_in_b):
        return None
    branches = ((x, y) for x in only_in_a for y in only_in_b if _same_function(x, y))
    return next(branches, (only_in_a[0], only_in_b[0]))


def _same_function(a: Frame, b: Frame) -> bool:
    return (a.path, a.function) == (b.path, b.function)


def _target(frame: Frame) -> str:
    match = _TARGET.match(frame.source)
    return match.group(1) if match else ''
