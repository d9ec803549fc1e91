"""Chooses the ``GradientSync`` for a model, once."""

from __future__ import annotations

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend import RepairOff
from mmddp_guard.backend.events import TorchEvents
from mmddp_guard.comm import connection
from mmddp_guard.step.sync.base import GradientSync, SyncContext
from mmddp_guard.step.sync.ddp import DdpSync
from mmddp_guard.step.sync.fsdp import FsdpSync
from mmddp_guard.step.sync.reducer import ReducerDriver
from mmddp_guard.step.sync.separate import SeparateReducers
from mmddp_guard.step.sync.static_graph import StaticGraphSync


def why_repair_is_off(wrapper: nn.Module, world_size: int) -> RepairOff | None:
    """Return what keeps gradient repair from working, if anything does and it is needed."""
    if not isinstance(wrapper, DistributedDataParallel) and world_size == 1:
        return None
    if not connection.is_supported():
        return RepairOff.WINDOWS
    seams = [TorchEvents.rebuild_buckets, TorchEvents.prepare_for_backward]
    if backend.fsdp_units(wrapper):
        seams = [TorchEvents.fsdp_forward, TorchEvents.fsdp_unshard, TorchEvents.fsdp_reduce]
    if any(seam.missing_names() for seam in seams):
        return RepairOff.UNKNOWN_TORCH
    return backend.obstacle_to_repair(wrapper)


def choose_sync(context: SyncContext, repair_off: RepairOff | None, may_drop: bool) -> GradientSync:
    ddp = context.weights.ddp
    if ddp is not None and repair_off is None:
        driver = ReducerDriver if backend.ddp_parts(ddp)[0] is ddp else SeparateReducers
        return DdpSync(context, ddp, driver, may_drop)
    if ddp is not None and repair_off is RepairOff.STATIC_GRAPH:
        return StaticGraphSync(context, ddp)
    if context.weights.has_units and repair_off is None:
        return FsdpSync(context)
    return GradientSync(context, repair_off)
