"""Builds the parts that protect one model's steps, and connects them."""

from __future__ import annotations

import functools
import logging
from typing import Any, Callable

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
        self.progress, self._watch = progress, watch
        self._reductions: Callable[[], int | None] = lambda: None
        self.updates.on_begin = torch_compat.never_compiled(self.rescue.before_update)
        self.updates.on_done = torch_compat.never_compiled(self._note_update)
        self.checkups.watch_saving(patches)
        torch_compat.intercept_backward(patches, self._backward)
        if watch is not None:
            watch.rescuers.append(self.rescue.answer)

    def follow(self, gradients: GradientRepair, is_repairing: Callable[[], bool]) -> None:
        reduction = gradients.reduction
        gradients.after_reduction = self.bad_steps.after_reduction
        self.bad_steps.reset_alone = gradients.reset_alone
        self.bad_steps.require_reduced = gradients.require_reduced
        reduction.on_local_gradients = self.numerics.note_local_gradients
        self._reductions = lambda: reduction.count if is_repairing() else None

    def _note_update(self) -> None:
        self.progress.note_update(self._reductions())
        self.rescue.note_update()

    def go_alone(self, channel: Channel) -> None:
        self.numerics.channel = self.checkups.channel = channel

    def close(self) -> None:
        self.rescue.close()
        self.numerics.forget()
        if self._watch is not None:
            self._watch.rescuers.remove(self.rescue.answer)

    def _backward(self, run: Any, roots: Any, gradients: Any, retain_graph: bool) -> None:
        self.numerics.note_backward()
        run(roots, gradients)
