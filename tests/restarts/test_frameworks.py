"""Each framework resumes from the job's emergency checkpoints, and from its regular ones."""

import pytest

from mmddp_guard import hosts
from tests.restarts import running
from tests.restarts.test_scripts import needs_agent
from tests.support import stack
from tests.support.checks import assert_identical

pytestmark = [needs_agent, pytest.mark.gloo_only('these scripts run on the CPU')]
SCRIPT = ['-m', 'tests.restarts.framework_script']
IS_INSTALLED = {
    'mmengine': stack.has('mmengine') and not hosts.has_mmcv1(),
    'mmcv1': hosts.has_mmcv1(),
    'huggingface': stack.has('transformers') and stack.has('accelerate'),
    'lightning': stack.has('pytorch_lightning'),
    'detectron2': stack.has('detectron2'),
    'accelerate': stack.has('accelerate'),
}


def case(framework, *values, slow=True):
    marks = [pytest.mark.skipif(not IS_INSTALLED[framework], reason=f'needs {framework}')]
    return pytest.param(framework, *values, marks=marks + [pytest.mark.slow] * slow)


def environment(framework):
    return {'MMDDP_GUARD_CPU': str(int(framework.startswith('mm')))}


@pytest.mark.parametrize('framework', [case(name) for name in IS_INSTALLED])
def test_two_faults_leave_no_trace(framework, tmp_path):
    words, variables = running.command(*SCRIPT, framework), environment(framework)
    weights, output = running.finish(tmp_path, words, 'kill@3 kill_all@8', **variables)
    assert running.steps_by_start(tmp_path) == [[1, 2, 3], [3, 4, 5, 6, 7, 8], [7, 8]], output
    assert 'has not called' not in output
    assert_identical(weights, running.finish(tmp_path / 'whole', words, **variables)[0])


@pytest.mark.parametrize(
    ('framework', 'resume'), [case('huggingface', 'True'), case('lightning', 'last')]
)
def test_their_own_search_finds_the_emergency_checkpoint(framework, resume, tmp_path):
    variables = environment(framework)
    stopped = running.command(*SCRIPT, framework, flags=())
    assert running.run(tmp_path, stopped, 'raise@6', **variables)[0]
    unguarded = stopped[stopped.index('--') + 1 :]
    running.finish(tmp_path, [*unguarded, resume], **variables)
    assert running.steps_by_start(tmp_path) == [[1, 2, 3, 4, 5, 6, 6, 7, 8]]


@pytest.mark.parametrize('framework', [case('mmengine')])
def test_each_training_of_a_process_has_its_own_checkpoint(framework, tmp_path):
    words, variables = running.command(*SCRIPT, 'two_folds'), environment(framework)
    weights, output = running.finish(tmp_path, words, 'kill@11', **variables)
    assert running.steps_by_start(tmp_path) == [list(range(1, 12)), list(range(11, 17))], output
    assert_identical(weights, running.finish(tmp_path / 'whole', words, **variables)[0])
