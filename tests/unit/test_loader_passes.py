"""A pass over a loader goes on from any batch as it would have, and reads no earlier one."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from mmddp_guard.backend import loader_passes
from mmddp_guard.patching import Patches

SIZE = 13


class Numbers(data.Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.read.append(int(index))
        return index


def make(kind, seed, batch_size, **more):
    numbers = Numbers()
    torch.manual_seed(seed)
    how = {
        'global generator': {'shuffle': True},
        'loader generator': {'shuffle': True, 'generator': torch.Generator().manual_seed(seed)},
        'seed': {'sampler': data.DistributedSampler(numbers, 2, 1, seed=seed)},
        'weights': {'sampler': data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)},
    }[kind]
    return data.DataLoader(numbers, batch_size, **how, **more)


def one_pass(loader):
    return [batch.tolist() if torch.is_tensor(batch) else batch for batch in loader]


def compare(kind, batch_size, passes_before, done, **more):
    patches = Patches()
    loader_passes.follow(patches)
    try:
        first = make(kind, 1, batch_size, **more)
        for _ in range(passes_before):
            one_pass(first)
        expected, start = one_pass(first), loader_passes.start_of(first)
        done = min(done, len(expected))
        second = make(kind, 2, batch_size, **more)
        loader_passes.continue_next_pass(second, start, done)
        before = torch.get_rng_state()
        iterator = iter(second)
        assert torch.equal(torch.get_rng_state(), before)
        assert one_pass(iterator) == expected[done:]
        read = list(second.dataset.read)
        assert len(one_pass(second)) == len(expected)  # the next pass is whole
        return read, expected[done:]
    finally:
        patches.undo()


KINDS = ['global generator', 'loader generator', 'seed', 'weights']


@settings(max_examples=60)
@given(st.sampled_from(KINDS), st.integers(1, 5), st.integers(0, 2), st.integers(1, SIZE))
def test_pass_goes_on(kind, batch_size, passes_before, done):
    read, remaining = compare(kind, batch_size, passes_before, done)
    assert read == list(itertools.chain(*remaining))


@pytest.mark.parametrize('kind', KINDS)
def test_pass_without_batches(kind):
    read, remaining = compare(kind, None, 1, 3)
    assert read == remaining


@pytest.mark.parametrize('kind', KINDS)
@pytest.mark.parametrize('persistent', [False, True])
def test_pass_with_workers(kind, persistent):
    workers = {'num_workers': 2, 'multiprocessing_context': 'fork'}
    _, remaining = compare(kind, 2, 1, 3, persistent_workers=persistent, **workers)
    assert remaining
