"""The base class of every framework adapter.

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
before a save that every rank takes part in. ``recovery.checkpoint.CheckpointFormat`` says what an
emergency checkpoint needs. ``detectron2.py`` is the shortest example.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from typing import Callable, Iterable, Mapping, Sequence, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from mmddp_guard import samples
from mmddp_guard.errors import failsafe
from mmddp_guard.guard import Guard
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import TOTAL
from mmddp_guard.recovery.checkpoint import CheckpointFormat
from mmddp_guard.step import loss_values
from mmddp_guard.step.connect import HostSettings
from mmddp_guard.step.losses import PendingValues

_T = TypeVar('_T')
_OUT_OF_REACH = "the loop runs the model or backward past the runner's usual calls"


class Host:
    """One guarded model in a framework, whose separate calls begin and end each step.

    Attributes:
        timeout_setting: Where this framework's users set the process group's timeout.
        works_after_backward: Hooks that may take long, such as an evaluation, run between backward
            and ``end_step``. That time then counts as between steps.
        marks_steps: False if steps are only inferred from torch's calls. Only an update can then
            be dropped, and the adapter says when to compare the weights.
        patches: For the adapter's own patches of the framework, which ``close`` undoes.
    """

    timeout_setting = HostSettings().timeout_setting
    works_after_backward = False
    marks_steps = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        work_dir: str | None,
        logger: logging.Logger,
        options: Mapping[str, object],
        checkpoint_format: CheckpointFormat | None = None,
    ) -> None:
        """Every rank makes one, at the same point. The default format is a plain loop's."""
        settings = HostSettings(
            self.timeout_setting, self.marks_steps, self.works_after_backward, checkpoint_format
        )
        self.guard = Guard(model, optimizer, work_dir, logger=logger, host=settings, **options)
        self.patches, self._step = Patches(), contextlib.ExitStack()
        self._controller = self.guard.controller

    # What an adapter overrides.

    def samples_of(self, batch: object) -> tuple[Sequence[str], Sequence[bool | None]]:
        """Each sample's file name, and whether it has ground truth. Must not wait for a GPU."""
        images = samples.images_in(batch)
        return [name for name, _ in images], [truth for _, truth in images]

    # What an adapter calls.

    def follow(self, optimizers: Iterable[Optimizer], scalers: Iterable[object] = ()) -> None:
        """Add further optimizers, and loss scalers that may be none of torch's."""
        for optimizer in optimizers:
            self._controller.optimizer_gate.follow(optimizer)
        for scaler in filter(None, scalers):
            self._controller.finite.has_scaler |= getattr(scaler, 'is_enabled', lambda: True)()

    def begin_step(
        self, detail: str = '', batch: object = None, last: bool = False, may_drop: bool = False
    ) -> None:
        """Ends any open step.

        Args:
            last: This is the last batch of the rank's epoch.
            may_drop: This is called from within ``attempt``, so the step can be dropped at once.
        """
        self.end_step()
        self._step.enter_context(self.guard.step(detail))
        self._controller.skipper.obstacle = '' if may_drop else _OUT_OF_REACH
        if batch is not None:
            self._controller.capturer.keep(batch)
        if batch is not None or last:
            self._note_samples(batch, last)

    @failsafe("a verdict may lack the batch's images")
    def _note_samples(self, batch: object, last: bool) -> None:
        self.guard.note_images(*self.samples_of(batch), last=last)

    def set_updates(self, updates: bool) -> None:
        """Say whether the open step ends its accumulation window."""
        self._controller.skipper.ends_window = updates

    def attempt(self, part: Callable[[], _T], instead: Callable[[], _T]) -> _T:
        """Run a part of the open step. Only inside such a part can the step be dropped."""
        self._controller.skipper.obstacle = ''
        try:
            return part()
        except BaseException:
            if not self._step.__exit__(*sys.exc_info()):
                raise
        finally:
            self._controller.skipper.obstacle = _OUT_OF_REACH
        return instead()

    def take_loss(
        self, loss: object, parts: Mapping[str, object]
    ) -> tuple[Tensor, dict[str, float]]:
        """As ``parse_losses``, for a total that the model has made. ``parts`` are only logged."""
        total = loss_values.total_of(loss_values.means_by_key({TOTAL: loss}, self.guard.rank))
        scalars = {
            key: loss_values.as_floating(part).reshape(())
            for key, part in parts.items()
            if isinstance(key, str) and isinstance(part, Tensor) and part.numel() == 1
        }
        return self.guard.take_total(total, scalars)

    def note_backward(
        self, roots: Sequence[Tensor], parts: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        """Ahead of a backward whose loss the guard has not been given."""
        scalars = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        repair = self._controller.repair
        if scalars and self.guard.in_step and not (repair and repair.in_backward):
            self._controller.finite.note_own({**parts(), TOTAL: PendingValues(scalars[0])})

    def decide(self) -> None:
        """Inside ``attempt``, after a backward without an update: drop the step now, if at all."""
        self._controller.decide()

    def skip_update(self) -> None:
        """For a framework that calls the optimizer after a dropped step all the same."""
        self._controller.optimizer_gate.is_skipping = True

    def end_step(self) -> None:
        self._step.close()

    @property
    def can_drop(self) -> bool:
        return self._controller.skipper.is_on

    @property
    def last_step_updated(self) -> bool:
        """Whether the step before the open one made an update."""
        return self._controller.progress.updated_at == self.guard.steps - 1

    @property
    def has_finite_buffers(self) -> bool:
        return self._controller.weight_checker.has_finite_buffers

    def gather(self, subject: str, text: str, goal: str = 'to start training') -> dict[int, str]:
        """Every rank's text. Every rank must call it."""
        return self._controller.gather(subject, text, goal)

    def compare_norm_statistics(self) -> None:
        """As a validation begins on all ranks."""
        self._controller.weight_checker.compare_norm_statistics()

    def close(self) -> None:
        with contextlib.closing(self.guard):
            self.patches.undo()
            self.end_step()
