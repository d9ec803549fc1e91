"""``mmddp-guard check``: will this model's ranks diverge?

It works in a child process, as a compiled op may crash and a model may print. The CPU comes first,
since it is never busy with another job and always rounds alike.
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Mapping, Sequence

from mmddp_guard import cpu_mode
from mmddp_guard.check import compare, data, report
from mmddp_guard.check.report import Report
from mmddp_guard.children import Child, Start, write_answer
from mmddp_guard.records.stacks import parse_dump
from mmddp_guard.wording import show

_VISIBLE_GPUS = os.environ.get('CUDA_VISIBLE_DEVICES')  # before they are hidden
_FIRST_BATCH_SECONDS = 900  # a batch that takes longer is taken to be stuck
_CRASHES = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS)


def run(config: str, settings: Sequence[str], as_json: bool) -> int:
    found = check(config, settings)
    show(json.dumps(found, indent=1) if as_json else report.as_text(found), sys.stdout)
    return int(found['status'])


def check(path: str, settings: Sequence[str] = ()) -> Report:
    found = _run(path, settings, 'cpu')
    could_not_run = found['reason'] and found['device']
    if could_not_run and has_a_gpu():
        second = _run(path, settings, 'cuda')
        if second['device'] and (found['status'] == 2 or second['status'] == 1):
            return second
    return found


def has_a_gpu() -> bool:
    is_hidden = _VISIBLE_GPUS in ('', '-1') or cpu_mode.is_requested()
    return not is_hidden and any(map(os.path.exists, ('/dev/nvidiactl', '/dev/dxg')))


def _run(path: str, settings: Sequence[str], device: str) -> Report:
    with tempfile.TemporaryDirectory(prefix='mmddp-check-') as folder:
        child = Child(
            'check.command:examine_in_child',
            Path(folder, 'child'),
            {'CUDA_VISIBLE_DEVICES': _VISIBLE_GPUS},
            Start.FORK if device == 'cpu' else Start.FULL,
            path=path,
            settings=list(settings),
            device=device,
        )
        try:
            status = child.wait() or 0
        finally:
            child.kill()
        answer = child.answer() or {'found': report.new(path), 'batch': data.ORDINARY}
        found, batch = answer['found'], answer['batch']
        if batch is None:
            return dict(found)
        is_killed = status < 0 and -status != signal.SIGALRM
        how = f'was killed by {signal.Signals(-status).name}' if is_killed else _how_it_ended(child)
        if -status == signal.SIGKILL:
            how += ', as when memory runs out'
        if batch != data.ORDINARY and -status in _CRASHES:
            report.add(found, batch, [compare.crash(how)])
    return report.conclude(found, f'on {data.DESCRIPTIONS[batch]} the process {how}.')


def _how_it_ended(child: Child) -> str:
    stack = parse_dump(child.output(), 0)
    for path, line, _ in sorted(stack, key=lambda frame: 1 if '/torch/' in frame[0] else 0):
        return f'never got past {path}:{line}'
    return f'exited after: {child.last_line()}' if child.last_line() else 'exited'


def examine_in_child(path: str, settings: Sequence[str], device: str) -> None:
    started = time.monotonic()

    def send_progress(found: Mapping[str, object], batch: str | None) -> None:
        write_answer({'found': found, 'batch': batch})
        seconds = 20 * round(time.monotonic() - started) + 60
        signal.alarm(_FIRST_BATCH_SECONDS if batch == data.ORDINARY else seconds)

    # Not dump_traceback_later, which deadlocks in a fork of a process that uses it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
    if device == 'cpu':
        cpu_mode.enable()
    try:
        from mmddp_guard.check.examination import examine
    except ModuleNotFoundError as error:
        reason = f'{error.name} is not installed. Run check where you train.'
        return send_progress(report.conclude(report.new(path), reason), None)
    return send_progress(examine(path, settings, device, send_progress), None)
