"""The timeouts of process groups, and the errors that NCCL's watchdog has seen."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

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


def note_creation_timeout(group: Any, timeout: timedelta) -> None:
    """By identity, since a user who writes out the default's value has set a timeout."""
    names = ('default_pg_timeout', 'default_pg_nccl_timeout')
    is_default = any(timeout is getattr(dist.distributed_c10d, name, None) for name in names)
    _created[group] = timeout, is_default


def note_framework_default(group: Any, seconds: float) -> None:
    """A framework passes this timeout unless its user sets another."""
    _created[group] = timedelta(seconds=seconds), True


def group_timeout(group: Any) -> Timeout | None:
    """As it is without the guard. None if torch would wait for good, or does not tell."""
    if group not in dist.distributed_c10d._pg_map:
        return None
    if group in _extended:
        return _extended[group]
    backends = _backends(group)
    aborts = any(map(_is_nccl, backends))
    created, is_default = _created.get(group, (None, None))
    timeout = next(filter(None, map(_timeout_of, backends)), created)
    if timeout is None or (aborts and not _nccl_enforces_timeout()):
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
            backends = _backends(group)
            if all(_can_set(group, backend) for backend in backends):
                _extended[group] = timeout
                for backend in backends:
                    _set(backend, _EXTENDED)
        return group in _extended


def is_timeout_extended(group: Any) -> bool:
    return group is not None and group in _extended


def restore_timeouts() -> None:
    """Any thread may call this. A timeout that the user has set since is kept."""
    with _lock:
        while _extended:
            group, timeout = _extended.popitem()
            for backend in _backends(group):
                if _timeout_of(backend) == _EXTENDED:
                    _set(backend, timedelta(seconds=timeout.seconds))


def nccl_error() -> str:
    """The name of what any group's watchdog has found. Old torch aborts at once instead."""
    for backend in _nccl_backends():
        name = backend.get_error().name if hasattr(backend, 'get_error') else 'SUCCESS'
        if name != 'SUCCESS':
            return str(name)
    return ''


def may_have_aborted_collectives() -> bool:
    """After an abort, the GPU runs what was queued behind a collective, on any data."""
    is_untold = any(not hasattr(backend, 'get_error') for backend in _nccl_backends())
    # In this mode the process outlives the abort.
    return bool(nccl_error()) or (is_untold and _nccl_setting('ASYNC_ERROR_HANDLING', '') == '2')


def _nccl_backends() -> list[Any]:
    groups = list(dist.distributed_c10d._pg_map) if dist.is_available() else []
    return [backend for group in groups for backend in _backends(group) if _is_nccl(backend)]


def _backends(group: Any) -> list[Any]:
    """NCCL's first. Before torch 2.0 a group is its own backend."""
    found = [] if hasattr(group, '_get_backend') else [group]
    for kind in () if found else ('cuda', 'cpu'):
        with contextlib.suppress(RuntimeError):
            found.append(group._get_backend(torch.device(kind)))
    return [getattr(backend, 'wrapped_pg', backend) for backend in found]


def _is_nccl(backend: Any) -> bool:
    return type(backend).__name__ == 'ProcessGroupNCCL'


def _timeout_of(backend: Any) -> timedelta | None:
    try:
        timeout: timedelta = backend.options._timeout
    except (AttributeError, RuntimeError, TypeError):
        return None
    return timeout


def _default_of(group: Any) -> Any:
    c10d = dist.distributed_c10d
    if hasattr(c10d, '_get_default_timeout'):
        return c10d._get_default_timeout(dist.get_backend(group))
    return getattr(c10d, 'default_pg_timeout', None)


def _can_set(group: Any, backend: Any) -> bool:
    """NCCL reads its options at each launch. Gloo copies them once, so it needs a setter."""
    is_gloo = type(backend).__name__ == 'ProcessGroupGloo'
    has_setter = hasattr(group, 'set_timeout') and hasattr(backend, '_set_default_timeout')
    return _timeout_of(backend) is not None and (_is_nccl(backend) or (is_gloo and has_setter))


def _set(backend: Any, timeout: timedelta) -> None:
    if hasattr(backend, '_set_default_timeout'):
        backend._set_default_timeout(timeout)
    else:
        backend.options._timeout = timeout


def _nccl_setting(name: str, default: str) -> str:
    return os.environ.get(f'TORCH_NCCL_{name}', os.environ.get(f'NCCL_{name}', default))


def _nccl_enforces_timeout() -> bool:
    on_by_default = tuple(map(int, torch.__version__.split('.')[:2])) >= (2, 1)
    handling = _nccl_setting('ASYNC_ERROR_HANDLING', '1' if on_by_default else '0')
    return handling != '0' or _nccl_setting('BLOCKING_WAIT', '0') != '0'
