"""The process that sends a job's notifications through Apprise. ``monitor/notices.py`` starts it.

The URLs hold secrets, and Apprise's log and exceptions may quote them. So neither is shown, and a
URL is named by its place in the list.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import re
import shlex
import signal
import socket
import sys
import threading
import time
from concurrent import futures
from pathlib import Path
from typing import Any, Callable, Sequence, TypeVar

from mmddp_guard.cli import jobs, status
from mmddp_guard.cli.run_files import RunFiles
from mmddp_guard.diagnosis import timeline
from mmddp_guard.monitor import notices, proc
from mmddp_guard.records import codec, history, store
from mmddp_guard.records.schema import ProcessId, Record
from mmddp_guard.wording import counted, paragraphs, printable

_T = TypeVar('_T')
_DEADLINE_SECONDS = 60  # from the end of the run to the end of this process
_IMPORT_SECONDS = 600
_DISK_SECONDS = 3
_POLL_SECONDS = 0.2
_BODY_CHARACTERS = 1950
_BETWEEN_URLS = re.compile(r'[\s,]+(?=[\w+.-]+://)')


def main(work_dir: str | None, run: str, rank_process: Sequence[Any] | None) -> None:
    """Send the monitor's news until it ends.

    Args:
        rank_process: Rank 0's ``ProcessId``, if a restart and the run's end are to be sent too.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a scheduler signals us too
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_IMPORT_SECONDS)
    folder = None if work_dir is None else Path(store.folder_of(work_dir, run))
    problems = _Problems(folder)
    services = connect(os.environ[notices.VARIABLE], problems.tell)
    signal.alarm(0)
    if services:
        sender = _Sender(services, work_dir, folder)
        sender.follow(None if rank_process is None else ProcessId(*rank_process))
    os._exit(0)  # past threads that a service or a dead disk holds


class _Problems:
    """Tells each problem once: to the monitor, which may have ended, and in the run's folder."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._told = folder, {''}
        self._monitor = os.dup(1)
        os.dup2(2, 1)  # what a service's library prints is discarded

    def tell(self, text: str) -> None:
        if text in self._told:
            return
        self._told.add(text)
        line = f'mmddp_guard: {printable(text)}\n'.encode()
        with contextlib.suppress(OSError):
            os.write(self._monitor, line)
        _from_disk(lambda: self._store(line), None)

    def _store(self, line: bytes) -> None:
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / store.NOTIFY_LOG).open('ab') as file:
                file.write(line)


class Service:
    """Sends to one URL, in order. It has its own thread, so a slow service holds up no other."""

    def __init__(self, client: Any, name: str, complain: Callable[[str], None]) -> None:
        self._client, self._name, self._complain = client, name, complain
        self._thread = futures.ThreadPoolExecutor(1)
        self._sending: list[futures.Future[None]] = []

    def send(self, title: str, body: str, level: str) -> None:
        self._sending.append(self._thread.submit(self._send, title, body, level))

    def _send(self, title: str, body: str, level: str) -> None:
        with contextlib.suppress(Exception):
            if self._client.notify(title=title, body=body, notify_type=level, body_format='text'):
                return
        self._give_up()

    def _give_up(self) -> None:
        self._complain(
            f'a notification could not be sent to {self._name}. The job is not affected. '
            f'To see why, run on this node: apprise -vv -b test "${notices.VARIABLE}"'
        )

    def finish(self, deadline: float) -> None:
        if futures.wait(self._sending, max(deadline - time.monotonic(), 0)).not_done:
            self._give_up()


def connect(urls: str, complain: Callable[[str], None]) -> list[Service]:
    """Return a service for each valid URL. They are separated by blanks or commas."""
    logging.disable(logging.CRITICAL)
    try:
        apprise = importlib.import_module('apprise')
    except Exception as error:
        complain(
            f'{notices.VARIABLE} is set, but no notification will be sent, as Apprise cannot be '
            f'imported ({error}). Run: {shlex.quote(sys.executable)} -m pip install apprise'
        )
        return []
    services, parts = [], _BETWEEN_URLS.split(urls.strip().strip(','))
    for number, url in enumerate(parts, 1):
        which = f'URL {number} of {len(parts)}' if len(parts) > 1 else 'the URL'
        name, client, is_valid = f'{which} in {notices.VARIABLE}', apprise.Apprise(), False
        with contextlib.suppress(Exception):
            is_valid = client.add(url)
        if is_valid:
            services.append(Service(client, name, complain))
        else:
            complain(
                f'Apprise does not accept {name}, so nothing will be sent there. '
                'For the forms that it knows, run: apprise --details'
            )
    return services


class _Sender:
    """Words the notifications of one run."""

    def __init__(self, services: list[Service], work_dir: str | None, folder: Path | None) -> None:
        self._services, self._folder = services, folder
        name = os.path.basename(work_dir or '') or 'the job'
        self._job = printable(f'{name[:100]} on {socket.gethostname()}')
        self._verdict = ''  # it waits for the checkpoint's lines
        self._has_verdict = False
        self._records: dict[int, Record] = {}
        self._is_over = threading.Event()

    def follow(self, rank_process: ProcessId | None) -> None:
        restart = threading.Thread(target=self._await_start, daemon=True)
        if rank_process is not None:
            restart.start()
        for line in sys.stdin.buffer:
            with contextlib.suppress(*codec.MALFORMED):  # a kill has cut it short
                self._take(*json.loads(line))
        self._send_verdict()
        if rank_process is not None and not (self._has_verdict or self._records):
            # The monitor was killed, and training may go on without it.
            while rank_process.birth and proc.identity(rank_process.pid) == rank_process:
                time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _DEADLINE_SECONDS
        signal.alarm(_DEADLINE_SECONDS + 30)  # in case a library hangs with the GIL
        if rank_process is not None:
            self._is_over.set()
            restart.join(_DISK_SECONDS)
            self._send_end()
        for service in self._services:
            service.finish(deadline)

    def _take(self, subject: str, content: Any) -> None:
        if subject == notices.WAIT:
            self._send('is waiting', content, 'warning')
        elif subject == notices.VERDICT:
            self._verdict, self._has_verdict = content, True
        elif subject == notices.CHECKPOINT:
            self._send_verdict(content)
        elif subject == notices.RECORD:
            record = codec.record_from_rows(content)
            self._records[record.rank] = record

    def _send_verdict(self, checkpoint: str = '') -> None:
        text, self._verdict = self._verdict, ''
        if text and _from_disk(self._claim_verdict, True):
            parts = filter(None, [_from_disk(self._why_not_restarted, ''), text, checkpoint])
            self._send('was stopped by a verdict', '\n\n'.join(parts).rstrip(), 'failure')

    def _why_not_restarted(self) -> str:
        job = self._job_so_far()
        return '' if job is None else ''.join(status.why_not_restarted(job))

    def _claim_verdict(self) -> bool:
        """Return whether no other node has sent the verdict, as far as a shared disk tells."""
        try:
            if self._folder is not None:
                (self._folder / '.verdict-sent').touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _await_start(self) -> None:
        """Wait for the run's START event, which follows the monitor's start, and tell a restart."""
        if self._folder is None:
            return
        start, is_last_try = None, False
        while start is None and not is_last_try:
            is_last_try = self._is_over.wait(_POLL_SECONDS)
            start = history.start_of(self._folder)
        if start is not None and start.number > 1:
            job = self._job_so_far()
            lines = [f'Start {start.number} has begun.']
            if job is not None:
                lines += [f'Start {s.number}: {s.end.cause}.' for s in job.starts[-2:-1]]
            self._send('was restarted', self._with_history(lines, job), 'warning')

    def _send_end(self) -> None:
        folder = self._folder
        if self._has_verdict or _from_disk(lambda: folder and RunFiles(folder).verdict(), None):
            return
        job = _from_disk(self._job_so_far, None)
        events = () if job is None else job.latest.events
        end = timeline.end_of(events, self._records, dict.fromkeys(self._records), None)
        step = timeline.last_step_of(events, self._records)
        if end.state == timeline.FINISHED and not step:  # an evaluation, which has no steps
            return
        lines = [f'After {counted(step or (job.steps if job else 0), "step")}: {end.cause}.']
        if job is not None and job.latest.checkpoint:
            lines.append(f'Latest checkpoint: {job.latest.checkpoint}')
        news, level = {
            timeline.FINISHED: ('has finished', 'success'),
            timeline.TERMINATED: ('was terminated', 'warning'),
            timeline.INTERRUPTED: ('was interrupted', 'warning'),
        }.get(end.state, ('has ended', 'failure'))
        self._send(news, _from_disk(lambda: self._with_history(lines, job), lines[0]), level)

    def _job_so_far(self) -> timeline.Timeline | None:
        return None if self._folder is None else next(iter(jobs.find(self._folder)), None)

    def _with_history(self, lines: list[str], job: timeline.Timeline | None) -> str:
        if job is None:
            return paragraphs([lines])
        command = f'For more, run: mmddp-guard status {shlex.quote(str(self._folder))}'
        return paragraphs([lines, status.totals(job), [command]])

    def _send(self, news: str, body: str, level: str) -> None:
        for service in self._services:
            service.send(f'{self._job} {news}', notices.shortened(body, _BODY_CHARACTERS), level)


def _from_disk(action: Callable[[], _T], default: _T) -> _T:
    """Return what ``action`` gives, unless it fails or hangs. A dead disk may be the very news."""
    results = [default]

    def run() -> None:
        with contextlib.suppress(OSError):
            results.append(action())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_DISK_SECONDS)
    return results[-1]
