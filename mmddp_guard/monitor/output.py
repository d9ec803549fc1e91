"""A monitor's output: the console, the host's log, torchrun's error file, and the records."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import tempfile
import threading
import time
from pathlib import Path
from typing import Callable

from mmddp_guard.children import Child
from mmddp_guard.diagnosis import verdict
from mmddp_guard.monitor import proc
from mmddp_guard.monitor.messages import Config
from mmddp_guard.monitor.notices import Notices
from mmddp_guard.records import codec, store
from mmddp_guard.records.codec import Json
from mmddp_guard.records.schema import Job, Record, Timing
from mmddp_guard.wording import printable

_DISK_SECONDS = 1.0
_AHEAD_SECONDS = 2  # of the errors that the other ranks have got from this one's
_SECONDS = 2.0


def _within_a_deadline(action: Callable[[], object]) -> bool:
    """Run ``action`` in a thread, and return whether it worked in time.

    A network mount, or a full pipe, can block for good.
    """
    done = threading.Event()

    def run() -> None:
        with contextlib.suppress(OSError):
            action()
            done.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_DISK_SECONDS)
    return done.is_set()


class VerdictWriter:
    """Writes a rank's journal, warnings and verdict.

    During start-up, or without a work folder, nothing is written until a message names a folder.
    """

    def __init__(self, config: Config, timings: Callable[[], tuple[Timing, ...]]) -> None:
        self._timings, self._facts = timings, config.facts
        self._process = proc.identity(config.pid)
        self._job = config.job
        self.disk_error = ''
        self._rank, self._run = config.rank, config.run
        self._log_files = config.log_files
        self._start_up_dir = config.work_dir if config.job.starting else None
        self._work_dir = None if config.job.starting else config.work_dir
        self._writer: threading.Thread | None = None
        self._printed: Json | None = None
        self._root_cause, self._published_at = '', 0.0
        self._lists_logs = bool(config.log_files) and config.rank == config.coordinator
        self._notices = Notices(config, self._say)

    def _folder(self) -> str:
        if self._work_dir is None:
            self._work_dir = self._start_up_dir or store.temporary_work_dir(self._run)
        return store.folder_of(self._work_dir, self._run)

    def save(self, record: Record, wait: bool = False) -> bool:
        """Write the journal to disk, and return whether a write was begun.

        It runs in the background, so it holds up no verdict.
        """
        self._notices.note_record(record)
        if self._writer is not None and wait:
            self._writer.join(_DISK_SECONDS)
        if self._work_dir is None or (self._writer is not None and self._writer.is_alive()):
            return self._work_dir is None
        path = os.path.join(self._folder(), store.journal_name(self._rank))
        journal = codec.Journal(
            self._job, record, time.time(), '', self._timings(), self._facts, self._process
        )
        self._writer = threading.Thread(target=self._write, args=(path, journal), daemon=True)
        self._writer.start()
        if wait:
            self._writer.join(_DISK_SECONDS)
        return True

    def _write(self, path: str, journal: codec.Journal) -> None:
        try:
            store.write_whole(path, codec.dump_journal(journal))
            if self._lists_logs:  # by which `explain` finds the run of a log's folder
                self._lists_logs = False
                content = json.dumps({'format': store.LOGS_FORMAT, 'paths': self._log_files})
                store.write_whole(os.path.join(os.path.dirname(path), store.LOGS), content)
        except OSError as error:
            self.disk_error = printable(
                f'mmddp_guard: cannot write to {os.path.dirname(path)}: {error.strerror}. Training '
                'goes on and is still watched, but `explain` may find no journal.'
            )

    def warn(self, text: str, prints: bool, record: Record | None) -> None:
        """Give a warning. One of a long wait has a ``record``, and names its folder."""
        if record is not None:
            with contextlib.suppress(OSError):
                folder = self._folder()
                self.save(record)
                if not self.disk_error:
                    text = verdict.with_record(text, folder, self._work_dir or '')
            self._notices.note_wait(text)
        if prints:
            self._say(text)

    def claim(self) -> bool:
        """Return whether this monitor is the one on its node that prints.

        Without a coordinator, each monitor has its own verdict. The first on a node prints.
        """
        self._notices.has_lost_coordinator = True
        node = self._job.nodes[self._rank]
        first = min(rank for rank, name in self._job.nodes.items() if name == node)
        answers = [bool(self._rank == first)]

        def create() -> None:
            os.makedirs(self._folder(), exist_ok=True)
            try:
                with open(os.path.join(self._folder(), f'.told-by-node-of-rank{first}'), 'x'):
                    answers.append(True)
            except FileExistsError:
                answers.append(False)

        _within_a_deadline(create)
        return answers[-1]

    def publish(self, document: Json, prints: bool, record: Record) -> None:
        text = document['text']
        if prints:
            document = with_advice(document, self._job, self._rank)
            text, self._printed = self._store(document), document
            self._say(text)
            self._notices.note_verdict(text)
        elif self._work_dir is not None and not self.disk_error:
            text = verdict.with_record(text, self._folder(), self._work_dir)
        # torchrun prints each failed rank's file, and takes the oldest for the root cause.
        node = self._job.nodes[self._rank]
        culprits = [rank for rank in document['culprits'] if self._job.nodes[rank] == node]
        if self._rank == culprits[0] if culprits else prints:
            self._root_cause, self._published_at = text, time.time() - _AHEAD_SECONDS
            write_error_file(text, when=self._published_at)
        else:
            write_error_file(printable(f'Stopped by mmddp_guard: {document["summary"]}.'))
        with contextlib.suppress(OSError):
            self._folder()
            self.save(record, wait=True)

    def add_checkpoint(self, checkpoint: Json) -> None:
        if self._printed is not None:
            self._store({**self._printed, 'checkpoint': checkpoint})
            self._say(checkpoint['text'])
            self._notices.note_checkpoint(checkpoint['text'])
        if self._root_cause:
            write_error_file(f'{self._root_cause}\n\n{checkpoint["text"]}', when=self._published_at)

    def _store(self, document: Json) -> str:
        """Store the verdict, and return its text with the record's place if it was written."""
        texts = []

        def write() -> None:
            folder = self._folder()
            text = verdict.with_record(document['text'], folder, self._work_dir or '')
            content = json.dumps({**document, 'text': text}, indent=1) + '\n'
            store.write_whole(os.path.join(folder, store.VERDICT), content)
            texts.append(text)

        if not _within_a_deadline(write):
            self._work_dir = self._start_up_dir = None
            _within_a_deadline(write)
        return texts[-1] if texts else f'{document["text"]}\n  No record could be written.'

    def _say(self, text: str) -> None:
        data = f'{text}\n'.encode(errors='backslashreplace')

        def print_it() -> None:
            with open(2, 'wb', closefd=False) as console:
                console.write(b'\n' + data + b'\n')

        def log_it() -> None:
            for path in self._log_files:
                with open(path, 'ab') as file:
                    file.write(time.strftime('%Y/%m/%d %H:%M:%S - ').encode() + data)

        _within_a_deadline(print_it)
        _within_a_deadline(log_it)


def write_error_file(text: str, when: float | None = None) -> None:
    path = os.environ.get('TORCHELASTIC_ERROR_FILE')
    if path:
        # The form that @record writes, which torchrun reads and also passes on.
        stamp = str(int(when or time.time()))
        content = {
            'message': {'message': text, 'extraInfo': {'py_callstack': text, 'timestamp': stamp}}
        }
        _within_a_deadline(lambda: store.write_whole(path, json.dumps(content)))


def with_advice(document: Json, job: Job, rank: int) -> Json:
    if document['kind'] != 'transport':
        return document
    size = sum(node == job.nodes[rank] for node in job.nodes.values())
    names = [name for name in ('CUDA_VISIBLE_DEVICES', 'MMDDP_GUARD_CPU') if os.environ.get(name)]
    variables = [f'{name}={shlex.quote(os.environ[name])} ' for name in names]
    command = f'{"".join(variables)}mmddp-guard doctor --nproc {size}'
    advice = [dict(zip(('rule', 'finding', 'fix', 'source'), row)) for row in _doctors_advice()]
    lines = [f'On this node, {tip["finding"]}: {tip["fix"]}.' for tip in advice]
    lines.append(f'To find the cure, run: {command}')
    text = '\n  '.join([document['text'], *map(printable, lines)])
    return {**document, 'text': text, 'advice': advice, 'doctor': command}


def _doctors_advice() -> list[list[str]]:
    """Return the doctor's advice for this node.

    It runs in a process of its own: a monitor has no site-packages, and the driver may be stuck.
    """
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryDirectory() as folder:
        child = Child('doctor.survey:main', Path(folder, 'survey'), seconds=_SECONDS / 2)
        child.wait(_SECONDS)
        child.kill()
        return list(child.answer().get('advice', ()))
    return []
