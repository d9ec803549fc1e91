"""Mistakes in how the ranks divide the data, each found only by proof."""

from __future__ import annotations

from typing import Hashable, Mapping, NamedTuple, Optional, Sequence, Tuple

from mmddp_guard.diagnosis import places
from mmddp_guard.wording import counted, indented, name_ranks

_STEPS = 3
# The chance that sampling with replacement looks like an overlap. A tiny epoch proves no more.
_CHANCE, _CHANCE_IF_TINY, _TINY = 1e-6, 1e-3, 128
SAME_ORDER = (
    'mmddp_guard: this epoch has the same order as the last one, although the sampler shuffles. '
    'Call sampler.set_epoch(epoch) before each epoch.'
)


class EpochStart(NamedTuple):
    """Holds what a rank knows as it begins an epoch in its step ``run``.

    Attributes:
        batches: -1 if that is not known.
        shard: of a sampler that shuffles: its length, its number of replicas, and its rank.
        seed: of that sampler's order, with the epoch added.
    """

    run: int
    batches: int
    shard: Optional[Tuple[int, int, int]] = None
    seed: int = 0


def unequal_lengths(ranks: Mapping[int, EpochStart]) -> str:
    lengths = {start.batches for start in ranks.values()}
    if len(lengths) < 2 or -1 in lengths:
        return ''
    lines = {rank: [f'has {start.batches} batches'] for rank, start in ranks.items()}
    return _text(
        "the ranks' loaders differ in length, so a loop over them will leave some ranks waiting.",
        places.sides(lines),
        'use a DistributedSampler, or end the epoch on every rank after '
        f'{counted(min(lengths), "step")}.',
    )


def unequal_seeds(ranks: Mapping[int, EpochStart]) -> str:
    """Return a warning if the ranks' samplers have different seeds.

    Ranks that take different parts of one data set must all shuffle it alike.
    """
    shards = [start.shard for start in ranks.values() if start.shard]
    is_one_split = len({shard[:2] for shard in shards}) == 1 and len(set(shards)) == len(ranks)
    if not is_one_split or len({start.seed for start in ranks.values()}) < 2:
        return ''
    return _text(
        "the ranks' shards of the data overlap, and other samples are left out of each epoch.",
        places.sides({r: [f'has seed + epoch = {start.seed}'] for r, start in ranks.items()}),
        'give the sampler the same seed, and the same set_epoch(), on every rank.',
    )


def _text(summary: str, evidence: Sequence[str], fix: str) -> str:
    return indented([f'mmddp_guard: {summary}', *evidence, f'Fix: {fix}'])


class Overlaps:
    """Finds ranks that read each other's samples.

    If samples repeat by design, a repeat falls on the same rank as often as on any other one. At a
    new epoch, nearly all are repeats at once. Ranks with overlapping shards show neither. Equal
    samples in one step or two may be views or captions of one image, so those count for nothing.

    Attributes:
        is_over: nothing more can be learnt.
    """

    def __init__(self) -> None:
        self.is_over = False
        self._first: dict[int, tuple[int, int]] = {}  # by sample, its rank and its step
        self._step = self._seen = self._shared = self._fresh = self._seen_before = 0

    def add_step(self, samples: Mapping[int, Sequence[int]]) -> str:
        if self.is_over:
            return ''
        self._step += 1
        for rank, sample in ((reader, key) for reader in samples for key in samples[reader]):
            self._seen += 1
            is_fresh = sample not in self._first
            owner, step = self._first.setdefault(sample, (rank, self._step))
            if is_fresh and self._shared:
                self._fresh += 1
            if step < self._step and owner == rank:
                self.is_over = True
            if step < self._step - 1:
                self._seen_before = self._seen_before or self._seen
                self._shared += 1
        size = len(samples)
        chance = _CHANCE_IF_TINY if self._seen <= _TINY * size else _CHANCE
        if self.is_over or (1 - 1 / size) ** self._shared >= chance:
            return ''
        self.is_over = True
        if 2 * self._fresh < self._shared or self._seen < 1.3 * self._seen_before:
            return ''
        return _text(
            f"the ranks' shards of the data overlap: {self._shared} of the first {self._seen} "
            f'samples of {name_ranks(samples)} were read by another of them before.',
            [],
            'use a DistributedSampler with the same seed on every rank, list the files in the same '
            'order (sorted), and shard an iterable data set by rank.',
        )


class DuplicateBatches:
    """Finds ranks that load the same batches. A constant batch hash proves nothing."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[Hashable, ...]] = {}
        self._has_warned = False

    def warning(self, hashes: Mapping[int, Hashable]) -> str:
        """Return a warning, once, if ranks keep loading the same batches.

        ``hashes`` may be empty for a step in which all differ.
        """
        if self._has_warned or len(hashes) < 2:
            self._recent = {}
            return ''
        self._recent = {r: (*self._recent.get(r, ()), new)[-_STEPS:] for r, new in hashes.items()}
        equal = places.grouped(self._recent, lambda latest: latest)[-1]
        if len(equal) < 2 or len(set(self._recent[equal[0]])) < _STEPS:
            return ''
        self._has_warned = True
        return (
            f'mmddp_guard: {name_ranks(equal)} got the same samples {_STEPS} steps in a row, so '
            'they only repeat each other. Use a distributed sampler, and shard an iterable data '
            'set by rank.'
        )
