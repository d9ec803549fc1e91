"""A run that is killed and resumed ends on the weights of stock's uninterrupted run."""

import pytest

from tests.mmcv1_host.resumable import train
from tests.support import resumable


@pytest.mark.parametrize('name', resumable.CASES)
def test_kills_leave_no_trace(name, tmp_path):
    resumable.assert_resumes_exactly(train, tmp_path, *resumable.CASES[name])


@pytest.mark.gloo_only("a GPU cannot be read behind a validation's stuck collective")
@pytest.mark.parametrize('name', resumable.IN_VALIDATION)
def test_interrupted_validation_is_repeated(name, tmp_path):
    resumable.assert_resumes_exactly(train, tmp_path, *resumable.IN_VALIDATION[name])


@pytest.mark.parametrize('change', ['ranks', 'earlier release', 'no guard'])
def test_other_runs_resume_as_in_stock(change, tmp_path):
    resumable.assert_says_what_differs(train, tmp_path, change)
