"""Decides which monitor tells the job's owner, and passes the news to ``cli/notify.py``.

That runs in a process of its own: a monitor has no site-packages, and must never wait for a
service. It reads the URLs from its environment, so they are in no command line.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import threading
import time
from typing import IO, Callable

from mmddp_guard import children
from mmddp_guard.monitor import proc
from mmddp_guard.monitor.messages import Config
from mmddp_guard.records import codec
from mmddp_guard.records.schema import Failure, Observation, Record, Site

VARIABLE = 'MMDDP_GUARD_NOTIFY'
# Each line to the sender is a JSON list: one of these, and its content.
WAIT, VERDICT, CHECKPOINT, RECORD = 'wait', 'verdict', 'checkpoint', 'record'

_BETWEEN_WAITS_SECONDS = 3600
# With the checkpoint's lines, this stays under the 2,000 characters that Discord accepts.
_TEXT_CHARACTERS, _CHECKPOINT_CHARACTERS = 1300, 600


class Notices:
    """Passes one monitor's news on, if that monitor speaks for the job. No method blocks.

    Rank 0's sender lives as long as its monitor, and takes the end of its input for the run's end.
    Any other starts with its first news.

    Args:
        say: Prints a line to the console and the logs, from another thread.
    """

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self.has_lost_coordinator = False
        self._config, self._say = config, say
        self._is_on = bool(os.environ.get(VARIABLE, '').strip())
        self._follows_run = config.rank == 0 and not config.job.starting
        self._pipe: IO[bytes] | None = None
        self._told_wait_at = -math.inf
        self._told_record: Record | None = None
        if self._is_on and self._follows_run:
            self._start()

    def note_wait(self, text: str) -> None:
        now = time.monotonic()
        is_due = now - self._told_wait_at >= _BETWEEN_WAITS_SECONDS
        if is_due and self._config.rank == self._config.coordinator:
            self._told_wait_at = now
            self._post(WAIT, shortened(text, _TEXT_CHARACTERS))

    def note_verdict(self, text: str) -> None:
        """Take the verdict from the monitor that prints it on its node."""
        if self._speaks_for_the_job():
            self._post(VERDICT, shortened(text, _TEXT_CHARACTERS))

    def note_checkpoint(self, text: str) -> None:
        if self._speaks_for_the_job():
            self._post(CHECKPOINT, shortened(text, _CHECKPOINT_CHARACTERS))

    def note_record(self, record: Record) -> None:
        """Pass on how the rank has left. A job without a work folder has no journal to say so."""
        if not (self._is_on and self._follows_run and record.has_left):
            return
        outline = Record(
            record.rank,
            record.step,
            phase=record.phase,
            failure=record.failure and Failure(record.failure.headline),
            ending=record.ending and record.ending._replace(site=Site()),
            seen=Observation(death=record.seen.death),
        )
        if outline != self._told_record:
            self._told_record = outline
            self._post(RECORD, codec.record_rows(outline))

    def _speaks_for_the_job(self) -> bool:
        """Return whether this monitor sends the verdict.

        Without a coordinator, each node has a verdict of its own. Only the first two nodes send
        it, one of which has usually been lost.
        """
        config, nodes = self._config, self._config.job.nodes
        if not self.has_lost_coordinator:
            return config.rank == config.coordinator
        return nodes[config.rank] in list(dict.fromkeys(map(nodes.get, sorted(nodes))))[:2]

    def _start(self) -> None:
        config = self._config
        try:
            sender = children.start_detached(
                'cli.notify:main',
                work_dir=config.work_dir,
                run=config.run,
                rank_process=proc.identity(config.pid) if self._follows_run else None,
            )
            assert sender.stdin is not None
            os.set_blocking(sender.stdin.fileno(), False)
            self._pipe = sender.stdin
            threading.Thread(target=self._repeat, args=(sender.stdout,), daemon=True).start()
        except (OSError, RuntimeError) as error:
            self._is_on = False
            self._say(f'mmddp_guard: notifications are off, as their sender did not start: {error}')

    def _repeat(self, problems: IO[bytes]) -> None:
        for line in problems:
            if line.startswith(b'mmddp_guard: '):  # a .pth file may print too
                self._say(line.decode(errors='replace').rstrip())

    def _post(self, subject: str, content: object) -> None:
        if self._is_on and self._pipe is None:
            self._start()
        if self._pipe is not None:
            with contextlib.suppress(OSError):  # the sender has ended, and has said why
                os.write(self._pipe.fileno(), f'{json.dumps([subject, content])}\n'.encode())


def shortened(text: str, limit: int) -> str:
    """Leave out the middle of a long text. A verdict's summary is first, and its fix is last."""
    if len(text) <= limit:
        return text
    half = (limit - len('\n  ...\n')) // 2
    head, tail = text[:half], text[-half:]
    head, tail = head.rpartition('\n')[0] or head, tail.partition('\n')[2] or tail
    return f'{head}\n  ...\n{tail}'
