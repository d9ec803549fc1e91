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
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import codec
from mmddp_guard.watch.recorder import Recorder
from mmddp_guard.watch.sites import RawFrame, outwards, site_of, with_autograd_thread
from mmddp_guard.watch.wire import Message

_FENCE_SECONDS = 0.05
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


class _Fence(NamedTuple):
    """Events that finish after everything that the training streams had queued at that time."""

    progress: int
    since: float
    events: list[Any]

    def pending_seconds(self) -> float:
        is_done = all(event.query() for event in self.events)
        if is_done:
            self.events.clear()
        return -1 if is_done else time.monotonic() - self.since


class Probe:
    """Runs on the liaison's thread, and only when the rank has been quiet for a while.

    Attributes:
        channels: each returns the peers whose end of a guard's channel has closed.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.channels: list[Callable[[], Iterable[int]]] = []
        self._recorder = recorder
        self._fences: tuple[_Fence, _Fence] | None = None  # the first since progress, the latest
        self._call: tuple[FrameType | None, float] = (None, 0)
        self._was_busy = False

    def forget(self) -> None:
        """A frame keeps its tensors. An event that a forked worker frees aborts that worker."""
        self._fences, self._call = None, (None, 0)

    def __call__(self, question: Message) -> Message:
        frames = sys._current_frames()
        frame = frames.pop(self._recorder.trainer, None)
        others = [list(outwards(other)) for other in frames.values()]
        frames.clear()  # it has this very frame, which would make a cycle
        stack = with_autograd_thread(list(outwards(frame)), others)
        answer: Message = {
            'stack': codec.plain(site_of(stack, depth=8)),
            'lock_file': _lock_file(frame),
            'activity': _activity(stack),
            'severed': sorted({peer for severed in self.channels for peer in severed()}),
            'in_call': self._seconds_in_one_call(frame),
            'receives': any(_RECEIVING.search(linecache.getline(*at[:2])) for at in stack[:1]),
        }
        if self._recorder.device is not None and self._recorder.active:
            with contextlib.suppress(RuntimeError):  # a broken context fails in the rank itself
                answer['nccl_error'] = torch_compat.nccl_error()
                if question['device']:
                    answer.update(self._device_pending(question))
        return answer

    def _device_pending(self, question: Message) -> Message:
        """For the collectives queued so far, and for any later work."""
        recorder, fences = self._recorder, self._fences
        torch_compat.use_device(recorder.device)
        if fences is None or fences[0].progress != recorder.journal.progress:
            first = latest = self._new_fence(False)
        else:
            first, latest = fences
            # Seldom, since an event from this thread would spoil the capture of a CUDA graph.
            pause = question['patience'] / (4 if self._was_busy else 1)
            if not latest.events and time.monotonic() - latest.since >= pause:
                latest = self._new_fence(question['all_streams'])
        was_pending = bool(latest.events) and fences is not None and latest is fences[1]
        is_new = fences is None or latest is not fences[1]
        self._fences, stuck = (first, latest), latest.pending_seconds()
        self._was_busy = stuck >= 0 if is_new else self._was_busy
        ends = list((recorder.ends or {}).values())
        have_ended = bool(ends) and all(event.query() for event in ends)
        return {
            'device_pending': -1 if have_ended else first.pending_seconds(),
            'device_stuck': max(stuck, 0),
            'device_worked': was_pending and stuck < 0,
        }

    def _new_fence(self, on_all_streams: bool) -> _Fence:
        recorder = self._recorder
        progress, streams = recorder.journal.progress, list(recorder.streams.values())
        streams += torch_compat.all_streams(recorder.device) if on_all_streams else []
        events = [torch_compat.mark_stream(recorder.device, stream) for stream in streams]
        fence = _Fence(progress, time.monotonic(), events)
        time.sleep(_FENCE_SECONDS)
        return fence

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
