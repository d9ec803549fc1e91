"""The arguments and results of a process group's methods."""

from __future__ import annotations

import functools
import sys
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist


def work_type() -> Any:
    """The class of what a collective returns."""
    return getattr(torch._C, '_distributed_c10d', dist).Work


def future_type() -> Any:
    return torch._C.Future


def reduce_operator(settings: Sequence[Any]) -> str:
    """From the arguments after the tensors: an options object, or the values themselves."""
    for setting in settings:
        chosen = getattr(setting, 'reduceOp', setting)
        chosen = getattr(chosen, 'op', chosen)
        names = _operator_names(chosen.__class__)
        if names:
            return names[int(chosen)]
    return 'sum'


@functools.lru_cache(maxsize=None)
def _operator_names(kind: Any) -> dict[int, str]:
    return {int(value): name.lower() for name, value in getattr(kind, '__members__', {}).items()}


def root_of(settings: Sequence[Any]) -> int | None:
    """The root's or the peer's rank within the group."""
    root = getattr(settings[0], 'rootRank', settings[0]) if settings else None
    return root if isinstance(root, int) else None


def tag_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    return int(args[2] if len(args) > 2 else kwargs.get('tag', 0))


def caller_asked_for_async() -> bool:
    """The group's methods are always asynchronous. It is torch's function that waits or not."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get('__name__', '').startswith('mmddp_guard.'):
        frame = frame.f_back
    return frame is None or frame.f_locals.get('async_op', True) is not False
