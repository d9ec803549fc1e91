"""Bad steps, drift and the emergency checkpoint under MMCV 1.x's runners."""

import pytest
import torch
from mmcv import runner as mmcv_runner

from tests.mmcv1_host import job
from tests.support import hosted, launch, mishaps, toy, verdicts
from tests.support.checks import assert_close
from tests.support.mishaps import Mishap
from tests.support.toy import HEALTHY, Setup

pytestmark = pytest.mark.on_old_torch('MMCV 1.6 has other hooks')

PLAN = [[HEALTHY] * 2] * 9
PLANNED = [Mishap(0, 1), Mishap(3, 0, 'nan', 'loss'), Mishap(4, 1, 'memory', 'backward')]


class CountingEMAHook(mmcv_runner.Hook):
    updates = 0

    def after_train_iter(self, runner):
        self.updates += 1


def train(setup, planned, priority, **options):
    hosted.MISHAPS[:] = planned
    ema, guard = CountingEMAHook(), {'type': 'DDPGuardHook', 'on_bad_step': 'skip'}
    runner = job.build(setup, PLAN, [ema, {**guard, 'priority': priority}], **options)
    job.finish(runner, PLAN)
    state = mishaps.state_of(runner.model.module.net)
    return state, ema.updates, runner.log_buffer.val_history['loss']


@pytest.mark.parametrize(
    ('setup', 'size', 'priority', 'options'),
    [
        (Setup('torch', clip=0.5), 2, 'NORMAL', {}),
        (Setup('torch', accumulate=3), 2, 'HIGHEST', {'by_epoch': False}),
        (Setup(accumulate=3), 0, 'LOWEST', {}),
        (Setup(scaler=True), 2, 'NORMAL', {}),
    ],
)
def test_dropped_steps_leave_no_trace(setup, size, priority, options):
    planned = [mishap._replace(rank=mishap.rank * bool(size)) for mishap in PLANNED]
    states, updates, logged = zip(*launch.run(size, train, setup, planned, priority, **options))
    mishaps.assert_left_no_trace(states, setup, planned, 9)
    omitted = mishaps.lost_steps(setup, planned)
    _, logs = toy.replay(setup, [step[: max(size, 1)] for step in PLAN], omitted=omitted)
    assert updates[0] == len(logs)
    assert logged[0] == pytest.approx([log['loss'] for log in logs])


def train_into(mishap, hooks=(), **options):
    hosted.MISHAPS[:] = [mishap]
    job.train(Setup(), PLAN, hooks=[*job.HOOK, *hooks], **options)


@pytest.mark.parametrize('override', [None, 'local'])
def test_nan_stops_before_the_update(override, tmp_path):
    stop = verdicts.stop(tmp_path, 2, train_into, Mishap(3, 1, 'nan', 'loss'), override=override)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('nonfinite', [1])
    assert 'rank 1 had loss_box = nan' in stop.text
    assert (tmp_path / 'work' / 'latest.pth').resolve().name == 'emergency_iter_3.pth'


def test_nan_gradient_reaches_no_checkpoint(tmp_path):
    every_2 = {'type': 'CheckpointHook', 'by_epoch': False, 'interval': 2}
    mishap = Mishap(3, 1, 'nan', 'backward')
    stop = verdicts.stop(tmp_path, 2, train_into, mishap, [every_2], by_epoch=False)
    assert (stop.verdict['kind'], stop.verdict['step']) == ('nonfinite', 4)
    assert sorted(path.name for path in tmp_path.glob('work/*.pth')) == [
        'emergency_iter_3.pth',
        'iter_2.pth',
        'latest.pth',
    ]


def test_ema_is_saved_as_at_an_epochs_end(tmp_path):
    """Resuming swaps once, so the weights in training belong under the EMA's names."""
    stop = verdicts.stop(tmp_path, 2, train_into, Mishap(3, 1), [{'type': 'EMAHook'}])
    saved = torch.load(stop.verdict['checkpoint']['path'], map_location='cpu')
    assert (saved['meta']['epoch'], saved['meta']['iter']) == (0, 3)
    expected, _ = toy.replay(Setup(), PLAN[:3])
    names = {name: f'ema_net_{name.replace(".", "_")}' for name in expected}
    assert_close({name: saved['state_dict'][names[name]] for name in names}, expected)
