"""A version of a framework that its host does not fit is guarded as a plain script."""

import pytest

from tests.frameworks import running
from tests.support import stack
from tests.support.checks import assert_identical

pytestmark = pytest.mark.skipif('mmrotate1' not in stack.TOOLBOXES, reason="needs that stack's")


@pytest.mark.parametrize(
    ('framework', 'missing'),
    [('transformers', 'Trainer.accelerator'), ('lightning', 'automatic_optimization')],
)
def test_a_background_batch_is_repaired_and_a_line_says_how(framework, missing, tmp_path):
    def command(flag):
        return [*running.torchrun(2), running.script('old_versions'), framework, flag]

    stock, _ = running.finish(tmp_path / 'stock', command('find_unused'), guarded=False)
    guarded, output = running.finish(tmp_path / 'guarded', command('plain'))
    assert_identical(guarded, stock)
    (line,) = [line for line in output.splitlines() if 'as in a plain script' in line]
    assert missing in line
    assert 'repaired 1 of 4 steps' in output
