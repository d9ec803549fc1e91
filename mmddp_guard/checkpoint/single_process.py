"""Saves after SIGTERM in a process that trains alone, and so has no monitor to do that."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from typing import Callable

import torch.distributed as dist

from mmddp_guard import backend
from mmddp_guard.monitor import termination
from mmddp_guard.monitor.sigterm import REPEAT_SECONDS
from mmddp_guard.records.ring import nameless_file
from mmddp_guard.tracing.sigterm import POLL_SECONDS, SigtermHandler, StepGate

_EXIT_STATUS = 128 + signal.SIGTERM
_exit_at_once = os._exit


class LocalTermination:
    """Puts SIGTERM off until the next step begins, saves, and then lets the signal take effect.

    A program with a handler of its own is left to that handler.

    Args:
        save: It saves, and says how that went.
        give_up: It is called with the reason if the save is cut short.
    """

    def __init__(self, save: Callable[[], None], give_up: Callable[[str], None]) -> None:
        self._save, self._give_up = save, give_up
        self._file = nameless_file()
        self._handler = SigtermHandler(self._file)
        self._is_paused, self._is_closed = threading.Event(), threading.Event()
        self._gate = StepGate(lambda _: self._is_paused.set(), lambda: True)
        self._thread = threading.Thread(target=self._watch, name='mmddp_guard sigterm', daemon=True)
        self._thread.start()
        _in_use.append(self)

    @staticmethod
    def is_possible() -> bool:
        is_alone = backend.default_group() is None or dist.get_world_size() == 1
        is_main = threading.current_thread() is threading.main_thread()
        return sys.platform == 'linux' and is_alone and is_main and not _in_use

    def begin_step(self, step: int) -> None:
        self._handler.follow_program()
        if self._handler.is_pending:
            self._gate.close_from(step)
        self._gate.pass_through(step)

    def close(self) -> None:
        """Stop watching. After a SIGTERM, the process is saved and ends in here."""
        if self in _in_use:
            self._is_paused.set()
            self._is_closed.set()
            self._thread.join()
            self._release()

    def _release(self) -> None:
        _in_use.remove(self)
        self._handler.close()
        os.close(self._file)

    def _watch(self) -> None:
        while not self._handler.is_pending:
            if self._is_closed.wait(POLL_SECONDS) and not self._handler.is_pending:
                return
        try:
            saving = threading.Thread(target=self._save_when_paused, daemon=True)
            saving.start()
            first_at = os.fstat(self._file).st_mtime
            while saving.is_alive():
                saving.join(0.05)
                if saving.is_alive() and os.fstat(self._file).st_mtime - first_at > REPEAT_SECONDS:
                    self._give_up(termination.HURRIED)
                    break
        finally:
            self._handler.allow()
            time.sleep(1)
            _exit_at_once(_EXIT_STATUS)  # PID 1 ignores the signal

    def _save_when_paused(self) -> None:
        self._is_paused.wait(termination.STEP_SECONDS)
        self._save()


_in_use: list[LocalTermination] = []


def _abandon_in_child() -> None:
    for each in list(_in_use):
        each._release()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_abandon_in_child)
