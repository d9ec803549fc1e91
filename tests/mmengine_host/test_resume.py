"""A run that is killed and resumed ends on the weights of stock's uninterrupted run."""

import pytest
import torch

from tests.mmengine_host.resumable import train
from tests.support import loop, resumable, unattended, verdicts
from tests.support.resumable import Fault, Recipe


@pytest.mark.parametrize('name', resumable.CASE_NAMES)
def test_kills_leave_no_trace(name, tmp_path):
    resumable.assert_resumes_exactly(train, tmp_path, *resumable.CASES[name])


@pytest.mark.gloo_only("a GPU cannot be read behind a validation's stuck collective")
@pytest.mark.parametrize('name', resumable.IN_VALIDATION)
def test_interrupted_validation_is_repeated(name, tmp_path):
    resumable.assert_resumes_exactly(train, tmp_path, *resumable.IN_VALIDATION[name])


@pytest.mark.parametrize('change', ['ranks', 'earlier release', 'no guard'])
def test_other_runs_resume_as_in_stock(change, tmp_path):
    resumable.assert_says_what_differs(train, tmp_path, change)


@pytest.mark.on_nccl("the GPU's generator and statistics are restored")
@pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler')
def test_loss_scale_goes_on_growing(tmp_path):
    faults = [Fault(0, 7, 'backward')]
    resumable.assert_resumes_exactly(train, tmp_path, Recipe(amp=True), faults)


@pytest.mark.slow
def test_restart_from_a_checkpoint_that_a_best_score_has_rewritten(tmp_path):
    recipe, job = Recipe(by_epoch=False, extra='best'), tmp_path / 'job'
    status, output = unattended.run(job, recipe, [Fault(0, 7, 'forward', to_all=True)])
    assert (status, 'resumed after step 5' in output) == (0, True), output
    resumable.assert_same_result(job, resumable.run_stock(train, tmp_path / 'stock', recipe))
    (best,) = job.glob('work/best*.pth')
    assert 'mmddp_guard_resume' not in resumable.load(best)


def test_loop_with_a_second_loader_resumes_as_in_stock(tmp_path):
    recipe = Recipe(by_epoch=False, extra='two loaders')
    outputs = resumable.run_through(train, tmp_path / 'job', recipe, [Fault(1, 7, 'forward')])
    assert 'because its training loop has a second data loader' in outputs[1]


@pytest.mark.gloo_only("a GPU cannot be read behind a validation's stuck collective")
def test_fault_in_the_repeated_validation_has_the_saved_step(tmp_path):
    verdicts.stop(tmp_path, 2, train, Recipe(), [Fault(0, 5, 'validation')])
    verdicts.run(tmp_path, 2, train, Recipe(), [Fault(1, 5, 'validation')], 1)
    assert [verdict['step'] for verdict in verdicts.stored_verdicts(tmp_path)] == [5, 5]


def test_earlier_releases_doubled_milestones_decay_once(tmp_path):
    verdicts.stop(tmp_path, 2, train, Recipe(), [Fault(1, 8, 'forward')])
    path = tmp_path / 'work/emergency_iter_7.pth'
    content = resumable.load(path)
    assert content['param_schedulers'][-1]['milestones'] == {2: 1}
    content['param_schedulers'][-1]['milestones'][2] = 2
    del content['mmddp_guard_resume']
    torch.save(content, path)
    verdicts.run(tmp_path, 2, train, Recipe(), (), 1)
    last = resumable.load(tmp_path / 'work/epoch_3.pth')
    assert last['param_schedulers'][-1]['milestones'] == {2: 1}
