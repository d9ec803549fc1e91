"""Real detectors that raise on a background image, and resuming them with the stock tools."""

import re
import sys

import pytest

from tests.support import launchers, mishaps, verdicts
from tests.support.marks import slow_on_mmengine
from tests.toolboxes import data, running
from tests.toolboxes.models import CENTERNET, MODELS, TOOLBOXES
from tests.toolboxes.running import MIDDLE, dist_train, log_file, with_faulty_head

SKIP = dict(on_bad_step='skip')
IMAGE = f'data/train/images/{MIDDLE}.png'


def with_sync_bn(recipe):
    parts = recipe.overrides['model']
    backbone = dict(parts['backbone'], norm_cfg=dict(type='SyncBN'), norm_eval=False)
    overrides = {**recipe.overrides, 'model': {**parts, 'backbone': backbone}}
    return recipe._replace(overrides=overrides)


ATSS = {name: with_sync_bn(MODELS[name]) for name in MODELS if name.endswith('ATSS')}
RAISING = {f'{name} with SyncBN': with_faulty_head(ATSS[name], 'crash') for name in ATSS}
if 'mmdet3' in TOOLBOXES:
    RAISING['CenterNet'] = CENTERNET


@pytest.mark.parametrize('name', RAISING)
def test_finishes_when_told_to_skip(name, tmp_path):
    status, output = dist_train(tmp_path, RAISING[name], [MIDDLE], ddp_guard=SKIP)
    assert status == 0, output[-6000:]
    assert 'dropped 1 of 4 steps' in log_file(tmp_path)
    assert 'bbox_mAP' in log_file(tmp_path)
    (row,) = mishaps.listed_drops(tmp_path)
    assert (row['step'], row['rank']) == (2, 1)
    assert row['images'] == [{'path': IMAGE, 'ground_truth': False}]


def stopped(name, folder):
    status, output = dist_train(folder, RAISING[name], [MIDDLE])
    (verdict,) = verdicts.stored_verdicts(folder)
    assert (bool(status), verdict['kind'], verdict['culprits']) == (True, 'crash', [1]), output
    assert IMAGE in verdict['text']
    assert verdict['checkpoint']['step'] == 1, verdict['checkpoint']
    return verdict


@pytest.mark.parametrize('name', sorted({'CenterNet'}.intersection(RAISING)))
@pytest.mark.slow
def test_stock_model_stops_at_its_line(name, tmp_path):
    assert re.search(r'at \S*centernet_update_head.py:\d+', stopped(name, tmp_path)['text'])


def assert_resumes(status, output):
    """MMCV 1.x doubles the iteration when the ranks are halved."""
    assert status == 0, output[-6000:]
    assert re.search('resumed epoch:? 0, iter:? [12]', output), output[-6000:]
    assert 'bbox_mAP' in output


@pytest.mark.parametrize('name', ATSS)
@slow_on_mmengine
def test_stock_tools_resume_from_the_emergency_checkpoint(name, tmp_path):
    checkpoint = stopped(f'{name} with SyncBN', tmp_path)['checkpoint']
    (tmp_path / 'mended').touch()
    assert 'dist_train.sh config.py 2' in checkpoint['resume']
    assert_resumes(*running.run(tmp_path, ['bash', '-c', checkpoint['resume']]))

    # And in one process that cannot import this package.
    running.write_config(tmp_path, MODELS[name], False, custom_imports=dict(imports=[]))
    flag = '--resume' if 'mmdet3' in name else '--resume-from'
    script = [running.tools_of(MODELS[name]) / 'train.py', 'config.py', flag, checkpoint['path']]
    variables = dict(PYTHONPATH='', TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1')
    assert_resumes(*running.run(tmp_path, [sys.executable, *script], **variables))


@pytest.mark.parametrize('name', ATSS)
@pytest.mark.slow
def test_job_that_loses_a_rank_picks_up_by_itself(name, tmp_path):
    recipe = with_faulty_head(ATSS[name], 'killed')
    data.write(tmp_path / 'data', [MIDDLE])
    running.write_config(tmp_path, recipe)
    launcher = launchers.launcher('--max_restarts=1', '--monitor_interval=0.1', size=2)
    script = [running.tools_of(recipe) / 'train.py', 'config.py', '--launcher', 'pytorch']
    flag = '--resume' if 'mmdet3' in name else '--auto-resume'
    assert_resumes(*running.run(tmp_path, [*launcher, *script, flag]))


@pytest.mark.slow
@pytest.mark.parametrize('name', sorted({'mmdet2 ATSS'}.intersection(ATSS)))
def test_resume_command_has_the_ema_hook_load_its_part(name, tmp_path):
    ema = dict(type='ExpMomentumEMAHook', resume_from=None, priority=49)
    dist_train(tmp_path, with_faulty_head(ATSS[name], 'crash')._replace(hooks=(ema,)), [MIDDLE])
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    (tmp_path / 'mended').touch()
    status, output = running.run(tmp_path, ['bash', '-c', verdict['checkpoint']['resume']])
    assert_resumes(status, output)
    assert output.count('resumed epoch') == 2
