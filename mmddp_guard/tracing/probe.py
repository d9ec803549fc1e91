"""Answers what only the rank itself can tell: its stack, and whether its GPU is stuck."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import time
import traceback
from types import FrameType
from typing import Iterable, NamedTuple, Sequence

from mmddp_guard import backend
from mmddp_guard.backend.accelerator import Accelerator, StreamEvent
from mmddp_guard.monitor import messages as m
from mmddp_guard.records.stacks import RawFrame, outwards, site_of, with_autograd_thread
from mmddp_guard.tracing.recorder import Recorder

_SETTLE_SECONDS = 0.05
# By "file:function" anywhere in the stack. The first that matches counts.
_ACTIVITIES = {
    'compiling an extension': r'cpp_extension\.py:',
    'evaluating': r':(_?(do_|run_)?evalu?(ate|ation)\w*|eval|val_step|validat\w+|\w+_gpu_test'
    r'|(before|after)_val\w*)$',
    'saving a checkpoint': r':_?save(_checkpoint|_ckpt|_model)?$',
    'loading data': r'utils/data/dataloader\.py:',
}
# Calls that can use a whole core and yet never return.
_BLOCKING_CALL = re.compile(r'torch/(utils/data/dataloader\.py:__next__|\w+/\w+\.py:synchronize)$')
_RECEIVING = re.compile(r'\.recv(_into|from|from_into|msg)?\(|_sslobj\.read\(')


class _StreamMarks(NamedTuple):
    """Events that finish after everything that the training streams had queued at that time."""

    progress: int
    since: float
    events: list[StreamEvent]

    def pending_seconds(self) -> float:
        is_done = all(event.query() for event in self.events)
        if is_done:
            self.events.clear()
        return -1 if is_done else time.monotonic() - self.since


class Probe:
    """Runs on the client's thread, and only when the rank has been quiet for a while."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._marks: tuple[_StreamMarks, _StreamMarks] | None = (
            None  # the first since progress, the latest
        )
        self._call: tuple[FrameType | None, float] = (None, 0)
        self._was_busy = False

    def forget(self) -> None:
        """A frame keeps its tensors. An event that a forked worker frees aborts that worker."""
        self._marks, self._call = None, (None, 0)

    def answer(self, request: m.ProbeRequest, severed: Iterable[int]) -> m.ProbeReply:
        frames = sys._current_frames()
        frame = frames.pop(self._recorder.training_thread, None)
        others = [list(outwards(other)) for other in frames.values()]
        frames.clear()  # it has this very frame, which would make a cycle
        stack = with_autograd_thread(list(outwards(frame)), others)
        reply = m.ProbeReply(
            request.progress,
            site_of(stack, depth=8),
            _lock_file(frame),
            _activity(stack),
            tuple(sorted(severed)),
            self._seconds_in_one_call(frame),
            any(_RECEIVING.search(linecache.getline(*at[:2])) for at in stack[:1]),
        )
        device = self._recorder.accelerator
        if device is not None and self._recorder.active:
            with contextlib.suppress(RuntimeError):  # a broken context fails in the rank itself
                reply = reply._replace(nccl_error=backend.watchdog_error())
                if request.device:
                    reply = reply._replace(device=self._device_state(device, request))
        return reply

    def _device_state(self, device: Accelerator, request: m.ProbeRequest) -> m.DeviceState:
        """For the collectives queued so far, and for any later work. See ``DEVICE_PROBE``."""
        recorder, marks = self._recorder, self._marks
        device.set_device()
        if marks is None or marks[0].progress != recorder.journal.progress:
            first = latest = self._record_marks(device, False)
        else:
            first, latest = marks
            # Seldom, since an event from this thread would spoil the capture of a CUDA graph.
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


def _activity(stack: Sequence[RawFrame]) -> str:
    text = '\n'.join(f'{path}:{function}' for path, _, function in stack)
    return next((name for name, sign in _ACTIVITIES.items() if re.search(sign, text, re.M)), '')


def _lock_file(frame: FrameType | None) -> str:
    """The lock of an extension's build, if the rank is polling one."""
    for _ in range(4):
        if frame is None:
            break
        if frame.f_code.co_filename.endswith('file_baton.py'):
            path = getattr(frame.f_locals.get('self'), 'lock_file_path', None)
            return os.path.abspath(path) if path else ''
        frame = frame.f_back
    return ''
