"""The hook and the wrapper under MMEngine's Runner."""

import os
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import EMAHook
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.registry import MODEL_WRAPPERS, MODELS

from tests.mmengine_host import job
from tests.mmengine_host.job import HOOK, WRAPPER
from tests.support import hosted, launch, loop, toy
from tests.support.checks import assert_close, assert_identical, assert_matches_replay
from tests.support.toy import BACKGROUND, HEALTHY, ROUGH, Setup, plan_with

WAYS = {
    'hook': HOOK,
    'wrapper': WRAPPER,
    'both': {**HOOK, **WRAPPER},
    'default_hooks': {'default_hooks': {'guard': {'type': 'DDPGuardHook'}}},
    'two hooks': {'custom_hooks': [{'type': 'DDPGuardHook', 'priority': p} for p in (0, 100)]},
}


@pytest.mark.parametrize('way', WAYS)
def test_each_way_to_switch_it_on_acts_once(way):
    results = launch.run(3, job.train, Setup('torch'), ROUGH, WAYS[way])
    assert_matches_replay(results, Setup('torch'), ROUGH)
    messages = results[0].messages
    assert sum('guarding losses and gradients' in line for line in messages) == 1
    assert 'repaired step 1 (epoch 1, iteration 1)' in messages[1]
    assert messages[-1].startswith('mmddp_guard: repaired 7 of 8 steps')


@pytest.mark.parametrize('way', ['hook', 'wrapper'])
def test_none_losses_in_one_process(way):
    plan = [[HEALTHY], [dict.fromkeys(HEALTHY, 'none')], [{**HEALTHY, 'loss_box': 'none'}]]
    assert_matches_replay(launch.run(0, job.train, Setup(), plan, WAYS[way]), Setup(), plan)


def test_the_import_alone_repairs_nothing():
    outcomes = launch.attempt(2, job.train, Setup(), plan_with(BACKGROUND, 2), {}, group_timeout=10)
    assert 'Expected to have finished reduction' in outcomes[1].output


@pytest.mark.on_nccl('this is what most users run')
@pytest.mark.parametrize('way', ['hook', 'wrapper'])
def test_healthy_run_is_bit_identical(way):
    setup, plan = Setup('torch', dtype=torch.float32), [[HEALTHY] * 3] * 6
    stock, guarded = (launch.run(3, job.train, setup, plan, c)[0] for c in ({}, WAYS[way]))
    assert_identical(guarded.weights, stock.weights)
    assert list(guarded.logs[0]) == list(stock.logs[0])


def scale_after_training(setup, plan):
    def scale(runner):
        assert runner.optim_wrapper.loss_scaler.is_enabled()
        return runner.optim_wrapper.loss_scaler.get_scale()

    return job.finish(job.build(setup, plan, HOOK), scale)


@pytest.mark.on_nccl('this is what most users run')
@pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler')
@pytest.mark.parametrize('accumulate', [1, 2])
def test_amp(accumulate):
    setup = Setup(scaler=True, clip=0.3, accumulate=accumulate)
    results = launch.run(3, scale_after_training, setup, ROUGH)
    assert_matches_replay(results, setup, ROUGH)
    assert results[0].extra == 256


@pytest.mark.parametrize(
    'setup', [Setup('torch', 'reentrant', accumulate=4, clip=0.3), Setup(find_unused=True)]
)
def test_optimizer_wrapper_features(setup):
    results = launch.run(3, job.train, setup, ROUGH, HOOK, hooks=[job.ParsesOnRank0()])
    assert_matches_replay(results, setup, ROUGH)


def train_with_ema(plan):
    ema = EMAHook(momentum=0.5)
    runner = job.build(Setup(), plan, HOOK, hooks=[ema])
    return job.finish(runner, lambda _: toy.weights_of(ema.ema_model.module.net))


def test_ema():
    average = toy.replay(Setup(), ROUGH[:1])[0]
    for length in range(2, len(ROUGH) + 1):
        weights = toy.replay(Setup(), ROUGH[:length])[0]
        average = {name: (average[name] + weights[name]) / 2 for name in weights}
    for result in launch.run(3, train_with_ema, ROUGH):
        assert_close(result.extra, average)


def train_and_resume(plan):
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'  # MMEngine 0.10.7 on torch 2.6 and later
    saving = {'checkpoint': {'type': 'CheckpointHook', 'by_epoch': False, 'interval': 2}}
    config, loops = {**HOOK, 'default_hooks': saving}, {'by_epoch': False, 'max_iters': len(plan)}
    job.train(Setup('torch'), plan, config, train_cfg=dict(loops))
    torch.distributed.barrier()
    config.update(load_from='work/iter_2.pth', resume=True)
    return job.train(Setup('torch'), plan, config, train_cfg=dict(loops))


def test_resuming_an_iteration_based_run():
    results = launch.run(3, train_and_resume, ROUGH)
    assert_close(results[2].weights, toy.replay(Setup('torch'), ROUGH)[0])
    assert 'repaired step 3.' in results[0].messages[1]


@pytest.mark.parametrize(
    'model_type', [job.CallsSuper, job.SumsLogVars, job.ReducesEachKey, job.ParsesInForward]
)
def test_override_of_the_parser_keeps_its_effect(model_type):
    plan = [*ROUGH, [HEALTHY, {'acc': 'number', 'loss_box': 'none', 'loss_cls': 'tuple'}, {}]]
    results = launch.run(3, job.train, Setup('torch'), plan, HOOK, model_type)
    assert_matches_replay(results, Setup('torch'), plan, total_of=hosted.reweighed_total)


def test_override_with_its_own_conventions_gets_what_it_expects():
    plan = [[HEALTHY] * 2] * 3
    for result in launch.run(2, job.train, Setup(), plan, HOOK, job.NamesNoLoss):
        assert_close(result.weights, toy.replay(Setup(), plan, hosted.reweighed_total)[0])


def test_own_train_step_may_differentiate_log_vars():
    plan = [[batches[0]] for batches in ROUGH]
    (result,) = launch.run(0, job.train, Setup(), plan, HOOK, job.OwnTrainStep)
    assert_close(result.weights, toy.replay(Setup(), plan, hosted.reweighed_total)[0])


def test_loop_that_bypasses_train_step():
    loops = {'type': job.LoopWithoutTrainStep, 'max_epochs': 1}
    for result in launch.run(3, job.train, Setup('torch'), ROUGH, HOOK, train_cfg=loops):
        assert_close(result.weights, toy.replay(Setup('torch'), ROUGH)[0])


def train_and_read_the_log(plan):
    def read(runner):
        assert next(h for h in runner.hooks if isinstance(h, job.Recorder)).types == {torch.Tensor}
        return Path(runner.log_dir, f'{runner.timestamp}.log').read_text()

    return job.finish(job.build(Setup(), plan, HOOK), read).extra


def test_log_file_with_a_key_that_is_absent_for_whole_intervals():
    plan = [[BACKGROUND] * 2] * 2 + [[HEALTHY, BACKGROUND]] * 2 + [[BACKGROUND] * 2] * 4
    log = launch.run(2, train_and_read_the_log, plan)[0]
    lines = [line for line in log.splitlines() if 'Epoch(train)' in line]
    assert ['loss_box' in line for line in lines[:2]] == [False, True]
    assert len(lines) == 4
    assert not any('nan' in line for line in lines)
    assert 'mmddp_guard: repaired 8 of 8 steps' in log


def train_without_a_runner(plan):
    model = job.Model(Setup(), plan).to(launch.device())
    wrapper = MODEL_WRAPPERS.build({**WRAPPER['model_wrapper_cfg'], 'module': model})
    optimizer = OptimWrapper(torch.optim.SGD(model.parameters(), **toy.SGD))
    for step in range(len(plan)):
        wrapper.train_step({'step': step}, optimizer)
    return toy.weights_of(model.net), wrapper.broadcast_buffers


def test_wrapper_without_a_runner():
    for weights, broadcasts_buffers in launch.run(3, train_without_a_runner, ROUGH):
        assert_close(weights, toy.replay(Setup(), ROUGH)[0])
        assert not broadcasts_buffers


def methods_before_and_after():
    def methods():
        return [dict(vars(kind)) for kind in (BaseModel, MMDistributedDataParallel, job.CallsSuper)]

    before = methods()
    job.train(Setup(), plan_with(BACKGROUND, 2), HOOK, job.CallsSuper)
    return before == methods()


def test_patches_end_with_training():
    assert launch.run(2, methods_before_and_after) == [True, True]


@pytest.mark.parametrize(
    ('hook', 'wrapper', 'complaint'),
    [
        ({'warn_afterr': 1}, {}, "unknown option 'warn_afterr'. Did you mean warn_after?"),
        ({}, {'lock_step': True}, "unknown option 'lock_step'. Did you mean lockstep?"),
        ({}, {'warn_after': '60'}, 'option warn_after must be a number'),
        ({'warn_after': 5}, {'warn_after': 6}, 'option warn_after is given twice, as 5 and as 6'),
    ],
)
@pytest.mark.parametrize('size', [0, 1])
def test_bad_options_are_named(hook, wrapper, complaint, size):
    config = {
        'custom_hooks': [{'type': 'DDPGuardHook', **hook}],
        'model_wrapper_cfg': {'type': 'GuardedDistributedDataParallel', **wrapper},
    }
    (outcome,) = launch.attempt(size, job.train, Setup(), [[HEALTHY]], config)
    assert outcome.status == 1
    assert complaint in outcome.output


def test_a_static_graph_is_said_to_be_unrepaired_and_still_trains():
    setup, plan, config = (
        Setup(),
        [[HEALTHY] * 2] * 3,
        {'model_wrapper_cfg': {'static_graph': True}},
    )
    results = launch.run(2, job.train, setup, plan, {**HOOK, **config})
    assert_matches_replay(results, setup, plan)
    assert (
        results[0].messages[0].startswith('mmddp_guard: gradient repair is OFF with static_graph')
    )


@pytest.mark.skipif(toy.TORCH < (2, 3), reason='torch fails to compile SGD')
def test_a_compiled_train_step_is_repaired():
    plan = toy.plan_with(toy.BACKGROUND, 2, length=4)
    results = launch.run(2, job.train, Setup(), plan, {**HOOK, 'compile': {'backend': 'eager'}})
    assert_matches_replay(results, Setup(), plan)


def train_from_a_pure_python_config(plan):
    path = Path(f'config{loop.rank()}.py')  # the ranks share a folder
    path.write_text(
        'from mmengine.config import read_base\n'
        'from mmddp_guard import DDPGuardHook\n'
        'custom_hooks = [dict(type=DDPGuardHook)]\n'
    )
    config = Config.fromfile(str(path), lazy_import=True)
    return job.train(Setup(), plan, {'custom_hooks': config.custom_hooks})


def test_pure_python_config():
    assert_matches_replay(launch.run(3, train_from_a_pure_python_config, ROUGH), Setup(), ROUGH)


def test_parser_from_the_registry():
    import mmddp_guard  # noqa: F401

    parser = MODELS.build({'type': 'GuardedLossParser'})
    loss, log_vars = parser({'loss_a': [torch.ones(3), 2], 'loss_b': None, 'acc': 50})
    loss.backward()
    assert {key: value.item() for key, value in log_vars.items()} == dict(loss=3, loss_a=3, acc=50)
