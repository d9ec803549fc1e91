"""Importing the package, in fresh interpreters."""

import subprocess
import sys

import pytest

from tests.support import stack

if stack.HAS_MMCV1:
    HOST, SUBMODULE, GENERATION = 'mmcv', 'mmcv.parallel.distributed', 'mmcv1'
    REGISTRIES = (
        'from mmcv.runner import HOOKS; from mmcv.cnn import MODELS; '
        'from mmcv.parallel import MODULE_WRAPPERS as WRAPPERS'
    )
else:
    HOST, SUBMODULE, GENERATION = 'mmengine', 'mmengine.model.wrappers', 'mmengine'
    REGISTRIES = 'from mmengine.registry import HOOKS, MODELS, MODEL_WRAPPERS as WRAPPERS'


def python(code, **variables):
    command, environment = [sys.executable, '-c', code], stack.environment(**variables)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.skipif(not stack.has(HOST), reason='needs OpenMMLab')
@pytest.mark.parametrize(
    'imports',
    [
        f'import {HOST}, mmddp_guard',
        f'import mmddp_guard, importlib.util as u; u.find_spec("{HOST}"); import {SUBMODULE}',
        'from mmddp_guard import DDPGuardHook',
        f'import mmddp_guard.hosts.{GENERATION}',
    ],
)
def test_registers_in_any_order(imports):
    result = python(
        f'{imports}; {REGISTRIES}\n'
        'found = (HOOKS.get("DDPGuardHook"), WRAPPERS.get("GuardedDistributedDataParallel"), '
        'MODELS.get("GuardedLossParser"))\n'
        'import mmddp_guard\n'
        'print(*(kind is getattr(mmddp_guard, kind.__name__) for kind in found))'
    )
    assert result.stdout.endswith('True True True\n'), result.stderr


def test_import_loads_nothing_heavy():
    heavy = '{"torch", "numpy", "mmcv", "mmengine"}'
    result = python(f'import sys, mmddp_guard.cli.main; print({heavy}.intersection(sys.modules))')
    assert result.stdout == 'set()\n', result.stderr


def test_misspelt_cpu_switch_is_refused():
    result = python('import mmddp_guard', MMDDP_GUARD_CPU='ja')
    assert "MMDDP_GUARD_CPU must be 1 or 0, not 'ja'" in result.stderr


def test_the_count_is_logged_at_exit_if_nobody_closes_the_guard():
    result = python(
        'import torch, mmddp_guard\n'
        'guard = mmddp_guard.Guard(torch.nn.Linear(1, 1))\n'
        'with guard.step(): guard.parse_losses({"loss": None})[0].backward()'
    )
    assert 'mmddp_guard: repaired 1 of 1 step (no loss to differentiate: 1).' in result.stderr
    assert result.returncode == 0
