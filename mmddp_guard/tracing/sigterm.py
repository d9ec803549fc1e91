"""Notes a SIGTERM in a rank, and holds the rank at the step where the job is to be saved."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import math
import os
import signal
import sys
import threading
import time
from typing import Callable

from mmddp_guard.tracing.signals import unregister

POLL_SECONDS = 0.5  # how often a thread should ask for ``SigtermHandler.is_pending``
_SPREAD_SECONDS = 0.5  # a scheduler signals the processes of a node within this time
_handler_in_c = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(('PyOS_getsig', ctypes.pythonapi))


class _Flag:
    """Notes a SIGTERM that reaches a thread of gloo or NCCL, for which faulthandler writes nothing.

    The handler is ``pthread_setconcurrency``, which on Linux only stores its argument. A handler
    in Python would show in ``signal.getsignal``, and programs would take it for their own.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.pthread_setconcurrency(0)
        self._libc.signal(signal.SIGTERM, self._libc.pthread_setconcurrency)

    @property
    def is_set(self) -> bool:
        return bool(self._libc.pthread_getconcurrency() == signal.SIGTERM)

    def uninstall(self) -> None:
        self._libc.signal(signal.SIGTERM, None)


class SigtermHandler:
    """Has SIGTERM write a stack to ``file``. C code does that, so it needs no GIL.

    A handler of the program's then runs as ever. Without one, the signal waits for ``allow``.

    Attributes:
        defers: The program has no handler, and the signal waits.
    """

    def __init__(self, file: int) -> None:
        self.defers, self._is_on = False, True
        self._file, self._pid, self._lock = file, os.getpid(), threading.RLock()
        self._register()

    def _register(self) -> None:
        self._programs = signal.getsignal(signal.SIGTERM)
        self.defers = self._programs == signal.SIG_DFL
        is_default = self.defers and _handler_in_c(signal.SIGTERM) is None
        self._flag = _Flag() if is_default else None
        if self.defers or callable(self._programs):
            chains = is_default or not self.defers
            faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=chains)
        self._in_c = _handler_in_c(signal.SIGTERM)

    def follow_program(self) -> bool:
        """Go in front of a handler that the program has set since. Return whether it has."""
        in_c = _handler_in_c(signal.SIGTERM)
        if in_c == self._in_c or threading.current_thread() is not threading.main_thread():
            return False
        with self._lock:
            if not self._is_on:
                return False
            if in_c is not None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                # Compiled code has set it. It may call ours, which then must not call it back.
                self._in_c = in_c
                return False
            unregister(signal.SIGTERM, None)
            self._register()
        return True

    @property
    def is_pending(self) -> bool:
        """Return whether a SIGTERM has come, and has had no effect yet."""
        with self._lock:
            if not self.defers:
                return False
            if self._flag is not None and self._flag.is_set and not os.fstat(self._file).st_size:
                os.write(self._file, b'\n')  # for the monitor
            return os.fstat(self._file).st_size > 0

    def comes_soon(self) -> bool:
        """Wait briefly for the SIGTERM that has ended a worker, and return whether it has come."""
        deadline = time.monotonic() + _SPREAD_SECONDS
        while self.defers and not self.is_pending and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.is_pending

    def allow(self) -> None:
        """Let SIGTERM take effect, also one that has come already. Any thread may call this."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self.defers and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                if self.is_pending:
                    flush_output()
                faulthandler.unregister(signal.SIGTERM)
                if self._flag is not None:
                    self._flag.uninstall()
                if self.is_pending:
                    os.kill(self._pid, signal.SIGTERM)
                faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=True)
            self.defers = self._is_on = False

    def close(self) -> None:
        self.allow()
        self.defers = self._is_on = False  # also in a forked worker
        unregister(signal.SIGTERM, None)


def flush_output() -> None:
    # Flushing takes locks that a stuck thread may hold. The monitor kills us if it must.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class StepGate:
    """Holds the training thread at the beginning of a step, as another thread tells it to.

    Args:
        on_pause: It gets the number of the step that the thread is held at.
        may_hold: Whether whoever will ``open`` the gate is still there.
    """

    def __init__(self, on_pause: Callable[[int], object], may_hold: Callable[[], bool]) -> None:
        self._on_pause, self._may_hold = on_pause, may_hold
        self._latest, self._closed_from = 0, math.inf

    def close_from(self, step: int) -> int:
        """Hold the thread at this step or any later one. Return the latest that it has come to."""
        self._closed_from = step
        return self._latest

    def open(self) -> None:
        self._closed_from = math.inf

    def pass_through(self, step: int) -> None:
        self._latest = step  # first, so that ``close_from`` knows of every step that gets through
        if step < self._closed_from:
            return
        self._on_pause(step)
        while step >= self._closed_from and self._may_hold():
            time.sleep(0.01)
