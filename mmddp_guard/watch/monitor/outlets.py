"""Where a monitor's words go: the console, the host's log, torchrun's error file, the records."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any, Callable

from mmddp_guard.diagnosis import codec, verdict
from mmddp_guard.diagnosis.records import Job, Record
from mmddp_guard.diagnosis.wording import printable
from mmddp_guard.watch import runs
from mmddp_guard.watch.monitor import proc
from mmddp_guard.watch.monitor.advice import with_advice
from mmddp_guard.watch.wire import Message

_DISK_SECONDS = 1.0
_AHEAD_SECONDS = 2  # of the errors that the other ranks have got from this one's


def _within_a_deadline(action: Callable[[], Any]) -> bool:
    """Whether it worked in time. A network mount, or a full pipe, can block for good."""
    done = threading.Event()

    def run() -> None:
        with contextlib.suppress(OSError):
            action()
            done.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_DISK_SECONDS)
    return done.is_set()


class Outlets:
    """Without a work folder, nothing is written until a message names the temporary one."""

    def __init__(self, brief: Message, job: Job, timings: Callable[[], Any]) -> None:
        self._timings, self._facts = timings, brief['facts']
        self._process = proc.identity(brief['pid'])
        self.job = job
        self.disk_error = ''
        self._rank, self._run = brief['rank'], brief['run']
        self._log_files = brief['log_files']
        self._work_dir: str | None = brief['work_dir']
        self._writer: threading.Thread | None = None
        self._spoken: Message | None = None
        self._root_cause, self._published_at = '', 0.0

    def _folder(self) -> str:
        if self._work_dir is None:
            self._work_dir = runs.temporary_work_dir(self._run)
        return runs.folder_of(self._work_dir, self._run)

    def save(self, record: Record, wait: bool = False) -> bool:
        """Whether a write was begun. It runs in the background, so it holds up no verdict."""
        if self._writer is not None and wait:
            self._writer.join(_DISK_SECONDS)
        if self._work_dir is None or (self._writer is not None and self._writer.is_alive()):
            return self._work_dir is None
        path = os.path.join(self._folder(), runs.journal_name(self._rank))
        journal = codec.Journal(
            self.job, record, time.time(), '', self._timings(), self._facts, self._process
        )
        self._writer = threading.Thread(target=self._write, args=(path, journal), daemon=True)
        self._writer.start()
        if wait:
            self._writer.join(_DISK_SECONDS)
        return True

    def _write(self, path: str, journal: codec.Journal) -> None:
        try:
            runs.write_whole(path, codec.dump_journal(journal))
        except OSError as error:
            self.disk_error = printable(
                f'mmddp_guard: cannot write to {os.path.dirname(path)}: {error.strerror}. Training '
                'goes on and is still watched, but `explain` may find no journal.'
            )

    def warn(self, text: str, speaks: bool, record: Record | None) -> None:
        """With a ``record``, the warning names the folder that it is saved in."""
        if record is not None:
            with contextlib.suppress(OSError):
                folder = self._folder()
                self.save(record)
                if not self.disk_error:
                    text = verdict.with_record(text, folder, self._work_dir or '')
        if speaks:
            self._say(text)

    def claim(self) -> bool:
        """Without a leader, each monitor reaches its own verdict. The first on a node speaks."""
        node = self.job.nodes[self._rank]
        first = min(rank for rank, name in self.job.nodes.items() if name == node)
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

    def publish(self, document: Message, speaks: bool, record: Record) -> None:
        text = document['text']
        if speaks:
            document = with_advice(document, self.job, self._rank)
            text, self._spoken = self._store(document), document
            self._say(text)
        elif self._work_dir is not None and not self.disk_error:
            text = verdict.with_record(text, self._folder(), self._work_dir)
        # torchrun prints each failed rank's file, and takes the oldest for the root cause.
        node = self.job.nodes[self._rank]
        culprits = [rank for rank in document['culprits'] if self.job.nodes[rank] == node]
        if self._rank == culprits[0] if culprits else speaks:
            self._root_cause, self._published_at = text, time.time() - _AHEAD_SECONDS
            write_error_file(text, when=self._published_at)
        else:
            write_error_file(printable(f'Stopped by mmddp_guard: {document["summary"]}.'))
        with contextlib.suppress(OSError):
            self._folder()
            self.save(record, wait=True)

    def add_checkpoint(self, account: Message) -> None:
        if self._spoken is not None:
            self._store({**self._spoken, 'checkpoint': account})
            self._say(account['text'])
        if self._root_cause:
            write_error_file(f'{self._root_cause}\n\n{account["text"]}', when=self._published_at)

    def _store(self, document: Message) -> str:
        """The text, with the place of the record if one could be written."""
        texts = []

        def write() -> None:
            folder = self._folder()
            text = verdict.with_record(document['text'], folder, self._work_dir or '')
            content = json.dumps({**document, 'text': text}, indent=1) + '\n'
            runs.write_whole(os.path.join(folder, runs.VERDICT), content)
            texts.append(text)

        if not _within_a_deadline(write):
            self._work_dir = None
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
        _within_a_deadline(lambda: runs.write_whole(path, json.dumps(content)))
