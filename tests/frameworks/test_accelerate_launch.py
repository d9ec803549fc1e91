"""``accelerate launch``, which starts several ranks only on GPUs, so this needs ``--nccl``."""

import sys

import pytest

from tests.frameworks import running
from tests.support import launch, toy
from tests.support.checks import assert_close

pytestmark = [running.needs('accelerate'), pytest.mark.nccl_only, pytest.mark.slow]


def test_a_background_batch(tmp_path):
    flags = ['--multi_gpu', '--num_processes=2', f'--main_process_port={launch.free_port()}']
    launcher = [sys.executable, '-m', 'accelerate.commands.launch', *flags]
    command = [*launcher, running.script('accelerate'), 'background']
    weights, output = running.finish(tmp_path, command)
    plan = toy.plan_with(toy.BACKGROUND, 2, [3], length=6)
    assert_close(weights, toy.replay(toy.Setup(accumulate=2), plan)[0])
    assert 'repaired step 4.' in output
