"""What happened in a run, one line for each event: ``RUN/history{rank}.jsonl``."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from mmddp_guard.records import store

HISTORY_FORMAT = 1

FIRST_STEP = 'first_step'  # the run's first step has ended
CHECKPOINT = 'checkpoint'  # ``path`` holds the state after ``step``
DAMAGED = 'damaged'  # the sample in ``path`` could not be read, and ``text`` says why
TERMINATED = 'terminated'  # a SIGTERM has ended the run after ``step``
FINISHED = 'finished'  # training has ended without an error


class Event(NamedTuple):
    kind: str
    time: float
    rank: int
    step: int = 0
    path: str = ''
    text: str = ''


class History:
    """Appends a rank's events. Each rank has its own file, because NFS loses parallel appends."""

    def __init__(self, work_dir: str | None, run: str, rank: int) -> None:
        self._folder = None if work_dir is None else store.folder_of(work_dir, run)
        self._rank = rank

    def add(self, kind: str, step: int = 0, path: str = '', text: str = '') -> None:
        """Append an event. A full disk must not stop the job, so an error is ignored."""
        if self._folder is None:
            return
        event = Event(kind, time.time(), self._rank, step, path, text)
        line = json.dumps({'format': HISTORY_FORMAT, **event._asdict()})
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
            with open(os.path.join(self._folder, f'history{self._rank}.jsonl'), 'a') as file:
                file.write(f'{line}\n')


def read(folder: Path) -> list[Event]:
    """Return the events of all ranks of a run, oldest first."""
    events = []
    for path in folder.glob('history*.jsonl'):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill has cut it short
                row = json.loads(line)
                events.append(Event(*(row[name] for name in Event._fields)))
    return sorted(events, key=lambda event: event.time)
