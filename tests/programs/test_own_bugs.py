"""A bug in the guard is told once, and the job trains on."""

import functools
import importlib
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import children
from tests.programs.small import Job, at, mlp, ones, squares
from tests.support import launch
from tests.support.marks import slow

PLACES = [
    'tracing.calls:read_call',
    'records.stacks:SiteCache._learn',
    'records.ring:JournalWriter.append',
    slow('records.ring:JournalWriter._put'),
    'tracing.all_reduces:DictKeyFinder.note',
    'tracing.probe:Probe.answer',
    'diagnosis.digests:calls_differ',
    'backend.tensors:start_finite_check',
    'recovery.buffers:BufferCopier.snapshot',
    'recovery.queued_updates:QueuedUpdates.after_update',
    'state:Weights.fingerprint',
    'state:Weights.diverged_parameters',
]
# The peers wait for what these send, so all ranks stop guarding.
SHARED_PLACES = [
    'step.backward:GradientRepair.begin_step',
    'step.backward:GradientRepair.note_collective',
    'step.messages:Losses.encode',
    'step.messages:Losses.decode',
    'step.sync_layers:SyncLayers.roots_for',
    'step.backward:GradientRepair.begin_backward',
    'tracing.steps:StepTracer.begin_reduction',
    'step.backward:GradientRepair.end_backward',
    'step.reducer:ReducerDriver.cast_vote',
    'step.messages:Vote.encode',
    'step.messages:Vote.decode',
    'step.reducer:ReducerDriver.commit',
    'step.finite:FiniteChecker.find_causes',
    'recovery.skip:StepSkipper.may_update',
    'state:Progress.note_update',
    'step.weights:WeightChecker.compare',
    'step.reporting:Reporter.end_step',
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


def plant(place):
    module, _, path = place.partition(':')
    owner = importlib.import_module(f'mmddp_guard.{module}')
    *parents, name = path.split('.')
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, name, bug)


def train(guarded, place=None, pause=0, **options):
    job = Job(guarded, drift_interval=2, **options)
    if place and dist.get_rank():
        plant(place)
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


def train_until_a_bug(guarded, variant, place=None):
    """On three ranks. It strikes in step 3, when a model without SyncBN overlaps its buckets."""
    net = mlp()
    if variant == 'SyncBN':
        net = nn.Sequential(net[0], nn.SyncBatchNorm(16), *net[1:])
    if variant == 'find_unused':
        net[0].spare = nn.Parameter(torch.ones(1))
    ddp = dict(find_unused_parameters=variant == 'find_unused')
    options = dict(on_bad_step='skip', lockstep=True) if variant == 'skip' else {}
    job = Job(guarded, net, ddp, drift_interval=2, **options)
    job.train(loss_with_a_collective, 6, after=lambda n: place and at(1, 2, n) and plant(place))
    return job.finish()


@functools.lru_cache(maxsize=None)
def stock_of(variant):
    return launch.run(3, train_until_a_bug, False, variant)


VARIANTS = ['plain', 'SyncBN', 'find_unused', 'skip']


@pytest.mark.parametrize(
    ('place', 'variant'),
    [
        # CI has time for one variant of each place.
        (place, variant) if (row + column) % 4 == 1 else slow(place, variant)
        for row, place in enumerate(SHARED_PLACES)
        for column, variant in enumerate(VARIANTS)
        if variant == 'SyncBN' or 'sync_layers' not in place
    ],
)
def test_bug_on_which_the_peers_depend(place, variant):
    outcomes = launch.attempt(3, train_until_a_bug, True, variant, place)
    output = launch.report(outcomes)
    assert [outcome.value for outcome in outcomes] == stock_of(variant), output
    assert output.count('the guard has a bug. Training goes on, but only hangs') == 1, output


def train_with_a_broken_monitor(rank):
    if dist.get_rank() == rank:
        spoil = 'import mmddp_guard.monitor.server as server; server.Monitor._check_rank = 1'
        start, _, call = children._BOOT.rpartition('; ')
        children._BOOT = f'{start}; {spoil}; {call}'
    return train(True, pause=1)


@pytest.mark.parametrize('rank', [0, 1])
def test_bug_in_a_monitor(rank, stock):
    outcomes = launch.attempt(2, train_with_a_broken_monitor, rank)
    assert [outcome.value for outcome in outcomes] == stock, launch.report(outcomes)
    assert outcomes[rank].output.count('monitor has ended. Training goes on') == 1
