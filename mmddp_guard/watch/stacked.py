"""Notes the keys of a dict that was stacked into one tensor, for a verdict to compare."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import Tensor

from mmddp_guard.diagnosis.records import Stacked
from mmddp_guard.watch.journal import JournalWriter, Note
from mmddp_guard.watch.sites import KnownSite, is_users

_CALLERS = 2
_JOINERS = frozenset(['stack', 'cat', 'tensor', 'as_tensor'])
_MOST_KEYS, _MOST_SITES = 500, 8192


class StackedDicts:
    """Reading a frame's variables is slow, so a line that has no such dict is asked only once."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._has_dict: dict[int, bool] = {}

    def note(self, lane: str, number: int, length: int, site: KnownSite) -> None:
        """Before the launch, since gloo aborts the process when sizes differ."""
        if length <= _MOST_KEYS and self._has_dict.get(site.digest, True):
            keys = _keys_nearby(length)
            if len(self._has_dict) < _MOST_SITES:
                self._has_dict.setdefault(site.digest, bool(keys))
            if keys:
                self._journal.write(Note.STACKED, Stacked(lane, number, keys))


def _keys_nearby(length: int) -> tuple[str, ...]:
    frame: Any = sys._getframe(1)
    left = _CALLERS
    while frame is not None and left:
        if is_users(frame.f_code.co_filename):
            left -= 1
            found = () if _JOINERS.isdisjoint(frame.f_code.co_names) else _keys_in(frame, length)
            if found:
                return found
        frame = frame.f_back
    return ()


def _keys_in(frame: Any, length: int) -> tuple[str, ...]:
    variables = frame.f_locals
    values = list(variables.values())
    # Up to Python 3.12 this is a copy that the frame keeps, and it would keep tensors alive.
    is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3:  # else the program holds its locals()
        variables.clear()
    for value in values:
        if issubclass(type(value), dict) and dict.__len__(value) == length:
            items = list(dict.items(value))
            if all(type(key) is str and isinstance(part, Tensor) for key, part in items):
                return tuple(key[:100] for key, _ in items)
    return ()
