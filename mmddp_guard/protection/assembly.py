"""Builds the parts that protect one model's steps, and connects them."""

from __future__ import annotations

import functools
import logging
from typing import Any, Callable

from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.options import Options
from mmddp_guard.patching import Patches
from mmddp_guard.protection.bad_steps import BadSteps
from mmddp_guard.protection.checkups import Checkups
from mmddp_guard.protection.drop_log import DropLog
from mmddp_guard.protection.meter import Meter
from mmddp_guard.protection.numerics import Numerics
from mmddp_guard.protection.progress import Progress
from mmddp_guard.protection.rescue import Rescue
from mmddp_guard.protection.stopper import Stopper
from mmddp_guard.step.backward import GradientRepair
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.repair_log import RepairLog
from mmddp_guard.step.rollback import Rollback
from mmddp_guard.step.updates import Updates
from mmddp_guard.step.weights import Weights
from mmddp_guard.watch.watch import Watch


class Protection:
    """The hosts reach in here to tell what only they know."""

    def __init__(
        self,
        wrapper: Any,
        is_sharded: bool,
        options: Options,
        skips: bool,
        work_dir: str | None,
        progress: Progress,
        channel: Channel,
        watch: Watch | None,
        log: RepairLog,
        patches: Patches,
        finish_losses: Callable[[], None],
    ) -> None:
        rank, warn = channel.rank, functools.partial(log.say, logging.WARNING)
        self.updates = Updates(patches)
        weights = Weights(wrapper, self.updates.optimizers, is_sharded)
        self.rescue = Rescue(weights, self.updates, progress, work_dir)
        stopper = Stopper(rank, watch, work_dir, progress, self.rescue, log.logger)
        self.numerics = Numerics(weights, channel, warn, skips)
        self.checkups = Checkups(
            weights, channel, progress, stopper, self.rescue, warn, options.drift_interval
        )
        self.drop_log = DropLog(warn, stopper.folder, writes=log.speaks)
        self.bad_steps = BadSteps(
            rank,
            progress,
            self.numerics,
            self.updates,
            self.checkups,
            stopper,
            self.drop_log,
            Rollback(weights.module, weights.trained) if skips else None,
            finish_losses,
            warn,
        )
        self.meter = Meter(log, self.drop_log, progress, None if watch is None else watch.journal)
        self.progress, self._watch, self._wrapper = progress, watch, wrapper
        self._is_ddp = isinstance(wrapper, DistributedDataParallel) and hasattr(wrapper, 'reducer')
        self.bad_steps.sees_updates = self.rescue.sees_updates
        self.bad_steps.is_unreduced = self._is_unreduced
        self._reductions: Callable[[], int | None] = lambda: None
        self.updates.on_begin = torch_compat.never_compiled(self.rescue.before_update)
        self.updates.on_done = torch_compat.never_compiled(self._note_update)
        self.updates.on_undone = self.rescue.note_weights
        self.checkups.watch_saving(patches)
        torch_compat.intercept_backward(patches, self._backward)
        if watch is not None:
            watch.rescuers.append(self.rescue.answer)
            self.checkups.has_averaged_weights = watch.recorder.sums.follow(weights.module)

    def follow(self, gradients: GradientRepair, is_repairing: Callable[[], bool]) -> None:
        reduction = gradients.reduction
        gradients.after_reduction.append(self.bad_steps.after_reduction)
        self.bad_steps.reset_alone = gradients.reset_alone
        self.bad_steps.require_reduced = gradients.require_reduced
        self.numerics.averages_in_place = getattr(self._wrapper, 'gradient_as_bucket_view', False)
        reduction.on_local_gradients = self.numerics.note_local_gradients
        self._reductions = lambda: reduction.count if is_repairing() else None
        self.numerics.clears_gradients = lambda: self._keeps_nan_from_hook() and not reduction.armed

    def _keeps_nan_from_hook(self) -> bool:
        """A communication hook may keep what it is given, as PowerSGD's does its errors."""
        return (
            self.bad_steps.skips
            and self._is_ddp
            and torch_compat.has_comm_hook_with_state(self._wrapper)
        )

    def begin_step(self, gradients: GradientRepair | None) -> None:
        if gradients is not None and self._keeps_nan_from_hook():
            gradients.reduction.hold_from_now_on()
        self.rescue.begin_step()
        self.bad_steps.begin_step()

    def _is_unreduced(self) -> bool:
        is_left_to_ddp = self._is_ddp and self._reductions() is None
        return is_left_to_ddp and torch_compat.has_unfinished_reduction(self._wrapper)

    def _note_update(self) -> None:
        reductions = self._reductions()
        self.progress.note_update(reductions)
        if reductions is None and self._is_ddp:
            self.progress.is_local = self._is_unreduced()
        self.rescue.note_update()

    def use_channel(self, channel: Channel) -> None:
        self.numerics.channel = self.checkups.channel = channel

    def close(self) -> None:
        self.rescue.close()
        self.numerics.forget()
        if self._watch is not None:
            self._watch.rescuers.remove(self.rescue.answer)

    def _backward(self, run: Any, roots: Any, gradients: Any, retain_graph: bool) -> None:
        self.numerics.note_backward()
        run(roots, gradients)
