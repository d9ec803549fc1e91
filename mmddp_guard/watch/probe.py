"""Answers what only the rank itself can tell: its stack, and whether its GPU is stuck."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from types import FrameType
from typing import Any, Callable, Iterable

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import codec
from mmddp_guard.watch.recorder import Recorder
from mmddp_guard.watch.sites import outwards, site_of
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


class Probe:
    """Runs on the liaison's thread, and only when the rank has been quiet for a while.

    Attributes:
        channels: each returns the peers whose end of a guard's channel has closed.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.channels: list[Callable[[], Iterable[int]]] = []
        self._recorder = recorder
        self._fence: tuple[int, float, Any] | None = None  # progress, time, event

    def __call__(self, question: Message) -> Message:
        frame = sys._current_frames().get(self._recorder.trainer)
        answer = {
            'stack': codec.plain(site_of(outwards(frame), depth=8)),
            'lock_file': _lock_file(frame),
            'activity': _activity(frame),
            'severed': sorted({peer for severed in self.channels for peer in severed()}),
        }
        if question['device'] and self._recorder.device is not None:
            with contextlib.suppress(RuntimeError):  # a broken context fails in the rank itself
                answer['device_pending'] = self._device_pending()
        return answer

    def _device_pending(self) -> float:
        """An event that is queued now finishes after every collective queued so far."""
        progress = self._recorder.journal.progress
        if self._fence is None or self._fence[0] != progress:
            self._fence = progress, time.monotonic(), torch_compat.fence(self._recorder.device)
            time.sleep(_FENCE_SECONDS)
        _, since, event = self._fence
        return -1 if event.query() else time.monotonic() - since


def _activity(frame: FrameType | None) -> str:
    stack = '\n'.join(f'{path}:{function}' for path, _, function in outwards(frame))
    return next((name for name, sign in _ACTIVITIES.items() if re.search(sign, stack, re.M)), '')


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
