"""Runs a framework's script as its users do, stock or under ``mmddp-guard run``."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.support import launch, processes, stack, verdicts
from tests.support.launchers import Command

SKIP = ['--on-bad-step', 'skip']


def needs(package):
    return pytest.mark.skipif(not stack.has(package), reason=f'needs {package}')


def script(name):
    return Path(__file__).with_name(f'{name}_script.py')


def torchrun(size):
    ranks = [f'--nproc_per_node={size}', f'--master_port={launch.free_port()}']
    return [sys.executable, '-m', 'torch.distributed.run', *ranks]


def run(folder, command, flags=(), guarded=True, **environment):
    folder.mkdir(exist_ok=True)
    prefix = [sys.executable, '-m', 'mmddp_guard', 'run', *flags, '--'] * guarded
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ['PATH']])
    variables = {'MMDDP_GUARD_CPU': '0', 'MASTER_PORT': str(launch.free_port()), **environment}
    with Command([*prefix, *command], folder, PATH=path, **variables) as job:
        status = job.wait()
        processes.assert_nothing_is_left(folder)
    return status, job.output


def finish(folder, *args, **kwargs):
    """What rank 0 has saved, and the output."""
    status, output = run(folder, *args, **kwargs)
    assert status == 0, output[-8000:]
    assert 'the guard has a bug' not in output, output[-8000:]
    return torch.load(folder / 'result.pt', map_location='cpu'), output


def stop(folder, *args, **kwargs):
    status, output = run(folder, *args, **kwargs)
    found = verdicts.stored_verdicts(folder)
    assert (bool(status), len(found)) == (True, 1), output[-8000:]
    return found[0]


def assert_says_nothing_else(output):
    said = [
        line[line.index('mmddp_guard: ') :]
        for line in output.splitlines()
        if 'mmddp_guard: ' in line
    ]
    said = [line.split()[1:3] for line in said]
    assert said == [['guarding', 'losses'], ['repaired', '0']], output[-8000:]
