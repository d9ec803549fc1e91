"""By default, NaN and infinity stop the job before they do harm."""

import pytest
import torch

from mmddp_guard import GuardError
from mmddp_guard.cli.main import main
from tests.support import launch, loop, mishaps, toy, verdicts
from tests.support.checks import assert_close
from tests.support.mishaps import Mishap
from tests.support.toy import HEALTHY, Setup

pytestmark = pytest.mark.on_nccl("a GPU's losses are checked in another thread")

PLAN = [[HEALTHY] * 3] * 6
needs_scaler = pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler')


def train(edit, setup=Setup(), steps=6, at=(3,), culprit=1, **options):  # noqa: B008
    job = mishaps.MishapJob(setup, [], **options)
    forward = job.forward

    def edited(step, batch):
        losses = forward(step, batch)
        return EDITS[edit](losses) if step + 1 in at and loop.rank() == culprit else losses

    job.forward = edited
    return job.run([[HEALTHY] * 3] * steps).finish()


def with_nan_gradient(loss):
    return loss + (loss * 0).sqrt()


EDITS = {
    'nan': lambda losses: {**losses, 'loss_box': losses['loss_box'] * float('nan')},
    'inf': lambda losses: {**losses, 'loss_box': [losses['loss_box'], float('inf')]},
    'nan and missing': lambda losses: {'loss_cls': losses['loss_cls'] * float('nan')},
    'only missing': lambda losses: {'loss_cls': with_nan_gradient(losses['loss_cls'])},
    'gradient': lambda losses: {**losses, 'loss_cls': with_nan_gradient(losses['loss_cls'])},
    'metric': lambda losses: {**losses, 'acc': float('nan')},
}


@pytest.mark.parametrize(
    ('edit', 'setup', 'words'),
    [
        ('nan', Setup(), 'rank 1 had loss_box = nan'),
        ('inf', Setup('torch'), 'rank 1 had loss_box = inf'),
        ('nan', Setup('torch', accumulate=2), 'rank 1 had loss_box = nan'),
        ('gradient', Setup(), 'not finite, from a finite loss'),
        ('nan and missing', Setup(), 'loss_cls = nan, and no value for loss_box'),
        ('only missing', Setup(), 'loss_kernel, and the gradients are not finite'),
    ],
)
def test_stops_before_the_update(edit, setup, words, tmp_path):
    stop = verdicts.stop(tmp_path, 3, train, edit, setup)
    verdict = stop.verdict
    assert (verdict['kind'], verdict['culprits'], verdict['step']) == ('nonfinite', [1], 3)
    assert words in stop.text
    assert "rank 1's batch: train/1_2.jpg" in stop.text
    saved = torch.load(verdict['checkpoint']['path'], map_location='cpu')
    expected, _ = toy.replay(setup, PLAN[:2])
    assert_close({name: saved['model'][name] for name in expected}, expected)


def save_after_a_nan_in_the_weights(how):
    job = mishaps.MishapJob(Setup(), [])
    for step in range(4 if how == 'go on' else 3):
        job.step(step, HEALTHY)
        if step == 2 and (how != 'close' or loop.rank()):
            job.net.stem[0].bias.data.fill_(float('nan'))
        if how == 'save' and loop.rank() == 0:
            torch.save({'state_dict': job.model.state_dict()}, f'step{step + 1}.pth')
    job.finish()


@pytest.mark.parametrize('how', ['go on', 'save', 'close'])
def test_nan_weights_reach_no_checkpoint(how, tmp_path):
    stop = verdicts.stop(tmp_path, 2, save_after_a_nan_in_the_weights, how)
    assert stop.verdict['kind'] == 'nonfinite'
    assert 'the weights are no longer finite' in stop.text
    if how == 'close':
        assert (stop.verdict['culprits'], stop.verdict['checkpoint']['rank']) == ([1], 0)
        return
    assert not stop.verdict['checkpoint']['saved']
    files = sorted(path.name for path in tmp_path.glob('**/*.pth'))
    assert files == ['step1.pth', 'step2.pth'] * (how == 'save')
    if how == 'save':
        assert f'The last good checkpoint is {tmp_path}/step2.pth' in stop.output


def test_metric_only_warns():
    result, _ = launch.run(2, train, 'metric', at=(2, 3))
    assert sum('rank 1 had acc = nan' in line for line in result.messages) == 1
    assert len(result.logs) == 6


def skip_by_hand():
    job = mishaps.MishapJob(Setup(), [Mishap(1, 1, 'nan')])
    for step in range(3):
        with job.guard.step():
            with torch.no_grad():
                job.guard.parse_losses({'loss': float('inf')})
            loss, log_vars = job.guard.parse_losses(job.forward(step, HEALTHY))
            if log_vars['loss'] == log_vars['loss']:
                loss.backward()
                job.update()
    return job.finish(mishaps.state_of(job.net)).extra


def test_loop_that_skips_nan_by_itself_is_left_alone():
    mishaps.assert_left_no_trace(launch.run(2, skip_by_hand), Setup(), [Mishap(1, 1)], 3)


def catch_it():
    with pytest.raises(GuardError, match='rank 0 had a non-finite loss at step 3'):
        train('nan', culprit=0)


def test_single_process(tmp_path, capsys):
    verdicts.run(tmp_path, 0, catch_it)
    assert main(['explain', str(tmp_path / 'out')]) == 0
    told = capsys.readouterr().out
    assert 'train/0_2.jpg' in told
    assert f'saved step 2 to {tmp_path}/out/emergency_step_2.pth' in told


SCALED = Setup(scaler=True, dtype=torch.float32)


@needs_scaler
def test_scaler_may_skip_many_steps():
    result, _ = launch.run(2, train, 'nan', SCALED, 60, at=range(1, 41))
    assert sum('The loss scaler skips such steps' in line for line in result.messages) == 6
    assert all(weight.isfinite().all() for weight in result.weights.values())


@needs_scaler
@pytest.mark.parametrize(('edit', 'culprits'), [('nan', [1]), ('gradient', [])])
def test_scaler_that_never_recovers(edit, culprits, tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, edit, SCALED, 99, at=range(5, 99))
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('nonfinite', culprits)
    assert 'the loss scaler no longer recovers' in stop.text
    assert 54 <= stop.verdict['step'] <= 64
