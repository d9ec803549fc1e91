"""Disables the guard on all ranks after a bug in code whose messages the other ranks wait for."""

from __future__ import annotations

import functools
from typing import Callable, TypeVar

from mmddp_guard.comm.channel import Channel
from mmddp_guard.errors import PeerDisabled, is_the_jobs, report_bug
from mmddp_guard.step.reporting import Reporter

_T = TypeVar('_T')
_LOST = 'only hangs and crashes are still caught, and each rank logs its own losses'
POSSIBLE_BUGS = (Exception, PeerDisabled)


class BugHandler:
    """Tells a bug of the guard from an error of the job, and lets training go on after a bug."""

    def __init__(self, channel: Channel, reporter: Reporter) -> None:
        self.is_disabled = False
        self._channel, self._reporter = channel, reporter
        self._on_disable: list[Callable[[], None]] = []

    def on_disable(self, action: Callable[[], None]) -> None:
        """Run ``action`` once, when the guard is disabled."""
        self._on_disable.append(action)

    def run(self, action: Callable[..., _T], *arguments: object) -> _T | None:
        """Return the action's result, or None if the guard is disabled before or by it."""
        if self.is_disabled:
            return None
        try:
            return action(*arguments)
        except POSSIBLE_BUGS as error:
            self.handle(error)
        return None

    def contain(self, action: Callable[..., _T]) -> Callable[..., _T | None]:
        """Return a callback for torch that goes through ``run``."""
        return functools.partial(self.run, action)

    def handle(self, error: BaseException) -> None:
        """Disable the guard and tell the other ranks, or raise the error if it is the job's."""
        if is_the_jobs(error):
            raise error
        if not isinstance(error, PeerDisabled):
            report_bug(_LOST, error)
        elif not self.is_disabled:
            self._reporter.warn(f'mmddp_guard: the guard on another rank has failed, so {_LOST}.')
        if not self.is_disabled:
            self.is_disabled = True
            self._channel.resume()  # after join(), the votes must go on
            self._channel.announce_disabled()
            for action in self._on_disable:
                action()
