"""Starts a rank's monitor, and answers it from a thread of the rank."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from typing import TYPE_CHECKING

from mmddp_guard import children
from mmddp_guard.comm.connection import wait_for
from mmddp_guard.errors import failsafe
from mmddp_guard.monitor import messages as m

if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object

STOP_STATUS = 1
_GRACE_SECONDS = 1.0
_logger = logging.getLogger('mmddp_guard')
_exit_at_once = os._exit


class RequestHandler(Protocol):
    def probe(self, request: m.ProbeRequest) -> m.ProbeReply: ...

    def save(self, request: m.OfferRequest | m.SaveRequest) -> m.Offered | m.Saved:
        """Runs on a thread of its own, as it may take long."""

    def allow_sigterm(self) -> None: ...

    def on_monitor_end(self) -> None: ...


class MonitorClient:
    """The thread needs the GIL. If it cannot get it, the monitor signals it, or kills the rank.

    Args:
        rank: Answers the monitor's requests.

    Attributes:
        stopping: a verdict is out.
        will_raise: the training thread is about to raise, so it gets a moment to end by itself.
    """

    def __init__(self, config: m.Config, rank: RequestHandler) -> None:
        self.stopping = self.will_raise = False
        self._number, self._rank = config.rank, rank
        self._save_requests: queue.SimpleQueue[m.OfferRequest | m.SaveRequest] = queue.SimpleQueue()
        self._answered = threading.Event()
        self._may_go = self._ends_on_purpose = False
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                children.detached_command(
                    'monitor.server:main', descriptor=theirs.fileno(), rank_pid=os.getpid()
                ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), config.journal, config.link, *config.dumps.values()],
                start_new_session=True,  # launchers signal a rank's whole process group
            )
        self._connection, self._has_config = m.MessageConnection(ours), threading.Event()
        config = config._replace(training_thread=_thread_id())
        self._thread = threading.Thread(
            target=self._serve, args=(config,), name='mmddp_guard', daemon=True
        )
        self._thread.start()
        self._has_config.wait()  # which must be the first message

    def await_answer(self, seconds: float) -> None:
        """Have the monitor read the journal, and wait until it has judged."""
        self._connection.post(m.ReadJournal())
        if not self._wait(seconds) and self.stopping:
            self._wait(seconds)  # the emergency checkpoint has a deadline of its own

    def _wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            # A launcher that ends the job kills the loader's workers, and torch's handler raises.
            with contextlib.suppress(RuntimeError):
                return self._answered.wait(max(deadline - time.monotonic(), 0))

    def finish(self, quit_now: bool = False) -> None:
        """The monitor stays only while other ranks need it, and may still stop this one."""
        if quit_now:
            self._ends_on_purpose = True
            self._connection.post(m.Quit())
        if quit_now or self._may_go:
            self._thread.join(_GRACE_SECONDS * 5)

    def abandon_in_child(self) -> None:
        """A forked worker must not keep the socket open: its end tells of the rank's death."""
        self._connection.close()

    def exit(self) -> None:
        # Flushing takes locks that a stuck thread may hold. The monitor kills us if it must.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        _exit_at_once(STOP_STATUS)

    def _serve(self, config: m.Config) -> None:
        connection = self._connection
        try:
            connection.post(config._replace(client_thread=_thread_id()))
        finally:
            self._has_config.set()
        self._process.wait()  # it has only forked the monitor
        while not connection.ended:
            wait_for([connection], None, [connection] * bool(connection.backlog))
            for message in connection.messages():
                self._handle(message)
        connection.close()
        self._rank.on_monitor_end()
        if not self._ends_on_purpose:
            _logger.warning(
                "mmddp_guard: rank %d's monitor has ended. Training goes on, but a hang or a crash "
                'of this rank may get no verdict.',
                self._number,
            )
        self._answered.set()

    @failsafe('a verdict may lack a stack or a checkpoint')
    def _handle(self, message: object) -> None:
        if isinstance(message, m.ProbeRequest):
            self._connection.post(self._rank.probe(message))
        elif isinstance(message, m.Release):
            self._may_go = message.final
            self._answered.set()
        elif isinstance(message, m.Goodbye):
            self._ends_on_purpose = True
        elif isinstance(message, m.AllowSigterm):
            self._rank.allow_sigterm()
        elif isinstance(message, (m.OfferRequest, m.SaveRequest)):
            if not self.stopping:
                self.stopping = True
                self._answered.clear()
                self._start_saving_thread()
            self._save_requests.put(message)
        elif isinstance(message, m.Stop):
            self.stopping = True
            if self.will_raise:
                self._answered.set()
                time.sleep(_GRACE_SECONDS)
            self.exit()

    def _start_saving_thread(self) -> None:
        def answer() -> None:
            while True:
                self._connection.post(self._rank.save(self._save_requests.get()))

        try:
            threading.Thread(target=answer, name='mmddp_guard', daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down
            self._connection.post(m.Offered(None))


def _thread_id() -> int | None:
    try:
        return int(os.readlink('/proc/thread-self').rpartition('/')[2])
    except OSError:
        return None
