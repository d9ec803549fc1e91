"""Finds the steps of a loop that does not mark them.

A step begins at a forward through DDP that trains, and lasts until the next one that follows a
backward. Ranks may differ in forwards without a backward, and in micro-batches under ``no_sync``.
So only a step with a reduction or an update counts, and ranks wait for each other only at those.
"""

from __future__ import annotations

import contextlib
import gc
import json
import logging
import sys
import weakref
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward, Order, TorchCall, TorchEvents
from mmddp_guard.diagnosis.repairs import Kind, key_repairs
from mmddp_guard.hosts.base import Host
from mmddp_guard.hosts.script.losses import LossFinder
from mmddp_guard.records.schema import Phase
from mmddp_guard.recovery.checkpoint import CheckpointFormat


class CountsSteps:
    """For the checkpoint format of a framework that has numbers of its own."""

    def next_step(self) -> tuple[int, str] | None:
        """Its number and its detail. None outside the framework's loop."""
        raise NotImplementedError


class Steps:
    """What the models of a process share: the optimizers, and the step's number."""

    def __init__(self) -> None:
        self.models: list[ScriptHost] = []
        self.optimizers: list[weakref.ref[Optimizer]] = []  # replaced when it changes
        self.finished = 0
        self.in_backward = False
        self.losses = LossFinder()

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

    The guard gets a twin of the script's DDP wrapper, so that the script can free its own.
    """

    marks_steps = False
    works_after_backward = True  # an evaluation may come before the next forward

    def __init__(
        self,
        model: nn.Module,
        steps: Steps,
        work_dir: str,
        logger: logging.Logger,
        options: Mapping[str, object],
        checkpoints: CheckpointFormat | None,
    ) -> None:
        self._wrapper, self._steps, self._checkpoints = weakref.ref(model), steps, checkpoints
        self.is_sharded = not isinstance(model, DistributedDataParallel)
        self._model: Any = model if self.is_sharded else backend.twin_of_new(model)  # type: ignore[arg-type]
        super().__init__(self._model, None, work_dir, logger, options, checkpoints)
        self._keys: list[str] = []
        self._known: list[weakref.ref[Optimizer]] = []
        self._earlier: list[weakref.ref[Optimizer]] = []  # a newer one may have replaced these
        self.has_had_backward = self._counts = self._has_updated = False
        TorchEvents.module_train.listen(self.patches, Order.HOST, self._on_mode_switch)
        forward = TorchEvents.fsdp_forward if self.is_sharded else TorchEvents.rebuild_buckets
        forward.listen(self.patches, Order.HOST, self._on_forward)
        TorchEvents.backward.subscribe(self.patches, Order.HOST, self._on_backward)
        self._controller.reduced.listen(self.patches, Order.HOST, self._on_reduction)
        self._controller.update_due.subscribe(self.patches, Order.HOST, self._on_update)
        self.follow_new_optimizers()

    @property
    def is_abandoned(self) -> bool:
        return self._wrapper() is None

    @property
    def has_trained(self) -> bool:
        return bool(self._controller.progress.updates)

    def wraps(self, module: nn.Module) -> bool:
        return module is self._wrapper()

    @property
    def awaits_more_gradients(self) -> bool:
        repair = self._controller.repair
        return repair is not None and repair.has_unreduced_gradients and not repair.is_deferred

    def _on_forward(self, call: TorchCall) -> None:
        steps, model = self._steps, self._model
        if self.is_sharded:
            is_ours = backend.starting_fsdp_root(call.args[0]) is model
        else:
            is_ours = call.args[0] is model.reducer
        if is_ours and torch.is_grad_enabled() and model.training and not steps.in_backward:
            steps.end(starting=self)
            steps.close(lambda model: model.is_abandoned)
            self._ensure_step()

    def _ensure_step(self) -> None:
        if not self.guard.in_step:
            self._let_go_of_replaced_optimizers()
            own = (
                self._checkpoints.next_step()
                if isinstance(self._checkpoints, CountsSteps)
                else None
            )
            number, detail = own or (self._steps.finished + 1, '')
            self.guard.steps = number - 1
            self.begin_step(detail)
        elif not self.has_had_backward:
            self._controller.trace.enter(Phase.FORWARD)

    def _on_mode_switch(self, call: TorchCall) -> None:
        """A forward whose backward never comes must not make an evaluation part of its step."""
        module, trains = (*call.args, call.kwargs.get('mode', True))[:2]
        is_ours = module is (self._model if self.is_sharded else self._model.module)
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
        parts = steps.losses.find()
        for model in steps.models:
            repair = model._controller.repair
            if repair is not None and repair.reducer.is_owed:  # also after a forward in eval mode
                model._ensure_step()
            model._keys = list(parts)
            model.note_backward(roots, lambda: parts)

    def _name_missing_keys(self) -> None:
        gathered = self.gather('loss keys', json.dumps(self._keys), 'to finish backward')
        keys = {rank: json.loads(text) for rank, text in gathered.items()}
        repairs = key_repairs(keys) if all(keys.values()) else []
        self._controller.report.note_repairs([r for r in repairs if r.kind is Kind.MISSING_KEYS])

    def _on_reduction(self, _: None) -> None:
        repair = self._controller.repair
        if repair is not None and repair.reducer.ranks_differ:
            self._name_missing_keys()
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
        self._has_updated = self._counts = True
        allowed = (
            self.attempt(lambda: may_update(None), bool) if self.can_drop else may_update(None)
        )
        if controller.updates.is_whole:
            controller.check_weights_if_due()
        return allowed

    def follow_new_optimizers(self) -> None:
        known, self._known = self._known, self._steps.optimizers
        updates, own = self._controller.updates, set(map(id, self._model.parameters()))
        new = list(filter(None, (ref() for ref in self._known if ref not in known)))
        new = [optimizer for optimizer in new if not parameters_of(optimizer).isdisjoint(own)]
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
                self._controller.weight_checker.unaveraged.stop_if_apart()

    def close(self) -> None:
        self.patches.undo()
        with contextlib.closing(self.guard):
            if sys.exc_info()[0] is None:
                self.finish_step()


def parameters_of(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in getattr(optimizer, 'param_groups', ()) for p in group['params']}
