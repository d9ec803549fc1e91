"""A run that is killed and resumed ends on the weights of stock's uninterrupted run."""

import pytest

from tests.mmengine_host.resumable import train
from tests.support import loop, resumable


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


@pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler')
def test_loss_scale_goes_on_growing(tmp_path):
    faults = [resumable.Fault(0, 7, 'backward')]
    resumable.assert_resumes_exactly(train, tmp_path, resumable.Recipe(amp=True), faults)
