"""detectron2's DefaultTrainer. Its own launcher needs GPUs, so torchrun starts the ranks."""

import pytest

from tests.frameworks import running
from tests.support import mishaps
from tests.support.checks import assert_close, assert_identical

pytestmark = running.needs('detectron2')
CPU = {'MMDDP_GUARD_CPU': '1'}


def command(*words, size=2):
    return [*running.torchrun(size), running.script('detectron2'), *words]


@pytest.mark.slow
def test_healthy_is_bit_identical(tmp_path):
    stock, _ = running.finish(tmp_path / 'stock', command('healthy', size=3), guarded=False, **CPU)
    guarded, output = running.finish(tmp_path / 'guarded', command('healthy', size=3), **CPU)
    assert_identical(guarded, stock)
    running.assert_says_nothing_else(output)


@pytest.mark.slow
def test_a_head_that_leaves_out_its_loss_on_a_background_image(tmp_path):
    """Stock's mask loss is a zero there, which gives the same gradients."""
    stock, _ = running.finish(tmp_path / 'stock', command('zero loss'), guarded=False, **CPU)
    guarded, output = running.finish(tmp_path / 'guarded', command('background'), **CPU)
    assert_close(guarded, stock, 1e-7)
    assert 'repaired step 3 (iteration 2)' in output
    assert 'rank 1 had no value for loss_mask' in output


def test_an_exception_is_dropped(tmp_path):
    running.finish(tmp_path, command('exception'), running.SKIP, **CPU)
    (row,) = mishaps.listed_drops(tmp_path)
    assert (row['detail'], row['rank']) == ('iteration 2', 1)
    assert row['images'] == [{'path': '1_2.jpg', 'ground_truth': False}]


@pytest.mark.slow
def test_a_skipped_collective_and_resuming(tmp_path):
    verdict = running.stop(tmp_path, command('collective'), **CPU)
    assert [verdict[key] for key in ('kind', 'culprits', 'step')] == ['mismatch', [1], 3]
    assert "rank 1's batch had no ground truth: 1_2.jpg" in verdict['text']
    line = verdict['checkpoint']['resume'].replace(' collective', ' healthy')
    resumed, output = running.finish(tmp_path, ['bash', '-c', line], guarded=False, **CPU)
    assert 'Starting training from iteration 2' in output
    whole, _ = running.finish(tmp_path / 'whole', command('healthy'), guarded=False, **CPU)
    assert_close(resumed, whole, 1e-7)
