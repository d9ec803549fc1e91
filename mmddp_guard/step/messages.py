"""The messages between ranks. Those of every step are packed by hand, and the others by ``codec``.

It reads their types, so these are written in a form that Python 3.7 can evaluate.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from typing import Dict, NamedTuple, Sequence, Tuple

from mmddp_guard.bitmask import Mask, lowest, mask_of, numbers_in, size_of
from mmddp_guard.records.schema import Site

_LOSSES_HEADER = struct.Struct('!Q?I')  # place, lacks_graph, size of the keys


class Losses(NamedTuple):
    """The logged values of the ``ranks`` that differ in nothing but their finite values.

    Attributes:
        place: Tells which calls on two ranks belong together.
        sums: For each key, over these ranks.
        nonfinite: For each key its value, or 0 where that is finite. Empty if all are.
    """

    ranks: Mask
    place: int
    lacks_graph: bool
    keys: tuple[str, ...]
    sums: tuple[float, ...]
    nonfinite: tuple[float, ...] = ()

    def encode(self) -> bytes:
        """Return all but the ranks and the sums, which is equal on the ranks of a healthy step."""
        keys = _encoded_keys(self.keys)
        data = _LOSSES_HEADER.pack(self.place, self.lacks_graph, len(keys)) + keys
        if all(map(math.isfinite, self.sums)):
            return data
        return (
            data
            + json.dumps([0 if math.isfinite(value) else value for value in self.sums]).encode()
        )

    @classmethod
    def decode(cls, ranks: Mask, data: bytes, sums: tuple[float, ...]) -> Losses:
        place, lacks_graph, keys_size = _LOSSES_HEADER.unpack_from(data)
        end = _LOSSES_HEADER.size + keys_size
        nonfinite = tuple(json.loads(data[end:])) if len(data) > end else ()
        keys = _decoded_keys(data[_LOSSES_HEADER.size : end])
        return cls(ranks, place, lacks_graph, keys, sums, nonfinite)


@functools.lru_cache(maxsize=8)
def _encoded_keys(keys: tuple[str, ...]) -> bytes:
    return json.dumps(keys).encode()


@functools.lru_cache(maxsize=8)
def _decoded_keys(data: bytes) -> tuple[str, ...]:
    return tuple(json.loads(data))


def reduce_over_ranks(losses: Sequence[Losses], average: bool = True) -> dict[str, float]:
    """Return each key's mean or sum over the ranks that have it, with equal bits on every rank."""
    sums: dict[str, float] = {}
    counts: dict[str, int] = {}
    for group in sorted(losses, key=lambda group: lowest(group.ranks)):
        size = size_of(group.ranks)
        for key, value in zip(group.keys, group.sums):
            sums[key], counts[key] = sums.get(key, 0) + value, counts.get(key, 0) + size
    return {key: total / counts[key] for key, total in sums.items()} if average else sums


class Vote(NamedTuple):
    """What one rank's backward did. Parameters are given by index.

    Attributes:
        idle: got no gradient since the forward that asked for this reduction.
        unreached: got none since the last reduction, accumulation included.
        behind_sync_layers: lie behind a synchronised layer that fed only other ranks' losses.
        sync_layers: the number of such layers.
        hold: this model's buckets must wait for the end of backward from now on.
        would_hang: DDP's reduction would not have ended by itself on this rank.
        parts: of a model with a DDP for each submodule, those that have gradients to reduce.
    """

    idle: frozenset[int] = frozenset()
    unreached: frozenset[int] = frozenset()
    behind_sync_layers: frozenset[int] = frozenset()
    sync_layers: int = 0
    hold: bool = False
    would_hang: bool = False
    parts: frozenset[int] = frozenset()

    def encode(self) -> bytes:
        if not any(self):
            return b''
        sets = (self.idle, self.unreached, self.behind_sync_layers, self.parts)
        return json.dumps([*map(_bitmap, sets), *self[3:6]]).encode()

    @classmethod
    def decode(cls, data: bytes) -> Vote:
        if not data:
            return cls()
        *bitmaps, sync_layers, hold, would_hang = json.loads(data)
        idle, unreached, behind_sync_layers, parts = map(_indices, bitmaps)
        return cls(idle, unreached, behind_sync_layers, sync_layers, hold, would_hang, parts)


def _bitmap(indices: frozenset[int]) -> str:
    return format(mask_of(indices), 'x')


def _indices(bitmap: str) -> frozenset[int]:
    return frozenset(numbers_in(int(bitmap, 16)))


class UnusedLayers(NamedTuple):
    """The synchronised layers that a rank's loss does not reach, by their collectives' numbers."""

    collectives_so_far: int
    numbers: Tuple[int, ...]


class CallSites(NamedTuple):
    by_digest: Dict[int, Site]


class LateCollectives(NamedTuple):
    """A ``CollectiveDigest`` of the calls between backward and the update, with their sites."""

    digest: int
    windows: Tuple[int, ...]
    sites: Tuple[Site, ...]


class StepCounts(NamedTuple):
    steps: int
    steps_run: int
