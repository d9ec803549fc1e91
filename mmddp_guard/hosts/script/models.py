"""Gives each DDP model of a script its guard, and takes it away when the model goes."""

from __future__ import annotations

import atexit
import logging
import multiprocessing.util
import os
import sys
import weakref
from typing import Any, Mapping

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.guard import Guard
from mmddp_guard.hosts.script.steps import ModelSteps, Steps
from mmddp_guard.patching import Patches
from mmddp_guard.watch import startup

_BACKWARDS_BEFORE_A_WARNING = 100
_UNGUARDED = (
    'mmddp_guard: this script trains without a DistributedDataParallel model, so it is NOT '
    'guarded. Start several ranks, or use mmddp_guard.Guard for another wrapper.'
)


class Models:
    """Lasts as long as the process, and serves those forked from it."""

    def __init__(self, work_dir: str, options: Mapping[str, Any]) -> None:
        self._work_dir, self._options = work_dir, options
        self._steps = Steps()
        self._owner: int | None = None
        self._unguarded_backwards = 0
        self._is_attaching = self._has_seen_a_model = False
        # The script's own logging is unknown, and it may have replaced print().
        self._logger = logging.Logger('mmddp_guard', logging.INFO)
        self._logger.addHandler(logging.StreamHandler())

    def install(self) -> None:
        patches = Patches()
        patches.wrap(DistributedDataParallel, '__init__', self._wrap)
        patches.wrap(torch.optim.Optimizer, '__init__', self._make_optimizer)
        patches.wrap(Guard, '__init__', self._make_guard)
        for module in (dist, dist.distributed_c10d):
            patches.wrap(module, 'destroy_process_group', self._destroy_group)
        torch_compat.intercept_backward(patches, self._backward)
        atexit.register(self._warn_unguarded)
        startup.begin()

    def _wrap(self, original: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        self._has_seen_a_model = True
        self._own_this_process()
        self._steps.end()
        twin = torch_compat.twin_of_new(ddp)
        self._is_attaching = True
        try:
            guard = Guard(twin, None, self._work_dir, logger=self._logger, **self._options)
        finally:
            self._is_attaching = False
        self._steps.models.append(ModelSteps(guard, weakref.ref(ddp), self._steps))
        # Only now: the watch ends with the last guard, and ranks free a model at different times.
        self._steps.close(lambda model: model.is_abandoned)
        # Exit handlers run newest first, and the open step must end before its guard does.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _own_this_process(self) -> None:
        if self._owner != os.getpid():
            self._owner, self._steps.models = os.getpid(), []
            if multiprocessing.current_process().name != 'MainProcess':
                # A forked rank runs no exit handler.
                multiprocessing.util.Finalize(None, self._close, exitpriority=100)

    def _make_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._steps.note_optimizer(optimizer)

    def _make_guard(self, original: Any, guard: Guard, *args: Any, **kwargs: Any) -> None:
        """A guard that the script makes itself, or through a hook, takes over."""
        model = args[0] if args else kwargs.get('model')
        if not self._is_attaching and isinstance(model, torch.nn.Module):
            self._has_seen_a_model, parts = True, list(model.modules())
            self._steps.close(lambda own: any(own.wraps(part) for part in parts))
        original(guard, *args, **kwargs)

    def _destroy_group(self, original: Any, group: Any = None) -> None:
        if group in (None, dist.group.WORLD):
            self._close()
        original(*[group] * (group is not None))

    def _close(self) -> None:
        if self._owner == os.getpid():
            self._steps.close(lambda _: True)

    def _at_exit(self) -> None:
        if self._owner == os.getpid():
            self._steps.end_at_exit(has_raised=hasattr(sys, 'last_value'))

    def _backward(self, run: Any, roots: Any, gradients: Any, retain_graph: bool) -> None:
        if not self._has_seen_a_model:
            self._unguarded_backwards += 1
            if self._unguarded_backwards == _BACKWARDS_BEFORE_A_WARNING:
                self._warn_unguarded()
        run(roots, gradients)

    def _warn_unguarded(self) -> None:
        if self._unguarded_backwards and not self._has_seen_a_model:
            self._has_seen_a_model = True
            self._logger.warning(_UNGUARDED)
