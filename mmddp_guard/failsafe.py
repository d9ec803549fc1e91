"""Keeps a bug of the guard's own from ending a healthy job."""

from __future__ import annotations

import functools
import logging
import re
import signal
import traceback
from typing import Any, Callable, TypeVar, cast

from mmddp_guard.diagnosis.wording import printable
from mmddp_guard.errors import GuardError

_Function = TypeVar('_Function', bound=Callable[..., Any])
# The job's own failures, which can surface in any call.
_OF_THE_JOB = re.compile(r'CUDA error|NCCL error|DataLoader worker')
_told: set[str] = set()


def failsafe(
    lost: str, instead: Callable[..., Any] = lambda *_, **__: None
) -> Callable[[_Function], _Function]:
    """After an unexpected error, say once what is ``lost``, and call ``instead``.

    For code without which the ranks still send each other the same messages.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if _is_the_jobs(error):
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


def _is_the_jobs(error: Exception) -> bool:
    """A signal handler's exception is raised in whichever code happens to run."""
    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    codes = [getattr(getattr(it, 'func', it), '__code__', None) for it in handlers]
    from_handler = any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, GuardError) or from_handler or bool(_OF_THE_JOB.search(str(error)))
