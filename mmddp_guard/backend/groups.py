"""Process groups: their ranks and stores, and the arguments of their methods."""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any, Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from mmddp_guard.backend.ddp import never_compiled
from mmddp_guard.patching import Patches

_COLLECTIVE = re.compile(
    r'_?(broadcast|all_?(reduce|gather|to_?all)|reduce|gather|scatter|barrier)'
)
POINT_TO_POINT = ('send', 'recv', 'recv_anysource')
MONITORED_BARRIER = 'monitored_barrier'  # made of sends and receives, so it is no collective

_uncompiled: list[Callable[[Any], int | None]] = []


def default_group() -> Any:
    """The job's process group, or None in a single process."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.distributed_c10d._get_default_group()


def group_of(model: object) -> dist.ProcessGroup | None:
    """DDP's group, or else the job's."""
    is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    group: dist.ProcessGroup | None = vars(model).get('process_group') if is_ddp else None
    return default_group() if group is None else group


def ranks_and_own_rank(group: dist.ProcessGroup | None) -> tuple[tuple[int, ...], int]:
    return ((0,), 0) if group is None else (group_ranks(group), dist.get_rank())


def default_store() -> Any:
    return dist.distributed_c10d._pg_map[default_group()][1]


def store_host(store: object) -> str | None:
    """The host name that a TCP store was reached by, where torch tells it."""
    while hasattr(store, 'underlying_store'):
        store = store.underlying_store
    return getattr(store, 'host', None)


def group_ranks(group: ProcessGroup) -> tuple[int, ...]:
    """The global ranks in a group, sorted. Empty for a group made behind torch's back."""
    if group is default_group():
        return tuple(range(dist.get_world_size()))
    return tuple(sorted(dist.distributed_c10d._pg_group_ranks.get(group, ())))


def communication_methods() -> list[str]:
    """The methods of ``ProcessGroup`` behind the functions of ``torch.distributed``."""
    others = (*POINT_TO_POINT, MONITORED_BARRIER)
    return [name for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name) or name in others]


def rank_and_size() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def ranks_in_order(group: ProcessGroup) -> tuple[int, ...]:
    """The global rank of each rank in a group. Empty for a group made behind torch's back."""
    places = dist.distributed_c10d._pg_group_ranks.get(group, {})
    return tuple(sorted(places, key=places.__getitem__))


def group_name(group: ProcessGroup) -> str:
    """The same on all its members."""
    return str(dist.distributed_c10d._pg_names.get(group))


def group_named(name: str) -> Any:
    names = dist.distributed_c10d._pg_names
    return next((group for group in list(names) if str(names[group]) == name), None)


def pretend_two_ranks(patches: Patches) -> None:
    """Make a default group of one that reports a size of 2. Every new group is that one too."""
    dist.init_process_group('gloo', store=vars(dist)['HashStore'](), rank=0, world_size=1)
    group = default_group()
    dist.distributed_c10d._pg_group_ranks[group] = {0: 0, 1: 1}
    patches.wrap(dist.ProcessGroup, 'size', lambda *_: 2)
    patches.wrap(dist, 'new_group', lambda *_, **__: group)


def meets_stale_keys() -> bool:
    """Restarted ranks find their dead predecessors' addresses in recent torchrun's store, and hang.

    Only on one node do all ranks count the same number of restarts.
    """
    variable = os.environ.get
    is_restart = variable('TORCHELASTIC_RESTART_COUNT', '0') != '0'
    return is_restart and variable('LOCAL_WORLD_SIZE') == variable('WORLD_SIZE')


def launch_count(group: ProcessGroup) -> int | None:
    """torch's own count of a group's collectives, with those launched from C++."""
    if not _uncompiled and 'torch._dynamo' in sys.modules:  # it fails if it traces this call
        _uncompiled.append(never_compiled(_launch_count))
    return (_uncompiled[0] if _uncompiled else _launch_count)(group)


def _launch_count(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def work_type() -> object:
    """The class of what a collective returns."""
    return getattr(torch._C, '_distributed_c10d', dist).Work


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
def _operator_names(kind: type) -> dict[int, str]:
    return {int(value): name.lower() for name, value in getattr(kind, '__members__', {}).items()}


def root_of(settings: Sequence[object]) -> int | None:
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
