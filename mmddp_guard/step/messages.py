"""The messages between ranks. Those of every step are packed by hand, and the others by ``codec``.

It reads their types, so these are written in a form that Python 3.7 can evaluate.
"""

from __future__ import annotations

import json
import struct
from typing import Dict, Mapping, NamedTuple, Optional, Sequence, Tuple

from mmddp_guard.records.schema import Site

_LOSSES_HEADER = struct.Struct('!Q?I')  # place, lacks_graph, size of the keys


class Losses(NamedTuple):
    """One rank's logged values. ``place`` tells which calls on two ranks belong together.

    ``batch`` is a digest of the images' paths, if those are known.
    """

    place: int
    lacks_graph: bool
    keys: tuple[str, ...]
    values: tuple[float, ...]
    batch: bytes = b''

    def encode(self, previous_keys: Sequence[str]) -> bytes:
        """Keys travel only when they differ from those in the sender's previous message."""
        keys = b'' if self.keys == previous_keys else json.dumps(self.keys).encode()
        header = _LOSSES_HEADER.pack(self.place, self.lacks_graph, len(keys))
        return header + keys + struct.pack(f'!{len(self.values)}d', *self.values) + self.batch

    @classmethod
    def decode(cls, data: bytes, previous_keys: tuple[str, ...]) -> Losses:
        place, lacks_graph, keys_size = _LOSSES_HEADER.unpack_from(data)
        end = _LOSSES_HEADER.size + keys_size
        keys = tuple(json.loads(data[_LOSSES_HEADER.size : end])) if keys_size else previous_keys
        values = struct.unpack_from(f'!{len(keys)}d', data, end)
        return cls(place, lacks_graph, keys, values, data[end + 8 * len(keys) :])


def columns_by_key(losses: Mapping[int, Losses]) -> dict[str, list[float]]:
    """Each key's values, in the order of the ranks that have it."""
    columns: dict[str, list[float]] = {}
    for rank in sorted(losses):
        for key, value in zip(losses[rank].keys, losses[rank].values):
            columns.setdefault(key, []).append(value)
    return columns


def mean_over_ranks(losses: Mapping[int, Losses]) -> dict[str, float]:
    """Each key's mean over the ranks that have it. Equal, bit for bit, on every rank."""
    rows = [losses[rank] for rank in sorted(losses)]
    if rows and all(row.keys == rows[0].keys for row in rows):
        sums, count = map(sum, zip(*[row.values for row in rows])), len(rows)
        return dict(zip(rows[0].keys, [total / count for total in sums]))
    return {key: sum(column) / len(column) for key, column in columns_by_key(losses).items()}


class Vote(NamedTuple):
    """What one rank's backward did. Parameters are given by index.

    Attributes:
        idle: got no gradient since the forward that asked for this reduction.
        unreached: got none since the last reduction, accumulation included.
        behind_sync_layers: lie behind a synchronised layer that fed only other ranks' losses.
        sync_layers: the number of such layers.
        hold: this model's buckets must wait for the end of backward from now on.
        would_hang: DDP's reduction would not have ended by itself on this rank.
    """

    idle: frozenset[int] = frozenset()
    unreached: frozenset[int] = frozenset()
    behind_sync_layers: frozenset[int] = frozenset()
    sync_layers: int = 0
    hold: bool = False
    would_hang: bool = False

    def encode(self) -> bytes:
        if not any(self):
            return b''
        sets = (self.idle, self.unreached, self.behind_sync_layers)
        return json.dumps([*map(_bitmap, sets), *self[3:]]).encode()

    @classmethod
    def decode(cls, data: bytes) -> Vote:
        if not data:
            return cls()
        idle, unreached, behind_sync_layers, *rest = json.loads(data)
        return cls(_indices(idle), _indices(unreached), _indices(behind_sync_layers), *rest)


def _bitmap(indices: frozenset[int]) -> str:
    return format(sum(1 << index for index in indices), 'x')


def _indices(bitmap: str) -> frozenset[int]:
    bits = reversed(format(int(bitmap, 16), 'b'))
    return frozenset(index for index, bit in enumerate(bits) if bit == '1')


class UnusedLayers(NamedTuple):
    """The synchronised layers that a rank's loss does not reach, by their collectives' numbers."""

    collectives_so_far: int
    numbers: Tuple[int, ...]


class CallSites(NamedTuple):
    by_digest: Dict[int, Site]


class LateCollectives(NamedTuple):
    """A ``CollectiveDigest`` of the calls between backward and the update, with their sites."""

    calls: int
    digest: int
    windows: Tuple[int, ...]
    sites: Tuple[Site, ...]


class FiniteWeights(NamedTuple):
    check: int
    are_finite: bool


class Fingerprint(NamedTuple):
    """``may_differ``: this rank's weights are averaged in some way of the program's own."""

    checksum: Optional[int]
    may_differ: bool


class StepCounts(NamedTuple):
    steps: int
    steps_run: int
