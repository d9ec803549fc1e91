"""Finds the processes of a job, and waits for things with a deadline."""

import contextlib
import os
import time
from pathlib import Path

DEADLINE = int(os.environ.get('TEST_DEADLINE', 120))  # only there to catch hangs


def processes_in(folder):
    """All that a job starts has the job's working folder."""
    found = []
    for process in Path('/proc').glob('[0-9]*'):
        with contextlib.suppress(OSError):
            if Path(os.readlink(process / 'cwd')) == Path(folder):
                found.append(int(process.name))
    return found


def monitors_in(folder):
    return [pid for pid in sorted(processes_in(folder)) if b'monitor.server' in _command(pid)]


def own_monitors():
    mark = b'"rank_pid": %d}' % os.getpid()
    return [pid for pid in monitors_in(Path.cwd()) if mark in _command(pid)]


def _command(pid):
    with contextlib.suppress(OSError):
        return Path(f'/proc/{pid}/cmdline').read_bytes()
    return b''


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f'waited in vain until {what}'
        time.sleep(0.02)


def assert_nothing_is_left(folder):
    # Twice, since one scan misses a monitor that forks while it runs.
    wait_until(
        lambda: not (processes_in(folder) or processes_in(folder)),
        'every process of the job had ended',
    )
