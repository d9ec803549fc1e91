"""Ranks that divide the data wrongly get one warning, and those that do it on purpose get none."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from mmddp_guard import backend
from mmddp_guard.checks import datasets
from mmddp_guard.diagnosis.sampling import EpochStart, Shard, find_mistakes
from tests.mistakes import loops
from tests.support import launch
from tests.support.marks import slow

WRONG = {
    'seeded by rank': 'give the sampler the same seed',
    'files in another order': 'list the files in the same order',
    'no DistributedSampler': 'use a DistributedSampler',
    'nor any names': 'use a DistributedSampler',
    'computed samples, and no sampler': 'use a DistributedSampler',
    'tensors, and no sampler': 'use a DistributedSampler',
    'a split for each rank': 'seed the split alike',
    'indices in another order': 'shuffle the indices with the same seed',
    'one shard for all': 'global rank',
}
RIGHT = [name for name in loops.LOADERS if name not in WRONG]


@pytest.mark.on_old_torch("the samplers' attributes differ")
@pytest.mark.parametrize('size', [2, 3])
def test_each_overlap_is_named_once(size):
    warnings, *others = launch.run(size, loops.over_loaders, WRONG)
    for name, fix in WRONG.items():
        assert [fix in line for line in warnings[name]] == [True], (name, warnings[name])
    assert others == [{name: [] for name in WRONG}] * (size - 1)


@pytest.mark.parametrize('size', [2, slow(3)])
def test_what_may_be_meant_draws_no_warning(size):
    assert launch.run(size, loops.over_loaders, RIGHT)[0] == {name: [] for name in RIGHT}


def test_a_forgotten_set_epoch():
    warnings = launch.run(2, loops.over_loaders, ['right', 'not shuffled'], sets_epoch=False)[0]
    assert ['sampler.set_epoch(epoch)' in line for line in warnings['right']] == [True]
    assert warnings['not shuffled'] == []


@pytest.mark.parametrize(
    ('seed_by_rank', 'sets_epoch', 'words'),
    [(True, True, ['overlap']), (False, False, ['set_epoch(epoch)']), (False, True, [])],
)
def test_a_sampler_without_a_loader(seed_by_rank, sets_epoch, words):
    warnings = launch.run(2, loops.over_a_sampler, seed_by_rank, sets_epoch)[0]
    assert len(warnings) == len(words), warnings
    assert all(word in line for word, line in zip(words, warnings))


def test_unequal_loaders_are_named_in_the_first_step():
    (warning,), messages_by_step = launch.run(2, loops.with_unequal_loaders)[0]
    assert 'rank 0 has 4 batches\n  rank 1 has 5 batches' in warning
    assert messages_by_step == [2] * 4


@pytest.mark.parametrize(
    'script', [loops.cycled, loops.counted, loops.sliced_in_the_loop, loops.skipped_in_the_loop]
)
def test_a_loop_that_divides_or_counts_by_itself_draws_no_warning(script):
    assert launch.run(2, script) == [[], []]


def mistakes_of(lists):
    """For ranks that divide these lists of files with one seed."""
    starts = {}
    for rank, order in enumerate(lists):
        contents = datasets.describe(loops.Files(order), len(order))
        starts[rank] = EpochStart(1, None, Shard(len(order), len(lists), rank, 0), True, contents)
    return [topic for topic, _ in find_mistakes(starts)]


@given(st.integers(2, 300).flatmap(lambda size: st.permutations(range(size))), st.integers(2, 5))
def test_any_other_order_of_the_files_is_found(order, ranks):
    usual = sorted(order)
    expected = [] if order == usual else ['overlap']
    assert mistakes_of([*[usual] * (ranks - 1), order]) == expected
    assert mistakes_of([usual, [number + 1 for number in order]]) == []


class Watched(data.Dataset):
    def __getattribute__(self, name):
        raise AssertionError(f'{name} was read')


def test_describing_a_data_set_runs_none_of_its_code():
    assert not datasets.describe(data.Subset(Watched(), [2, 1]), 2).names


class Buckets(data.Sampler):
    def __init__(self):
        pass

    def __iter__(self):
        return iter(torch.randperm(8).view(4, 2).tolist())

    def __len__(self):
        return sum(1 for _ in self)


def test_a_length_that_would_draw_random_numbers_is_not_asked_for():
    iterator = iter(data.DataLoader(range(8), batch_sampler=Buckets()))
    assert backend.loader_parts(iterator).batches == -1
    assert backend.loader_parts(iter(data.DataLoader(range(8), 3, shuffle=True))).batches == 3
