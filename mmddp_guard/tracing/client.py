"""Starts a rank's monitor, and answers it from a thread: with the stack, and the GPU's state."""

from __future__ import annotations

import contextlib
import linecache
import logging
import os
import queue
import re
import socket
import subprocess
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Iterable, NamedTuple, Sequence

from mmddp_guard import backend, children
from mmddp_guard.backend.accelerator import Accelerator, StreamEvent
from mmddp_guard.backend.events import GraphCapture
from mmddp_guard.comm.connection import wait_for
from mmddp_guard.errors import Protocol, failsafe
from mmddp_guard.monitor import messages as m
from mmddp_guard.records.schema import SaveOffer
from mmddp_guard.records.stacks import RawFrame, outwards, site_of, with_autograd_thread
from mmddp_guard.tracing import workers
from mmddp_guard.tracing.all_reduces import variables_of
from mmddp_guard.tracing.recorder import Recorder
from mmddp_guard.tracing.sigterm import POLL_SECONDS, StepGate, flush_output

STOP_STATUS = 1
_GRACE_SECONDS = 1.0
# Far beyond the second that a verdict takes. It only keeps a frozen monitor from holding a rank.
_PATIENCE_SECONDS = 20
_logger = logging.getLogger('mmddp_guard')
_SETTLE_SECONDS = 0.05
# By "file:function" anywhere in the stack. The first that matches counts.
_ACTIVITIES = {
    'compiling an extension': r'cpp_extension\.py:',
    'evaluating': r':(_?(do_|run_)?evalu?(ate|ation)\w*|eval|val_step|validat\w+|\w+_gpu_test'
    r'|test_step|(before|after)_(val|test)\w*)$',
    'saving a checkpoint': r':_?save(_checkpoint|_ckpt|_model)?$',
    'loading data': r'utils/data/dataloader\.py:',
}
# Calls that can use a whole core and yet never return.
_BLOCKING_CALL = re.compile(r'torch/(utils/data/dataloader\.py:__next__|\w+/\w+\.py:synchronize)$')
_RECEIVING = re.compile(r'\.recv(_into|from|from_into|msg)?\(|_sslobj\.read\(')

_exit_at_once = os._exit


class MonitorRequests(Protocol):
    """What answers the monitor, on the client's threads."""

    def probe(self, request: m.ProbeRequest) -> m.ProbeReply: ...

    def save(self, request: m.OfferRequest | m.SaveRequest) -> m.Offered | m.Saved: ...

    def resume(self) -> None: ...

    def has_pending_sigterm(self) -> bool: ...

    def allow_sigterm(self) -> None: ...

    def on_monitor_end(self) -> None: ...


class MonitorClient:
    """Starts the rank's monitor, and answers it from a thread.

    The thread needs the GIL. If it cannot get it, the monitor signals it, or kills the rank.

    Attributes:
        stopping: a verdict is out.
        will_raise: the training thread is about to raise, so it gets a moment to end by itself.
        gate: holds the training thread after a SIGTERM.
    """

    def __init__(self, config: m.Config, rank: MonitorRequests) -> None:
        self.stopping = self.will_raise = False
        self._number, self._rank = config.rank, rank
        self._save_requests: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._has_saving_thread, self._heard_at = False, 0.0
        self.gate = StepGate(lambda step: self.tell(m.Paused(step)), self._has_heard_lately)
        self._answered = threading.Event()
        self._may_go = self._ends_on_purpose = False
        ours, theirs = socket.socketpair()
        shared = [config.journal, config.link, config.rank_states, *config.dumps.values()]
        with theirs:
            self._process = subprocess.Popen(
                children.detached_command(
                    'monitor.server:main', descriptor=theirs.fileno(), rank_pid=os.getpid()
                ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *(each for each in shared if each is not None)],
                start_new_session=True,  # launchers signal a rank's whole process group
            )
        self._connection, self._has_config = m.MessageConnection(ours), threading.Event()
        config = config._replace(training_thread=_thread_id())
        self._thread = threading.Thread(
            target=self._serve, args=(config,), name='mmddp_guard client', daemon=True
        )
        self._thread.start()
        self._has_config.wait()  # which must be the first message

    def tell(self, message: object) -> None:
        self._connection.post(message)

    def await_answer(self) -> None:
        """Have the monitor read the journal, and wait until it has judged, and a rank has saved."""
        self._connection.post(m.ReadJournal())
        self._heard_at = time.monotonic()
        while True:
            # A launcher that ends the job kills the loader's workers, and torch's handler raises.
            with contextlib.suppress(RuntimeError):
                if self._answered.wait(_GRACE_SECONDS) or not self._has_heard_lately():
                    return

    def _has_heard_lately(self) -> bool:
        return time.monotonic() - self._heard_at < _PATIENCE_SECONDS

    def finish(self, quit_now: bool = False) -> None:
        """Wait for the monitor to end, if it may go or ``quit_now`` tells it to.

        The monitor stays only while other ranks need it, and may still stop this one.
        """
        if quit_now:
            self._ends_on_purpose = True
            self._connection.post(m.Quit())
        if quit_now or self._may_go:
            self._thread.join(_GRACE_SECONDS * 5)

    def abandon_in_child(self) -> None:
        """Close the monitor's socket in a forked worker: its end tells of the rank's death."""
        self._connection.close()

    def exit(self) -> None:
        flush_output()
        _exit_at_once(STOP_STATUS)

    def _serve(self, config: m.Config) -> None:
        connection = self._connection
        try:
            connection.post(config._replace(client_thread=_thread_id()))
        finally:
            self._has_config.set()
        self._process.wait()  # it has only forked the monitor
        while not connection.ended:
            wait_for([connection], POLL_SECONDS, [connection] if connection.backlog else [])
            self._rank.has_pending_sigterm()  # which also tells the monitor
            for message in connection.messages():
                self._handle(message)
        connection.close()
        self._rank.on_monitor_end()
        self._resume()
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
        elif isinstance(message, m.Ping):
            self._heard_at = time.monotonic()
        elif isinstance(message, m.Pause):
            self._heard_at = time.monotonic()
            self.tell(m.LatestStep(self.gate.close_from(0)))
        elif isinstance(message, m.PauseAt):
            self.gate.close_from(message.step)
        elif isinstance(message, m.Resume):
            self._resume()
        elif isinstance(message, (m.OfferRequest, m.SaveRequest)):
            kind = message.kind if isinstance(message, m.OfferRequest) else None
            if kind not in (None, m.TERMINATED, m.HANDLED) and not self.stopping:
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

    def _resume(self) -> None:
        if self.stopping:
            return
        if self._has_saving_thread:  # which holds the lock of the updates
            self._save_requests.put(m.Resume())
        else:
            self.gate.open()

    def _start_saving_thread(self) -> None:
        if self._has_saving_thread:
            return
        try:
            threading.Thread(target=self._save, name='mmddp_guard checkpoint', daemon=True).start()
            self._has_saving_thread = True
        except RuntimeError:
            self.tell(m.Offered(SaveOffer(obstacle='Python was already shutting down')))

    def _save(self) -> None:
        self.tell(m.SavingThread(_thread_id() or 0))
        while True:
            request = self._save_requests.get()
            if isinstance(request, (m.OfferRequest, m.SaveRequest)):
                self.tell(self._rank.save(request))
            else:
                self._rank.resume()
                self.gate.open()


def _thread_id() -> int | None:
    try:
        return int(os.readlink('/proc/thread-self').rpartition('/')[2])
    except OSError:
        return None


class _StreamMarks(NamedTuple):
    """Holds events that finish after all that the training streams had queued at that time."""

    progress: int
    since: float
    events: list[StreamEvent]

    def pending_seconds(self) -> float:
        is_done = all(event.query() for event in self.events)
        if is_done:
            self.events.clear()
        return -1 if is_done else time.monotonic() - self.since


class Probe:
    """Reports the rank's stack and its GPU's state to the monitor.

    It runs on the client's thread, and only when the rank has been quiet for a while.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._marks: tuple[_StreamMarks, _StreamMarks] | None = (
            None  # the first since progress, the latest
        )
        self._call: tuple[FrameType | None, float] = (None, 0)
        self._was_busy, self._batches = False, 0

    def count_batch(self, _: object) -> None:
        """Count a call for a loader's next batch, which shows that an evaluation goes on."""
        self._batches += 1

    def forget(self) -> None:
        """Drop the kept frame and events.

        A frame keeps its tensors. An event that a forked worker frees aborts that worker.
        """
        self._marks, self._call = None, (None, 0)

    def answer(self, request: m.ProbeRequest, severed: Iterable[int]) -> m.ProbeReply:
        device = self._recorder.accelerator
        if device is not None:  # first, as this thread may come to free a frame's tensors
            with contextlib.suppress(RuntimeError):
                device.set_device()
        frames = sys._current_frames()
        frame = frames.pop(self._recorder.training_thread, None)
        others = [list(outwards(other)) for other in frames.values()]
        frames.clear()  # it has this very frame, which would make a cycle
        stack = with_autograd_thread(list(outwards(frame)), others)
        in_worker = _stack_of_awaited_worker(frame)
        innermost = (in_worker or stack)[:1]
        reply = m.ProbeReply(
            request.progress,
            site_of(stack, depth=8),
            _lock_file(frame),
            _activity(stack),
            tuple(sorted(severed)),
            self._seconds_in_one_call(frame),
            any(_RECEIVING.search(linecache.getline(*at[:2])) for at in innermost),
            worker_stack=site_of(in_worker, depth=8),
            batches=self._batches,
        )
        if device is not None and self._recorder.active and not GraphCapture.is_on:
            with contextlib.suppress(RuntimeError):  # a broken context fails in the rank itself
                reply = reply._replace(nccl_error=backend.watchdog_error())
                if request.device:
                    reply = reply._replace(device=self._device_state(device, request))
        return reply

    def _device_state(self, device: Accelerator, request: m.ProbeRequest) -> m.DeviceState:
        """Return the GPU's state for the collectives queued so far, and for any later work.

        See ``DEVICE_PROBE``.
        """
        recorder, marks = self._recorder, self._marks
        locked = device.seconds_locked(_SETTLE_SECONDS)
        if locked:  # the training thread waits for the GPU, so that has work
            had_ended = (
                marks and marks[0].progress == recorder.journal.progress and not marks[0].events
            )
            return m.DeviceState(-1 if had_ended else locked, locked, worked=False)
        if marks is None or marks[0].progress != recorder.journal.progress:
            first = latest = self._record_marks(device, False)
        else:
            first, latest = marks
            # Seldom, since an event from this thread would break the capture of a CUDA graph.
            pause = request.shortest_timeout / (4 if self._was_busy else 1)
            if not latest.events and time.monotonic() - latest.since >= pause:
                latest = self._record_marks(device, request.all_streams)
        was_pending = bool(latest.events) and marks is not None and latest is marks[1]
        is_new = marks is None or latest is not marks[1]
        self._marks, stuck = (first, latest), latest.pending_seconds()
        self._was_busy = stuck >= 0 if is_new else self._was_busy
        ends = list(filter(None, (recorder.ends or {}).values()))
        have_ended = bool(ends) and all(event.query() for event in ends)
        pending = -1 if have_ended else first.pending_seconds()
        return m.DeviceState(pending, max(stuck, 0), worked=was_pending and stuck < 0)

    def _record_marks(self, device: Accelerator, on_all_streams: bool) -> _StreamMarks:
        recorder = self._recorder
        progress, streams = recorder.journal.progress, list(recorder.streams.values())
        streams += device.all_streams() if on_all_streams else []
        events = [event for event in map(device.record_event, streams) if event]
        marks = _StreamMarks(progress, time.monotonic(), events)
        time.sleep(_SETTLE_SECONDS)
        return marks

    def _seconds_in_one_call(self, innermost: FrameType | None) -> float:
        frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
        call = next(filter(_is_blocking_call, frames), None)
        earlier, since = self._call
        self._call = call, (since if call is earlier else time.monotonic())
        return 0 if call is None or call is not earlier else time.monotonic() - since


def _is_blocking_call(frame: FrameType) -> bool:
    return bool(_BLOCKING_CALL.search(f'{frame.f_code.co_filename}:{frame.f_code.co_name}'))


def _stack_of_awaited_worker(innermost: FrameType | None) -> list[RawFrame]:
    for frame, _ in traceback.walk_stack(innermost) if innermost else ():
        if frame.f_code.co_name == '__next__' and _is_blocking_call(frame):
            iterator = variables_of(frame).get('self')
            found, number = workers.of(iterator), backend.awaited_worker(iterator)
            return [] if found is None or number is None else found.stack_of(number)
    return []


def _activity(stack: Sequence[RawFrame]) -> str:
    text = '\n'.join(f'{path}:{function}' for path, _, function in stack)
    return next((name for name, sign in _ACTIVITIES.items() if re.search(sign, text, re.M)), '')


def _lock_file(frame: FrameType | None) -> str:
    """Return the lock of an extension's build, if the rank is polling one."""
    for _ in range(4):
        if frame is None:
            break
        if frame.f_code.co_filename.endswith('file_baton.py'):
            path = getattr(frame.f_locals.get('self'), 'lock_file_path', None)
            return os.path.abspath(path) if path else ''
        frame = frame.f_back
    return ''
