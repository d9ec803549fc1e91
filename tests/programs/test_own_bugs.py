"""A bug in the guard is told once, and the job trains on."""

import functools
import importlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import children
from mmddp_guard.errors import failsafe
from tests.support import launch
from tests.support.job import Job, at, batch, mlp, ones, sgd, squares
from tests.support.marks import slow

PLACES = [
    'tracing.calls:read_call',
    'records.stacks:site_of',
    'records.ring:JournalWriter.append',
    slow('records.ring:JournalWriter._put'),
    'tracing.all_reduces:DictKeyFinder.note',
    'tracing.client:Probe.answer',
    'diagnosis.digests:calls_differ',
    'backend:finite_witnesses',
    'step.buffers:BufferCopier._find_places',
    'backend:wide_sum',
    'checkpoint.capture:Capturer._keep',
    'checks.settings:SettingsCheck.digest',
    'checks.sampling:SamplingCheck.end_step',
    'step.reporting:Reporter.log_repairs',
    'state:Weights.shared',
    'state:Weights.diverged_parameters',
]
# Without the votes, a parameter that no rank uses gets a gradient of zero.
VOTE_PLACES = [
    'step.sync.reducer:ReducerDriver.cast_vote',
    'step.messages:Vote.encode',
    'comm.channel:Channel.post',
    'comm.channel:Channel.collect',
    'step.messages:Vote.decode',
    'step.sync.reducer:ReducerDriver.commit',
]
# The peers wait for what these send, so all ranks stop guarding.
SHARED_PLACES = [
    'step.sync.ddp:DdpSync.begin_step',
    'step.sync.ddp:DdpSync.before_losses',
    'step.messages:Losses.encode',
    'step.messages:Losses.decode',
    'step.sync.sync_layers:SyncLayers.roots_for',
    'step.sync.ddp:DdpSync.before_backward',
    'tracing.steps:StepTracer.begin_reduction',
    'step.sync.ddp:DdpSync.after_backward',
    *VOTE_PLACES,
    'tracing.steps:StepTracer.end_reduction',
    'step.collectives:CollectiveCheck.note_reduction',
    'step.controller:decide',
    'step.collectives:CollectiveCheck.check_since_reduction',
    'comm.channel:Channel.collect_round',
    'step.record:LatestUpdate.following',
    'checks.drift:DriftCheck.compare_weights',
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
    pause = 3 * ('Probe' in place)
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
    decays = sgd(weight_decay=0.1)  # tells zero from None
    job = Job(guarded, net, ddp, decays, drift_interval=2, **options)
    job.train(loss_with_a_collective, 6, after=lambda n: place and at(1, 2, n) and plant(place))
    return job.finish()


@functools.lru_cache(maxsize=None)
def stock_of(variant):
    return launch.run(3, train_until_a_bug, False, variant)


VARIANTS = ['plain', 'SyncBN', 'find_unused', 'skip']


def hardest_variant(place):
    """Return the variant that depends most on this place. CI runs only that one."""
    if 'sync' in place and 'reducer' not in place:
        return 'SyncBN'  # whose collectives fix the order in backward
    if place in VOTE_PLACES:
        return 'plain'  # whose buckets overlap with backward
    if 'controller' in place or 'collectives' in place:
        return 'skip'  # which also decides about drops and lockstep
    return 'find_unused'  # in which DDP adds an all-reduce of its own


@pytest.mark.parametrize(
    ('place', 'variant'),
    [
        (place, variant) if variant == hardest_variant(place) else slow(place, variant)
        for place in SHARED_PLACES
        for variant in VARIANTS
        if variant == 'SyncBN' or 'sync_layers' not in place
        if variant != 'find_unused' or place not in VOTE_PLACES
    ],
)
def test_bug_on_which_the_peers_depend(place, variant):
    outcomes = launch.attempt(3, train_until_a_bug, True, variant, place)
    output = launch.report(outcomes)
    assert [outcome.value for outcome in outcomes] == stock_of(variant), output
    assert output.count('the guard has a bug. Training goes on, but only hangs') == 1, output


def train_two_heads(how, place):
    net = nn.ModuleList([mlp(), mlp()])
    net.forward = lambda x, both=True: [head(x).pow(2).mean() for head in net[: 1 + both]]
    decays = sgd(weight_decay=0.1)
    job = Job(True, net, dict(find_unused_parameters=how == 'unused everywhere'), decays)
    for step in range(1, 5):
        if place and at(1, 3, step):
            plant(place)
        with job.guard.step():
            job.optimizer.zero_grad()
            both = how == 'two backwards' or (how == 'clipping' and not dist.get_rank())
            first, *others = job.model(batch(step), both)
            if how == 'two backwards':
                job.guard.parse_losses({'loss': first})[0].backward()
                others[0].backward()
            else:
                sum(others, first).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            job.optimizer.step()
    return job.finish()


@pytest.mark.parametrize(
    ('how', 'place'),
    [
        ('two backwards', 'step.sync.ddp:DdpSync.begin_step'),
        ('two backwards', 'step.messages:Vote.encode'),
        ('clipping', 'step.sync.ddp:DdpSync.begin_step'),
        ('clipping', 'step.messages:Vote.encode'),
        ('unused everywhere', 'step.messages:Vote.encode'),
        ('unused everywhere', 'step.messages:Vote.decode'),
        ('unused everywhere', 'step.sync.reducer:ReducerDriver.commit'),
    ],
)
def test_ranks_stay_equal_under_a_disabled_guard(how, place):
    first, second = outcomes = launch.attempt(2, train_two_heads, how, place)
    assert first.value == second.value is not None, launch.report(outcomes)
    assert 'IndexError: planted' in second.output


def drop_and_then_meet_a_bug():
    job = Job(on_bad_step='skip')
    job.train(lambda m, step: squares(m, step) * (float('nan') if step == 2 else 1), 2)
    assert job.guard.dropped
    plant('step.sync.ddp:DdpSync.begin_step')
    before = job.net[0].bias.tolist()
    job.train(steps=1)
    return job.guard.dropped, before != job.net[0].bias.tolist()


def test_updates_go_on_after_a_bug_that_follows_a_drop():
    outcomes = launch.attempt(2, drop_and_then_meet_a_bug)
    assert [outcome.value for outcome in outcomes] == [(False, True)] * 2, launch.report(outcomes)
    assert all('IndexError: planted' in outcome.output for outcome in outcomes)


def meet_a_nan_and_a_bug(place):
    job = Job()
    plant(place)
    job.train(lambda m, step: squares(m, step) * float('nan'))


def test_bug_in_giving_a_verdict_does_not_let_the_job_go_on():
    outcomes = launch.attempt(2, meet_a_nan_and_a_bug, 'tracing.tracer:RankTracer.submit')
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert 'had a non-finite loss at step 1' in outcomes[0].output


class Preempted(Exception):
    pass


def raise_once(number, _):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


class Raiser:
    def __call__(self, *_):
        raise Preempted


def interrupt_the_guard(handler):
    """Run in a process of its own, as a test worker may run its tests off the main thread."""

    @failsafe('nothing')
    def interrupted():
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(launch.DEADLINE)

    signal.signal(signal.SIGUSR1, handler)
    try:
        interrupted()
    except Preempted:
        return 'raised'
    return 'swallowed'


@pytest.mark.parametrize('handler', [raise_once, Raiser()], ids=['uninstalls itself', 'object'])
def test_error_of_a_signal_handler_is_no_bug_of_ours(handler):
    assert launch.run(0, interrupt_the_guard, handler) == ['raised']


def train_with_a_broken_monitor(rank):
    if dist.get_rank() == rank:
        children._BOOT += 'import mmddp_guard.monitor.server as s; s.Monitor._check_rank = 1\n'
    return train(True, pause=1)


@pytest.mark.parametrize('rank', [0, 1])
def test_bug_in_a_monitor(rank, stock):
    outcomes = launch.attempt(2, train_with_a_broken_monitor, rank)
    assert [outcome.value for outcome in outcomes] == stock, launch.report(outcomes)
    assert outcomes[rank].output.count('monitor has ended. Training goes on') == 1
