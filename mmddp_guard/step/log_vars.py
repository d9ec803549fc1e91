"""The dict of logged values, which fills itself when it is first used."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Mapping

from mmddp_guard.step.loss_values import TOTAL


class LogVars(Dict[str, float]):
    """A real dict, as loggers expect, that delays the wait for the device and the peers."""

    _wait: Callable[[], None] | None = None

    @classmethod
    def pending(cls, wait: Callable[[], None]) -> LogVars:
        """``wait`` must call ``fill``, or raise."""
        # json skips a dict that looks empty from C, without calling any of its methods.
        log_vars = cls({TOTAL: math.nan})
        log_vars._wait = wait
        return log_vars

    def fill(self, values: Mapping[str, float]) -> None:
        dict.clear(self)
        dict.update(self, values)
        self._wait = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def _filling_first(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for operand in args:
            if isinstance(operand, LogVars) and operand._wait is not None:
                operand._wait()
        return method(*args, **kwargs)

    return call


_METHODS = (
    '__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ '
    '__reversed__ __ror__ __setitem__ clear copy get items keys pop popitem setdefault '
    'update values'
)
for _name in _METHODS.split():
    if hasattr(dict, _name):
        setattr(LogVars, _name, _filling_first(getattr(dict, _name)))
