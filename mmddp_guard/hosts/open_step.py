"""``with guard.step()`` for a host whose separate calls begin and end a step."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable

from mmddp_guard.guard import Guard

_OUT_OF_REACH = "the loop runs the model or backward past the runner's usual calls"


class OpenStep:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._stack = guard, contextlib.ExitStack()
        self._bad_steps = guard.protection.bad_steps

    def begin(self, detail: str = '') -> None:
        self.end()
        self._stack.enter_context(self._guard.step(detail))
        self._bad_steps.obstacle = _OUT_OF_REACH

    def attempt(self, part: Callable[[], Any], instead: Callable[[], Any]) -> Any:
        """Run a part of the open step. Only inside such a part can the step be dropped."""
        self._bad_steps.obstacle = ''
        try:
            return part()
        except BaseException:
            if not self._stack.__exit__(*sys.exc_info()):
                raise
        finally:
            self._bad_steps.obstacle = _OUT_OF_REACH
        return instead()

    def end(self) -> None:
        self._stack.close()
