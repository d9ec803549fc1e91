"""Mistakes in how the ranks divide the data, found from what their samplers and data sets are."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple, Optional, Sequence

from mmddp_guard.diagnosis import places
from mmddp_guard.wording import counted, indented, name_ranks

SAME_ORDER = (
    'mmddp_guard: this epoch has the same order as the last one, although the sampler shuffles. '
    'Call sampler.set_epoch(epoch) before each epoch.'
)


class Contents(NamedTuple):
    """Checksums of what a data set holds. They are equal on ranks that have built the same one.

    Attributes:
        settings: Of its classes, and of the numbers and strings among their attributes.
        tables: Of its lists, arrays and tensors, in their order.
        names: Of the set of file names in those, or 0 if they have none.
        indices, index_set: Of the indices of its ``Subset`` in their order, and as a set. Or 0.
        is_complete: These decide which sample an index gives, whichever rank asks.
        first: The file that comes first in its list.
    """

    length: int
    settings: int
    tables: int = 0
    names: int = 0
    indices: int = 0
    index_set: int = 0
    is_complete: bool = False
    first: str = ''


class Shard(NamedTuple):
    """Which indices a stock sampler gives: part ``rank`` of ``replicas``, of ``length`` in all.

    Attributes:
        seed: With the epoch added. It is None if the sampler has no seed of its own.
    """

    length: int
    replicas: int = 1
    rank: int = 0
    seed: Optional[int] = None


class EpochStart(NamedTuple):
    """Holds what a rank knows as it begins an epoch in its step ``run``.

    Attributes:
        batches: The number of batches, if the loop is known to run over all of them.
        trains_on_all: The model got the loader's first batch, and got it whole.
        contents: It is given only for the first epoch over a data set.
        first_batch: A checksum, or 0. It shows what indices give where the contents cannot.
    """

    run: int
    batches: Optional[int] = None
    shard: Optional[Shard] = None
    trains_on_all: bool = False
    contents: Optional[Contents] = None
    first_batch: int = 0


Starts = Mapping[int, EpochStart]


def find_mistakes(ranks: Starts) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning for each mistake that these facts prove."""
    finders = {
        'lengths': [_unequal_lengths],
        'overlap': [_unequal_seeds, _unequal_splits, _unequal_orders, _same_samples],
    }
    for topic, functions in finders.items():
        text = next(filter(None, (find(ranks) for find in functions)), '')
        if text:
            yield topic, text


def _unequal_lengths(ranks: Starts) -> str:
    lengths = {start.batches for start in ranks.values()}
    if len(lengths) < 2 or None in lengths:
        return ''
    return _text(
        "the ranks' loaders differ in length, so the loop over them will leave some ranks waiting.",
        places.sides({rank: [f'has {start.batches} batches'] for rank, start in ranks.items()}),
        'use a DistributedSampler, or end the epoch on every rank after '
        f'{counted(min(filter(None, lengths)), "step")}.',
    )


def _divide_one_list(ranks: Starts) -> bool:
    """Return whether each rank's sampler takes another part of the same range of indices."""
    shards = [start.shard for start in ranks.values() if start.shard]
    return len({shard[:2] for shard in shards}) == 1 and len({s.rank for s in shards}) == len(ranks)


def _unequal_seeds(ranks: Starts) -> str:
    seeds = {rank: start.shard.seed for rank, start in ranks.items() if start.shard}
    if not _divide_one_list(ranks) or len(set(seeds.values())) < 2:
        return ''
    return _text(
        "the ranks' shards of the data overlap, and other samples are left out of each epoch.",
        places.sides({rank: [f'has seed + epoch = {seed}'] for rank, seed in seeds.items()}),
        'give the sampler the same seed, and the same set_epoch(), on every rank.',
    )


def _divided_contents(ranks: Starts) -> dict[int, Contents]:
    """Return the ranks' contents if they divide data sets that were made with equal settings."""
    contents = {rank: start.contents for rank, start in ranks.items() if start.contents}
    is_alike = len(contents) == len(ranks) and len({c[:2] for c in contents.values()}) == 1
    return contents if is_alike and _divide_one_list(ranks) else {}


def _unequal_splits(ranks: Starts) -> str:
    contents = _divided_contents(ranks).values()
    if len({c.tables for c in contents}) != 1 or len({c.index_set for c in contents}) < 2:
        return ''
    return _text(
        'each rank has drawn another split of the data set: the indices of its Subset differ.',
        ['So a rank trains on samples that another one has kept for validation.'],
        'seed the split alike on every rank, as in '
        'random_split(data, lengths, generator=torch.Generator().manual_seed(0)).',
    )


def _unequal_orders(ranks: Starts) -> str:
    contents = _divided_contents(ranks)
    everyones = contents.values()
    if len({(c.names, c.index_set) for c in everyones}) != 1:
        return ''
    summary = "the ranks' shards of the data overlap, because {} in different orders."
    if len({c.tables for c in everyones}) > 1 and all(c.names for c in everyones):
        return _text(
            summary.format('they list the same files'),
            places.sides({rank: [f'begins with {c.first}'] for rank, c in contents.items()}),
            'list the files in the same order on every rank, as with sorted(os.listdir(folder)).',
        )
    if len({c.tables for c in everyones}) == 1 and len({c.indices for c in everyones}) > 1:
        return _text(
            summary.format('their Subsets have the same indices'),
            [],
            'shuffle the indices with the same seed on every rank, or leave that to the sampler.',
        )
    return ''


def _same_samples(ranks: Starts) -> str:
    parts = {}
    for rank, (_, _, shard, trains_on_all, contents, first_batch) in ranks.items():
        if not (shard and contents and trains_on_all and (contents.is_complete or first_batch)):
            return ''
        # With one replica a sampler reads everything, whatever its seed.
        read = shard._replace(seed=None) if shard.replicas == 1 else shard
        parts[rank] = read, contents, 0 if contents.is_complete else first_batch
    equal = places.grouped(parts, lambda part: part)[-1]
    if len(equal) < 2:
        return ''
    if parts[equal[0]][0].replicas > 1:
        evidence = 'the same shard of one data set'
        fix = "give the sampler the process's global rank."
    else:
        evidence = 'the whole of one data set'
        fix = 'use a DistributedSampler, and make it after init_process_group().'
    return _text(f'{name_ranks(equal)} read the same samples: each reads {evidence}.', [], fix)


def _text(summary: str, evidence: Sequence[str], fix: str) -> str:
    return indented([f'mmddp_guard: {summary}', *evidence, f'Fix: {fix}'])
