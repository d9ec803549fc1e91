"""A verdict on 1,024 ranks."""

import pytest

from mmddp_guard.diagnosis import verdict
from mmddp_guard.diagnosis.judge import judge
from tests.support import crowds


@pytest.mark.parametrize('fault', crowds.FAULTS)
def test_the_verdict_fits_on_one_screen(fault):
    finding = judge(crowds.records_of(1024, fault, 777), {}, crowds.job_of(1024)).verdict
    assert finding.kind == crowds.FAULTS[fault]
    assert finding.culprits == ((777,) if fault in ('skipped', 'stuck') else ())
    lines = verdict.render(finding).splitlines()
    assert sum(1 + len(line) // 120 for line in lines) <= 40
