"""A small job in which everything matters that a resume must restore, and faults to end it with.

It has dropout, batch norm that each rank keeps for itself, augmentation in the rank's process, a
schedule by iterations and one by epochs, and a validation. Each host's tests put it into a runner.
"""

import json
import os
import random
import signal
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
import torch.distributed as dist
from torch import nn

from tests.support import launch, stack, verdicts
from tests.support.marks import slow

SAMPLES, BATCH, BATCHES, EPOCHS = 20, 2, 5, 3
STEPS = BATCHES * EPOCHS
SGD = {'lr': 0.05, 'momentum': 0.9}


class Recipe(NamedTuple):
    """``sampler`` is 'seeded' for one with its own seed, and 'global' for torch's RandomSampler.

    ``extra`` is a part of stock configs that only one generation has.
    """

    by_epoch: bool = True
    accumulate: int = 1
    workers: int = 0
    sampler: str = 'seeded'
    amp: bool = False
    extra: str = ''


class Fault(NamedTuple):
    """A signal that a rank sends to itself, or with ``to_all`` to every rank, once in the job."""

    rank: int
    step: int
    place: str
    number: int = int(signal.SIGKILL)
    to_all: bool = False


class Faults:
    """``step`` is the one that runs, or in a validation or a save the one before."""

    planned, step = (), 0

    @classmethod
    def at(cls, place, ahead=0):
        rank = dist.get_rank() if dist.is_initialized() else 0
        Path(f'new-pid{rank}').write_text(str(os.getpid()))
        os.replace(f'new-pid{rank}', f'pid{rank}')  # so that no other rank reads it empty
        for fault in cls.planned:
            marker = Path('fired-{}-{}-{}'.format(*fault))
            if fault[:3] == (rank, cls.step + ahead, place) and not marker.exists():
                marker.touch()
                others = Path().glob('pid*') if fault.to_all else ()
                for pid in {int(path.read_text()) for path in others} - {os.getpid()}:
                    os.kill(pid, fault.number)
                os.kill(os.getpid(), fault.number)


class Data(torch.utils.data.Dataset):
    def __init__(self, is_training=True):
        self.is_training, self.rank = is_training, os.environ.get('RANK', '0')

    def __len__(self):
        return SAMPLES if self.is_training else 4

    def update_skip_type_keys(self, _):
        """YOLOX's hook turns Mosaic off with it."""

    def __getitem__(self, index):
        x = torch.sin(torch.arange(4.0) * (index + 1))
        if not self.is_training:
            return x
        draws = [random.random(), float(numpy.random.rand()), torch.rand(()).item()]
        with open(f'reads{self.rank}', 'a') as file:
            file.write(json.dumps([int(index), draws]) + '\n')
        if torch.utils.data.get_worker_info() is not None:
            return x  # a worker's random state is not restored
        Faults.at('loading', ahead=1)
        return x + 0.1 * sum(draws)


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def _load_from_state_dict(self, *args, **kwargs):
        Faults.at('resuming')
        super()._load_from_state_dict(*args, **kwargs)

    def loss(self, x):
        Faults.at('forward' if self.training else 'validation')
        x = x.to(launch.device())
        loss = (self(x).float() - x[:, :1]).pow(2).mean()
        if loss.requires_grad:
            loss.register_hook(lambda _: Faults.at('backward'))
        return loss


class Optimizer(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        Faults.at('update')

    def state_dict(self):
        Faults.at('saving')
        return super().state_dict()


def seed(start):
    """Each start has another seed, as with a config that names none. Each rank has its own too."""
    number = 100 * start + (dist.get_rank() if dist.is_initialized() else 0)
    random.seed(number)
    numpy.random.seed(number)
    torch.manual_seed(number)


def loader(recipe, start):
    data = Data()
    if recipe.sampler == 'global':
        sampler = torch.utils.data.SubsetRandomSampler(range(dist.get_rank(), SAMPLES, 2))
    else:
        size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        sampler = torch.utils.data.DistributedSampler(data, size, rank, seed=start)
    return torch.utils.data.DataLoader(
        data,
        BATCH,
        sampler=sampler,
        num_workers=recipe.workers,
        worker_init_fn=lambda worker: seed(50 + worker),  # the same at each start, as OpenMMLab's
        persistent_workers=bool(recipe.workers),
        multiprocessing_context='fork' if recipe.workers else None,
    )


def validation_loader(**options):
    data, ranks = Data(is_training=False), (dist.get_world_size(), dist.get_rank())
    sampler = torch.utils.data.DistributedSampler(data, *ranks, shuffle=False)
    return torch.utils.data.DataLoader(data, 2, sampler=sampler, **options)


def note(kind, step):
    if not dist.is_initialized() or dist.get_rank() == 0:
        with open(kind, 'a') as file:
            file.write(f'{step}\n')


def begin_step(number):
    marker = Path(f'first-step-{os.getpid()}')
    if dist.get_rank() == 0 and not marker.exists():
        marker.touch()
    Faults.step = number
    note('steps', number)


def noted(folder, kind):
    path = Path(folder, kind)
    return list(map(int, path.read_text().split())) if path.exists() else []


def reads(folder, rank=0):
    """The index and the random draws of each sample that this rank has read."""
    return list(map(json.loads, Path(folder, f'reads{rank}').read_text().splitlines()))


def load(path):
    return torch.load(path, 'cpu', **({'weights_only': False} if stack.major('torch') > 1 else {}))


def store_result(state):
    torch.save({name: value.cpu() for name, value in state.items()}, 'result.pth')


def assert_same_result(folder, reference):
    found, expected = (torch.load(Path(place, 'result.pth')) for place in (folder, reference))
    assert list(found) == list(expected)
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def run_stock(train, folder, recipe):
    folder.mkdir()
    verdicts.finish(folder, 2, train, recipe, guarded=False)
    return folder


def run_through(train, folder, recipe, faults):
    """Start the job again after each fault, as its user would. Return the output of each start."""
    folder.mkdir()
    outputs = []
    for start in range(len(faults) + 1):
        outcomes = verdicts.run(folder, 2, train, recipe, faults, start)
        outputs.append(launch.report(outcomes))
        has_ended = [outcome.status for outcome in outcomes] == [0, 0]
        assert has_ended == (start == len(faults)), '\n'.join(outputs)
    return outputs


def assert_resumes_exactly(train, folder, recipe, faults):
    reference, job = run_stock(train, folder / 'stock', recipe), folder / 'job'
    outputs = run_through(train, job, recipe, faults)
    print(*outputs)
    assert all('mmddp_guard: resumed after step' in output for output in outputs[1:])
    assert ("loader's workers cannot be restored" in outputs[-1]) == bool(recipe.workers)
    assert_same_result(job, reference)
    steps, repeats = noted(job, 'steps'), len(faults) * recipe.accumulate
    assert sorted(set(steps)) == list(range(1, STEPS + 1)) and len(steps) <= STEPS + repeats
    assert set(noted(job, 'validations')) == set(noted(reference, 'validations'))
    regular = {path.name for path in reference.glob('work/*.pth')}
    assert regular <= {path.name for path in job.glob('work/*.pth')}
    # Only the batches of repeated steps, and those that workers had read ahead, are read twice.
    read_ahead = 2 * recipe.workers * (len(faults) + 1)
    assert len(reads(job)) <= len(reads(reference)) + BATCH * (repeats + read_ahead)
    if recipe.workers:
        draws = [draw for _, sample_draws in reads(job) for draw in sample_draws]
        assert len(set(draws)) == len(draws)


# Both ranks are killed, inside an epoch and at its end, and around the update.
CASES = {
    'epochs': (
        Recipe(),
        [Fault(1, 3, 'backward'), Fault(0, 6, 'loading'), Fault(0, 13, 'update')],
    ),
    'epochs with accumulation': (
        Recipe(accumulate=4, sampler='global'),
        [Fault(1, 7, 'forward'), Fault(0, 12, 'backward')],
    ),
    'epochs with workers': (Recipe(workers=2, sampler='global'), [Fault(0, 8, 'forward')]),
    'iterations': (
        Recipe(by_epoch=False),
        [Fault(0, 3, 'loading'), Fault(0, 3, 'update'), Fault(1, 9, 'forward')],
    ),
    'iterations with accumulation and workers': (
        Recipe(by_epoch=False, accumulate=4, workers=1, sampler='global'),
        [Fault(1, 7, 'backward')],
    ),
}
# A loader takes seconds to end its workers.
CASE_NAMES = [slow(name) if 'and workers' in name else name for name in CASES]
IN_VALIDATION = {
    'epochs': (Recipe(), [Fault(0, 5, 'validation'), Fault(1, STEPS, 'validation')]),
    'iterations': (
        Recipe(by_epoch=False),
        [Fault(0, 5, 'validation'), Fault(1, STEPS, 'validation')],
    ),
}


def remove_our_entry(path):
    """Make the file what an earlier release wrote."""
    content = load(path)
    del content['mmddp_guard_resume']
    torch.save(content, path)


def assert_says_what_differs(train, folder, change):
    """Such a run resumes at the start of its epoch."""
    verdicts.stop(folder, 2, train, Recipe(), [Fault(1, 8, 'forward')])
    if change == 'earlier release':
        remove_our_entry(folder / 'work' / 'emergency_iter_7.pth')
    size, guarded = 1 if change == 'ranks' else 2, change != 'no guard'
    (folder / 'steps').unlink()
    outcomes = verdicts.run(folder, size, train, Recipe(), (), 1, guarded)
    output = launch.report(outcomes)
    assert not any(outcome.status for outcome in outcomes), output
    assert len(noted(folder, 'steps')) == (EPOCHS - 1) * BATCHES * 2 // size
    reason = {'ranks': 'it has 1 rank, and was saved with 2', 'earlier release': 'earlier release'}
    assert output.count('and not exactly') == guarded, output
    assert reason.get(change, '') in output
