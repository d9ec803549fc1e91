"""Stacks that C code writes when a signal arrives, so they need neither the GIL nor a live rank."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal

from mmddp_guard.monitor.proc import FATAL, REQUESTS, STACKS
from mmddp_guard.patching import Patches
from mmddp_guard.records.ring import nameless_file


class StackDumps:
    """Has signals write stacks to nameless ``files``, which the rank shares with its monitor.

    The files are keyed by what is written to them.

    Attributes:
        signal: asks for the stacks of all threads. None if no signal is free for that.
        halting_signal: the same, and the thread that gets it stays in the handler for good.
        exit_signal: ends a rank that is PID 1, which no SIGKILL from its own container can.
    """

    def __init__(self, watches_exits: bool) -> None:
        self._patches = Patches()
        self.files = {name: nameless_file() for name in (FATAL, STACKS, *REQUESTS)}
        for descriptor in self.files.values():
            self._patches.on_undo(functools.partial(os.close, descriptor))
        self.signal = _free_signal()
        if self.signal is not None:
            faulthandler.register(self.signal, self.files[STACKS], all_threads=True)
            # Ignored from then on, since one may be on its way, and would be fatal.
            self._patches.on_undo(functools.partial(unregister, self.signal, signal.SIG_IGN))
        self.halting_signal = _free_signal(self.signal) if watches_exits else None
        if self.halting_signal is not None:
            self._install_halt(self.halting_signal)
        self.exit_signal: int | None = None
        if os.getpid() == 1:
            self._install_exit(_free_signal(self.signal, self.halting_signal))
        if watches_exits:
            self._watch_exits()

    def _install_halt(self, number: int) -> None:
        libc = ctypes.CDLL(None)
        libc.signal(number, libc.pause)
        faulthandler.register(number, self.files[STACKS], all_threads=True, chain=True)
        self._patches.on_undo(functools.partial(unregister, number, signal.SIG_IGN))

    def _install_exit(self, number: int | None) -> None:
        if number is not None:
            libc, self.exit_signal = ctypes.CDLL(None), number
            libc.signal(number, libc['_exit'])  # C code, which needs no GIL
            self._patches.on_undo(functools.partial(unregister, number, signal.SIG_IGN))

    def _watch_exits(self) -> None:
        """Dump the stack on fatal and terminating signals, which then act as they would have."""
        if not faulthandler.is_enabled():  # the user's file could not be found again
            faulthandler.enable(self.files[FATAL])
            self._patches.on_undo(faulthandler.disable)
        for name in set(REQUESTS) - {'SIGTERM'}:  # see ``SigtermHandler``
            number = getattr(signal, name)
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                faulthandler.register(number, self.files[name], all_threads=False, chain=True)
                self._patches.on_undo(functools.partial(unregister, number, None))

    def close(self) -> None:
        self._patches.undo()


def unregister(number: int, instead: signal.Handlers | None) -> None:
    faulthandler.unregister(number)
    # That put back the old handler, also over one that the program has set since.
    handler = signal.getsignal(number) if instead is None else instead
    if handler is not None:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(number, handler)


def _free_signal(*taken: int | None) -> int | None:
    if not hasattr(signal, 'SIGRTMIN'):
        return None
    candidates = (n for n in range(signal.SIGRTMIN + 9, signal.SIGRTMIN + 14) if n not in taken)
    unused = (signal.SIG_DFL, signal.SIG_IGN)
    return next((number for number in candidates if signal.getsignal(number) in unused), None)
