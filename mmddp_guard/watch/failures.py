"""Puts exceptions in the journal."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Iterator

from mmddp_guard.diagnosis.records import Failure
from mmddp_guard.errors import LostPeerError
from mmddp_guard.failsafe import failsafe
from mmddp_guard.watch.journal import JournalWriter, Note
from mmddp_guard.watch.sites import is_users, outwards, site_of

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


class Failures:
    """Remembers only an exception's identity: the object would keep a failed step's tensors."""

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
        """Whether an error is being handled. If so, the journal has it."""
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
    gist = _gist(_message(error))
    headline = f'{type(error).__name__}: {gist}' if gist else type(error).__name__
    return Failure(
        headline[:_HEADLINE_CHARACTERS],
        _cut(text),
        site_of(stack),
        step,
        follow_on,
    )


def _gist(message: str) -> str:
    """The line with the cause. A loader's worker sends a traceback, and NCCL ends on its cause."""
    lines = message.strip().splitlines() or ['']
    nccl_cause = message.partition('Last error:\n')[2].strip().partition('\n')[0]
    if nccl_cause:
        return f'NCCL error: {nccl_cause}'
    return lines[-1 if 'Original Traceback' in message else 0]


def _cut(text: str) -> str:
    """Keeps the first line and the end, where the cause is."""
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
    """From the exception back to the first that led to it, through broken links only."""
    yield error
    cause = error.__cause__ or error.__context__
    if cause is not None and (error.__cause__ or _is_broken_link(error)):
        yield from _chain(cause)
