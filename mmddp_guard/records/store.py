"""The records on disk: ``WORK_DIR/mmddp_guard/RUN/``, with the journals and the verdict."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import tempfile
from pathlib import Path
from typing import Callable, Iterator

FOLDER = 'mmddp_guard'
VERDICT = 'verdict.json'
DROPS = 'dropped_steps.jsonl'
LOGS, LOGS_FORMAT = 'logs.json', 1
NOTIFY_LOG = 'notify.log'
RUN = re.compile(r'\d{8}-\d{6}\.\d{3}-[0-9a-f]{8}')
JOURNAL = re.compile(r'rank\d+\.journal')


def new_name() -> str:
    """Return a name for a new run.

    It sorts by the start in UTC, and differs between jobs that start together.
    """
    now = datetime.datetime.now(datetime.timezone.utc)
    return f'{now:%Y%m%d-%H%M%S}.{now.microsecond // 1000:03}-{os.urandom(4).hex()}'


def time_of(run: str) -> float | None:
    """Return when a run began, if its folder still has the name that ``new_name`` gave it."""
    try:
        began = datetime.datetime.strptime(run.rpartition('-')[0], '%Y%m%d-%H%M%S.%f')
    except ValueError:
        return None
    return began.replace(tzinfo=datetime.timezone.utc).timestamp()


def journal_name(rank: int) -> str:
    return f'rank{rank}.journal'


def folder_of(work_dir: str, run: str) -> str:
    return os.path.join(work_dir, FOLDER, run)


def runs_under(path: Path, is_wanted: Callable[[Path], object]) -> Iterator[Path]:
    """Yield the folders of the wanted runs, newest first.

    A run's own folder will do too, under any name, as after a copy.
    """
    if path.is_dir() and is_wanted(path):
        yield path
        return
    for parent in filter(Path.is_dir, (path / FOLDER, path)):
        runs = (
            folder for folder in parent.iterdir() if RUN.fullmatch(folder.name) and folder.is_dir()
        )
        yield from filter(is_wanted, sorted(runs, reverse=True))


def temporary_work_dir(run: str) -> str:
    """Create a temporary work folder and return its path.

    It is the same for all monitors of a node, and private to their user.
    """
    path = os.path.join(tempfile.gettempdir(), f'{FOLDER}-{run}')
    os.makedirs(path, 0o700, exist_ok=True)
    if os.lstat(path).st_uid != os.getuid():
        raise PermissionError(f'{path} belongs to another user')
    return path


def write_whole(path: str, text: str) -> None:
    """Write a file atomically: a reader sees the old content or the new.

    Nodes with a shared disk may write at once.
    """
    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)
    unfinished = os.path.join(os.path.dirname(path), f'.{os.urandom(6).hex()}.tmp')
    try:
        with open(unfinished, 'w', encoding='utf-8', errors='surrogateescape') as file:
            file.write(text)
        os.replace(unfinished, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
        raise
