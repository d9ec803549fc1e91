"""``mmddp-guard explain``: the latest run's verdict, stored or derived. Standard library only."""

from __future__ import annotations

import json
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from mmddp_guard.cli.terminal import show
from mmddp_guard.diagnosis import codec, hindsight, verdict
from mmddp_guard.diagnosis.records import Finding
from mmddp_guard.diagnosis.wording import name_ranks, printable
from mmddp_guard.watch import runs

_LARGEST_FILE = 64 * 2**20


def run(work_dir: str, as_json: bool) -> int:
    try:
        found = _runs_under(Path(work_dir))
    except OSError as error:
        _complain(f'cannot read {work_dir}: {error.strerror}.')
        return 2
    if not found:
        _complain(
            f"no records in {work_dir}. Give the job's work folder, which has {runs.FOLDER}/."
        )
        return 2
    document = _stored(found[-1]) or _derived(found)
    if document is None:
        _complain(f'no readable records in {found[-1]}.')
        return 2
    if as_json:
        print(json.dumps(document, indent=1))
    else:
        show(document['text'], sys.stdout)
        checkpoint = document.get('checkpoint')
        if isinstance(checkpoint, dict):
            show(f'\n{checkpoint.get("text")}', sys.stdout)
    return 0


def _runs_under(path: Path) -> list[Path]:
    """Oldest first. A run's own folder will do too, under any name, as after a copy."""
    if _has_records(path):
        return [path]
    for parent in (path / runs.FOLDER, path):
        if parent.is_dir():
            found = [p for p in parent.iterdir() if runs.RUN.fullmatch(p.name) and _has_records(p)]
            if found:
                return sorted(found)
    return []


def _has_records(folder: Path) -> bool:
    names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
    return any(name == runs.VERDICT or runs.JOURNAL.fullmatch(name) for name in names)


def _read(path: Path) -> str:
    with path.open('rb') as file:
        return file.read(_LARGEST_FILE).decode(errors='replace')


def _stored(folder: Path) -> dict[str, Any] | None:
    path = folder / runs.VERDICT
    try:
        document = json.loads(_read(path))
        if document['format'] > verdict.VERDICT_FORMAT:
            reason = codec.newer_format(document['format'], verdict.VERDICT_FORMAT)
        else:
            return {**document, 'text': str(document['text'])}
    except FileNotFoundError:
        return None
    except OSError as error:
        reason = str(error.strerror)
    except codec.MALFORMED:
        reason = 'it is torn or truncated'
    _complain(f'skipped {path}: {reason}.')
    return None


def _journals(folder: Path) -> dict[int, codec.Journal]:
    journals: dict[int, codec.Journal] = {}
    for path in sorted(p for p in folder.iterdir() if runs.JOURNAL.fullmatch(p.name)):
        try:
            journal = codec.load_journal(_read(path))
        except (OSError, ValueError) as error:
            _complain(f'skipped {path}: {getattr(error, "strerror", None) or error}.')
            continue
        if any(other.job.nodes != journal.job.nodes for other in list(journals.values())[:1]):
            _complain(f'skipped {path}: it is from another job.')
            continue
        if journal.damage:
            _complain(f'{path}: {journal.damage}.')
        journals[journal.record.rank] = journal
    return journals


def _derived(found: list[Path]) -> dict[str, Any] | None:
    folder, now = found[-1], time.time()
    journals = _journals(folder)
    if not journals:
        return None
    job = next(iter(journals.values())).job
    notes = [f'Derived from the journals in {folder}']
    absent = set(job.nodes) - set(journals)
    if absent:
        notes.append(f'No journal of {name_ranks(absent)}. Copy those of other nodes beside these.')
    finding = hindsight.derive(journals)
    if finding is not None:
        is_running = hindsight.is_running(journals, now)
        action = (
            'The job may still be running.' if is_running else 'The job was ended from outside.'
        )
    else:
        summary = f'no verdict: the latest run {hindsight.outcome(journals, now)}'
        finding, action = (
            Finding('', (), max(j.record.step for j in journals.values()), summary),
            '',
        )
        earlier = [run for run in found[:-1] if (run / runs.VERDICT).exists()]
        if earlier:
            notes.append(
                f'An earlier run has one: mmddp-guard explain {shlex.quote(str(earlier[-1]))}'
            )
    records = {rank: journal.record for rank, journal in journals.items()}
    document = verdict.as_json(finding, verdict.render(finding, action, notes), job, records)
    return {**document, 'kind': finding.kind or None}


def _complain(text: str) -> None:
    show(printable(f'mmddp-guard explain: {text}'), sys.stderr)
