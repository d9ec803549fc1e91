"""A bug in the guard is told once, and the job trains on."""

import importlib
import time

import pytest
import torch.distributed as dist

from mmddp_guard import bare_python
from tests.programs.small import Job, ones, squares
from tests.support import launch

PLACES = [
    'watch.calls:read_call',
    'watch.sites:Sites._learn',
    'watch.journal:JournalWriter.append',
    'watch.journal:_compact',
    'watch.stacked:StackedDicts.note',
    'watch.probe:Probe.__call__',
    'diagnosis.tally:calls_differ',
    'step.tensors:start_finite_check',
    'step.buffers:BufferCopier.snapshot',
    'step.queued_updates:QueuedUpdates.after_update',
    'step.weights:Weights.fingerprint',
    'step.weights:Weights.spoilt_parameters',
]


def bug(*_, **__):
    raise IndexError('planted')


def loss_with_a_collective(model, step):
    count = ones(2)
    if dist.get_rank():  # from two lines, so that the audit has to compare them
        dist.all_reduce(count)
    else:
        dist.all_reduce(count)
    return squares(model, step) / count[0]


def train(guarded, place=None, pause=0, **options):
    job = Job(guarded, drift_interval=2, **options)
    if place and dist.get_rank():
        module, _, path = place.partition(':')
        owner = importlib.import_module(f'mmddp_guard.{module}')
        *parents, name = path.split('.')
        for parent in parents:
            owner = getattr(owner, parent)
        setattr(owner, name, bug)
    return job.train(
        loss_with_a_collective, after=lambda step: step == 2 and time.sleep(pause)
    ).finish()


@pytest.fixture(scope='module')
def stock():
    return launch.run(2, train, False)


@pytest.mark.parametrize('place', PLACES)
def test_bug_in_a_rank(place, stock):
    pause = 3 * ('probe' in place)
    outcomes = launch.attempt(2, train, True, place, pause, lockstep='calls' in place)
    assert [outcome.value for outcome in outcomes] == stock, launch.report(outcomes)
    notes = [line for line in outcomes[1].output.splitlines() if 'the guard has a bug' in line]
    assert len(notes) == len(set(notes)) > 0


def train_with_a_broken_monitor(rank):
    if dist.get_rank() == rank:
        spoil = "importlib.import_module('mmddp_guard.watch.monitor.main').Monitor._keep_house = 1"
        start, _, call = bare_python._BOOT.rpartition('\n')
        bare_python._BOOT = f'{start}\n{spoil}\n{call}'
    return train(True, pause=1)


@pytest.mark.parametrize('rank', [0, 1])
def test_bug_in_a_monitor(rank, stock):
    outcomes = launch.attempt(2, train_with_a_broken_monitor, rank)
    assert [outcome.value for outcome in outcomes] == stock, launch.report(outcomes)
    assert outcomes[rank].output.count('monitor has ended. Training goes on') == 1
