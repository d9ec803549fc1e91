"""A run that is killed and resumed ends on the weights of stock's uninterrupted run."""

import pytest

from tests.mmengine_host.resumable import train
from tests.support import resumable


@pytest.mark.parametrize('name', resumable.CASES)
def test_kills_leave_no_trace(name, tmp_path):
    resumable.assert_resumes_exactly(train, tmp_path, *resumable.CASES[name])
