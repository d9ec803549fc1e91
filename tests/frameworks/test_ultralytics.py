"""Ultralytics, through its own relaunch. It has no DDP on the CPU, so this needs ``--nccl``."""

import sys

import pytest

from tests.frameworks import running
from tests.support.checks import assert_identical

pytestmark = [running.needs('ultralytics'), pytest.mark.nccl_only]
SCRIPT = [sys.executable, running.script('ultralytics')]


@pytest.fixture
def offline(tmp_path):
    """No telemetry, and no download, not even of its font."""
    (tmp_path / 'Ultralytics').mkdir()
    (tmp_path / 'Ultralytics' / 'Arial.ttf').touch()
    return {'YOLO_CONFIG_DIR': str(tmp_path), 'YOLO_OFFLINE': 'true', 'YOLO_AUTOINSTALL': 'false'}


@pytest.mark.slow
@pytest.mark.parametrize('case', ['healthy', 'background'])
def test_bit_identical(case, offline, tmp_path):
    stock, _ = running.finish(tmp_path / 'stock', [*SCRIPT, case], guarded=False, **offline)
    guarded, output = running.finish(tmp_path / 'guarded', [*SCRIPT, case], **offline)
    assert_identical(guarded, stock)
    assert 'guarding losses and gradients, 2 ranks' in output


def stopped(folder, offline):
    verdict = running.stop(folder, [*SCRIPT, 'collective'], **offline)
    assert verdict['kind'] == 'mismatch', verdict['text']
    return verdict


def test_a_skipped_collective(offline, tmp_path):
    verdict = stopped(tmp_path, offline)
    assert f'step {verdict["step"]} (epoch 1, iteration {verdict["step"]})' in verdict['text']
    assert f'had no ground truth: {tmp_path}/images/5.png' in verdict['text']
    assert verdict['checkpoint']['step'] == verdict['step'] - 1


@pytest.mark.slow
def test_it_resumes_from_the_emergency_checkpoint(offline, tmp_path):
    path = stopped(tmp_path, offline)['checkpoint']['path']
    _, output = running.finish(tmp_path, [*SCRIPT, 'healthy', path], guarded=False, **offline)
    assert 'from epoch 2 to 2 total epochs' in output


@pytest.mark.slow
def test_its_own_launcher_restarts_it_from_the_emergency_checkpoint(offline, tmp_path):
    flags = ['--max-restarts', '1']
    _, output = running.finish(tmp_path, [*SCRIPT, 'collective, once'], flags, **offline)
    assert 'start 2 of this job resumes' in output
    assert 'from epoch 2 to 2 total epochs' in output
