"""The timeouts of process groups."""

from __future__ import annotations

import threading
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

from mmddp_guard.backend.accelerator import backends_of, has_watchdog, watchdog_enforces_timeout

# A collective's timeout is fixed at its launch, so it must be long beforehand.
_EXTENDED = timedelta(days=7)


class Timeout(NamedTuple):
    """``aborts``: at the timeout torch ends the process, where gloo would raise."""

    seconds: float
    aborts: bool
    is_default: bool


# What each group was created with, and whether that was torch's default. Old torch tells neither.
_created: weakref.WeakKeyDictionary[Any, tuple[timedelta, bool]] = weakref.WeakKeyDictionary()
_extended: weakref.WeakKeyDictionary[Any, Timeout] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def note_creation_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    """By identity, since a user who writes out the default's value has set a timeout."""
    names = ('default_pg_timeout', 'default_pg_nccl_timeout')
    is_default = any(timeout is getattr(dist.distributed_c10d, name, None) for name in names)
    _created[group] = timeout, is_default


def note_framework_default(group: ProcessGroup, seconds: float) -> None:
    """A framework passes this timeout unless its user sets another."""
    _created[group] = timedelta(seconds=seconds), True


def group_timeout(group: ProcessGroup | None) -> Timeout | None:
    """As it is without the guard. None if torch would wait for good, or does not tell."""
    if group is None or group not in dist.distributed_c10d._pg_map:
        return None
    if group in _extended:
        return _extended[group]
    backends = backends_of(group)
    aborts = any(map(has_watchdog, backends))
    created, is_default = _created.get(group, (None, None))
    timeout = next(filter(None, map(_timeout_of, backends)), created)
    if timeout is None or (aborts and not watchdog_enforces_timeout()):
        return None
    is_default = (
        timeout == _default_of(group) if created is None else is_default and timeout == created
    )
    return Timeout(timeout.total_seconds(), aborts, bool(is_default))


def extend_timeout(group: Any) -> bool:
    """Lift a timeout that nobody has set, where this torch can. Returns whether it is lifted."""
    with _lock:
        timeout = None if group in _extended else group_timeout(group)
        if timeout is not None and timeout.is_default:
            backends = backends_of(group)
            if all(_can_set(group, backend) for backend in backends):
                _extended[group] = timeout
                for backend in backends:
                    _set(backend, _EXTENDED)
        return group in _extended


def is_timeout_extended(group: ProcessGroup | None) -> bool:
    return group is not None and group in _extended


def restore_timeouts() -> None:
    """Any thread may call this. A timeout that the user has set since is kept."""
    with _lock:
        while _extended:
            group, timeout = _extended.popitem()
            for backend in backends_of(group):
                if _timeout_of(backend) == _EXTENDED:
                    _set(backend, timedelta(seconds=timeout.seconds))


def _timeout_of(backend: Any) -> timedelta | None:
    try:
        timeout: timedelta = backend.options._timeout
    except (AttributeError, RuntimeError, TypeError):
        return None
    return timeout


def _default_of(group: ProcessGroup) -> Any:
    c10d = dist.distributed_c10d
    if hasattr(c10d, '_get_default_timeout'):
        return c10d._get_default_timeout(dist.get_backend(group))
    return getattr(c10d, 'default_pg_timeout', None)


def _can_set(group: ProcessGroup, backend: object) -> bool:
    """NCCL reads its options at each launch. Gloo copies them once, so it needs a setter."""
    is_gloo = type(backend).__name__ == 'ProcessGroupGloo'
    has_setter = hasattr(group, 'set_timeout') and hasattr(backend, '_set_default_timeout')
    return _timeout_of(backend) is not None and (has_watchdog(backend) or (is_gloo and has_setter))


def _set(backend: Any, timeout: timedelta) -> None:
    if hasattr(backend, '_set_default_timeout'):
        backend._set_default_timeout(timeout)
    else:
        backend.options._timeout = timeout
