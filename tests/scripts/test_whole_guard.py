"""What an unedited script gets besides repair: dropped steps, loss keys and image names."""

import copy
import functools
import math

import pytest
import torch
from torch.utils import data

from tests.scripts import loops
from tests.scripts.loops import unedited
from tests.support import checks, launch, loop, mishaps, toy, verdicts
from tests.support.toy import BACKGROUND, HEALTHY, Setup

pytestmark = [
    pytest.mark.on_nccl('steps are inferred while the CPU runs ahead'),
    pytest.mark.on_old_torch('the constructors that the guard wraps differ'),
]

SKIP = dict(on_bad_step='skip')
SETUPS = {
    'SyncBN': Setup('torch'),
    'accumulation': Setup(accumulate=2),
    **({'scaler': Setup(scaler=True)} if loop.HAS_CPU_SCALER else {}),
}


@pytest.mark.parametrize('name', SETUPS)
def test_a_nan_step_is_dropped(name):
    setup, plan = SETUPS[name], [*loops.PLAN, [HEALTHY] * 3]
    omitted = mishaps.lost_steps(setup, [mishaps.Mishap(2, 1)])
    expected, _ = toy.replay(setup, plan, omitted=omitted)
    for weights in launch.run(3, unedited, loops.plain, setup, plan, spoil=(2, 1), options=SKIP):
        checks.assert_close(weights, expected)


@pytest.mark.parametrize(
    'script', [loops.uneven_micro_batches, loops.skips_a_nan_by_itself, loops.adversarial]
)
def test_skip_changes_no_healthy_script(script):
    guarded = launch.run(3, unedited, script, options=SKIP)
    checks.assert_identical(guarded[0], launch.run(3, unedited, script, guarded=False)[0])


class OwnStep(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


@pytest.mark.parametrize('kind', [torch.optim.SGD, OwnStep])
def test_a_closure_drops_its_step(kind):
    make = functools.partial(kind, **toy.SGD)
    expected, _ = toy.replay(Setup(), [[HEALTHY] * 2] * 4, omitted=[2])
    for weights in launch.run(2, unedited, loops.with_a_closure, (2, 1), make, options=SKIP):
        checks.assert_close(weights, expected)


def prefetched(loader):
    """One batch ahead, as accelerate's loaders are."""
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def over_files(feed, bad_step):
    net = toy.Net(Setup())
    model, optimizer = loop.wrap(net), torch.optim.SGD(net.parameters(), **toy.SGD)
    files = [(step, f'train/{loop.rank()}_{step}.jpg') for step in range(5)]
    for (step,), _ in feed(data.DataLoader(files)):
        if not step and feed is iter:
            continue
        is_odd = loop.rank() == 1
        x = toy.inputs(int(step), loop.rank(), torch.float64).to(launch.device())
        loss_dict = model(x, BACKGROUND if is_odd and step == 1 else HEALTHY)
        loss_dict['loss_cls'] = loss_dict['loss_cls'] * (
            math.nan if is_odd and step == bad_step else 1
        )
        toy.plain_total(loss_dict).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(('feed', 'step'), [(iter, 3), (prefetched, 3), (prefetched, 4)])
def test_messages_name_the_keys_and_the_files(feed, step, tmp_path):
    stop = verdicts.stop(tmp_path, 2, unedited, over_files, feed, step)
    assert 'rank 1 had no value for loss_box, loss_kernel' in stop.output
    assert 'rank 1 had loss_cls = nan' in stop.text
    assert f"rank 1's batch: train/1_{step}.jpg" in stop.text


def train_a_copy():
    model = copy.deepcopy(loop.wrap(toy.Net(Setup())))
    # As for an EMA. In old torch a copy is a collective, so one rank cannot make it alone.
    spare = copy.deepcopy(model) if loop.rank() == 0 or toy.TORCH < (1, 9) else None
    optimizer = torch.optim.SGD(model.parameters(), **toy.SGD)
    for step, batches in enumerate(loops.PLAN):
        loops.loss_of(model, step, batches[loop.rank()]).backward()
        optimizer.step()
        toy.zero_grad(model, Setup())
    del spare
    return toy.weights_of(model.module)


def test_a_copy_of_a_ddp_model_is_guarded():
    for weights in launch.run(3, unedited, train_a_copy):
        checks.assert_close(weights, toy.replay(Setup(), loops.PLAN)[0])


def train_unwrapped(steps=1, then_wraps=False):
    net = toy.Net(Setup()).to(launch.device())
    optimizer = torch.optim.SGD(net.parameters(), **toy.SGD)
    for step in range(steps):
        loops.loss_of(net, step).backward()
        optimizer.step()
    if then_wraps:
        loops.plain(Setup(), [[toy.HEALTHY] * 2] * 2)
    print('the end of training', flush=True)


@pytest.mark.parametrize(('size', 'reason'), [(0, 'one process'), (2, 'nor by fully_shard')])
def test_a_short_job_is_told_at_its_end_why_nothing_was_guarded(size, reason):
    output = launch.attempt(size, unedited, train_unwrapped)[0].output
    assert output.index('the end of training') < output.index('NOT guarded') < output.index(reason)


def test_a_long_job_is_told_after_warn_after():
    output = launch.attempt(0, unedited, train_unwrapped, 9, options=dict(warn_after=1e-6))[
        0
    ].output
    assert output.index('NOT guarded') < output.index('the end of training')
    assert output.count('NOT guarded') == 1


def test_a_reference_model_may_train_first():
    output = launch.report(launch.attempt(2, unedited, train_unwrapped, 3, then_wraps=True))
    assert (output.count('mmddp_guard: '), 'repaired 0 of 2 steps' in output) == (2, True), output
