"""A run that is killed and resumed ends on the weights of stock's uninterrupted run."""

import pytest

from tests.mmcv1_host.resumable import train
from tests.support import resumable, stack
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


@pytest.mark.skipif('mmdet2' not in stack.TOOLBOXES, reason='needs mmdet 2')
def test_yolox_stays_in_its_last_mode(tmp_path):
    faults = [Fault(1, 13, 'forward')]
    resumable.assert_resumes_exactly(train, tmp_path, Recipe(extra='YOLOX'), faults)


@pytest.mark.on_old_torch("the loader's internals differ")
def test_evaluation_keeps_its_best_score_and_does_not_run_early(tmp_path):
    faults = [Fault(0, 13, 'forward')]
    resumable.assert_resumes_exactly(train, tmp_path, Recipe(extra='evaluation'), faults)
    assert [path.name for path in tmp_path.glob('job/work/best*')] == ['best_fit_epoch_1.pth']
