"""The hidden file that an emergency checkpoint is written to, and its removal after a kill."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
import zlib

from mmddp_guard.monitor import proc

_NAME = re.compile(r'\.emergency-(?:.+-(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)|[0-9a-f]{8})\.tmp')
_ABANDONED_SECONDS = 120  # far beyond the time after which a save without progress is given up


def path_in(folder: str, run: str) -> str:
    """Return this process's file. The name says whose it is, as jobs may share a folder."""
    return os.path.join(folder, f'.emergency-{run}-{_this_machine()}-{os.getpid()}.tmp')


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)


def remove_abandoned(folder: str) -> None:
    """Remove the files whose writers were killed together with their monitors."""
    with contextlib.suppress(OSError):
        for name in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
            path = os.path.join(folder, name.group())
            if name['machine'] == _this_machine() and proc.birth(os.getpid()):
                is_abandoned = proc.birth(int(name['pid'])) is None
            else:
                is_abandoned = time.time() - _last_written(path) > _ABANDONED_SECONDS
            if is_abandoned:
                remove(path)


def _this_machine() -> str:
    return f'{zlib.crc32(proc.identity(os.getpid()).host.encode()):08x}'


def _last_written(path: str) -> float:
    inside = [os.path.join(at, name) for at, _, names in os.walk(path) for name in names]
    return max(map(os.path.getmtime, [path, *inside]))
