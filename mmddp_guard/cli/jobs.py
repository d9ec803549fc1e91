"""Finds the jobs that a path names, and reads each one's history. It may raise ``OSError``."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Callable, Iterator, Sequence

from mmddp_guard.cli.run_files import RunFiles, is_alive
from mmddp_guard.diagnosis import timeline
from mmddp_guard.diagnosis.timeline import Timeline
from mmddp_guard.records import codec, history, store
from mmddp_guard.records.history import Event

_Warn = Callable[[str], None]


def find(path: Path, warn: _Warn = lambda _: None) -> list[Timeline]:
    """Return the jobs in a work folder, the live ones first.

    A run's folder, or that of its log, gives that run's job, as far as that run.
    """
    runs = _runs_under(path)
    if runs != [path]:
        return _jobs_of(runs, warn) or _jobs_beside_log(path, warn)
    return _up_to(path.resolve(), warn)


def find_further_down(path: Path, warn: _Warn) -> list[Timeline]:
    """Return the jobs of the nearest work folders, up to three folders below ``path``."""
    for depth in range(1, 4):
        folders = path.glob('*/' * depth + store.FOLDER)
        jobs = [job for folder in folders for job in _jobs_of(_runs_under(folder.parent), warn)]
        if jobs:
            return timeline.in_order(jobs)
    return []


def _runs_under(path: Path) -> list[Path]:
    return sorted(run for starts in history.jobs_under(path) for run in starts)


def _up_to(run: Path, warn: _Warn) -> list[Timeline]:
    names = {start.job for start in map(history.start_in, history.read(run)) if start}
    earlier = []
    if names and run.parent.name == store.FOLDER:  # a copy elsewhere stands alone
        for other in store.runs_under(run.parent, lambda other: other.name < run.name):
            with contextlib.suppress(OSError):  # another user's run
                starts = filter(None, map(history.start_in, history.read(other)))
                if any(start.job in names for start in starts):
                    earlier.append(other)
    jobs = _jobs_of([*sorted(earlier), run], warn)
    return [job for job in jobs if job.latest.folder == run]


def _jobs_beside_log(path: Path, warn: _Warn) -> list[Timeline]:
    """Return the jobs that wrote the log in MMEngine's ``WORK_DIR/TIMESTAMP``."""
    log = path.resolve() / f'{path.resolve().name}.log'
    if not log.is_file():
        return []
    logs = {run: RunFiles(run).log_files() for run in _runs_under(log.parents[1])}
    runs = [run for run in logs if any(file.name == log.name for file in logs[run])]
    if not runs:  # earlier releases do not list their logs, but a later run began after its end
        ended = time.strftime('%Y%m%d-%H%M%S', time.gmtime(log.stat().st_mtime + 1))
        runs = [run for run in logs if run.name < ended and not logs[run]]
    if not runs:
        return []
    return _up_to(_root_cause(_side_by_side(runs)[-1]), warn)


def _jobs_of(runs: Sequence[Path], warn: _Warn) -> list[Timeline]:
    jobs: dict[str, dict[int, timeline.Start]] = {}
    for together in _side_by_side(runs):
        events = [event for run in together for event in RunFiles(run, warn).events()]
        for name, start in _starts_in(RunFiles(_root_cause(together)), events):
            jobs.setdefault(name, {})[start.number] = start
    return timeline.in_order(
        [Timeline(name, [starts[n] for n in sorted(starts)]) for name, starts in jobs.items()]
    )


def _side_by_side(runs: Sequence[Path]) -> list[list[Path]]:
    """Group the runs that are one start.

    In a job with a guard for each sub-group, each has a run, and its own ranks' journals.
    """
    groups: list[list[Path]] = []
    seen: set[str] = set()
    for run in reversed(runs):
        journals = {path.name for path in RunFiles(run).journal_paths()}
        if not journals or not seen or journals & seen:
            groups.insert(0, [])
            seen = set()
        groups[0].insert(0, run)
        seen |= journals
    return groups


def _root_cause(together: list[Path]) -> Path:
    """Return the run that has a verdict and its culprit, or else a verdict, or else rank 0."""

    def blame(run: Path) -> tuple[int, bool]:
        has_rank_0 = (run / store.journal_name(0)).exists()
        try:
            culprits = (RunFiles(run).verdict() or {})['culprits']
            has_culprit = any((run / store.journal_name(int(rank))).exists() for rank in culprits)
        except codec.MALFORMED:
            return 0, has_rank_0
        return 2 if has_culprit else 1, False

    return sorted(together, key=blame)[-1] if together[1:] else together[0]


def _starts_in(run: RunFiles, events: list[Event]) -> Iterator[tuple[str, timeline.Start]]:
    """Yield each training in a run's folder, with its job's name.

    A process that trains twice may keep its monitor, and so its folder. The journals and the
    verdict are then those of the last training.
    """
    trainings: list[list[Event]] = [[]]
    for event in events:
        if event.kind == history.START and any(e.kind == history.FINISHED for e in trainings[-1]):
            trainings.append([])
        trainings[-1].append(event)
    for training in trainings:
        is_last = training is trainings[-1]
        journals, verdict = (run.outlines(), run.verdict()) if is_last else ({}, None)
        identity = next(filter(None, map(history.start_in, training)), None)
        if identity is None:
            times = [store.time_of(run.folder.name), *(j.written_at for j in journals.values())]
            began = next(filter(None, times), None) or run.folder.stat().st_mtime
            identity = history.Start(run.folder.name, began=began)
        records = {rank: journal.record for rank, journal in journals.items()}
        alive = {rank: is_alive(journal) for rank, journal in journals.items()}
        end = timeline.end_of(training, records, alive, verdict)
        start = timeline.start_of(run.folder, identity, training, journals, end)
        yield identity.job, start._replace(is_last_in_folder=is_last)
