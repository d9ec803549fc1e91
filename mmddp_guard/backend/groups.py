"""Process groups: their ranks, stores and timeouts, and the arguments of their methods."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import weakref
from datetime import timedelta
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from mmddp_guard.backend.accelerator import backends_of, has_watchdog, watchdog_enforces_timeout
from mmddp_guard.backend.ddp import never_compiled
from mmddp_guard.patching import Patches

_COLLECTIVE = re.compile(
    r'_?(broadcast|all_?(reduce|gather|to_?all)|reduce|gather|scatter|barrier)'
)
POINT_TO_POINT = ('send', 'recv', 'recv_anysource')
MONITORED_BARRIER = 'monitored_barrier'  # made of sends and receives, so it is no collective
# A collective's timeout is fixed at its launch, so it must be long beforehand.
_EXTENDED = timedelta(days=7)

_uncompiled: list[Callable[[object], int | None]] = []
_may_be_traced = getattr(getattr(torch, 'compiler', None), 'is_dynamo_compiling', lambda: True)


def default_group() -> Any:
    """Return the job's process group, or None in a single process."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.distributed_c10d._get_default_group()


def group_of(model: object) -> dist.ProcessGroup | None:
    """Return DDP's group, or else the job's."""
    is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    group: dist.ProcessGroup | None = vars(model).get('process_group') if is_ddp else None
    return default_group() if group is None else group


def ranks_and_own_rank(group: dist.ProcessGroup | None) -> tuple[tuple[int, ...], int]:
    return ((0,), 0) if group is None else (group_ranks(group), dist.get_rank())


def default_store() -> Any:
    return dist.distributed_c10d._pg_map[default_group()][1]


def store_host(store: object) -> str | None:
    """Return the host name that a TCP store was reached by, where torch tells it."""
    while hasattr(store, 'underlying_store'):
        store = store.underlying_store
    return getattr(store, 'host', None)


def group_ranks(group: ProcessGroup) -> tuple[int, ...]:
    """Return a group's global ranks, sorted, or none for a group made behind torch's back."""
    if group is default_group():
        return tuple(range(dist.get_world_size()))
    return tuple(sorted(ranks_in_order(group)))


def communication_methods() -> list[str]:
    """Return the methods of ``ProcessGroup`` behind the functions of ``torch.distributed``."""
    others = (*POINT_TO_POINT, MONITORED_BARRIER)
    return [name for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name) or name in others]


def ranks_in_order(group: ProcessGroup) -> tuple[int, ...]:
    """Return a group's global ranks in its order, or none if it was made behind torch's back."""
    places = dist.distributed_c10d._pg_group_ranks.get(group, {})
    return tuple(sorted(places, key=places.__getitem__))


def group_name(group: ProcessGroup) -> str:
    """Return the group's name, which is the same on all its members."""
    return str(dist.distributed_c10d._pg_names.get(group))


def group_named(name: str) -> ProcessGroup | None:
    names = dist.distributed_c10d._pg_names
    return next((group for group in list(names) if str(names[group]) == name), None)


def init_group_of_one() -> None:
    dist.init_process_group('gloo', store=vars(dist)['HashStore'](), rank=0, world_size=1)


def pretend_two_ranks(patches: Patches) -> None:
    """Make a default group of one that reports a size of 2. Every new group is that one too."""
    init_group_of_one()
    group = default_group()
    dist.distributed_c10d._pg_group_ranks[group] = {0: 0, 1: 1}
    patches.wrap(dist.ProcessGroup, 'size', lambda *_: 2)
    patches.wrap(dist, 'new_group', lambda *_, **__: group)


def meets_stale_keys() -> bool:
    """Return whether this is a restart in which all ranks count the same number of restarts.

    Restarted ranks find their dead predecessors' addresses in recent torchrun's store, and hang.

    The counts are equal on one node, and with the static rendezvous. That alone keeps its store
    after ``--max-restarts`` has asked for a new one.
    """
    variable = os.environ.get
    is_restart = variable('TORCHELASTIC_RESTART_COUNT', '0') != '0'
    wants_new_store = variable('TORCH_DISABLE_SHARE_RDZV_TCP_STORE') == '1'
    is_static = wants_new_store and variable('TORCHELASTIC_USE_AGENT_STORE') == 'True'
    return is_restart and (is_static or variable('LOCAL_WORLD_SIZE') == variable('WORLD_SIZE'))


def launch_count(group: Any) -> int | None:
    """Return torch's own count of a group's collectives, with those launched from C++."""
    if _may_be_traced() and 'torch._dynamo' in sys.modules:  # it fails if it traces this call
        _uncompiled[:] = _uncompiled or [never_compiled(_launch_count)]
        return _uncompiled[0](group)
    try:  # not in a function of its own, which the compiler would be asked about anew
        return group._get_sequence_number_for_group()  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError):
        return None


def _launch_count(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def work_type() -> object:
    """Return the class of what a collective returns."""
    return getattr(torch._C, '_distributed_c10d', dist).Work


def reduce_operator(settings: Sequence[Any]) -> str:
    """Return the name of the reduce operator, from the arguments after the tensors.

    Those are an options object, or the values themselves.
    """
    for setting in settings:
        chosen = getattr(setting, 'reduceOp', setting)
        chosen = getattr(chosen, 'op', chosen)
        names = _operator_names(chosen.__class__)
        if names:
            return names[int(chosen)]
    return 'sum'


@functools.lru_cache(maxsize=None)
def _operator_names(kind: type) -> dict[int, str]:
    return {int(value): name.lower() for name, value in getattr(kind, '__members__', {}).items()}


def root_of(settings: Sequence[object]) -> int | None:
    """Return the root's or the peer's rank within the group."""
    root = getattr(settings[0], 'rootRank', settings[0]) if settings else None
    return root if isinstance(root, int) else None


def tag_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    return int(args[2] if len(args) > 2 else kwargs.get('tag', 0))


def caller_asked_for_async() -> bool:
    """Return whether the caller asked for an asynchronous collective.

    The group's methods are always asynchronous. It is torch's function that waits or not.
    """
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get('__name__', '').startswith('mmddp_guard.'):
        frame = frame.f_back
    return frame is None or frame.f_locals.get('async_op', True) is not False


class Timeout(NamedTuple):
    """Describes a group's timeout.

    ``aborts``: at the timeout torch ends the process, where gloo would raise.
    """

    seconds: float
    aborts: bool
    is_default: bool


# What each group was created with, and whether that was torch's default. Old torch tells neither.
_created: weakref.WeakKeyDictionary[object, tuple[timedelta, bool]] = weakref.WeakKeyDictionary()
_extended: weakref.WeakKeyDictionary[Any, Timeout] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def note_creation_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    """Remember the timeout that a group was created with, and whether it is the default.

    That is told by identity, since a user who writes out the default's value has set a timeout.
    """
    names = ('default_pg_timeout', 'default_pg_nccl_timeout')
    is_default = any(timeout is getattr(dist.distributed_c10d, name, None) for name in names)
    _created[group] = timeout, is_default


def note_framework_default(group: ProcessGroup, seconds: float) -> None:
    """Treat this timeout as a default, since a framework passes it unless its user sets another."""
    _created[group] = timedelta(seconds=seconds), True


def group_timeout(group: ProcessGroup | None) -> Timeout | None:
    """Return the group's timeout as it is without the guard.

    It is None if torch would wait for good, or does not tell.
    """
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
    """Extend a timeout that nobody has set, where this torch can. Returns whether it has."""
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
    """Put the extended timeouts back.

    Any thread may call this. A timeout that the user has set since is kept.
    """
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


def _default_of(group: ProcessGroup) -> object:
    c10d = dist.distributed_c10d
    if hasattr(c10d, '_get_default_timeout'):
        return c10d._get_default_timeout(dist.get_backend(group))
    return getattr(c10d, 'default_pg_timeout', None)


def _can_set(group: ProcessGroup, backend: object) -> bool:
    """Return whether the backend's timeout can be changed.

    NCCL reads its options at each launch. Gloo copies them once, so it needs a setter.
    """
    is_gloo = type(backend).__name__ == 'ProcessGroupGloo'
    has_setter = hasattr(group, 'set_timeout') and hasattr(backend, '_set_default_timeout')
    return _timeout_of(backend) is not None and (has_watchdog(backend) or (is_gloo and has_setter))


def _set(backend: Any, timeout: timedelta) -> None:
    if hasattr(backend, '_set_default_timeout'):
        backend._set_default_timeout(timeout)
    else:
        backend.options._timeout = timeout
