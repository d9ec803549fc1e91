"""Starts a rank's monitor, and answers it from a thread of the rank."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import select
import socket
import subprocess
import sys
import threading
import time
from typing import Callable, Sequence

from mmddp_guard import bare_python
from mmddp_guard.failsafe import failsafe
from mmddp_guard.watch.wire import Message, Wire

STOP_STATUS = 1
_GRACE_SECONDS = 1.0
_logger = logging.getLogger('mmddp_guard')
_exit_at_once = os._exit


class Liaison:
    """The thread needs the GIL. If it cannot get it, the monitor signals it, or kills the rank.

    Args:
        brief: All that the monitor needs to know. It goes by socket, as it holds the job's token.
        descriptors: Those that the brief names.
        probe: Answers the monitor's questions.
        rescue: Answers those about an emergency checkpoint, which may take long.
        allow_sigterm: Lets a SIGTERM that was put off take its course.
        on_end: Called once there is no monitor any more.

    Attributes:
        stopping: a verdict is out.
        will_raise: the training thread is about to raise, so it gets a moment to end by itself.
    """

    def __init__(
        self,
        brief: Message,
        descriptors: Sequence[int],
        probe: Callable[[Message], Message],
        rescue: Callable[[Message], Message],
        allow_sigterm: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self.stopping = self.will_raise = False
        self._rank, self._probe = brief['rank'], probe
        self._rescue, self._allow_sigterm, self._on_end = rescue, allow_sigterm, on_end
        self._questions: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._answered = threading.Event()
        self._may_go = self._quitting = self._said_bye = False
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                bare_python.survivor(
                    'watch.monitor.main', descriptor=theirs.fileno(), rank_pid=os.getpid()
                ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # launchers signal a rank's whole process group
            )
        self._wire, self._send_lock = Wire(ours), threading.RLock()
        brief = {**brief, 'trainer': _thread_id()}
        self._thread = threading.Thread(
            target=self._serve, args=(brief,), name='mmddp_guard', daemon=True
        )
        self._thread.start()

    def send(self, message: Message) -> None:
        with self._send_lock:
            self._wire.send(message)

    def await_answer(self, seconds: float) -> None:
        """Call the monitor's attention to the journal, and wait until it has judged."""
        self.send({'type': 'attention'})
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
            self._quitting = True
            self.send({'type': 'quit'})
        if quit_now or self._may_go:
            self._thread.join(_GRACE_SECONDS * 5)

    def abandon_in_child(self) -> None:
        """A forked worker must not keep the socket open: its end tells of the rank's death."""
        self._wire.close()

    def exit(self) -> None:
        # Flushing takes locks that a stuck thread may hold. The monitor kills us if it must.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        _exit_at_once(STOP_STATUS)

    def _serve(self, brief: Message) -> None:
        self.send({**brief, 'liaison': _thread_id()})
        self._process.wait()  # it has only forked the monitor
        wire, poller = self._wire, select.poll()
        while not wire.ended:
            poller.register(wire, select.POLLIN | select.POLLOUT * wire.has_backlog)
            poller.poll()
            with self._send_lock:
                wire.flush()
            for message in wire.receive():
                self._obey(message)
        wire.close()
        self._allow_sigterm()
        self._on_end()
        if not (self._said_bye or self._quitting):
            _logger.warning(
                "mmddp_guard: rank %d's monitor has ended. Training goes on, but a hang or a crash "
                'of this rank may get no verdict.',
                self._rank,
            )
        self._answered.set()

    @failsafe('a verdict may lack a stack or a checkpoint')
    def _obey(self, message: Message) -> None:
        if message['type'] == 'probe':
            self.send({'type': 'probed', 'id': message['id'], **self._probe(message)})
        elif message['type'] == 'release':
            self._may_go = message['final']
            self._answered.set()
        elif message['type'] == 'bye':
            self._said_bye = True
        elif message['type'] == 'terminate':
            self._allow_sigterm()
        elif message['type'] in ('offer', 'save'):
            if not self.stopping:
                self.stopping = True
                self._answered.clear()
                self._start_rescuer()
            self._questions.put(message)
        elif message['type'] == 'stop':
            self.stopping = True
            if self.will_raise:
                self._answered.set()
                time.sleep(_GRACE_SECONDS)
            self.exit()

    def _start_rescuer(self) -> None:
        def answer() -> None:
            while True:
                self.send(self._rescue(self._questions.get()))

        try:
            threading.Thread(target=answer, name='mmddp_guard', daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down
            self.send({'type': 'offered', 'offer': None})


def _thread_id() -> int | None:
    try:
        return int(os.readlink('/proc/thread-self').rpartition('/')[2])
    except OSError:
        return None
