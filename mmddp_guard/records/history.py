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

START = 'start'  # a guard was made, and ``text`` holds a ``Start`` as JSON
FIRST_STEP = 'first_step'  # has ended. ``text`` counts the requests for a checkpoint before it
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


class Start(NamedTuple):
    """Says which start of which job a run is. ``records/jobs.py`` decides that.

    Attributes:
        job: The same for all starts of a job: the name of the run that began it.
        number: 1 for the job's first start, 2 for its first restart.
        began: When the process began, as ``time.time()`` counts.
        command: A hash of the process's arguments.
        training: How many trainings the same process had run before.
        launch: Names the launcher that can start this process again, if there is one.
        restarts: That launcher's count of restarts.
        slurm_job: Slurm's job id, if there is one.
        requeues: Slurm's count of restarts.
        max_restarts: The launcher's limit, if ``--max-restarts`` was given.
    """

    job: str
    number: int = 1
    began: float = 0.0
    command: str = ''
    training: int = 0
    launch: str = ''
    restarts: int = 0
    slurm_job: str = ''
    requeues: int = 0
    max_restarts: int = 0


class History:
    """Appends a rank's events. Each rank has its own file, because NFS loses parallel appends."""

    def __init__(self, work_dir: str | None, run: str, rank: int) -> None:
        self.work_dir, self.run = work_dir, run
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

    def add_start(self, start: Start) -> None:
        self.add(START, text=json.dumps(start._asdict()))


def read(folder: Path) -> list[Event]:
    """Return the events of all ranks of a run, oldest first."""
    events = []
    for path in folder.glob('history*.jsonl'):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill has cut it short
                row = json.loads(line)
                events.append(Event(*(row[name] for name in Event._fields)))
    return sorted(events, key=lambda event: event.time)


def start_in(event: Event) -> Start | None:
    """Return what a START event holds, or None for any other event."""
    if event.kind != START:
        return None
    try:
        row = json.loads(event.text)
        return Start(**{name: row[name] for name in Start._fields if name in row})
    except (ValueError, TypeError):
        return None


def start_of(folder: Path) -> Start | None:
    """Return which start of which job a run is, if its history says so."""
    return next(filter(None, map(start_in, read(folder))), None)


def jobs_under(work_dir: str | os.PathLike[str]) -> list[list[Path]]:
    """Return the run folders of each job, oldest start first. The latest job to start comes first.

    A run without a history is a job of its own.
    """
    jobs: dict[str, dict[int, Path]] = {}
    for folder in store.runs_under(Path(work_dir), _holds_records):
        start = start_of(folder) or Start(folder.name)
        # Where a framework's guard took over from a script's, one start has two runs.
        jobs.setdefault(start.job, {}).setdefault(start.number, folder)
    return [[starts[number] for number in sorted(starts)] for starts in jobs.values()]


def _holds_records(folder: Path) -> bool:
    patterns = ('history*.jsonl', 'rank*.journal', store.VERDICT, store.DROPS)
    return any(any(folder.glob(pattern)) for pattern in patterns)
