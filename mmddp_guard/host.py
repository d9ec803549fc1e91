"""``Host``, the base class of every framework adapter. An adapter sees it and ``Guard``, no more.

To add a framework, subclass ``Host``, make one as training starts, and call it from the framework's
hooks::

    host = MyHost(ddp_model, optimizer, work_dir, logger, options, MyCheckpointFormat())
    host.guard.steps = steps_done_before_resuming
    for batch in loader:
        host.begin_step('epoch 3, iteration 412', batch)
        host.set_updates(is_last_micro_batch)  # if the framework knows
        host.attempt(forward_backward_and_update, instead=lambda: result_of_a_dropped_step)
        host.end_step()
        log(host.guard.scalars())
    host.close()

Pass the model's losses through ``host.guard.parse_losses``. Call ``host.guard.check_weights()``
before a save that every rank takes part in. ``CheckpointFormat`` says what an emergency checkpoint
needs. ``hosts/detectron2.py`` is the shortest example.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from typing import Callable, Iterable, Mapping, Sequence, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mmddp_guard import backend, loss_values, samples
from mmddp_guard.checkpoint.format import CheckpointFormat as CheckpointFormat
from mmddp_guard.checkpoint.rank_state import RankState as RankState
from mmddp_guard.checkpoint.rank_state import RankStateKeeper as RankStateKeeper
from mmddp_guard.checkpoint.rank_state import decode_rank_state as decode_rank_state
from mmddp_guard.checkpoint.rank_state import earlier_label as earlier_label
from mmddp_guard.checkpoint.rank_state import restore_buffers as restore_buffers
from mmddp_guard.diagnosis.repairs import Repair
from mmddp_guard.errors import failsafe
from mmddp_guard.guard import Guard, Hosting
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import RUN_COMMAND, TOTAL, Phase
from mmddp_guard.step.connect import HostSettings
from mmddp_guard.step.listener import Listener, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.reporting import WAIT_TIME as WAIT_TIME
from mmddp_guard.step.sync.base import ReductionState as ReductionState
from mmddp_guard.watcher import Watcher as Watcher

_T = TypeVar('_T')
_OUT_OF_REACH = "the loop runs the model or backward past the runner's usual calls"


class Host:
    """One guarded model in a framework, whose separate calls begin and end each step.

    Attributes:
        timeout_setting: Where this framework's users set the process group's timeout.
        front_end: What takes the guard's options, for the advice in a verdict.
        works_after_backward: Hooks that may take long, such as an evaluation, run between backward
            and ``end_step``. That time then counts as between steps.
        patches: For the adapter's own patches of the framework, which ``close`` undoes.
    """

    timeout_setting = HostSettings().timeout_setting
    front_end = RUN_COMMAND
    works_after_backward = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        work_dir: str | None,
        logger: logging.Logger,
        options: Mapping[str, object],
        checkpoint_format: CheckpointFormat | None = None,
    ) -> None:
        """Make the guard. Every rank does so at the same point. The default format is a loop's."""
        hosting = self._hosting(checkpoint_format)
        self.guard = Guard(model, optimizer, work_dir, logger=logger, host=hosting, **options)
        self.patches, self._step = Patches(), contextlib.ExitStack()

    def _hosting(self, checkpoint_format: CheckpointFormat | None) -> Hosting:
        settings = HostSettings(
            self.timeout_setting, True, self.works_after_backward, self.front_end
        )
        return Hosting(settings, checkpoint_format)

    # What an adapter overrides.

    def samples_of(self, batch: object) -> tuple[Sequence[str], Sequence[bool | None]]:
        """Return each sample's file name, and whether it has ground truth. Never wait for a GPU."""
        images = samples.images_in(batch)
        return [name for name, _ in images], [truth for _, truth in images]

    # What an adapter calls.

    def follow(self, optimizers: Iterable[Optimizer], scalers: Iterable[object] = ()) -> None:
        """Add further optimizers, and loss scalers that may be none of torch's."""
        updates = self.guard._parts.context.updates
        for optimizer in optimizers:
            updates.follow(optimizer)
        for scaler in filter(None, scalers):
            is_torchs = isinstance(scaler, tuple(backend.scaler_types()))
            if not is_torchs and getattr(scaler, 'is_enabled', lambda: True)():
                updates.has_other_scaler = True

    def begin_step(
        self, detail: str = '', batch: object = None, last: bool = False, may_drop: bool = False
    ) -> None:
        """End any open step, and begin the next.

        Args:
            last: This is the last batch of the rank's epoch.
            may_drop: This is called from within ``attempt``, so the step can be dropped at once.
        """
        self.end_step()
        self._step.enter_context(self.guard.step(detail))
        self.guard._parts.controller.amend(obstacle_to_drop='' if may_drop else _OUT_OF_REACH)
        if batch is not None:
            self.guard._parts.listeners.emit(
                Listener.on_batch, self.guard._parts.controller.record, batch
            )
        if batch is not None or last:
            self._note_samples(batch, last)

    @failsafe("a verdict may lack the batch's images")
    def _note_samples(self, batch: object, last: bool) -> None:
        self.guard.note_images(*self.samples_of(batch), last=last)

    def set_updates(self, updates: bool) -> None:
        """Say whether the open step ends its accumulation window."""
        self.guard._parts.controller.amend(ends_window=updates)

    def attempt(self, part: Callable[[], _T], instead: Callable[[], _T]) -> _T:
        """Run a part of the open step. Only such a part can be left early by a drop."""
        controller = self.guard._parts.controller
        controller.amend(obstacle_to_drop='')
        try:
            return part()
        except BaseException:
            if not self._step.__exit__(*sys.exc_info()):
                raise
        finally:
            controller.amend(obstacle_to_drop=_OUT_OF_REACH)
        return instead()

    def take_loss(
        self, loss: object, parts: Mapping[str, object]
    ) -> tuple[Tensor, dict[str, float]]:
        """Do as ``parse_losses``, for the model's own total. The ``parts`` are only logged."""
        total = loss_values.total_of(loss_values.means_by_key({TOTAL: loss}, self.guard.rank))
        scalars = {
            key: loss_values.as_floating(part).reshape(())
            for key, part in parts.items()
            if isinstance(key, str) and isinstance(part, Tensor) and part.numel() == 1
        }
        return self.guard.take_total(total, scalars)

    def note_autocast(self) -> None:
        """Say that the model runs now, so that a replay can use the same autocast."""
        self.guard._parts.listeners.emit(Listener.on_losses, self.guard._parts.controller.record)

    def note_backward(
        self, roots: Sequence[Tensor], parts: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        """Take the root of a backward for the loss, where the guard has not been given that."""
        scalars = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        if scalars and scalars[0].is_floating_point() and self.guard.in_step:
            with torch.enable_grad():
                self.guard._parts.controller.note_loss(scalars[0], parts(), True)

    def decide(self) -> None:
        """Drop the step now, if at all. Call it inside ``attempt``, after backward."""
        self.guard._parts.controller.agree()

    def end_step(self) -> None:
        self._step.close()

    @property
    def can_drop(self) -> bool:
        return self.guard._parts.controller.on_bad_step == 'skip'

    @property
    def last_step_updated(self) -> bool:
        """Whether the step before the open one made an update."""
        return self.guard._parts.context.progress.update.step == self.guard.steps - 1

    @property
    def has_finite_buffers(self) -> bool:
        return not self.guard._parts.context.weights.nonfinite_buffers()

    def gather(self, subject: str, text: str, goal: str = 'to start training') -> dict[int, str]:
        """Return every rank's text. Every rank must call it.

        ``goal`` ends the sentence "waited for rank 1 ...".
        """
        context = self.guard._parts.context
        gathered = context.bugs.run(context.channel.all_gather, subject, text, goal)
        return gathered or {self.guard.rank: text}

    def begin_validation(self) -> None:
        """Say that a validation begins on all ranks."""
        self.guard._parts.listeners.emit(
            Listener.before_validation, self.guard._parts.controller.record
        )

    def close(self) -> None:
        with contextlib.closing(self.guard):
            self.patches.undo()
            self.end_step()


class InferringHost(Host):
    """A host that only infers the steps from torch's calls. A drop then skips just the update."""

    def _hosting(self, checkpoint_format: CheckpointFormat | None) -> Hosting:
        settings = HostSettings(
            self.timeout_setting, False, self.works_after_backward, self.front_end
        )
        return Hosting(settings, checkpoint_format, (_Forwarder(self),))

    # What an adapter overrides.

    def after_reduction(self) -> None:
        """Run inside ``backward()`` on all ranks, once the gradients are averaged."""

    def before_update(self) -> None:
        """Run before an optimizer steps, or its gradients are unscaled."""

    def after_drop(self) -> None:
        """Run when an update has been left out."""

    # What an adapter calls.

    @property
    def has_updated(self) -> bool:
        return bool(self.guard._parts.context.progress.update.total)

    @property
    def reduction(self) -> ReductionState:
        return self.guard._parts.controller.sync.state

    def note_repairs(self, repairs: Sequence[Repair]) -> None:
        self.guard._parts.context.reporter.note_repairs(repairs)

    def enter(self, phase: Phase) -> None:
        """Tell the monitor what the open step does now."""
        self.guard._parts.context.trace.enter(phase)

    def finish_backward(self) -> None:
        """Finish a reduction that still waits for a further backward."""
        self.guard._parts.controller.finish_deferred_reduction()

    def end_uncounted_step(self) -> None:
        """End the open step, which the other ranks may not have made."""
        controller = self.guard._parts.controller
        controller.amend(run=controller.record.run - 1)
        self.end_step()


class _Forwarder(Listener):
    def __init__(self, host: InferringHost) -> None:
        self._host = host

    def after_reduction(self, step: StepRecord) -> Results:
        self._host.after_reduction()
        return None

    def before_update(self, step: StepRecord) -> Results:
        self._host.before_update()
        return None

    def after_drop(self, step: StepRecord, causes: object, error: object) -> Results:
        self._host.after_drop()
        return None
