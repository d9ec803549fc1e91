"""Importing the package, in fresh interpreters."""

import shutil
import subprocess
import sys

import pytest

from tests.support import checks, launch, loop, stack, toy
from tests.support.marks import slow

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
        slow(f'import mmddp_guard.hosts.{GENERATION}'),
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


TRAINS = """
model = torch.nn.Linear(2, 1)
guard = mmddp_guard.Guard(model, optimizer(model), work_dir)
for _ in range(2):
    with guard.step():
        guard.parse_losses({'loss': model(torch.ones(2))})[0].backward()
        guard.optimizer.step()
guard.close()
"""


@pytest.mark.parametrize('system', ['Windows', 'macOS'])
def test_other_systems_import_everything_and_train_in_one_process(system, tmp_path):
    result = python(
        f'import torch\n{REGISTRIES if stack.has(HOST) else ""}\n'
        'optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1)\n'
        f'optimizer(torch.nn.Linear(1, 1)); work_dir = {str(tmp_path)!r}\n'
        f'from tests.unit.other_system import pretend; pretend({system!r})\n'
        'import mmddp_guard.auto, mmddp_guard.cli.main; from mmddp_guard import *\n'
        f'assert not mmddp_guard.hosts.unsupported\n{TRAINS}'
    )
    assert (result.returncode, 'mmddp_guard' in result.stderr) == (0, False), result.stderr


def train_on(system):
    from tests.unit.other_system import pretend

    if system:
        pretend(system)
    return loop.train(toy.Setup(), [[toy.HEALTHY] * 2] * 3, guarded=bool(system))


@pytest.mark.parametrize(
    ('system', 'line'), [('Windows', 'OFF with Windows'), ('macOS', '2 ranks')]
)
def test_several_ranks_on_other_systems_end_as_in_stock(system, line):
    guarded, stock = (launch.run(2, train_on, name)[0] for name in (system, ''))
    checks.assert_identical(guarded.weights, stock.weights)
    assert line in guarded.messages[0]


def test_run_puts_nothing_ahead_of_the_standard_library(tmp_path):
    """As enum34 does, an installed package has the name of a standard module."""
    shutil.copytree(stack.ROOT / 'mmddp_guard', tmp_path / 'site/mmddp_guard')
    for name in ('enum', 'typing', 'json', 'inspect'):
        (tmp_path / f'site/{name}.py').write_text('raise SystemExit("an old backport")')
    job = 'import re, json, sys; print(sys.modules["mmddp_guard"].__file__)'
    start = f'import sys; sys.path.append("{tmp_path}/site"); from mmddp_guard.cli.main import main'
    command = [sys.executable, '-c', f'{start}; main()', 'run', '--', sys.executable, '-c', job]
    variables = stack.environment(PYTHONPATH='')
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.stdout == f'{tmp_path}/site/mmddp_guard/__init__.py\n', result.stderr
