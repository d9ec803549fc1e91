"""The dict of logged values, which waits for the GPU and the other ranks when it is first read."""

from __future__ import annotations

import math
from typing import Callable, Dict, Mapping

from torch import Tensor

from mmddp_guard.loss_values import TOTAL, Value

_METHODS = (
    '__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ '
    '__reversed__ __ror__ __setitem__ clear copy get items keys pop popitem setdefault '
    'update values'
)


class LogVars(Dict[str, float]):
    """A real dict, as loggers expect, that delays the wait for the device and the peers."""

    local: Mapping[str, Value] = {}  # this rank's values, until it is filled
    _wait: Callable[[], object] | None = None

    @classmethod
    def pending(
        cls, local: Mapping[str, Value], wait: Callable[[], object] = lambda: None
    ) -> LogVars:
        """Return an unfilled dict. Unless ``wait`` calls ``fill``, it gets the ``local`` values."""
        # json skips a dict that looks empty from C, without calling any of its methods.
        log_vars = cls({TOTAL: math.nan})
        log_vars.local = {k: v.detach() if isinstance(v, Tensor) else v for k, v in local.items()}
        log_vars._wait = wait
        return log_vars

    def fill(self, values: Mapping[str, float]) -> None:
        dict.clear(self)
        dict.update(self, values)
        self._wait, self.local = None, {}

    def _require_filled(self) -> None:
        if self._wait is not None:
            self._wait()
        if self._wait is not None:
            self.fill({key: float(value) for key, value in self.local.items()})

    def __reduce_ex__(self, _: object) -> tuple[type, tuple[object]]:
        return dict, (dict(self),)


def _filling_first(method: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        for operand in args:
            if isinstance(operand, LogVars):
                operand._require_filled()
        return method(*args, **kwargs)

    return call


for _name in _METHODS.split():
    if hasattr(dict, _name):
        setattr(LogVars, _name, _filling_first(getattr(dict, _name)))
