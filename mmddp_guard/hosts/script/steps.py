"""Finds the steps of a loop that does not mark them.

A step begins at a forward through DDP that trains, and lasts until the next one that follows a
backward. Ranks may differ in forwards without a backward, and in micro-batches under ``no_sync``.
One rank may also update alone. So only a step with a reduction counts, and only there does a rank
wait for the others without a limit.
"""

from __future__ import annotations

import contextlib
import gc
import json
import logging
import os
import re
import sys
import threading
import traceback
import weakref
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.diagnosis.repairs import Kind, key_repairs
from mmddp_guard.errors import GuardError
from mmddp_guard.host import CheckpointFormat, InferringHost
from mmddp_guard.hosts.script.losses import LossFinder
from mmddp_guard.records import jobs
from mmddp_guard.records.schema import Phase
from mmddp_guard.tracing.tracer import RankTracer

# The others, such as the one behind `python -m mmddp_guard.run`, only call the script.
_STEP_MODULES = re.compile(r'mmddp_guard\.(assembly|backend|guard|host$|step|tracing)')


class CountsSteps:
    """A checkpoint format whose framework has step numbers of its own."""

    def next_step(self) -> tuple[int, str] | None:
        """Return the next step's number and detail, or None outside the framework's loop."""
        raise NotImplementedError

    def after_drop(self) -> None:
        """Take the latest step's losses out of what the framework logs."""


class Steps:
    """What the models of a process share: the optimizers, and the step's number."""

    def __init__(self) -> None:
        self.models: list[ScriptHost] = []
        self.optimizers: list[weakref.ref[Optimizer]] = []  # replaced when it changes
        self.owner: int | None = None  # the process whose models they are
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
            if model.has_had_backward
            and (model is starting or not model.reduction.awaits_more_gradients)
        ]
        if done:
            self.finished += 1
        for model in done:
            model.finish_step()

    def close(self, which: Callable[[ScriptHost], bool]) -> None:
        for model in list(filter(which, self.models)):
            self.models.remove(model)
            model.close()

    def close_abandoned(self) -> None:
        """Close the guards of the models that the script has let go of, and free their memory."""
        if not any(model.is_abandoned for model in self.models):
            return
        tracer = RankTracer.in_use()
        if tracer is not None:  # ranks free a model at different times, but start a tracer together
            tracer.is_kept = True
        self.close(lambda model: model.is_abandoned)
        if tracer is not None and self.models:
            tracer.is_kept = False
        gc.collect()

    def on_model_freed(self, _: object) -> None:
        """Close its guard now, unless the collector has interrupted other work of ours."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe().f_back))
        modules = (str(frame.f_globals.get('__name__')) for frame in frames)
        is_inside_guard = any(_STEP_MODULES.match(module) for module in modules)
        is_main = threading.current_thread() is threading.main_thread()
        is_ours = self.owner == os.getpid() and not sys.is_finalizing()
        if is_ours and is_main and not is_inside_guard and sys.exc_info()[0] is None:
            with contextlib.suppress(GuardError):  # its verdict is out, and ends the process
                self.close_abandoned()

    def end_at_exit(self, has_raised: bool) -> None:
        """End the open steps, unless an error ends the script. The guards close by themselves."""
        if not has_raised and sys.exc_info()[0] is None:
            self.end()
        RankTracer.end_if_unused(at_exit=True)


class ScriptHost(InferringHost):
    """Opens and ends one model's steps.

    The guard gets a twin of the script's DDP wrapper, so that the script can free its own.
    """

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
        self._wrapper = weakref.ref(model, steps.on_model_freed)
        self._steps, self._checkpoints = steps, checkpoints
        self.is_sharded = not isinstance(model, DistributedDataParallel)
        self._model: Any = model if self.is_sharded else backend.twin_of_new(model)  # type: ignore[arg-type]
        super().__init__(self._model, None, work_dir, logger, options, checkpoints)
        self._keys: list[str] = []
        self._known: list[weakref.ref[Optimizer]] = []
        self.has_had_backward = self._counts = self._has_updated = False
        TorchEvents.module_train.listen(self.patches, Order.HOST, self._on_mode_switch)
        forward = TorchEvents.fsdp_forward if self.is_sharded else TorchEvents.rebuild_buckets
        forward.listen(self.patches, Order.HOST, self._on_forward)
        TorchEvents.backward.subscribe(self.patches, Order.HOST, self._on_backward)
        TorchEvents.join_exit.subscribe(self.patches, Order.HOST, self._on_join_exit)
        self.follow_new_optimizers()

    @property
    def is_abandoned(self) -> bool:
        return self._wrapper() is None

    def wraps(self, module: nn.Module) -> bool:
        return module is self._wrapper()

    def _on_forward(self, call: TorchCall) -> None:
        steps, model = self._steps, self._model
        if self.is_sharded:
            is_ours = backend.starting_fsdp_root(call.args[0]) is model
        else:
            is_ours = call.args[0] is model.reducer
        if is_ours and torch.is_grad_enabled() and model.training and not steps.in_backward:
            steps.end(starting=self)
            steps.close_abandoned()
            self._ensure_step()

    def _ensure_step(self) -> None:
        if not self.guard.in_step:
            resumed = jobs.this_process.take_resumed_step()
            if resumed is not None:
                self._steps.finished = resumed
            checkpoints = self._checkpoints
            counted = checkpoints.next_step() if isinstance(checkpoints, CountsSteps) else None
            number, detail = counted or (self._steps.finished + 1, '')
            self.guard.steps = number - 1
            self.begin_step(detail)
        elif not self.has_had_backward:
            self.enter(Phase.FORWARD)

    def _on_join_exit(self, proceed: Proceed, call: TorchCall) -> object:
        """End the step that ``join()`` opens on a rank as it stands in for that rank's forwards."""
        result = proceed(call)
        if not self.has_had_backward:
            self.finish_step()
        return result

    def _on_mode_switch(self, call: TorchCall) -> None:
        """Keep an evaluation out of the step of a forward whose backward never comes."""
        module, trains = (*call.args, call.kwargs.get('mode', True))[:2]
        is_ours = module is (self._model if self.is_sharded else self._model.module)
        if is_ours and not trains and self.guard.in_step and not self._steps.in_backward:
            self.enter(Phase.BETWEEN)

    def finish_step(self) -> None:
        self.finish_backward()
        counts = self._counts
        self.has_had_backward = self._counts = self._has_updated = False
        if counts:
            self.end_step()
        elif self.guard.in_step:
            self.end_uncounted_step()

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
            if model.reduction.awaits_backward:  # also after a forward in eval mode
                model._ensure_step()
            model._keys = list(parts)
            model.note_backward(roots, lambda: parts)

    def _name_missing_keys(self) -> None:
        gathered = self.gather('loss keys', json.dumps(self._keys), 'to finish backward')
        keys = {rank: json.loads(text) for rank, text in gathered.items()}
        repairs = key_repairs(keys) if all(keys.values()) else []
        self.note_repairs([r for r in repairs if r.kind is Kind.MISSING_KEYS])

    def after_reduction(self) -> None:
        if self.reduction.ranks_differ:
            self._name_missing_keys()
        if self.guard.in_step:
            self._counts = True

    def before_update(self) -> None:
        # Without any reduction so far, the loop bypasses the wrapper. Later, one rank may be
        # training the module alone.
        if not self.guard.in_step and self.reduction.is_bypassed:
            self._ensure_step()
            self.has_had_backward = True
        if self.has_had_backward:
            self._has_updated = True

    def after_drop(self) -> None:
        if isinstance(self._checkpoints, CountsSteps):
            self._checkpoints.after_drop()

    def follow_new_optimizers(self) -> None:
        known, self._known = self._known, self._steps.optimizers
        parameters = set(map(id, self._model.parameters()))
        new = filter(None, (reference() for reference in self._known if reference not in known))
        self.follow(each for each in new if not parameters_of(each).isdisjoint(parameters))

    def close(self) -> None:
        self.patches.undo()
        with contextlib.closing(self.guard):
            if sys.exc_info()[0] is None:
                self.finish_step()


def parameters_of(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in getattr(optimizer, 'param_groups', ()) for p in group['params']}
