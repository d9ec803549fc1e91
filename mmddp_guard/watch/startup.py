"""Watches a job until its guard exists. A broken link hangs at the very first collective."""

from __future__ import annotations

import atexit
import json
import logging
import os
import sys
import time
from typing import Any, Callable, Sequence

from mmddp_guard import network, torch_compat
from mmddp_guard.diagnosis.records import START_LANE, Call, Job
from mmddp_guard.options import Options
from mmddp_guard.patching import Patches
from mmddp_guard.watch import meeting
from mmddp_guard.watch.watch import Watch

OPTIONS = Options()
_INVITATION_SECONDS = 5
_logger = logging.getLogger('mmddp_guard')
_patches = Patches()
_watches: list[Watch] = []


def begin() -> None:
    """Starts no process before there is a group, so a loader's worker that imports us has none."""
    if _patches.are_applied:
        return
    torch_compat.intercept_group_creation(_patches, _create_group)
    torch_compat.intercept_reducers(_patches, lambda _: end(), lambda run, _: run())
    torch_compat.intercept_backward(_patches, _backward)
    if torch_compat.default_group() is not None:
        rank, size = torch_compat.rank_and_size()
        _start(torch_compat.default_store(), rank, size)


def end() -> None:
    _patches.undo()
    _stop()


def _stop() -> None:
    while _watches:
        _watches.pop().close()


def _at_exit() -> None:
    error = getattr(sys, 'last_value', None)
    if _watches and isinstance(error, Exception):
        _watches.pop().exit_during_start_up(error)
    elif error is not None:  # Ctrl+C
        _stop()


def waiting_for_guards(ranks: Sequence[int], run: Callable[[], Any]) -> Any:
    """Record the wait in ``Guard()`` for the other ranks to make theirs."""
    if not _watches:
        return run()
    recorder = _watches[-1].recorder
    return recorder.blocking(recorder.track('Guard()', ranks), Call('Guard'), None, run)


def _backward(run: Any, roots: Any, gradients: Any, retain_graph: bool) -> None:
    end()  # training has started unguarded
    run(roots, gradients)


def _create_group(
    run: Callable[[], Any], store: Any, rank: int, size: int, is_default: bool
) -> Any:
    if not is_default:
        return run()
    _stop()
    watch = _start(store, rank, size)
    if watch is None:
        return run()
    track = watch.recorder.track(START_LANE, range(size))
    return watch.recorder.blocking(track, Call('init_process_group'), None, run)


def _start(store: Any, rank: int, size: int) -> Watch | None:
    if size < 2:
        return None
    try:
        per_node = int(os.environ.get('LOCAL_WORLD_SIZE') or size)
        nodes = {other: f'number {other // per_node}' for other in range(size)}
        job = Job(nodes, OPTIONS.warn_after, OPTIONS.stall_timeout, starting=True)
        watch = Watch(rank, job, _meet(store, rank, size))
    except (OSError, RuntimeError, ValueError) as error:
        _logger.warning('mmddp_guard: start-up is not watched on rank %d: %s', rank, error)
        return None
    _watches.append(watch)
    atexit.register(_at_exit)
    return watch


def _meet(store: Any, rank: int, size: int) -> meeting.Meeting:
    """The first to arrive leads, so that nobody waits for a rank that may never import us."""
    key = f'mmddp_guard/{os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")}/start'
    # A store can outlive its group, so each of a rank's arrivals has keys of its own.
    key += f'/{store.add(f"{key}/rank{rank}", 1)}'
    if store.add(f'{key}/arrivals', 1) == 1:
        one_node = os.environ.get('LOCAL_WORLD_SIZE') == str(size)
        address = None if one_node else network.job_address(torch_compat.store_host(store))
        own = meeting.invite(rank, address or network.LOOPBACK, size)
        store.set(f'{key}/invitation', json.dumps(own.invitation))
        store.add(f'{key}/invited', 1)
        return own
    deadline = time.monotonic() + _INVITATION_SECONDS
    while not store.add(f'{key}/invited', 0):
        if time.monotonic() > deadline:
            raise TimeoutError('the first rank to arrive did not start its watch')
        time.sleep(0.005)
    return meeting.attend(rank, meeting.Invitation(*json.loads(store.get(f'{key}/invitation'))))
