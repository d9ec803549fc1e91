"""torchvision's Mask R-CNN. It copes with a background image itself, so that must stay stock."""

import sys

import pytest

from tests.frameworks import running
from tests.support.checks import assert_identical

pytestmark = running.needs('lightning')  # so that only the frameworks' own stack runs it
SCRIPT = [sys.executable, running.script('torchvision')]


@pytest.mark.slow
@pytest.mark.parametrize('case', ['healthy', 'background'])
def test_bit_identical(case, tmp_path):
    stock, _ = running.finish(tmp_path / 'stock', [*SCRIPT, 3, case], guarded=False)
    guarded, output = running.finish(tmp_path / 'guarded', [*SCRIPT, 3, case])
    assert_identical(guarded, stock)
    running.assert_says_nothing_else(output)


def test_a_skipped_collective(tmp_path):
    verdict = running.stop(tmp_path, [*SCRIPT, 2, 'collective'])
    assert (verdict['kind'], verdict['culprits']) == ('mismatch', [1]), verdict['text']
    assert 'dist.all_reduce(torch.tensor(float(boxes)))' in verdict['text']
    assert verdict['checkpoint']['step'] == 2
