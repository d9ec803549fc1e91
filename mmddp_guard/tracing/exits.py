"""Notices each way in which a rank can fail or end, and writes it to the journal."""

from __future__ import annotations

import atexit
import builtins
import os
import re
import signal
import sys
import threading
import traceback
from types import TracebackType
from typing import Callable, Iterator

from mmddp_guard.errors import LostPeerError, failsafe, handled_signal
from mmddp_guard.patching import Original, Patches
from mmddp_guard.records.ring import JournalWriter, Note
from mmddp_guard.records.schema import (
    CLOSED,
    EXITED,
    FINISHED,
    INTERRUPTED,
    RAISED,
    Ending,
    Failure,
)
from mmddp_guard.records.stacks import is_ours, is_users, outwards, site_of

# torch raises plain RuntimeErrors for these on old versions, so only the text tells.
_BROKEN_LINK = re.compile(
    r'gloo/transport|Connection (closed|reset) by peer|Timed out waiting|monitoredBarrier'
    r'|Application timeout caused pair closure|Operation timed out!'
    r'|NCCL (error|communicator was aborted)|ncclRemoteError|[Cc]ollective operation timeout'
)
# Every failure of NCCL begins "NCCL error". These are the rank's own.
_LOCAL_NCCL_ERROR = re.compile(
    r'unhandled cuda error|invalid (usage|argument)|out of memory|No space left|/dev/shm', re.I
)
_TRACEBACK_ENTRY = re.compile(r'^  File "(.*)", line .*\n(?:    .*\n)*', re.MULTILINE)
_TRACEBACK_CHARACTERS = 4000
_HEADLINE_CHARACTERS = 300


class ExceptionLog:
    """Writes the rank's exceptions to the journal.

    It remembers only an exception's identity: the object would keep a failed step's tensors.
    """

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._noted: int | None = None
        # A whole run may sit inside an `except` block, as after a search for the batch size.
        self._around_the_run = id(sys.exc_info()[1])

    def begin_step(self) -> None:
        self._around_the_run = id(sys.exc_info()[1])
        self.forget()

    @property
    def has_noted(self) -> bool:
        return self._noted is not None

    def forget(self) -> None:
        if self._noted is not None:
            self._noted = None
            self._journal.write(Note.FAILURE, None)

    def in_flight(self) -> BaseException | None:
        error = sys.exc_info()[1]
        return None if id(error) == self._around_the_run else error

    def note_in_flight(self) -> bool:
        """Return whether an error is being handled, and if so write it to the journal."""
        error = self.in_flight()
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            return False
        if id(error) != self._noted:
            self.note(error)
        return True

    @failsafe('a verdict may lack an exception')
    def note(self, error: BaseException, ends_step: bool = False) -> None:
        failure = describe(error, self._journal.step)
        self._noted = id(error)
        self._journal.write(Note.FAILURE, failure)
        if ends_step:
            self._journal.write(Note.ABANDONED, failure)


def is_follow_on(error: BaseException) -> bool:
    *_, first = _chain(error)
    return isinstance(first, LostPeerError) or (
        isinstance(first, RuntimeError) and _is_broken_link(first)
    )


def _is_broken_link(error: BaseException) -> bool:
    message = _message(error)
    is_local = 'NCCL error' in message and _LOCAL_NCCL_ERROR.search(message)
    return bool(_BROKEN_LINK.search(message)) and not is_local


def describe(error: BaseException, step: int) -> Failure:
    follow_on = is_follow_on(error)
    # A barrier in a `finally` block may fail in turn. The error before it is the news.
    while not follow_on and error.__context__ and _is_broken_link(error):
        error = error.__context__
    walked = list(traceback.walk_tb(error.__traceback__))
    stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in reversed(walked)]
    stack += outwards(walked[0][0].f_back) if walked else []
    text = ''.join(traceback.format_exception(type(error), error, error.__traceback__))
    text = _TRACEBACK_ENTRY.sub(_unless_torchs, text)
    cause = _cause_line(_message(error))
    headline = f'{type(error).__name__}: {cause}' if cause else type(error).__name__
    return Failure(
        headline[:_HEADLINE_CHARACTERS],
        _cut(text),
        site_of(stack),
        step,
        follow_on,
    )


def _cause_line(message: str) -> str:
    """Return the line with the cause.

    A loader's worker sends a traceback, and NCCL ends on its cause.
    """
    lines = message.strip().splitlines() or ['']
    nccl_cause = message.partition('Last error:\n')[2].strip().partition('\n')[0]
    if nccl_cause:
        return f'NCCL error: {nccl_cause}'
    return lines[-1 if 'Original Traceback' in message else 0]


def _cut(text: str) -> str:
    """Shorten a long traceback to its first line and its end, where the cause is."""
    if len(text) <= _TRACEBACK_CHARACTERS:
        return text
    end = text[-_TRACEBACK_CHARACTERS:]
    return text.partition('\n')[0][:60] + '\n  ...\n' + (end.partition('\n')[2].rstrip() or end)


def _unless_torchs(entry: re.Match[str]) -> str:
    return entry.group() if is_users(entry.group(1)) else ''


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ''


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the exception and those that led to it, through broken links only."""
    yield error
    cause = error.__cause__ or error.__context__
    if cause is not None and (error.__cause__ or _is_broken_link(error)):
        yield from _chain(cause)


class ExitHooks:
    """Tells ``leave`` of an uncaught exception or an exit, ahead of the program's exit handlers.

    Args:
        leave: May end the process.
        is_stopping: Whether a verdict or a SIGTERM ends the job, so that any error is mere noise.
    """

    def __init__(
        self,
        failures: ExceptionLog,
        leave: Callable[[Ending], None],
        is_stopping: Callable[[], bool],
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
        """Declare that the guard is closed, perhaps in a ``finally`` block on the way out."""
        error = self._failures.in_flight()
        if isinstance(error, SystemExit) and error.code:
            is_known = self._asked_for.how == INTERRUPTED
            self._leave(self._asked_for if is_known else self._ending(error.code))
            return
        if not self._failures.note_in_flight():
            self._failures.forget()
        how = INTERRUPTED if isinstance(error, KeyboardInterrupt) else CLOSED
        self._leave(Ending(how, site_of(outwards(sys._getframe()))))

    def _uncaught(
        self,
        original: Original,
        kind: type,
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            original(kind, error, trace)
            self._leave(Ending(INTERRUPTED))
            return
        try:
            self._failures.note(error)
        except RuntimeError as death:  # of a loader's worker, which torch raises from a handler
            self._failures.note(death)
        noise = self._is_stopping() or is_follow_on(error)
        if not noise:
            original(kind, error, trace)
        self._leave(Ending(RAISED))
        if noise:  # no verdict came after all
            original(kind, error, trace)

    def note_exit(self, status: object) -> None:
        """Remember an exit's status without declaring it, since the program may catch the exit."""
        self._asked_for = self._ending(status)
        if self._asked_for.how == EXITED:  # ahead of a handler that has a barrier
            atexit.unregister(self.at_exit)
            atexit.register(self.at_exit)

    def note_exit_from_step(self, error: SystemExit) -> None:
        """Note an exit that ends a step, since a bare ``raise SystemExit`` is seen nowhere else."""
        if error.code and self._asked_for == Ending(FINISHED):
            self._failures.note(error, ends_step=True)
            self._asked_for = Ending(
                EXITED, status=error.code if isinstance(error.code, int) else 1
            )

    def _exit(self, original: Original, code: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self.note_exit(code)
            # multiprocessing turns an exception into an exit, and runs no exit handler.
            caller = next(path for path, *_ in outwards(sys._getframe()) if not is_ours(path))
            is_final = 'multiprocessing' in caller.split(os.sep)
            if is_final and self._failures.note_in_flight():
                self._leave(self._asked_for._replace(how=RAISED))
        original(code)

    def _exit_at_once(self, original: Original, status: int) -> None:
        try:
            self._leave(self._ending(status))
        finally:
            original(status)

    def _ending(self, status: object) -> Ending:
        site = site_of(outwards(sys._getframe()))
        if isinstance(self._failures.in_flight(), KeyboardInterrupt) or _is_handling_a_signal():
            return Ending(INTERRUPTED, site)
        if status is None or status == 0:
            return Ending(FINISHED, site)
        self._failures.note_in_flight()
        return Ending(EXITED, site, status if isinstance(status, int) else 1)


def _is_handling_a_signal() -> bool:
    """Return whether a signal handler runs, as when a job saves because it is pre-empted."""
    names = ('SIGTERM', 'SIGINT', 'SIGHUP', 'SIGUSR1', 'SIGUSR2')
    numbers = {getattr(signal, name) for name in names}
    return any(
        handled_signal(frame) in numbers for frame, _ in traceback.walk_stack(sys._getframe())
    )
