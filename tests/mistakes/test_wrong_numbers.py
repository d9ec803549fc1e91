"""Mistakes with which all ranks agree on a wrong number."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from mmddp_guard.hosts import results
from mmddp_guard.tracing import workers
from tests.mistakes.loops import new_job, one_step, warnings_of
from tests.support import launch, toy
from tests.support.loop import rank
from tests.support.processes import wait_until

ROWS = torch.arange(32.0).view(8, 4).cos()


def plain_sum(tensor):
    dist.all_reduce(tensor)  # unseen
    return tensor


def sum_with_gradient(tensor):
    if toy.TORCH < (1, 8):
        return toy.sum_over_ranks(tensor)
    from torch.distributed.nn.functional import all_reduce

    return all_reduce(tensor)


def moments(model, x, total):
    hidden = model(x)
    return total(hidden.t() @ torch.cat([hidden, hidden.square()], 1)) / 100


def only_logged(model, x):
    output = model(x) * 1
    loss = output + 1
    dist.all_reduce(output)
    return loss


def detached(model, x):
    output = model(x)
    return output / plain_sum(output.detach().abs() + 1)


def shifted_by_the_largest(model, x):
    output = model(x)
    largest = output * 1
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return (output - largest).softmax(0)


def through_all_reduces():
    """Returns for each forward its warnings, and the size of its gradient."""
    forwards = [functools.partial(moments, total=total) for total in (plain_sum, sum_with_gradient)]
    found = []
    for forward in [*forwards, only_logged, detached, shifted_by_the_largest]:
        job = new_job()
        job.optimizer.param_groups[0]['lr'] = 0
        for _ in range(3):
            one_step(job, ROWS[rank() :: 2], call=functools.partial(forward, job.model))
        found.append((warnings_of(job), job.net[0].weight.grad.norm().item()))
    job = new_job(guarded=False)
    one_step(job, ROWS, call=lambda x: moments(job.model, x, lambda tensor: tensor))
    return found, job.net[0].weight.grad.norm().item()


def test_an_all_reduce_that_autograd_does_not_see():
    (unseen, fixed, *right), one_process = launch.run(2, through_all_reduces)[0]
    if toy.TORCH < (2, 1):  # it does not number its nodes, so `only_logged` would look the same
        assert unseen[0] == []
    else:
        (warning,) = unseen[0]
        assert 'dist.all_reduce(tensor)  # unseen' in warning
        assert '1/2 of what one process gets' in warning
    assert unseen[1] == pytest.approx(one_process / 2, rel=1e-4)
    assert fixed == ([], pytest.approx(one_process, rel=1e-4))
    assert [warnings for warnings, _ in right] == [[]] * 3


def reduce_by_key(order):
    values = {'box': torch.ones(1), 'mask': torch.zeros(1)}
    for key in order(values):
        values[key] = values[key].to(launch.device())
        dist.all_reduce(values[key])
    return values['box'].item()


def reduce_under_a_name_of_its_own():
    name = f'log of rank {rank()}'
    dist.all_reduce(torch.ones(1, device=launch.device()))
    return len(name)


def with_dicts():
    by_rank = functools.partial(reduce_by_key, lambda keys: sorted(keys, reverse=rank() == 1))
    fixed = functools.partial(reduce_by_key, sorted)
    found = []
    for reduce, steps_after in ((by_rank, 1), (by_rank, 0), (fixed, 1)):
        job = new_job()
        one_step(job)
        total = reduce()
        reduce_under_a_name_of_its_own()
        for _ in range(steps_after):
            one_step(job)
        found.append((warnings_of(job), total))
    return found


def test_a_dict_that_is_reduced_in_another_order():
    in_training, at_the_end, fixed = launch.run(2, with_dicts)[0]
    for (warning,), total in (in_training, at_the_end):
        assert total == 1
        assert 'rank 1 had mask, box' in warning
        assert 'dist.all_reduce(values[key])' in warning
    assert fixed == ([], 2)


class Augmented(data.Dataset):
    def __init__(self, draws_from):
        self.draws_from, self.epoch = draws_from, 0
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if self.draws_from == 'a seed for each sample':
            np.random.seed(100 * self.epoch + index)
        draws = {'nothing': lambda: 0.5, 'random': random.random, 'torch': lambda: torch.rand(())}
        draws['its own'] = self.generator.random
        return torch.full((4,), float(draws.get(self.draws_from, np.random.rand)()))


def seed_as_openmmlab(worker):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(2 * rank() + worker)


def seed_all_alike(_):
    np.random.seed(42)


def seed_as_advised(_):
    np.random.seed(torch.utils.data.get_worker_info().seed % 2**32)


def over_workers(draws_from, seed, persistent=False):
    """Returns the warnings, and whether the two epochs began with the same numbers."""
    job, images, first = new_job(), Augmented(draws_from), []
    sampler = data.DistributedSampler(images, shuffle=False)
    how = dict(num_workers=2, worker_init_fn=seed, persistent_workers=persistent)
    loader = data.DataLoader(images, 2, sampler=sampler, multiprocessing_context='fork', **how)
    for images.epoch in range(2):
        for index, x in enumerate(loader):
            first += [x] if index == 0 else []
            one_step(job, x)
            if index == 0:
                wait_for_the_answers(images)
    assert loader.worker_init_fn is seed
    return warnings_of(job), torch.equal(*first)


def wait_for_the_answers(images):
    wait_until(lambda: len(workers.loading(images).generators()) == 2, 'the workers had answered')


WORKERS = {
    'numpy': (('numpy', seed_as_openmmlab), 'from numpy.random in every epoch', True),
    'random': (('random', seed_as_openmmlab), 'from random in every epoch', True),
    'torch': (('torch', seed_as_openmmlab), 'from torch in every epoch', True),
    'its own': (('its own', seed_as_advised), 'numbers from dataset.generator.', True),
    'one seed': (('numpy', seed_all_alike), 'all draw the same numbers', True),
    'persistent, as advised': (('numpy', seed_as_openmmlab, True), '', False),
    'seeded as advised': (('numpy', seed_as_advised), '', False),
    'no random numbers': (('nothing', seed_as_openmmlab), '', True),
    'a seed for each sample': (('a seed for each sample', seed_as_openmmlab), '', False),
}


def over_all_workers():
    return {name: over_workers(*arguments) for name, (arguments, *_) in WORKERS.items()}


def test_workers_that_repeat_their_random_numbers():
    for name, (warnings, repeats) in launch.run(2, over_all_workers)[0].items():
        _, words, is_meant_to_repeat = WORKERS[name]
        assert repeats == is_meant_to_repeat, name
        assert [words in warning for warning in warnings] == ([True] if words else []), name


@pytest.mark.parametrize(
    ('counts', 'size', 'collected', 'words'),
    [
        ([48, 48], 32, 32, 'only 32 of 96'),
        ([10, 22], 32, 20, 'only 20 of 32'),
        ([17, 17], 33, 33, ''),  # the sampler's padding
        ([4, 4], 32, 8, ''),  # one result for each batch
        ([10, 22], 32, 32, ''),
    ],
)
def test_which_collections_lose_results(counts, size, collected, words):
    warning = results.describe_loss(counts, size, collected)
    assert words in warning and bool(warning) == bool(words)
