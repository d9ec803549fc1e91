"""Ranks that divide the data wrongly get one warning, and those that do it on purpose get none."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from mmddp_guard import backend
from mmddp_guard.diagnosis.sampling import Overlaps
from tests.mistakes import loops
from tests.support import launch

WRONG = {
    'seeded by rank': 'give the sampler the same seed',
    'files in another order': 'list the files in the same order',
    'no DistributedSampler': 'use a DistributedSampler',
    'nor any names': 'use a DistributedSampler',
    'an unsharded stream': 'shard an iterable data set',
}
RIGHT = [name for name in loops.LOADERS if name not in WRONG]


@pytest.mark.parametrize('size', [2, 3])
def test_each_overlap_is_named_once(size):
    warnings, *others = launch.run(size, loops.over_loaders, WRONG)
    for name, fix in WRONG.items():
        assert [fix in line for line in warnings[name]] == [True], (name, warnings[name])
    assert others == [{name: [] for name in WRONG}] * (size - 1)


@pytest.mark.parametrize('size', [2, 3])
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


def warnings_of(orders, batch):
    overlaps, steps = Overlaps(), range(0, min(map(len, orders)), batch)
    rounds = ({r: own[at : at + batch] for r, own in enumerate(orders)} for at in steps)
    return [text for text in map(overlaps.add_step, rounds) if text]


@given(st.integers(2, 8), st.integers(20, 2000), st.integers(1, 8), st.integers(), st.booleans())
def test_a_right_split_never_looks_like_an_overlap(ranks, size, batch, seed, reshuffles):
    """With padding, and on into later epochs."""
    orders = [[] for _ in range(ranks)]
    for epoch in range(3):
        order = random.Random(seed + epoch * reshuffles).sample(range(size), size)
        order += order[: -size % ranks]
        for rank in range(ranks):
            orders[rank] += order[rank::ranks]
    assert warnings_of(orders, batch) == []


@given(st.integers(2, 8), st.integers(1000, 20000), st.integers(1, 8), st.integers())
def test_independent_shuffles_are_found_within_an_epoch(ranks, size, batch, seed):
    shuffles = (random.Random(f'{seed} {r}').sample(range(size), size) for r in range(ranks))
    assert len(warnings_of([own[: size // ranks] for own in shuffles], batch)) == 1


@given(st.integers(2, 8), st.integers(2, 12), st.integers(1, 4))
def test_neighbouring_samples_may_share_an_image(ranks, share, batch):
    order = sorted([*range(400)] * share)
    assert warnings_of([order[rank::ranks] for rank in range(ranks)], batch) == []


class Buckets(data.Sampler):
    def __init__(self):
        pass

    def __iter__(self):
        return iter(torch.randperm(8).view(4, 2).tolist())

    def __len__(self):
        return sum(1 for _ in self)


def test_a_length_that_would_draw_random_numbers_is_not_asked_for():
    iterator = iter(data.DataLoader(range(8), batch_sampler=Buckets()))
    assert backend.loader_parts(iterator)[1] == -1
    assert backend.loader_parts(iter(data.DataLoader(range(8), 3, shuffle=True)))[1] == 3
