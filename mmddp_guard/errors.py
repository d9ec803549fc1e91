"""The guard's exceptions, and how a job goes on after a bug of the guard's own."""

from __future__ import annotations

import functools
import inspect
import logging
import re
import traceback
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Callable, Mapping, TypeVar, cast

from mmddp_guard.wording import printable

# The job's own failures, which can surface in any call.
_OF_THE_JOB = re.compile(r'(CUDA|HIP|NCCL) error|(Accelerator|DistBackend)Error|DataLoader worker')
OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|can't allocate memory|_STATUS_ALLOC_FAILED", re.I
)


class GuardError(RuntimeError):
    """Training cannot go on correctly. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        prefix = 'mmddp_guard: '
        # torch rebuilds an exception from its text when it crosses a thread or a process.
        super().__init__(message if prefix in message else prefix + message)


class DisagreementError(GuardError):
    """The ranks did different things."""

    def __init__(self, reason: str, fix: str = '') -> None:
        super().__init__(f'{reason}. {fix}' if fix else reason)
        self.reason, self.fix = reason, fix


class LostPeerError(GuardError):
    """A rank that was needed is gone or too late. The cause lies there."""


class StepDropped(BaseException):
    """Carries a rank to the end of ``guard.step()``, past any ``except Exception`` on the way.

    ``causes`` has by rank what was not finite. It is empty if a peer has failed.
    """

    def __init__(self, causes: Mapping[int, Any] | None = None) -> None:
        super().__init__()
        self.causes = causes or {}


class PeerDisabled(BaseException):
    """A rank's guard has switched itself off after a bug, so its next message will never come."""


if TYPE_CHECKING:
    from typing import Protocol as Protocol
else:
    Protocol = object  # which Python 3.7 lacks

_Function = TypeVar('_Function', bound=Callable[..., object])
_told: set[str] = set()
_calls_into_the_job: set[CodeType] = set()


def failsafe(
    lost: str, instead: Callable[..., object] = lambda *_, **__: None
) -> Callable[[_Function], _Function]:
    """After an unexpected error, say once what is ``lost``, and call ``instead``.

    For code without which the ranks still send each other the same messages.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def guarded(*args: object, **kwargs: object) -> object:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if is_the_jobs(error):
                    raise
                report_bug(lost, error)
            return instead(*args, **kwargs)

        return cast(_Function, guarded)

    return decorate


def report_bug(lost: str, error: BaseException) -> None:
    if lost not in _told:
        _told.add(lost)
        lines = ''.join(traceback.format_exception(type(error), error, error.__traceback__))
        logging.getLogger('mmddp_guard').warning(
            'mmddp_guard: the guard has a bug. Training goes on, but %s. Please report:\n%s',
            lost,
            '\n'.join(map(printable, lines.splitlines())),
        )


def runs_the_jobs_code(function: _Function) -> _Function:
    """Marks a call into DDP or autograd. What is raised in there is no bug of the guard's."""
    _calls_into_the_job.add(function.__code__)
    return function


def handled_signal(frame: FrameType) -> int:
    """Return the signal that this frame handles, or 0. A handler is given the frame below it."""
    names, rest, _, values = inspect.getargvalues(frame)
    spare = values.get(rest or '')
    given = [*map(values.get, names), *(spare if type(spare) is tuple else ())]
    pairs = zip(given, given[1:])
    found = (n for n, below in pairs if below is not None and below is frame.f_back)
    return next((number for number in found if isinstance(number, int)), 0)


def is_the_jobs(error: BaseException) -> bool:
    """Return whether this error is the job's. A signal handler raises in whichever code runs."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_foreign = any(
        frame.f_code in _calls_into_the_job or handled_signal(frame) for frame in frames
    )
    text = f'{type(error).__name__}: {error}'
    is_known = bool(_OF_THE_JOB.search(text) or OUT_OF_MEMORY.search(text))
    return isinstance(error, (GuardError, MemoryError)) or is_foreign or is_known
