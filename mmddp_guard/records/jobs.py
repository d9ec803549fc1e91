"""Decides which earlier runs are starts of the job that this process belongs to.

A job starts again in two ways: torchrun's agent restarts its ranks, or Slurm requeues it. A command
that a person or a shell script runs again is a new job.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import re
import socket
import sys
import time
from pathlib import Path
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from mmddp_guard.records import history, store
from mmddp_guard.records.history import Event, History, Start

RESTARTS, REQUEUES, SLURM_JOB = 'TORCHELASTIC_RESTART_COUNT', 'SLURM_RESTART_COUNT', 'SLURM_JOB_ID'
MAX_RESTARTS = 'TORCHELASTIC_MAX_RESTARTS'
_INDEX = 'work_dirs'
_IMPORTED_AT = time.time()
LOCAL_RANK_FLAG = re.compile(r'--local[-_]rank=\d+')


class Training(NamedTuple):
    """Holds the events from one START to the next. Most runs have one."""

    folder: Path
    start: Start
    events: list[Event]

    @property
    def has_finished(self) -> bool:
        return any(event.kind == history.FINISHED for event in self.events)


def questions_before_first_step(starts: Sequence[Training]) -> int:
    """Return how often a training asked for its checkpoint, in its first start that made a step."""
    events = (event for start in starts for event in start.events)
    text = next((event.text for event in events if event.kind == history.FIRST_STEP), '')
    return int(text) if text.isdecimal() else 0


def trainings_under(work_dirs: Iterable[str]) -> list[Training]:
    """Return the trainings that these work folders have records of, oldest first."""
    folders: set[Path] = set()
    for work_dir in work_dirs:
        with contextlib.suppress(OSError):
            folders.update(store.runs_under(Path(work_dir, store.FOLDER), _has_history))
    trainings: list[Training] = []
    for folder in sorted(folders, key=lambda folder: folder.name):
        with contextlib.suppress(OSError):  # another user's run
            trainings += _trainings_in(folder)
    return trainings


def _has_history(folder: Path) -> bool:
    return os.path.isfile(folder / 'history0.jsonl')


def _trainings_in(folder: Path) -> list[Training]:
    trainings: list[Training] = []
    for event in history.read(folder):
        start = history.start_in(event)
        if start is not None:
            trainings.append(Training(folder, start, []))
        elif trainings:
            trainings[-1].events.append(event)
    return trainings


def starts_by_job(trainings: Iterable[Training]) -> dict[str, list[Training]]:
    """Return each job's starts, oldest first. Of two runs of one start, the later counts."""
    jobs: dict[str, dict[int, Training]] = {}
    for training in trainings:
        jobs.setdefault(training.start.job, {})[training.start.number] = training
    return {job: [starts[number] for number in sorted(starts)] for job, starts in jobs.items()}


def earlier_starts(now: Start, trainings: Sequence[Training]) -> list[Training]:
    """Return the earlier starts of the job that ``now`` continues, oldest first."""
    identity = now.command, now.training
    alike = [each for each in trainings if (each.start.command, each.start.training) == identity]
    candidates = list(starts_by_job(alike).values())
    restarted = [starts for starts in candidates if _is_restart(now, starts[-1])]
    requeued = [starts for starts in candidates if _is_requeue(now, starts[-1].start)]
    # A batch script that runs one command twice takes up its jobs in the same order again.
    return (restarted[-1:] or requeued or [[]])[0]


def _is_restart(now: Start, last: Training) -> bool:
    if not now.launch or now.launch != last.start.launch:
        return False
    # An agent does not count a restart that another node has caused.
    return now.restarts > last.start.restarts or not last.has_finished


def _is_requeue(now: Start, last: Start) -> bool:
    return now.slurm_job == last.slurm_job and now.requeues > last.requeues


def launcher() -> str:
    """Return a name for the torchrun agent that has started this process, or '' without one."""
    if RESTARTS not in os.environ:
        return ''
    agent = agent_folder(os.environ) or f'{os.getppid()} {_ticks_at_birth(os.getppid())}'
    return _hash([socket.gethostname(), agent])


def agent_folder(environment: Mapping[str, str]) -> str:
    """Return the folder with a random name that each torchrun agent makes, or ''.

    Unlike the agent's process id, it is known behind a wrapper script too.
    """
    return environment.get('TORCHELASTIC_ERROR_FILE', '').rpartition('/attempt_')[0]


def _index_key() -> str:
    return _hash([os.environ.get(SLURM_JOB) or launcher()])


def count_in(variable: str) -> int:
    value = os.environ.get(variable, '')
    return int(value) if value.isdecimal() else 0


def _hash(words: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(words)).encode()).hexdigest()[:16]


def _ticks_at_birth(pid: int) -> int | None:
    try:
        return int(Path(f'/proc/{pid}/stat').read_bytes().rpartition(b')')[2].split()[19])
    except (OSError, ValueError, IndexError):
        return None


def _began() -> float:
    ticks = _ticks_at_birth(os.getpid())
    if ticks is None or not (hasattr(time, 'CLOCK_BOOTTIME') and hasattr(os, 'sysconf')):
        return _IMPORTED_AT
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf('SC_CLK_TCK')
    return time.time() - max(age, 0)


class ThisProcess:
    """Counts the trainings of a process: a guard that is made after a step begins the next one.

    Attributes:
        has_stepped: A step has ended since the latest guard was made.
        should_resume: ``--max-restarts`` was given.
        index_dir: A work folder that all starts know, which then lists the job's other ones.
        questions: How often each training has asked for a checkpoint to resume from.
        resumed_step: The step of the checkpoint that a script was given, until its next step.
        writers: Each open guard's function that writes a CHECKPOINT event for a path.
    """

    def __init__(self) -> None:
        self.has_stepped = self.should_resume = False
        self.index_dir: str | None = None
        self.questions: collections.Counter[int] = collections.Counter()
        self.resumed_step: int | None = None
        self.writers: list[Callable[[str], None]] = []
        self._training = 0
        self._resumed_in: int | None = None  # the latest training that was given a checkpoint
        self._has_guard_since_resume, self._usual_questions = False, 0
        self._command = ''
        self._written: tuple[str, Start] | None = None  # with the run that it was written to

    def next_start(self) -> Start:
        """Describe the training that is about to begin, as if it began a job."""
        if not self._command:  # once, as a script may change its arguments later
            arguments = getattr(sys, 'argv', ())
            self._command = _hash(
                str(w) for w in arguments if not LOCAL_RANK_FLAG.fullmatch(str(w))
            )
        training = self._training + 1 if self.has_stepped else self._training
        return Start(
            job='',
            began=time.time() if training else _began(),
            command=self._command,
            training=training,
            launch=launcher(),
            restarts=count_in(RESTARTS),
            slurm_job=os.environ.get(SLURM_JOB, ''),
            requeues=count_in(REQUEUES),
            max_restarts=count_in(MAX_RESTARTS) if self.should_resume else 0,
        )

    def note_question(self, begins_training: bool) -> Start:
        """Return the training that asks for its checkpoint.

        One that was resumed at its end has made no step, but the next one must not get its file.
        So a script's training is over once it has a guard, and has asked as often as it used to.

        Args:
            begins_training: The caller asks once for each training. A script may ask twice.
        """
        training = self.next_start().training
        has_asked_enough = self.questions[training] >= self._usual_questions
        is_over = begins_training or (self._has_guard_since_resume and has_asked_enough)
        if is_over and self._resumed_in == training:
            self._training, self.has_stepped = training + 1, False
            self.resumed_step = None
        now = self.next_start()
        self.questions[now.training] += 1
        return now

    def note_resume(self, training: int, usual_questions: int) -> None:
        if training != self._resumed_in:
            self._resumed_in, self._usual_questions = training, usual_questions
            self._has_guard_since_resume = False

    def earlier_starts(self, work_dirs: Iterable[str]) -> list[Training]:
        """Return the earlier starts of the training that is about to begin, oldest first."""
        now = self.next_start()
        if not now.launch and not now.requeues:
            return []
        trainings = trainings_under(self.work_dirs(work_dirs))
        if self._written is not None and self._written[1].training == now.training:
            ours = self._written[1]  # its guard exists already
            starts = starts_by_job(trainings).get(ours.job, [])
            return [each for each in starts if each.start.number < ours.number]
        return earlier_starts(now, trainings)

    def work_dirs(self, known: Iterable[str]) -> set[str]:
        """Return these work folders, and those that the job's earlier starts have used.

        A framework names its own, and may name another at each start.
        """
        found = set(known)
        if self.index_dir is not None:
            with contextlib.suppress(OSError):
                entries = Path(self.index_dir, store.FOLDER, _INDEX).glob(f'{_index_key()}-*')
                found.update(os.fsdecode(entry.read_bytes()) for entry in entries)
        return found

    def _add_to_index(self, work_dir: str) -> None:
        if self.index_dir not in (None, work_dir) and (launcher() or SLURM_JOB in os.environ):
            name = f'{_index_key()}-{_hash([work_dir])}'
            with contextlib.suppress(OSError):
                path = os.path.join(str(self.index_dir), store.FOLDER, _INDEX, name)
                store.write_whole(path, work_dir)

    def note_checkpoint(self, path: str) -> None:
        """Write a CHECKPOINT event for a file that a framework has saved and can resume from."""
        for write in self.writers[-1:]:
            write(path)

    def take_resumed_step(self) -> int | None:
        step, self.resumed_step = self.resumed_step, None
        return step

    def note_guard(self, events: History, is_first_rank: bool) -> None:
        """Write the START event of a new guard's training, unless its run has that already."""
        start = self.next_start()
        if is_first_rank and events.work_dir is not None:
            self._write(events, start, events.work_dir)
        self._training, self.has_stepped = start.training, False
        self._has_guard_since_resume = True

    def _write(self, events: History, start: Start, work_dir: str) -> None:
        if self._written is not None and self._written[1].training == start.training:
            run, start = self._written
            if run == events.run:
                return
        else:
            earlier = self.earlier_starts([work_dir])
            if earlier:
                last = earlier[-1].start
                start = start._replace(job=last.job, number=last.number + 1)
            else:
                suffix = f'.{start.training}' if start.training else ''
                start = start._replace(job=events.run + suffix)
        events.add_start(start)
        self._add_to_index(work_dir)
        self._written = events.run, start


this_process = ThisProcess()
