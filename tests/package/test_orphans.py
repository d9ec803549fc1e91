"""A command that is killed leaves no process behind, at whichever moment it is killed."""

import os
import subprocess
import sys

import pytest

from tests.support import processes, stack
from tests.support.launchers import Command

pytestmark = pytest.mark.gloo_only('the demo runs on the CPU')

# Holds a new interpreter back until its parent is dead, and hangs it if it then turns to torch.
SLOW_START = """import os, sys, time

class Hang:
    def find_spec(self, name, *_):
        while name == 'torch':
            time.sleep(1)

parent = os.getppid()
if os.environ['CHILD'] in open('/proc/self/cmdline').read().split(chr(0)):
    open(f'held{os.getpid()}', 'w').close()
    while os.getppid() == parent:
        time.sleep(0.02)
    sys.meta_path.insert(0, Hang())
"""
# A config is a program, which check runs in its worker.
ENDLESS_CONFIG = "open('held', 'w').close()\n__import__('time').sleep(10**6)\n"


def kill_once_held(words, folder, count, **environment):
    line = [sys.executable, '-m', 'mmddp_guard', *words]
    with Command(line, folder, TMPDIR=str(folder), **environment) as command:
        processes.wait_until(lambda: len(list(folder.glob('held*'))) == count, 'all were held')
        assert len(processes.processes_in(folder)) > count
        command.process.kill()
        command.wait()
        processes.assert_nothing_is_left(folder)


@pytest.mark.parametrize(
    ('name', 'child'), [('doctor', 'doctor.probe'), ('demo', 'hosts.demo.train')]
)
def test_children_that_were_still_starting(name, child, tmp_path):
    (tmp_path / 'sitecustomize.py').write_text(SLOW_START)
    path = os.pathsep.join(map(str, [stack.ROOT, tmp_path]))
    kill_once_held([name], tmp_path, 2, PYTHONPATH=path, CHILD=child)


def test_the_worker_of_check(tmp_path):
    (tmp_path / 'endless.py').write_text(ENDLESS_CONFIG)
    kill_once_held(['check', 'endless.py'], tmp_path, 1)


TIED = 'from mmddp_guard.children import die_with; die_with({}); print("lives")'


@pytest.mark.parametrize(
    ('wrapper', 'prelude'),
    [(['sh', '-c', '"$@"; exit', 'sh'], ''), ([], 'import sys; sys.modules["ctypes"] = None; ')],
    ids=['behind a wrapper script', 'without ctypes'],
)
def test_a_helper_lives_if_its_parent_does_and_else_says_why_not(wrapper, prelude):
    def run(parent):
        line = [*wrapper, sys.executable, '-c', prelude + TIED.format(parent)]
        return subprocess.run(line, cwd=stack.ROOT, capture_output=True, text=True)

    assert run(os.getpid()).stdout == 'lives\n'
    with subprocess.Popen(['true']) as gone:
        pass
    orphan = run(gone.pid)
    assert (orphan.returncode, orphan.stdout) == (1, '')
    assert 'the process that started it is gone' in orphan.stderr
