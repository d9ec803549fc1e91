"""The hook under MMCV 1.x's runners, also on Python 3.7 and torch 1.7."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
from mmcv.cnn import MODELS

from tests.mmcv1_host import job
from tests.support import hosted, launch, toy
from tests.support.checks import assert_close, assert_identical, assert_matches_replay
from tests.support.toy import BACKGROUND, HEALTHY, ROUGH, plan_with

pytestmark = pytest.mark.on_old_torch('MMCV 1.6 has other hooks')

Setup = functools.partial(toy.Setup, keep_zeros=True)  # as zero_grad does before torch 2.0
ODD = [
    [HEALTHY, {'acc': 'number', 'loss_box': 'none', 'loss_cls': 'tuple'}, {}],
    [dict(reversed(list(HEALTHY.items()))), HEALTHY, {**HEALTHY, 'new': 'count'}],
]
METRIC_ONLY = [[{'acc': 'tensor'}, HEALTHY, {'acc': 'number'}]]
PLAN = ROUGH + ODD


@pytest.mark.parametrize('base', job.BASES)
@pytest.mark.parametrize('by_epoch', [True, False])
def test_hook_repairs(base, by_epoch):
    setup = Setup('torch')
    results = launch.run(3, job.train, setup, PLAN, base=base, by_epoch=by_epoch)
    assert_matches_replay(results, setup, PLAN)
    assert 'rank 0 had no value for loss_box, loss_kernel' in results[0].messages[1]
    assert results[0].messages[-1].startswith('mmddp_guard: repaired 9 of 10 steps')


@pytest.mark.parametrize('base', job.BASES)
def test_the_import_alone_repairs_nothing(base):
    plan = plan_with({**HEALTHY, 'loss_box': 'constant'}, 2)
    outcomes = launch.attempt(2, job.train, Setup(), plan, hooks=[], base=base, group_timeout=5)
    output = launch.report(outcomes)
    assert any(outcome.status for outcome in outcomes), output
    assert re.search(f'finished reduction|EnforceNotMet|{launch.TIMED_OUT}', output), output


@pytest.mark.parametrize(
    'options',
    [
        {'hooks': [{'type': 'DDPGuardHook', 'priority': 'HIGHEST'}]},
        {'hooks': [{'type': 'DDPGuardHook', 'priority': 'LOWEST'}] * 2},
        {'hooks': [], 'wrapper': {}},
        {'wrapper': {'warn_after': 30}},
    ],
    ids=['before the optimizer', 'twice', 'wrapper', 'both'],
)
def test_other_ways_to_switch_it_on(options):
    results = launch.run(3, job.train, Setup('torch'), PLAN, validate=True, **options)
    assert_matches_replay(results, Setup('torch'), PLAN)


@pytest.mark.parametrize(
    'setup',
    [
        Setup('torch', 'reentrant', clip=0.3),
        Setup(find_unused=True),
        Setup(accumulate=2),
        Setup(scaler=True, clip=0.3),
        Setup('torch', scaler=True, accumulate=2),
    ],
)
def test_optimizer_hooks(setup):
    assert_matches_replay(launch.run(3, job.train, setup, PLAN), setup, PLAN)


@pytest.mark.parametrize('base', job.BASES)
def test_healthy_run_is_bit_identical(base):
    setup, plan = Setup('torch', dtype=torch.float32), [[HEALTHY] * 3] * 6
    stock, guarded = (
        launch.run(3, job.train, setup, plan, hooks=hooks, base=base)[0] for hooks in ([], job.HOOK)
    )
    assert_identical(guarded.weights, stock.weights)
    assert list(guarded.logs[0]) == list(stock.logs[0])


@pytest.mark.parametrize('base', job.BASES)
def test_none_losses_in_one_process(base):
    plan = [[HEALTHY], [dict.fromkeys(HEALTHY, 'none')], [{**HEALTHY, 'loss_box': 'none'}]]
    assert_matches_replay(launch.run(0, job.train, Setup(), plan, base=base), Setup(), plan)


@pytest.mark.parametrize('base', job.BASES)
def test_val_step(base):
    results = launch.run(3, job.train, Setup(), PLAN, validate=True, base=base)

    def hold_at_the_trained_weights(step, net):
        net.load_state_dict(results[0].weights)

    _, expected = toy.replay(Setup(), PLAN, before_step=hold_at_the_trained_weights)
    for result in results:
        assert result.extra == [pytest.approx(log) for log in expected]


@pytest.mark.parametrize('base', job.BASES)
@pytest.mark.parametrize('override', ['super', 'static', 'local'])
def test_override_of_the_parser_keeps_its_effect(base, override):
    plan = METRIC_ONLY + PLAN + METRIC_ONLY
    results = launch.run(3, job.train, Setup(), plan, validate=True, base=base, override=override)
    assert_matches_replay(results, Setup(), plan, total_of=hosted.reweighed_total)


def count_collectives(base):
    runner = job.build(Setup(), ROUGH, base=base)
    launched = []
    torch.distributed.all_reduce = lambda *args, **kwargs: launched.append(args)
    job.finish(runner, ROUGH)
    return len(launched)


@pytest.mark.parametrize('base', [base for base in job.BASES if base != 'own'])
def test_stock_parser_is_replaced_and_launches_nothing(base):
    assert launch.run(3, count_collectives, base) == [0, 0, 0]


def train_and_resume(plan):
    first = job.build(Setup('torch'), plan)
    job.finish(first, plan)
    first._epoch = 0  # save_checkpoint expects to be called inside the epoch
    first.save_checkpoint(f'rank{first.rank}', 'saved.pth', create_symlink=False)
    second = job.build(Setup('torch'), plan)
    second._max_epochs = 2
    second.resume(f'rank{first.rank}/saved.pth')
    return job.finish(second, plan)


def test_resuming():
    resumed = launch.run(3, train_and_resume, ROUGH)[0]
    straight = launch.run(3, train_two_epochs, ROUGH)[0]
    assert_close(resumed.weights, straight.weights)
    assert 'repaired step 9 (epoch 2, iteration 1)' in resumed.messages[1]


def train_two_epochs(plan):
    runner = job.build(Setup('torch'), plan)
    runner._max_epochs = 2
    return job.finish(runner, plan)


def train_and_read_the_log(plan):
    runner = job.build(Setup(), plan)
    job.finish(runner, plan)
    return [log.read_text() for log in Path('work').glob('*.log.json')]


def test_logger_with_a_key_that_is_absent_for_whole_intervals():
    plan = [[BACKGROUND] * 2] * 2 + [[HEALTHY, BACKGROUND]] * 2 + [[BACKGROUND] * 2] * 4
    (log,) = launch.run(2, train_and_read_the_log, plan)[0]
    rows = [row for row in map(json.loads, log.splitlines()) if 'loss' in row]
    assert ['loss_box' in row for row in rows[:2]] == [False, True]
    assert len(rows) == 4
    assert 'NaN' not in log


def test_hook_and_wrapper_must_agree():
    hooks = [{'type': 'DDPGuardHook', 'warn_after': 5}]
    (outcome,) = launch.attempt(1, job.train, Setup(), [], hooks=hooks, wrapper={'warn_after': 6})
    assert 'option warn_after is given twice, as 5 and as 6' in outcome.output


def test_parser_from_the_registry():
    import mmddp_guard  # noqa: F401

    loss, log_vars = MODELS.build({'type': 'GuardedLossParser'})({'loss_a': 3, 'loss_b': None})
    loss.backward()
    assert log_vars == {'loss_a': 3, 'loss': 3}
