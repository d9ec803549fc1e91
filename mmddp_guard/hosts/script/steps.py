"""Finds the steps of a loop that does not mark them.

A step begins at a forward through DDP that trains, and lasts until the next one that follows a
backward. Ranks may differ in forwards without a backward, and in micro-batches under ``no_sync``.
So only a step with a reduction or an update counts, and ranks wait for each other only at those.
"""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any, Callable, Sequence, cast

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.records import TOTAL, Phase
from mmddp_guard.guard import Guard
from mmddp_guard.hosts.open_step import OpenStep
from mmddp_guard.patching import Patches
from mmddp_guard.step.host_copy import PendingFloat


class Steps:
    """What the models of a process share: the optimizers, and the step's number."""

    def __init__(self) -> None:
        self.models: list[ModelSteps] = []
        self.optimizers: list[weakref.ref[Any]] = []  # replaced when it changes
        self.finished = 0
        self.in_backward = False

    def note_optimizer(self, optimizer: Any) -> None:
        self.optimizers = [*(ref for ref in self.optimizers if ref()), weakref.ref(optimizer)]
        for model in self.models:  # now, as the first forward may run inside its step()
            model.follow_new_optimizers()

    def end(self, starting: ModelSteps | None = None) -> None:
        """End the steps that have had their backward."""
        done = [
            model
            for model in self.models
            if model.has_had_backward and (model is starting or not model.awaits_more_gradients)
        ]
        self.finished += bool(done)
        for model in done:
            model.end_step()

    def close(self, which: Callable[[ModelSteps], bool]) -> None:
        for model in list(filter(which, self.models)):
            self.models.remove(model)
            model.close()

    def end_at_exit(self, has_raised: bool) -> None:
        """The guards close by themselves. After an error, the journal stays as it was."""
        if not has_raised and sys.exc_info()[0] is None:
            self.end()
            for model in self.models:
                model.check_at_exit()


class ModelSteps:
    """Opens and ends one guard's steps.

    Args:
        wrapper: The script's own. The guard has a twin of it, so that the script can free it.
    """

    def __init__(self, guard: Guard, wrapper: Callable[[], Any], steps: Steps) -> None:
        self.has_had_backward = False
        self._guard, self._wrapper, self._steps = guard, wrapper, steps
        self._ddp = cast(DistributedDataParallel, guard.model)
        self._step, self._patches = OpenStep(guard), Patches()
        self._known: list[weakref.ref[Any]] = []
        self._earlier: list[weakref.ref[Any]] = []  # a newer optimizer may have replaced these
        self._counts = self._has_updated = False
        protection = guard.protection
        protection.bad_steps.sees_updates = lambda: True
        if guard.gradients is not None:
            guard.gradients.after_reduction.append(self._note_reduction)
        protection.checkups.follows_steps = False
        self._may_update, protection.updates.may_update = (
            protection.updates.may_update,
            self._update,
        )
        if guard.oversight.watch is not None:  # an evaluation may come before the next forward
            guard.oversight.watch.backwards.after = Phase.BETWEEN
            guard.oversight.watch.rule_out_skipping()
        torch_compat.intercept_forwards(self._patches, self._ddp, self._forward)
        torch_compat.intercept_backward(self._patches, self._backward)
        self._patches.wrap(torch.nn.Module, 'train', self._switch_mode)
        self.follow_new_optimizers()

    @property
    def is_abandoned(self) -> bool:
        return self._wrapper() is None

    def wraps(self, module: Any) -> bool:
        return module is self._wrapper()

    @property
    def _reductions(self) -> int:
        reduction = self._guard.reduction
        return 0 if reduction is None else reduction.count

    @property
    def awaits_more_gradients(self) -> bool:
        gradients = self._guard.gradients
        if gradients is None or gradients.is_deferred:
            return False
        return gradients.reduction.owed and bool(gradients.reduction.parameters.ready)

    def _forward(self) -> None:
        steps = self._steps
        if self._ddp.training and not steps.in_backward:
            steps.end(starting=self)
            steps.close(lambda model: model.is_abandoned)
            self._begin_step()

    def _begin_step(self) -> None:
        if not self._guard.in_step:
            self._let_go_of_replaced_optimizers()
            self._guard.steps = self._steps.finished
            self._step.begin()
        elif not self.has_had_backward:
            self._enter(Phase.FORWARD)

    def _switch_mode(self, original: Any, module: Any, mode: bool = True) -> Any:
        """A forward whose backward never comes must not make an evaluation part of its step."""
        is_ours = module is self._ddp.module
        if is_ours and not mode and self._guard.in_step and not self._steps.in_backward:
            self._enter(Phase.BETWEEN)
        return original(module, mode)

    def _enter(self, phase: Phase) -> None:
        watch = self._guard.oversight.watch
        if watch is not None and watch.recorder.on_trainer():
            watch.recorder.journal.enter(phase)

    def end_step(self) -> None:
        self._guard.finish_backward()
        if self._guard.in_step and not self._counts:
            self._guard.steps_run -= 1
        self.has_had_backward = self._counts = self._has_updated = False
        self._step.end()

    def _backward(self, run: Any, roots: Sequence[Any], gradients: Any, _: bool) -> None:
        steps, guard = self._steps, self._guard
        is_outermost = not steps.in_backward
        if is_outermost:
            self._prepare_backward(roots)
        steps.in_backward = True
        try:
            run(roots, gradients)
        finally:
            steps.in_backward = not is_outermost
        self.has_had_backward = guard.in_step

    def _note_reduction(self) -> None:
        protection = self._guard.protection
        if self._guard.in_step:
            self._counts = True
            # Better at the update: some loops, such as SAM's, move the weights until then.
            if not protection.updates.optimizers:
                protection.checkups.compare_if_due()

    def _prepare_backward(self, roots: Sequence[Any]) -> None:
        steps = self._steps
        if any(model._has_updated for model in steps.models):
            steps.end()
        scalars = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        total = PendingFloat(scalars[0]) if scalars else None
        for model in steps.models:
            reduction = model._guard.reduction
            if reduction is not None and reduction.owed:  # also after a forward in eval mode
                model._begin_step()
            if model._guard.in_step and total is not None:
                model._guard.protection.numerics.note_own({TOTAL: total})

    def _update(self) -> bool:
        guard = self._guard
        # Without any reduction so far, the loop bypasses the wrapper. Later, one rank may be
        # training the module alone.
        if not guard.in_step and not self._reductions and guard.reduction is not None:
            self._begin_step()
            self.has_had_backward = True
        if not self.has_had_backward:
            return guard.in_step or self._may_update()
        allowed = self._may_update()
        self._has_updated = self._counts = True
        if guard.protection.updates.is_whole:
            guard.protection.checkups.compare_if_due()
        return allowed

    def follow_new_optimizers(self) -> None:
        known, self._known = self._known, self._steps.optimizers
        updates, own = self._guard.protection.updates, set(map(id, self._ddp.parameters()))
        new = [ref() for ref in self._known if ref not in known]
        new = [optimizer for optimizer in new if not _parameters_of(optimizer).isdisjoint(own)]
        if new:
            self._earlier = list(map(weakref.ref, updates.optimizers))
        for optimizer in new:
            updates.follow(optimizer)

    def _let_go_of_replaced_optimizers(self) -> None:
        """Else we would keep their state in memory. Those that the script still holds, stay."""
        updates, earlier, self._earlier = self._guard.protection.updates, self._earlier, []
        for reference in earlier:
            updates.unfollow(reference())
        if any(reference() for reference in earlier):
            gc.collect()
        for reference in earlier:
            updates.follow(reference())
        if earlier:  # a checkpoint lists them in the order of their creation
            order = [id(reference()) for reference in self._known]
            updates.optimizers.sort(key=lambda optimizer: order.index(id(optimizer)))

    def check_at_exit(self) -> None:
        if self._guard.protection.progress.updates:
            with torch.no_grad():
                self._guard.protection.checkups.require_finite()

    def close(self) -> None:
        self._patches.undo()
        try:
            if sys.exc_info()[0] is None:
                self.end_step()
        finally:
            self._guard.close()


def _parameters_of(optimizer: Any) -> set[int]:
    return {id(p) for group in getattr(optimizer, 'param_groups', ()) for p in group['params']}
