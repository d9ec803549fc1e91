"""Notices each way in which a rank can end, before its peers do."""

from __future__ import annotations

import atexit
import builtins
import os
import signal
import sys
import threading
import traceback
from typing import Any, Callable

from mmddp_guard.diagnosis.records import CLOSED, EXITED, FINISHED, INTERRUPTED, RAISED, Ending
from mmddp_guard.patching import Patches
from mmddp_guard.watch.failures import Failures, is_follow_on
from mmddp_guard.watch.sites import outwards, site_of


class Endings:
    """Tells ``leave`` of an uncaught exception or an exit, ahead of the program's exit handlers.

    Args:
        leave: May end the process.
        is_stopping: Whether a verdict is out, which makes any further error mere noise.
    """

    def __init__(
        self, failures: Failures, leave: Callable[[Ending], None], is_stopping: Callable[[], bool]
    ) -> None:
        self._failures, self._leave, self._is_stopping = failures, leave, is_stopping
        self._asked_for = Ending(FINISHED)

    def install(self, patches: Patches) -> None:
        patches.wrap(sys, 'excepthook', self._uncaught)
        patches.wrap(sys, 'exit', self._exit)
        for name in {'exit', 'quit'}.intersection(vars(builtins)):
            patches.wrap(builtins, name, self._exit)
        patches.wrap(os, '_exit', self._exit_at_once)
        atexit.register(self.at_exit)
        patches.on_undo(lambda: atexit.unregister(self.at_exit))

    def begin_step(self) -> None:
        self._asked_for = Ending(FINISHED)  # whoever called sys.exit was caught

    def at_exit(self) -> None:
        self._leave(self._asked_for)

    def at_close(self) -> None:
        """The guard is closed, perhaps in a ``finally`` block on the way out."""
        error = self._failures.in_flight()
        if isinstance(error, SystemExit) and error.code:
            is_known = self._asked_for.how == INTERRUPTED
            self._leave(self._asked_for if is_known else self._ending(error.code))
            return
        if not self._failures.note_in_flight():
            self._failures.forget()
        how = INTERRUPTED if isinstance(error, KeyboardInterrupt) else CLOSED
        self._leave(Ending(how, site_of(outwards(sys._getframe()))))

    def _uncaught(self, original: Any, kind: Any, error: BaseException, trace: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            original(kind, error, trace)
            self._leave(Ending(INTERRUPTED))
            return
        self._failures.note(error)
        noise = self._is_stopping() or is_follow_on(error)
        if not noise:
            original(kind, error, trace)
        self._leave(Ending(RAISED))
        if noise:  # no verdict came after all
            original(kind, error, trace)

    def note_exit(self, status: Any) -> None:
        """Nothing is declared yet, since the program may catch it."""
        self._asked_for = self._ending(status)
        if self._asked_for.how == EXITED:  # ahead of a handler that has a barrier
            atexit.unregister(self.at_exit)
            atexit.register(self.at_exit)

    def note_exit_from_step(self, error: SystemExit) -> None:
        """A bare ``raise SystemExit`` passes no other door."""
        if error.code and self._asked_for == Ending(FINISHED):
            self._failures.note(error, ends_step=True)
            self._asked_for = Ending(
                EXITED, status=error.code if isinstance(error.code, int) else 1
            )

    def _exit(self, original: Any, code: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self.note_exit(code)
            # multiprocessing turns an exception into an exit, and runs no exit handler.
            is_final = 'multiprocessing' in sys._getframe(2).f_code.co_filename.split(os.sep)
            if is_final and self._failures.note_in_flight():
                self._leave(self._asked_for._replace(how=RAISED))
        original(code)

    def _exit_at_once(self, original: Any, status: int) -> None:
        try:
            self._leave(self._ending(status))
        finally:
            original(status)

    def _ending(self, status: Any) -> Ending:
        site = site_of(outwards(sys._getframe(2)))
        if isinstance(self._failures.in_flight(), KeyboardInterrupt) or _is_handling_a_signal():
            return Ending(INTERRUPTED, site)
        if status is None or status == 0:
            return Ending(FINISHED, site)
        self._failures.note_in_flight()
        return Ending(EXITED, site, status if isinstance(status, int) else 1)


def _is_handling_a_signal() -> bool:
    """As a job does that saves when its scheduler pre-empts it."""
    names = ('SIGTERM', 'SIGINT', 'SIGHUP', 'SIGUSR1', 'SIGUSR2')
    handlers = [signal.getsignal(getattr(signal, name)) for name in names]
    codes = [getattr(getattr(it, 'func', it), '__code__', None) for it in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))
