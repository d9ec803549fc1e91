"""A loop on accelerate. Its own launcher needs MPI for CPU ranks, so torchrun starts them."""

import pytest

from tests.frameworks import running
from tests.support import toy
from tests.support.checks import assert_close, assert_identical
from tests.support.toy import BACKGROUND, HEALTHY, Setup

pytestmark = [running.needs('accelerate'), pytest.mark.gloo_only('its script runs on the CPU')]
SETUP, PLAN = Setup(accumulate=2), [[HEALTHY] * 2] * 6


def command(*words, size=2):
    return [*running.torchrun(size), running.script('accelerate'), *words]


@pytest.mark.slow
def test_healthy_is_bit_identical(tmp_path):
    stock, _ = running.finish(tmp_path / 'stock', command('healthy', size=3), guarded=False)
    guarded, output = running.finish(tmp_path / 'guarded', command('healthy', size=3))
    assert_identical(guarded, stock)
    running.assert_says_nothing_else(output)


@pytest.mark.slow
def test_a_background_batch(tmp_path):
    weights, output = running.finish(tmp_path, command('background'))
    assert_close(weights, toy.replay(SETUP, toy.plan_with(BACKGROUND, 2, [3], length=6))[0])
    assert 'repaired step 4.' in output
    assert 'rank 1 had no value for loss_box, loss_kernel' in output


@pytest.mark.slow
def test_a_nan_drops_its_window(tmp_path):
    weights, output = running.finish(tmp_path, command('nan'), running.SKIP)
    assert_close(weights, toy.replay(SETUP, PLAN, omitted=(2, 3))[0])
    assert "rank 1's batch: 1_3.jpg" in output


def test_a_skipped_collective_and_resuming(tmp_path):
    verdict = running.stop(tmp_path, command('collective'))
    assert [verdict[key] for key in ('kind', 'culprits', 'step')] == ['mismatch', [1], 4]
    assert 'accelerator.reduce(torch.ones(1))' in verdict['text']
    assert "rank 1's batch: 1_3.jpg" in verdict['text']
    weights, _ = running.finish(tmp_path, command('', verdict['checkpoint']['path']), guarded=False)
    assert_close(weights, toy.replay(SETUP, PLAN)[0])
