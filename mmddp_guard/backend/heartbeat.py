"""Keeps torch's heartbeat monitor from ending a rank that only waits for a working one.

From torch 2.2, that thread aborts a rank whose NCCL watchdog has been blocked for 8 to 16 minutes.
The watchdog is blocked whenever the rank waits for a collective in a call such as ``.cpu()``.
"""

from __future__ import annotations

import os
import weakref
from typing import Any, Callable

import torch.distributed as dist
from torch.distributed import ProcessGroup

from mmddp_guard.backend.accelerator import TORCH_VERSION, backends_of, has_watchdog
from mmddp_guard.backend.events import NewGroup, Order, TorchEvents
from mmddp_guard.patching import Patches

VARIABLE = 'TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC'
EXTENDED_SECONDS = 7 * 24 * 3600
_extended: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
_patches = Patches()


def _is_default() -> bool:
    is_on = os.environ.get('TORCH_NCCL_ENABLE_MONITORING', '1').lower() not in ('0', 'n')
    return TORCH_VERSION >= (2, 2) and is_on and VARIABLE not in os.environ


def extend_from_now_on() -> None:
    """Give every group that is made from now on a long heartbeat timeout."""
    if not _patches.are_applied and dist.is_available() and TORCH_VERSION >= (2, 2):
        TorchEvents.new_group.subscribe(_patches, Order.TRACER, _extend)


def _extend(proceed: Callable[[NewGroup], Any], call: NewGroup) -> object:
    """Make a group with a long heartbeat timeout. torch reads that only as it makes the group."""
    if not _is_default():
        return proceed(call)
    os.environ[VARIABLE] = str(EXTENDED_SECONDS)
    try:
        result = proceed(call)
    finally:
        del os.environ[VARIABLE]
    if isinstance(result[0], ProcessGroup):  # this rank may be no member
        _extended.add(result[0])
    return result


def may_end_a_wait(group: ProcessGroup | None) -> bool:
    """Return whether the group has torch's default heartbeat timeout."""
    if group is None or group in _extended or not _is_default():
        return False
    return any(map(has_watchdog, backends_of(group)))
