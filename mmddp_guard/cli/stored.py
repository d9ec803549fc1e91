"""Reads the latest run's records for any command, and is ``explain``. Standard library only."""

from __future__ import annotations

import errno
import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Mapping

from mmddp_guard.diagnosis import drops, status, verdict
from mmddp_guard.records import codec, store
from mmddp_guard.records.codec import Journal, Json
from mmddp_guard.records.schema import Finding
from mmddp_guard.wording import name_ranks, printable, show

_MAX_FILE_BYTES = 64 * 2**20


class NoRecords(Exception):
    """Raised when a folder has no readable records. The text says why, and where to look."""


class Run:
    """Reads the records of the latest run in a work folder.

    ``command`` is named in warnings about damaged files, which are then left out.

    Attributes:
        earlier: the other runs in the same work folder, oldest first.
    """

    def __init__(self, work_dir: str, command: str) -> None:
        self._command = command
        try:
            found = sorted(store.runs_under(Path(work_dir), _has_records))
            found = _root_cause_last(found or _runs_beside_log(Path(work_dir)))
            if not found:
                found = _root_cause_last(_runs_further_down(Path(work_dir)))
                for latest in found[-1:]:
                    self._warn(f'showing the latest job under {work_dir}, {latest.parents[1]}.')
        except OSError as error:
            raise NoRecords(f'cannot read {work_dir}: {error.strerror}.') from None
        if not found:
            raise NoRecords(_nothing_in(work_dir))
        *self.earlier, self.folder = found

    def _warn(self, text: str) -> None:
        if self._command:
            complain(self._command, text)

    def verdict(self) -> Json | None:
        path = self.folder / store.VERDICT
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
        self._warn(f'skipped {path}: {reason}.')
        return None

    def journals(self) -> dict[int, codec.Journal]:
        journals: dict[int, codec.Journal] = {}
        for path in sorted(p for p in self.folder.iterdir() if store.JOURNAL.fullmatch(p.name)):
            try:
                journal = codec.load_journal(_read(path))
            except (OSError, ValueError) as error:
                self._warn(f'skipped {path}: {getattr(error, "strerror", None) or error}.')
                continue
            if any(other.job.nodes != journal.job.nodes for other in list(journals.values())[:1]):
                self._warn(f'skipped {path}: it is from another job.')
                continue
            if journal.damage:
                self._warn(f'{path}: {journal.damage}.')
            journals[journal.record.rank] = journal
        return journals

    def drops(self) -> list[tuple[int, int, str, list[str]]]:
        """Return the step, the rank, the cause and the images of each dropped step."""
        path, found = self.folder / store.DROPS, []
        try:
            for line in _read(path).splitlines():
                row = json.loads(line)
                if row['format'] > drops.DROPS_FORMAT:
                    raise ValueError(codec.newer_format(row['format'], drops.DROPS_FORMAT))
                images = [str(image['path']) for image in row['images']]
                found.append((int(row['step']), int(row['rank']), str(row['cause']), images))
        except FileNotFoundError:
            pass
        except (OSError, *codec.MALFORMED) as error:
            self._warn(f'skipped the rest of {path}: {error}.')
        return found

    def unreadable(self) -> NoRecords:
        return NoRecords(f'no readable records in {self.folder}.')


def complain(command: str, text: str) -> None:
    show(printable(f'mmddp-guard {command}: {text}'), sys.stderr)


def is_alive(journal: codec.Journal) -> bool | None:
    """Return whether the rank that wrote ``journal`` still runs.

    That is known for certain on the rank's own node. Elsewhere, an old journal gives None.
    """
    if journal.process is not None and os.path.exists('/proc/self/stat'):
        from mmddp_guard.monitor import proc

        process = proc.identity(journal.process.pid)
        if process.host == journal.process.host:
            return process == journal.process
    return status.is_fresh(journal, time.time()) or None


def _nothing_in(work_dir: str) -> str:
    if not os.path.isdir(work_dir):
        what = 'is a file' if os.path.exists(work_dir) else 'does not exist'
        return f"no records in {work_dir}, which {what}. Give the job's work folder."
    return (
        f"no records in {work_dir}. Give the job's work folder, which has {store.FOLDER}/. "
        'A job has records once its guard has started, on two ranks or more.'
    )


def _runs_further_down(path: Path) -> list[Path]:
    """Return the runs of the latest job whose work folder is up to three folders below ``path``."""
    for depth in range(1, 4):
        folders = path.glob('*/' * depth + store.FOLDER)
        jobs = [sorted(store.runs_under(folder.parent, _has_records)) for folder in folders]
        if any(jobs):
            return max(filter(None, jobs), key=lambda runs: runs[-1].name)
    return []


def _runs_beside_log(path: Path) -> list[Path]:
    """Return the runs that began before the log in the folder ``path`` ended.

    MMEngine's ``WORK_DIR/TIMESTAMP`` has the log. A later run began after its last line.
    """
    log = path / f'{path.name}.log'
    if not log.is_file():
        return []
    ended = time.strftime('%Y%m%d-%H%M%S', time.gmtime(log.stat().st_mtime + 1))
    runs = store.runs_under(path.absolute().parent, _has_records)
    return sorted(run for run in runs if run.name < ended)


def _root_cause_last(found: list[Path]) -> list[Path]:
    """Reorder the latest job's runs so that the one with a verdict and its culprit comes last.

    In a job with a guard for each sub-group, each has a run, and its own ranks' journals.
    """
    seen: set[str] = set()
    together: list[Path] = []
    for run in reversed(found):
        journals = {path.name for path in run.glob('*.journal')}
        if together and (not journals or not seen or journals & seen):
            break
        seen |= journals
        together.insert(0, run)
    return found[: len(found) - len(together)] + sorted(together, key=_blame_level)


def _blame_level(run: Path) -> int:
    try:
        culprits = json.loads(_read(run / store.VERDICT))['culprits']
        has_culprit = any((run / store.journal_name(int(rank))).exists() for rank in culprits)
    except (OSError, *codec.MALFORMED):
        return 0  # no readable verdict
    return 2 if has_culprit else 1


def _has_records(folder: Path) -> bool:
    names = (path.name for path in folder.iterdir())
    return any(name == store.VERDICT or store.JOURNAL.fullmatch(name) for name in names)


def _read(path: Path) -> str:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, f'it is larger than {_MAX_FILE_BYTES >> 20} MiB')
    with path.open('rb') as file:
        return file.read(_MAX_FILE_BYTES).decode(errors='replace')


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
    finding = status.postmortem(journals)
    action = 'The job may still be running.' if is_running else 'The job was ended from outside.'
    if finding is None:
        summary = f'no verdict: the latest run {status.describe_outcome(records, is_running)}'
        finding, action = (
            Finding('', (), max(record.step for record in records.values()), summary),
            '',
        )
        earlier = [str(folder) for folder in latest.earlier if (folder / store.VERDICT).exists()]
        notes += [
            f'An earlier run has one: mmddp-guard explain {shlex.quote(p)}' for p in earlier[-1:]
        ]
    document = verdict.as_json(finding, verdict.render(finding, action, notes), job, records)
    return {**document, 'kind': finding.kind or None}
