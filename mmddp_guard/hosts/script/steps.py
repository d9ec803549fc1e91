"""Gives each DDP model of a script a guard, and finds the steps of a loop that does not mark them.

A step begins at a forward through DDP that trains, and lasts until the next one that follows a
backward. Ranks may differ in forwards without a backward, and in micro-batches under ``no_sync``.
So only a step with a reduction or an update counts, and ranks wait for each other only at those.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import logging
import multiprocessing.util
import os
import sys
import weakref
from typing import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.guard import Guard
from mmddp_guard.hosts.base import Host
from mmddp_guard.patching import Original, Patches
from mmddp_guard.records.schema import TOTAL, Phase
from mmddp_guard.step.losses import PendingValues
from mmddp_guard.tracing import startup

_BACKWARDS_BEFORE_A_WARNING = 100
_UNGUARDED = (
    'mmddp_guard: this script trains without a DistributedDataParallel model, so it is NOT '
    'guarded. Start several ranks, or use mmddp_guard.Guard for another wrapper.'
)


class Steps:
    """What the models of a process share: the optimizers, and the step's number."""

    def __init__(self) -> None:
        self.models: list[ScriptHost] = []
        self.optimizers: list[weakref.ref[Optimizer]] = []  # replaced when it changes
        self.finished = 0
        self.in_backward = False

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers = [*(ref for ref in self.optimizers if ref()), weakref.ref(optimizer)]
        for model in self.models:  # now, as the first forward may run inside its step()
            model.follow_new_optimizers()

    def end(self, starting: ScriptHost | None = None) -> None:
        """End the steps that have had their backward."""
        done = [
            model
            for model in self.models
            if model.has_had_backward and (model is starting or not model.awaits_more_gradients)
        ]
        self.finished += bool(done)
        for model in done:
            model.finish_step()

    def close(self, which: Callable[[ScriptHost], bool]) -> None:
        for model in list(filter(which, self.models)):
            self.models.remove(model)
            model.close()

    def end_at_exit(self, has_raised: bool) -> None:
        """The guards close by themselves. After an error, the journal stays as it was."""
        if not has_raised and sys.exc_info()[0] is None:
            self.end()
            for model in self.models:
                model.check_at_exit()


class ScriptHost(Host):
    """Opens and ends one model's steps. It asks the controller what has happened so far.

    The guard gets a twin of the script's wrapper, so that the script can free its own.
    """

    marks_steps = False
    works_after_backward = True  # an evaluation may come before the next forward

    def __init__(
        self,
        ddp: DistributedDataParallel,
        steps: Steps,
        work_dir: str,
        logger: logging.Logger,
        options: Mapping[str, object],
    ) -> None:
        self._ddp, self._wrapper, self._steps = backend.twin_of_new(ddp), weakref.ref(ddp), steps
        super().__init__(self._ddp, None, work_dir, logger, options)
        self._known: list[weakref.ref[Optimizer]] = []
        self._earlier: list[weakref.ref[Optimizer]] = []  # a newer one may have replaced these
        self.has_had_backward = self._counts = self._has_updated = False
        TorchEvents.module_train.listen(self.patches, Order.HOST, self._on_mode_switch)
        TorchEvents.rebuild_buckets.listen(self.patches, Order.HOST, self._on_forward)
        TorchEvents.backward.subscribe(self.patches, Order.HOST, self._on_backward)
        self._controller.reduced.listen(self.patches, Order.HOST, self._on_reduction)
        self._controller.update_due.subscribe(self.patches, Order.HOST, self._on_update)
        self.follow_new_optimizers()

    @property
    def is_abandoned(self) -> bool:
        return self._wrapper() is None

    def wraps(self, module: nn.Module) -> bool:
        return module is self._wrapper()

    @property
    def awaits_more_gradients(self) -> bool:
        repair = self._controller.repair
        return repair is not None and repair.has_unreduced_gradients and not repair.is_deferred

    def _on_forward(self, call: TorchCall) -> None:
        steps, is_ours = self._steps, call.args[0] is self._ddp.reducer
        if is_ours and torch.is_grad_enabled() and self._ddp.training and not steps.in_backward:
            steps.end(starting=self)
            steps.close(lambda model: model.is_abandoned)
            self._ensure_step()

    def _ensure_step(self) -> None:
        if not self.guard.in_step:
            self._let_go_of_replaced_optimizers()
            self.guard.steps = self._steps.finished
            self.begin_step()
        elif not self.has_had_backward:
            self._controller.trace.enter(Phase.FORWARD)

    def _on_mode_switch(self, call: TorchCall) -> None:
        """A forward whose backward never comes must not make an evaluation part of its step."""
        module, trains = (*call.args, call.kwargs.get('mode', True))[:2]
        is_ours = module is self._ddp.module
        if is_ours and not trains and self.guard.in_step and not self._steps.in_backward:
            self._controller.trace.enter(Phase.BETWEEN)

    def finish_step(self) -> None:
        self._controller.finish_deferred_reduction()
        if self.guard.in_step and not self._counts:
            self._controller.progress.steps_run -= 1
        self.has_had_backward = self._counts = self._has_updated = False
        self.end_step()

    def _on_backward(self, proceed: Callable[[Backward], None], call: Backward) -> None:
        steps = self._steps
        is_outermost = not steps.in_backward
        if is_outermost:
            self._prepare_backward(call.roots)
        steps.in_backward = True
        try:
            proceed(call)
        finally:
            steps.in_backward = not is_outermost
        self.has_had_backward = self.guard.in_step

    def _prepare_backward(self, roots: Sequence[Tensor]) -> None:
        steps = self._steps
        if any(model._has_updated for model in steps.models):
            steps.end()
        scalars = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        total = PendingValues(scalars[0]) if scalars else None
        for model in steps.models:
            repair = model._controller.repair
            if repair is not None and repair.reducer.is_owed:  # also after a forward in eval mode
                model._ensure_step()
            if model.guard.in_step and total is not None:
                model._controller.finite.note_own({TOTAL: total})

    def _on_reduction(self, _: None) -> None:
        if self.guard.in_step:
            self._counts = True
            # Better at the update: some loops, such as SAM's, move the weights until then.
            if not self._controller.updates.optimizers:
                self._controller.check_weights_if_due()

    def _on_update(self, may_update: Callable[[None], bool], _: None) -> bool:
        controller = self._controller
        # Without any reduction so far, the loop bypasses the wrapper. Later, one rank may be
        # training the module alone.
        if not self.guard.in_step and not controller.reductions and controller.repair is not None:
            self._ensure_step()
            self.has_had_backward = True
        if not self.has_had_backward:
            return self.guard.in_step or may_update(None)
        allowed = may_update(None)
        self._has_updated = self._counts = True
        if controller.updates.is_whole:
            controller.check_weights_if_due()
        return allowed

    def follow_new_optimizers(self) -> None:
        known, self._known = self._known, self._steps.optimizers
        updates, own = self._controller.updates, set(map(id, self._ddp.parameters()))
        new = list(filter(None, (ref() for ref in self._known if ref not in known)))
        new = [optimizer for optimizer in new if not _parameters_of(optimizer).isdisjoint(own)]
        if new:
            self._earlier = list(map(weakref.ref, updates.optimizers))
        self.follow(new)

    def _let_go_of_replaced_optimizers(self) -> None:
        """Else we would keep their state in memory. Those that the script still holds, stay."""
        updates, earlier, self._earlier = self._controller.updates, self._earlier, []
        for reference in earlier:
            self._controller.optimizer_gate.unfollow(reference())
        if any(reference() for reference in earlier):
            gc.collect()
        for reference in earlier:
            self._controller.optimizer_gate.follow(reference())
        if earlier:  # a checkpoint lists them in the order of their creation
            order = [id(reference()) for reference in self._known]
            updates.optimizers.sort(key=lambda optimizer: order.index(id(optimizer)))

    def check_at_exit(self) -> None:
        if self._controller.progress.updates:
            with torch.no_grad():
                self._controller.weight_checker.require_finite()

    def close(self) -> None:
        self.patches.undo()
        with contextlib.closing(self.guard):
            if sys.exc_info()[0] is None:
                self.finish_step()


def _parameters_of(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in getattr(optimizer, 'param_groups', ()) for p in group['params']}


class Models:
    """Lasts as long as the process, and serves those forked from it."""

    def __init__(self, work_dir: str, options: Mapping[str, object]) -> None:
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
        TorchEvents.ddp_init.subscribe(patches, Order.HOST, self._on_wrap)
        TorchEvents.optimizer_init.subscribe(patches, Order.HOST, self._on_new_optimizer)
        TorchEvents.backward.listen(patches, Order.HOST, self._on_backward)
        TorchEvents.destroy_group.listen(patches, Order.HOST, self._on_destroy_group)
        patches.wrap(Guard, '__init__', self._make_guard)
        atexit.register(self._warn_unguarded)
        startup.begin()

    def _on_wrap(self, proceed: Proceed, call: TorchCall) -> None:
        proceed(call)
        self._has_seen_a_model = True
        self._own_this_process()
        self._steps.end()
        self._is_attaching = True
        try:
            host = ScriptHost(
                call.args[0], self._steps, self._work_dir, self._logger, self._options
            )
        finally:
            self._is_attaching = False
        self._steps.models.append(host)
        # Only now: the tracer ends with the last guard, and ranks free a model at different times.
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

    def _on_new_optimizer(self, proceed: Proceed, call: TorchCall) -> None:
        proceed(call)
        self._steps.note_optimizer(call.args[0])

    def _make_guard(
        self, original: Original, guard: Guard, *args: object, **kwargs: object
    ) -> None:
        """A guard that the script makes itself, or through a hook, takes over."""
        model = args[0] if args else kwargs.get('model')
        if not self._is_attaching and isinstance(model, torch.nn.Module):
            self._has_seen_a_model, parts = True, list(model.modules())
            self._steps.close(lambda own: any(own.wraps(part) for part in parts))
        original(guard, *args, **kwargs)

    def _on_destroy_group(self, call: TorchCall) -> None:
        if (*call.args, call.kwargs.get('group'))[0] in (None, dist.group.WORLD):
            self._close()

    def _close(self) -> None:
        if self._owner == os.getpid():
            self._steps.close(lambda _: True)

    def _at_exit(self) -> None:
        if self._owner == os.getpid():
            self._steps.end_at_exit(has_raised=hasattr(sys, 'last_value'))

    def _on_backward(self, _: Backward) -> None:
        if not self._has_seen_a_model:
            self._unguarded_backwards += 1
            if self._unguarded_backwards == _BACKWARDS_BEFORE_A_WARNING:
                self._warn_unguarded()

    def _warn_unguarded(self) -> None:
        if self._unguarded_backwards and not self._has_seen_a_model:
            self._has_seen_a_model = True
            self._logger.warning(_UNGUARDED)
