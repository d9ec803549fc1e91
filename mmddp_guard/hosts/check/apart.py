"""Examines a config in a process of its own, as a compiled op may crash and a model may print.

The CPU comes first, since it is never busy with another job and always rounds alike.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from typing import Mapping, Sequence

from mmddp_guard import bare_python
from mmddp_guard.check import compare, report, scenes
from mmddp_guard.check.report import Report
from mmddp_guard.hosts import cpu

_ENVIRONMENT = dict(os.environ)  # before the GPUs are hidden
_FIRST_SECONDS = 900  # a batch that takes longer is taken to be stuck
_CRASHES = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS)


def check(path: str, settings: Sequence[str] = ()) -> Report:
    found = _run(path, settings, 'cpu')
    could_not_run = found['reason'] and found['device']
    if could_not_run and has_a_gpu():
        second = _run(path, settings, 'cuda')
        if second['device'] and (found['status'] == 2 or second['status'] == 1):
            return second
    return found


def has_a_gpu() -> bool:
    is_hidden = _ENVIRONMENT.get('CUDA_VISIBLE_DEVICES') in ('', '-1') or cpu.is_requested()
    return not is_hidden and any(map(os.path.exists, ('/dev/nvidiactl', '/dev/dxg')))


def _run(path: str, settings: Sequence[str], device: str) -> Report:
    with tempfile.TemporaryDirectory(prefix='mmddp-check-') as folder:
        answer, log = os.path.join(folder, 'answer'), os.path.join(folder, 'log')
        status = _await_child([answer, log, device, path, *settings])
        try:
            with open(answer, encoding='utf-8') as file:
                found, batch = json.loads(file.readlines()[-1])
        except (OSError, IndexError, ValueError):
            found, batch = report.new(path), scenes.ORDINARY
        if batch is None:
            return dict(found)
        is_killed = status < 0 and -status != signal.SIGALRM
        how = f'was killed by {signal.Signals(-status).name}' if is_killed else _last_words(log)
        how += ', as when memory runs out' * (-status == signal.SIGKILL)
        if batch != scenes.ORDINARY and -status in _CRASHES:
            report.add(found, batch, [compare.crash(how)])
    return report.conclude(found, f'on {scenes.DESCRIPTIONS[batch]} the process {how}.')


def _last_words(log: str) -> str:
    with contextlib.suppress(OSError, IndexError), open(log, errors='replace') as file:
        text = file.read().strip()
        places = re.findall(r'File "(.*)", line (\d+)', text.partition('recent call first')[2])
        if places:
            own = (place for place in places if '/torch/' not in place[0])
            return f'never got past {":".join(next(own, places[0]))}'
        return f'exited after: {text.splitlines()[-1][:300]}'
    return 'exited'


def _await_child(arguments: list[str]) -> int:
    """A fork has the caller's imports, but may be unable to use a GPU."""
    parent = str(os.getpid())
    if arguments[2] != 'cpu':
        command = [sys.executable, '-m', __name__, parent, *arguments]
        return subprocess.run(command, env=_ENVIRONMENT).returncode
    sys.stdout.flush()
    pid = os.fork()
    if not pid:
        try:
            _main(parent, *arguments)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    try:
        status = os.waitpid(pid, 0)[1]
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _main(parent: str, answer: str, log: str, device: str, path: str, *settings: str) -> None:
    bare_python.die_with(int(parent))
    started = time.monotonic()

    def tell(found: Mapping[str, object], batch: str | None) -> None:
        with open(answer, 'a', encoding='utf-8') as file:
            file.write(json.dumps([found, batch]) + '\n')
        patience = 20 * round(time.monotonic() - started) + 60
        signal.alarm(_FIRST_SECONDS if batch == scenes.ORDINARY else patience)

    sys.stdout = sys.stderr = open(log, 'w', buffering=1, errors='replace')  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(sys.stderr.fileno(), stream)
    # Not dump_traceback_later, which deadlocks in a fork of a process that uses it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
    if device == 'cpu':
        cpu.enable()
    try:
        from mmddp_guard.hosts.check.examination import examine
    except ModuleNotFoundError as error:
        reason = f'{error.name} is not installed. Run check where you train.'
        return tell(report.conclude(report.new(path), reason), None)
    return tell(examine(path, settings, device, tell), None)


if __name__ == '__main__':
    _main(*sys.argv[1:])
