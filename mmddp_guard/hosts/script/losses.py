"""Finds the dict of losses from which a script has made the tensor that it differentiates."""

from __future__ import annotations

import collections
import itertools
import sys
import traceback
from types import CodeType
from typing import Any

from torch import Tensor

from mmddp_guard.errors import failsafe
from mmddp_guard.records.stacks import is_users
from mmddp_guard.tracing.all_reduces import variables_of

_CALLERS, _MOST_TRIES, _MOST_KEYS = 3, 5, 500


class LossFinder:
    """Finds a script's dict of losses among its variables.

    That is a guess, so it only adds names to messages. Reading a frame's variables is slow.
    """

    def __init__(self) -> None:
        self._misses: collections.Counter[CodeType] = collections.Counter()
        self._names: dict[CodeType, str] = {}

    @failsafe('messages lack the keys of the losses', lambda _: {})
    def find(self) -> dict[str, Tensor]:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        users = (frame for frame in frames if is_users(frame.f_code.co_filename))
        for frame in itertools.islice(users, _CALLERS):
            code = frame.f_code
            if code in self._names:
                return _losses_in(variables_of(frame).get(self._names[code]))
            if self._misses[code] < _MOST_TRIES:
                self._misses[code] += 1
                for name, value in variables_of(frame).items():
                    if _losses_in(value):
                        self._names[code] = name
                        return _losses_in(value)
        return {}


def _losses_in(value: Any) -> dict[str, Tensor]:
    if not issubclass(type(value), dict) or dict.__len__(value) > _MOST_KEYS:
        return {}
    items = [(key, part) for key, part in dict.items(value) if issubclass(type(part), Tensor)]
    scalars = {key: part for key, part in items if type(key) is str and part.numel() == 1}
    is_mostly = 2 * len(scalars) > dict.__len__(value)  # which the variables of a module are not
    return scalars if is_mostly and any(scalar.grad_fn for scalar in scalars.values()) else {}
