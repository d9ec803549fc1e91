"""Bad steps, drift and the emergency checkpoint under MMEngine's Runner."""

import functools
import os

import pytest
import torch
from mmengine.hooks import EMAHook, Hook

from tests.mmengine_host import job
from tests.support import gpu, hosted, launch, loop, mishaps, toy, verdicts
from tests.support.checks import assert_close
from tests.support.mishaps import Mishap
from tests.support.toy import HEALTHY, Setup

PLAN = [[HEALTHY] * 2] * 9
SKIP = {'custom_hooks': [{'type': 'DDPGuardHook', 'on_bad_step': 'skip'}]}
PLANNED = [Mishap(0, 1), Mishap(3, 0, 'nan', 'loss'), Mishap(4, 1, 'memory', 'backward')]
EVERY_2 = {'checkpoint': {'type': 'CheckpointHook', 'by_epoch': False, 'interval': 2}}


def what_is_left(runner):
    (ema,) = [hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)]
    logged = runner.message_hub.get_scalar('train/loss').data[0].tolist()
    return (
        mishaps.state_of(getattr(runner.model, 'module', runner.model).net),
        int(ema.steps),
        logged,
    )


def train(setup, planned, config, model_type=job.Model, **options):
    hosted.MISHAPS[:] = planned
    runner = job.build(setup, PLAN, config, model_type, hooks=[EMAHook()], **options)
    return job.finish(runner, what_is_left).extra


@pytest.mark.parametrize(
    ('setup', 'size'),
    [
        (Setup('torch', clip=0.5), 2),
        (Setup('torch', accumulate=3), 2),
        (Setup(accumulate=3), 0),
        pytest.param(
            Setup(scaler=True, dtype=torch.float32),
            2,
            marks=pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler'),
        ),
    ],
)
def test_dropped_steps_leave_no_trace(setup, size):
    planned = [mishap._replace(rank=mishap.rank * bool(size)) for mishap in PLANNED]
    states, ema_steps, logged = zip(*launch.run(size, train, setup, planned, SKIP))
    mishaps.assert_left_no_trace(states, setup, planned, 9, 0.05 if setup.scaler else 1e-9)
    omitted = mishaps.lost_steps(setup, planned)
    _, logs = toy.replay(setup, [step[: max(size, 1)] for step in PLAN], omitted=omitted)
    assert ema_steps[0] == len(logs)
    assert logged[0] == pytest.approx([log['loss'] for log in logs], rel=0.05 * setup.scaler + 1e-6)


@pytest.mark.parametrize('model_type', [job.Model, job.CallsSuper, job.OwnTrainStep])
def test_nan_stops_before_the_update(model_type, tmp_path):
    planned = [Mishap(3, 1, 'nan', 'loss')]
    stop = verdicts.stop(tmp_path, 2, train, Setup(), planned, job.HOOK, model_type)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('nonfinite', [1])
    assert 'rank 1 had loss_box = nan' in stop.text
    assert stop.verdict['checkpoint']['step'] == 3


def test_loop_of_its_own_cannot_drop(tmp_path):
    by_hand = {'type': job.LoopWithoutTrainStep, 'max_epochs': 1}
    planned = [Mishap(3, 1, 'nan', 'loss')]
    stop = verdicts.stop(tmp_path, 2, train, Setup(), planned, SKIP, train_cfg=by_hand)
    assert stop.verdict['kind'] == 'nonfinite'
    assert 'the step cannot be dropped' in stop.text


class Drifts(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.rank == 1 and batch_idx == 3:
            next(runner.model.parameters()).data += 0.001


def train_into(fault):
    hosted.MISHAPS[:] = [Mishap(3, 1, 'nan', 'backward')] * (fault == 'nonfinite')
    config = {**job.HOOK, 'default_hooks': EVERY_2}
    job.train(Setup(), PLAN, config, hooks=[Drifts()] * (fault == 'drift'))


@pytest.mark.parametrize('fault', ['drift', 'nonfinite'])
def test_damage_reaches_no_checkpoint(fault, tmp_path):
    stop = verdicts.stop(tmp_path, 2, train_into, fault)
    assert (stop.verdict['kind'], stop.verdict['step']) == (fault, 4)
    saved = ['emergency_iter_3.pth'] * (fault == 'nonfinite')  # from before that update
    assert sorted(path.name for path in tmp_path.glob('work/*.pth')) == [*saved, 'iter_2.pth']
    assert saved or f'The last good checkpoint is {tmp_path}/work/iter_2.pth' in stop.output


def train_with_a_schedule(accumulate, planned, folder, by_epoch=False, **config):
    hosted.MISHAPS[:] = planned
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
    os.chdir(folder)
    length = None if by_epoch else {'by_epoch': False, 'max_iters': len(PLAN)}
    setup, config = Setup(accumulate=accumulate), {**job.HOOK, **config}
    runner = job.build(setup, PLAN, config, hooks=[EMAHook()], train_cfg=length)
    runner.param_schedulers = [{'type': 'ExponentialLR', 'gamma': 0.9, 'by_epoch': False}]
    return job.finish(runner, lambda it: (*what_is_left(it)[:2], it.optim_wrapper.get_lr())).extra


@pytest.mark.parametrize(('accumulate', 'by_epoch'), [(1, False), (3, False), (3, True)])
def test_resume_flag_picks_up_the_emergency_checkpoint(accumulate, by_epoch, tmp_path):
    job_in = functools.partial(train_with_a_schedule, accumulate, by_epoch=by_epoch)
    verdicts.stop(tmp_path, 2, job_in, [Mishap(5, 0, place='before forward')], tmp_path)
    resumed, _ = launch.run(2, job_in, [], tmp_path, resume=True)
    whole, _ = launch.run(2, job_in, [], '.')
    assert resumed[2]['lr'] == pytest.approx(whole[2]['lr'])
    assert_close(resumed[0], whole[0])


class CutsTheLink(Hook):
    """Just before one step's reduction, so that the host queues that step's update."""

    def __init__(self, iteration):
        self.iteration = iteration

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 == self.iteration:
            gpu.cut_link(noticed=True)


def train_until(length, cut_at, accumulate, by_epoch):
    setup, unit = Setup(accumulate=accumulate), 'max_epochs' if by_epoch else 'max_iters'
    config = {
        **job.HOOK,
        'default_hooks': {
            'checkpoint': {'type': 'CheckpointHook', 'by_epoch': by_epoch, 'interval': 1}
        },
    }
    config['default_hooks']['logger'] = {
        'type': 'LoggerHook',
        'interval': 100,
        'log_metric_by_epoch': by_epoch,
    }
    runner = job.build(
        setup,
        PLAN[:4],
        config,
        hooks=[CutsTheLink(cut_at)],
        train_cfg={'by_epoch': by_epoch, unit: length},
    )
    runner.param_schedulers = [{'type': 'ExponentialLR', 'gamma': 0.9, 'by_epoch': False}]
    runner.train()


@pytest.mark.nccl_only
@pytest.mark.softgpu_only
@pytest.mark.parametrize(
    ('accumulate', 'by_epoch', 'cut_at', 'length', 'name'),
    [(1, False, 3, 2, 'iter_2'), (2, False, 6, 4, 'iter_4'), (1, True, 5, 1, 'epoch_1')],
)
def test_checkpoint_of_a_host_that_ran_ahead(accumulate, by_epoch, cut_at, length, name, tmp_path):
    """It equals the one that MMEngine itself wrote after the last finished update."""
    stop = verdicts.stop(tmp_path, 2, train_until, 4 * length, cut_at, accumulate, by_epoch)
    paths = stop.verdict['checkpoint']['path'], tmp_path / 'work' / f'{name}.pth'
    assert 'emergency' in paths[0], stop.output
    saved, expected = (torch.load(path, weights_only=False) for path in paths)
    for part in ('iter', 'epoch'):
        assert saved['meta'][part] == expected['meta'][part]
    torch.testing.assert_close(saved['state_dict'], expected['state_dict'], rtol=0, atol=0)
    torch.testing.assert_close(saved['optimizer'], expected['optimizer'], rtol=0, atol=0)
    assert saved['param_schedulers'] == expected['param_schedulers']
