"""Process groups: their ranks and stores, their creation and their end."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import traceback
from typing import Any, Callable

import torch
import torch.distributed as dist

from mmddp_guard.patching import Patches
from mmddp_guard.torch_compat.compiling import never_compiled
from mmddp_guard.torch_compat.timeouts import note_creation_timeout

_COLLECTIVE = re.compile(
    r'_?(broadcast|all_?(reduce|gather|to_?all)|reduce|gather|scatter|barrier)'
)
POINT_TO_POINT = ('send', 'recv', 'recv_anysource')
_uncompiled: list[Callable[[Any], int | None]] = []


def default_group() -> Any:
    """The job's process group, or None in a single process."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.distributed_c10d._get_default_group()


def default_store() -> Any:
    return dist.distributed_c10d._pg_map[default_group()][1]


def store_host(store: Any) -> str | None:
    """The host name that a TCP store was reached by, where torch tells it."""
    while hasattr(store, 'underlying_store'):
        store = store.underlying_store
    return getattr(store, 'host', None)


def group_ranks(group: Any) -> tuple[int, ...]:
    """The global ranks in a group, sorted. Empty for a group made behind torch's back."""
    if group is default_group():
        return tuple(range(dist.get_world_size()))
    return tuple(sorted(dist.distributed_c10d._pg_group_ranks.get(group, ())))


def nccl_version() -> tuple[int, ...]:
    """Raises in a build without NCCL. Asking does not make NCCL read its settings."""
    version: Any = importlib.import_module('torch.cuda.nccl').version()
    if not isinstance(version, int):
        return tuple(version[:3])
    unit = 1000 if version < 10000 else 10000  # 2708, and from 2.9 on 21003
    return version // unit, version % unit // 100, version % 100


def communication_methods(with_monitored: bool = False) -> list[str]:
    """The methods of ``ProcessGroup`` behind the functions of ``torch.distributed``."""
    others = (*POINT_TO_POINT, 'monitored_barrier') if with_monitored else POINT_TO_POINT
    return [name for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name) or name in others]


def rank_and_size() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def ranks_in_order(group: Any) -> tuple[int, ...]:
    """The global rank of each rank in a group. Empty for a group made behind torch's back."""
    places = dist.distributed_c10d._pg_group_ranks.get(group, {})
    return tuple(sorted(places, key=places.__getitem__))


def collective_device() -> torch.device:
    """Where a tensor must be for the default group to take it."""
    has_nccl = any(name in str(dist.get_backend()) for name in ('nccl', 'undefined'))
    on_gpu = has_nccl and torch.cuda.is_available()
    return torch.device('cuda', torch.cuda.current_device()) if on_gpu else torch.device('cpu')


def group_name(group: Any) -> str:
    """The same on all its members."""
    return str(dist.distributed_c10d._pg_names.get(group))


def group_named(name: str) -> Any:
    names = dist.distributed_c10d._pg_names
    return next((group for group in list(names) if str(names[group]) == name), None)


def intercept_group_creation(patches: Patches, around: Callable[..., Any]) -> None:
    """Send it through ``around(run, store, rank, size, is_default)``, before any first barrier."""

    def create(original: Any, *args: Any, **kwargs: Any) -> Any:
        size, rank, members, _, store = args[:5] if len(args) >= 5 else (0, 0, [0], None, None)
        if not members and _meets_stale_keys():
            prefix = f'restart {os.environ["TORCHELASTIC_RESTART_COUNT"]}'
            store = vars(dist)['PrefixStore'](prefix, store)
            args = (*args[:4], store, *args[5:])
        result = around(lambda: original(*args, **kwargs), store, rank, size, not members)
        group = result[0] if isinstance(result, tuple) else result
        with contextlib.suppress(TypeError, KeyError):  # this rank may be no member
            note_creation_timeout(group, kwargs['timeout'])
        return result

    patches.wrap(dist.distributed_c10d, '_new_process_group_helper', create)


def intercept_shutdown(patches: Patches, before: Callable[[], None]) -> None:
    """Call ``before`` as ``destroy_process_group()`` ends all groups.

    NCCL waits for the peers there, though not in old torch. The patch lies under that function,
    which programs import by name.
    """

    def shut_down(original: Any, *args: Any, **kwargs: Any) -> Any:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            is_destroying = frame.f_code.co_name == 'destroy_process_group'
            if is_destroying and frame.f_locals.get('pg', False) is default_group():
                before()
                break
        return original(*args, **kwargs)

    for owner, name in (
        (dist.ProcessGroup, 'shutdown'),
        (dist.distributed_c10d, '_shutdown_backend'),
    ):
        if hasattr(owner, name):
            patches.wrap(owner, name, shut_down)


def pretend_two_ranks(patches: Patches) -> None:
    """Make a default group of one that reports a size of 2. Every new group is that one too."""
    dist.init_process_group('gloo', store=vars(dist)['HashStore'](), rank=0, world_size=1)
    group = default_group()
    dist.distributed_c10d._pg_group_ranks[group] = {0: 0, 1: 1}
    patches.wrap(dist.ProcessGroup, 'size', lambda *_: 2)
    patches.wrap(dist, 'new_group', lambda *_, **__: group)


def _meets_stale_keys() -> bool:
    """Restarted ranks find their dead predecessors' addresses in recent torchrun's store, and hang.

    Only on one node do all ranks count the same number of restarts.
    """
    variable = os.environ.get
    is_restart = variable('TORCHELASTIC_RESTART_COUNT', '0') != '0'
    return is_restart and variable('LOCAL_WORLD_SIZE') == variable('WORLD_SIZE')


def launch_count(group: Any) -> int | None:
    """torch's own count of a group's collectives, with those launched from C++."""
    if not _uncompiled and 'torch._dynamo' in sys.modules:  # it fails if it traces this call
        _uncompiled.append(never_compiled(_launch_count))
    return (_uncompiled[0] if _uncompiled else _launch_count)(group)


def _launch_count(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None
