"""Chooses the run that a command shows, and is ``explain``. Standard library only."""

from __future__ import annotations

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Mapping

from mmddp_guard.cli import jobs
from mmddp_guard.cli.run_files import RunFiles, is_alive
from mmddp_guard.diagnosis import status, timeline, verdict
from mmddp_guard.diagnosis.timeline import Timeline
from mmddp_guard.records import store
from mmddp_guard.records.codec import Journal, Json
from mmddp_guard.records.schema import Finding
from mmddp_guard.wording import counted, name_ranks, printable, show


class NoRecords(Exception):
    """Raised when a folder has no readable records. The text says why, and where to look."""


class Run(RunFiles):
    """Reads the records of a job's latest start.

    Of the jobs in a work folder it takes the latest, unless one that ran beside it met a fault.
    ``command`` is named in warnings about damaged files, which are then left out.

    Attributes:
        others: the other jobs in the work folder, the latest first.
    """

    def __init__(self, work_dir: str, command: str) -> None:
        found = [job for job in jobs_in(work_dir, command) if _can_be_explained(job)]
        if not found:
            raise NoRecords(_nothing_in(work_dir))
        self.job = timeline.to_explain(found)
        self.others = [job for job in found if job is not self.job]
        super().__init__(self.job.latest.folder, lambda text: complain(command, text))
        beside = [job for job in timeline.alongside(found) if job is not self.job]
        if beside:
            self._warn(f'{len(beside) + 1} jobs ran side by side. This is {self.folder}.')
        for job in beside:
            other = shlex.quote(str(job.latest.folder))
            self._warn(f'for another ({job.latest.end.state}), run: mmddp-guard {command} {other}')

    def unreadable(self) -> NoRecords:
        return NoRecords(f'no readable records in {self.folder}.')


def _can_be_explained(job: Timeline) -> bool:
    return job.latest.is_last_in_folder and RunFiles(job.latest.folder).can_be_explained()


def jobs_in(work_dir: str, command: str) -> list[Timeline]:
    """Return the jobs in a folder, the live ones first. Without a ``command``, nothing is said."""

    def warn(text: str) -> None:
        complain(command, text)

    try:
        found = jobs.find(Path(work_dir), warn)
        if not found:
            found = jobs.find_further_down(Path(work_dir), warn)
            folders = {job.latest.folder.parents[1] for job in found}
            if len(folders) == 1:
                warn(f'showing the latest job under {work_dir}, {folders.pop()}.')
            elif folders:
                warn(f'there are {len(folders)} work folders under {work_dir}.')
    except OSError as error:
        raise NoRecords(f'cannot read {work_dir}: {error.strerror}.') from None
    if not found:
        raise NoRecords(_nothing_in(work_dir))
    return found


def complain(command: str, text: str) -> None:
    if command:
        show(printable(f'mmddp-guard {command}: {text}'), sys.stderr)


def _nothing_in(work_dir: str) -> str:
    if not os.path.isdir(work_dir):
        what = 'is a file' if os.path.exists(work_dir) else 'does not exist'
        return f"no records in {work_dir}, which {what}. Give the job's work folder."
    return (
        f"no records in {work_dir}. Give the job's work folder, which has {store.FOLDER}/. "
        'A job has records once its guard has started, on two ranks or more.'
    )


def explain(work_dir: str, as_json: bool) -> int:
    latest = Run(work_dir, 'explain')
    document = latest.verdict() or derived_verdict(latest, latest.journals())
    show(json.dumps(document, indent=1) if as_json else text_of(document), sys.stdout)
    return 0


def text_of(document: Json) -> str:
    checkpoint = document.get('checkpoint')
    more = f'\n\n{checkpoint.get("text")}' if isinstance(checkpoint, dict) else ''
    return f'{document["text"]}{more}'


def derived_verdict(latest: Run, journals: Mapping[int, Journal]) -> Json:
    if not journals:
        raise latest.unreadable()
    job = next(iter(journals.values())).job
    records = {rank: journal.record for rank, journal in journals.items()}
    is_running = any(
        is_alive(journal) and not journal.record.has_left for journal in journals.values()
    )
    notes = [f'Derived from the journals in {latest.folder}']
    absent = set(job.nodes) - set(journals)
    if absent:
        notes.append(f'No journal of {name_ranks(absent)}. Copy those of other nodes beside these.')
    start = latest.job.latest
    finding = None if start.has_stopped_for_sigterm else status.postmortem(journals)
    action = 'The job may still be running.' if is_running else 'The job was ended from outside.'
    if finding is None:
        outcome = status.describe_outcome(records, is_running)
        if start.has_stopped_for_sigterm:
            outcome = f'was {start.end.cause} after {counted(start.last_step, "step")}'
        step = max(record.step for record in records.values())
        finding, action = Finding('', (), step, f'no verdict: the latest run {outcome}'), ''
        notes += _where_a_verdict_is(latest)
    document = verdict.as_json(finding, verdict.render(finding, action, notes), job, records)
    return {**document, 'kind': finding.kind or None}


def _where_a_verdict_is(latest: Run) -> list[str]:
    for job in (latest.job, *latest.others):
        for start in reversed(job.starts):
            if start.end.state == timeline.VERDICT:
                who = 'An earlier run' if job is latest.job else 'Another job in this folder'
                return [f'{who} has one: mmddp-guard explain {shlex.quote(str(start.folder))}']
    return []
