"""Lightning, through its own relaunch of the script."""

import subprocess
import sys

import pytest

from tests.frameworks import running
from tests.support import launch, mishaps, toy
from tests.support.checks import assert_close, assert_identical
from tests.support.launchers import Command
from tests.support.marks import slow
from tests.support.toy import HEALTHY, Setup

pytestmark = running.needs('lightning')
SCRIPT = [sys.executable, running.script('lightning')]
PLAN = [[HEALTHY] * 2] * 6


@pytest.mark.slow
@pytest.mark.parametrize('case', ['healthy', 'unusual'])
def test_healthy_is_bit_identical(case, tmp_path):
    """Unusual: ahead of a collective, one rank logs a key that is reduced only at the end."""
    stock, _ = running.finish(tmp_path / 'stock', [*SCRIPT, 3, case], guarded=False)
    guarded, output = running.finish(tmp_path / 'guarded', [*SCRIPT, 3, case])
    assert_identical(guarded['weights'], stock['weights'])
    assert guarded['logged'] == stock['logged']
    if case == 'healthy':
        running.assert_says_nothing_else(output)


@pytest.mark.parametrize('extra', ['', slow('accumulate'), slow('spawn')])
def test_none_on_one_rank_and_missing_logged_keys(extra, tmp_path):
    from tests.frameworks.lightning_script import plan_of

    result, output = running.finish(tmp_path, [*SCRIPT, 2, 'background', extra])
    plan = plan_of('background', 2)
    weights, logs = toy.replay(Setup(accumulate=2 if extra == 'accumulate' else 1), plan)
    assert_close(result['weights'], weights)
    boxes = [own['loss_box'] for own in logs]
    assert [own['loss_box_step'] for own in result['logged'][:6]] == pytest.approx(boxes)
    counts = [sum('loss_box' in batch for batch in row) for row in plan]
    mean = sum(box * count for box, count in zip(boxes, counts)) / sum(counts)
    assert result['logged'][-1]['loss_box_epoch'] == pytest.approx(mean)
    assert (result['logged'][-1]['boxes'], result['logged'][-1]['batches']) == (2, 7)
    assert 'repaired step 1 (epoch 0, batch 0)' in output
    assert 'rank 0 had no value for boxes, loss_box, loss_kernel' in output


@pytest.mark.slow
def test_that_fails_unguarded(tmp_path):
    job = Command([*SCRIPT, 2, 'background'], tmp_path, MASTER_PORT=str(launch.free_port()))
    with job, pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(40)


@pytest.mark.parametrize('extra', [slow(''), slow('accumulate'), slow('zero')])
def test_bad_steps_are_dropped(extra, tmp_path):
    result, _ = running.finish(tmp_path, [*SCRIPT, 2, 'bad steps', extra], running.SKIP)
    setup = Setup(accumulate=2 if extra == 'accumulate' else 1)
    weights, _ = toy.replay(setup, PLAN, omitted=(2, 3, 4, 5) if setup.accumulate > 1 else (2, 4))
    assert_close(result['weights'], weights)
    assert result['global_step'] == 6 // setup.accumulate
    rows = mishaps.listed_drops(tmp_path)
    assert [(row['step'], row['images'][0]['path']) for row in rows] == [
        (3, '1_2.jpg'),
        (5, '1_4.jpg'),
    ]


@pytest.mark.slow
def test_a_skipped_collective(tmp_path):
    verdict = running.stop(tmp_path, [*SCRIPT, 2, 'collective'])
    assert [verdict[key] for key in ('kind', 'culprits', 'step')] == ['mismatch', [1], 3]
    assert 'dist.all_reduce(torch.ones(1))' in verdict['text']
    assert "rank 1's batch: 1_2.jpg" in verdict['text']


@pytest.mark.slow
def test_lightning_resumes_from_the_emergency_checkpoint(tmp_path):
    verdict = running.stop(tmp_path, [*SCRIPT, 2, 'nan'])
    assert [verdict[key] for key in ('kind', 'culprits', 'step')] == ['nonfinite', [1], 5]
    command = [*SCRIPT, 2, 'healthy', verdict['checkpoint']['path']]
    result, _ = running.finish(tmp_path, command, guarded=False)
    assert_close(result['weights'], toy.replay(Setup(), PLAN)[0])
    assert result['global_step'] == 6
