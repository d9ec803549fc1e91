"""Frees a GPU that takes no call, so that an emergency checkpoint can be read from it."""

from __future__ import annotations

import ctypes
import os
import threading
import time

from mmddp_guard import backend
from mmddp_guard.step.listener import Listener, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext

_ABORT_SECONDS = 5.0
_HALT_SECONDS = 60.0  # far beyond the time in which the monitor ends the rank


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _halt(_: object) -> int:
    time.sleep(_HALT_SECONDS)
    os._exit(1)


class CollectiveAborter(Listener):
    """Aborts a stuck collective, if the state that would be saved cannot depend on its result.

    That holds if the host has waited for the GPU before the last update, and has launched no
    collective from there to the copy of the buffers at the start of the next step. It also holds
    once the GPU has been seen to have reached that copy.

    Attributes:
        has_aborted: This rank has aborted NCCL, so its GPU goes on with wrong values.
    """

    lost = 'a GPU that takes no call gives no emergency checkpoint'

    def __init__(self, context: SyncContext, on_bad_step: str) -> None:
        self._context, self._waits_for_gpu = context, on_bad_step != 'warn'
        self._calls_before_update: dict[str, int] | None = None
        self._is_independent = self.has_aborted = False
        self._step_start: backend.StreamEvent | None = None

    def before_update(self, step: StepRecord) -> Results:
        recorder = self._context.trace.recorder
        if recorder is not None and not step.has_updated:
            self._calls_before_update = recorder.calls()
        return None

    def after_update(self, step: StepRecord) -> Results:
        self._is_independent, self._step_start = False, None
        return None

    def begin_step(self, step: StepRecord) -> Results:
        recorder, calls = self._context.trace.recorder, self._calls_before_update
        if recorder is not None and calls is not None:
            self._calls_before_update = None
            self._is_independent = self._waits_for_gpu and calls == recorder.calls()
            if not self._is_independent:
                self._step_start = self._context.weights.accelerator.record_event()
        return None

    def on_losses(self, step: StepRecord) -> Results:
        if self._step_start is not None and self._step_start.query():
            self._is_independent, self._step_start = True, None
        return None

    def before_close(self, step: StepRecord) -> Results:
        self._step_start = None  # a forked worker must never free an event
        return None

    def abort(self) -> bool:
        """Return whether the GPU takes calls again. The caller holds the lock of the updates."""
        recorder = self._context.trace.recorder
        trains_on_main = recorder and recorder.training_thread == threading.main_thread().ident
        if not (self._is_independent and trains_on_main and backend.can_abort_collectives()):
            return False
        # The main thread runs this before its next line, so the user's code gets no wrong value.
        if ctypes.pythonapi.Py_AddPendingCall(_halt, None):
            return False
        self.has_aborted = True
        backend.abort_collectives()
        return not self._context.weights.accelerator.seconds_locked(_ABORT_SECONDS)
