"""Reads the files in one run's folder. A damaged file is named, and left out."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from pathlib import Path
from typing import Callable

from mmddp_guard.diagnosis import drops, status, verdict
from mmddp_guard.records import codec, history, store
from mmddp_guard.records.codec import Journal, Json

_MAX_FILE_BYTES = 64 * 2**20
_OUTLINED_RANKS = 8


class RunFiles:
    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda _: None) -> None:
        self.folder, self._warn = folder, warn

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

    def journal_paths(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if store.JOURNAL.fullmatch(path.name))

    def can_be_explained(self) -> bool:
        return bool(self.journal_paths()) or (self.folder / store.VERDICT).exists()

    def journals(self) -> dict[int, Journal]:
        journals: dict[int, Journal] = {}
        for path in self.journal_paths():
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

    def outlines(self) -> dict[int, Journal]:
        """Return a few ranks' journals without their collectives, which take long to read."""
        journals = {}
        for path in self.journal_paths()[:_OUTLINED_RANKS]:
            with contextlib.suppress(OSError, ValueError):
                journal = codec.load_journal('\n'.join(_read(path).split('\n', 2)[:2]))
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

    def events(self) -> list[history.Event]:
        for path in self.folder.glob('history*.jsonl'):
            with contextlib.suppress(OSError, *codec.MALFORMED):
                version = json.loads(_read(path).partition('\n')[0])['format']
                if version > history.HISTORY_FORMAT:
                    reason = codec.newer_format(version, history.HISTORY_FORMAT)
                    self._warn(f'skipped {path}: {reason}.')
                    return []
        return history.read(self.folder)

    def log_files(self) -> list[Path]:
        with contextlib.suppress(OSError, *codec.MALFORMED):
            return list(map(Path, json.loads(_read(self.folder / store.LOGS))['paths']))
        return []

    def notification_problems(self) -> list[str]:
        with contextlib.suppress(OSError):
            return _read(self.folder / store.NOTIFY_LOG).splitlines()
        return []


def is_alive(journal: Journal) -> bool | None:
    """Return whether the rank that wrote ``journal`` still runs.

    That is known for certain on the rank's own node. Elsewhere, an old journal gives None.
    """
    if journal.process is not None and os.path.exists('/proc/self/stat'):
        from mmddp_guard.monitor import proc

        process = proc.identity(journal.process.pid)
        if process.host == journal.process.host:
            return process == journal.process
    return status.is_fresh(journal, time.time()) or None


def _read(path: Path) -> str:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, f'it is larger than {_MAX_FILE_BYTES >> 20} MiB')
    with path.open('rb') as file:
        return file.read(_MAX_FILE_BYTES).decode(errors='replace')
