"""Traces a job until its guard exists. A broken link hangs at the very first collective."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from typing import Callable, Sequence, TypeVar

import torch.distributed as dist

from mmddp_guard import backend
from mmddp_guard.backend import attribution, heartbeat
from mmddp_guard.backend.events import NewGroup, Order, TorchEvents
from mmddp_guard.comm import connection
from mmddp_guard.comm.rendezvous import Store, link_at_start_up
from mmddp_guard.options import Options
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import START_LANE, Call, Job
from mmddp_guard.tracing import workers
from mmddp_guard.tracing.tracer import RankTracer

OPTIONS = Options()
_work_dir: str | None = None
_T = TypeVar('_T')
_logger = logging.getLogger('mmddp_guard')
_patches = Patches()
_tracers: list[RankTracer] = []


def configure(work_dir: str, options: Options) -> None:
    """Use the flags of ``mmddp-guard run`` for a start-up that has yet to begin."""
    global OPTIONS, _work_dir
    OPTIONS, _work_dir = options, work_dir


def begin() -> None:
    """Begin tracing the job's start-up.

    No process starts before there is a group, so a loader's worker that imports us has none.
    """
    if _patches.are_applied:
        return
    TorchEvents.new_group.subscribe(_patches, Order.TRACER, _on_new_group)
    attribution.install(_patches)
    workers.install(_patches)  # a runner may start its loader before its guard
    # Either means that training has started unguarded.
    TorchEvents.prepare_for_backward.listen(_patches, Order.TRACER, lambda _: end())
    TorchEvents.backward.listen(_patches, Order.TRACER, lambda _: end())
    if backend.default_group() is not None:
        _start(backend.default_store(), dist.get_rank(), dist.get_world_size())


def end() -> None:
    _patches.undo()
    _stop()


def _stop() -> None:
    while _tracers:
        _tracers.pop().close()


def _at_exit() -> None:
    error = getattr(sys, 'last_value', None)
    if _tracers and isinstance(error, Exception):
        _tracers.pop().exit_during_start_up(error)
    elif error is not None:  # Ctrl+C
        _stop()


def waiting_for_guards(ranks: Sequence[int], run: Callable[[], _T]) -> _T:
    """Record the wait in ``Guard()`` for the other ranks to make theirs."""
    if not _tracers:
        return run()
    recorder = _tracers[-1].recorder
    return recorder.blocking(recorder.lane('Guard()', ranks), Call('Guard'), None, run)


def _on_new_group(proceed: Callable[[NewGroup], _T], call: NewGroup) -> _T:
    if not call.is_default:
        return proceed(call)
    _stop()
    tracer = _start(call.store, call.rank, call.size)
    if tracer is None:
        return proceed(call)
    lane = tracer.recorder.lane(START_LANE, range(call.size))
    return tracer.recorder.blocking(lane, Call('init_process_group'), None, lambda: proceed(call))


def _start(store: Store, rank: int, size: int) -> RankTracer | None:
    if size < 2 or not connection.is_supported():
        return None
    try:
        per_node = int(os.environ.get('LOCAL_WORLD_SIZE') or size)
        nodes = {other: f'number {other // per_node}' for other in range(size)}
        job = Job(nodes, OPTIONS.warn_after, OPTIONS.stall_timeout, starting=True)
        link = link_at_start_up(store, backend.store_host(store), rank, size)
        tracer = RankTracer(rank, job, link, _work_dir)
    except (OSError, RuntimeError, ValueError) as error:
        # Within one node no firewall refuses a call, so the first rank's start-up is already over.
        is_over = isinstance(error, ConnectionError) and per_node == size
        if not is_over:
            _logger.warning('mmddp_guard: start-up is not watched on rank %d: %s', rank, error)
        return None
    _tracers.append(tracer)
    atexit.register(_at_exit)
    return tracer


heartbeat.extend_from_now_on()  # also for ranks that a script starts by itself
