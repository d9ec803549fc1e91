"""Takes the ranks out of a dropped step, with DDP and the guard's messages ready for the next."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.records import BUFFERS, GRADIENTS, REBUILD
from mmddp_guard.patching import Patches
from mmddp_guard.protection.oversight import Oversight
from mmddp_guard.step.backward import GradientRepair
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.losses import LossExchange
from mmddp_guard.step.recovery import Recovery
from mmddp_guard.watch.mirror import Mirror
from mmddp_guard.watch.watch import Watch


class Retreat:
    """Exists only with ``on_bad_step='skip'`` on several ranks.

    Attributes:
        meets_other_model: another DDP model trains too, and its reducer cannot be reached.
        entered_no_sync: the open step has.
        on_forward: called as each forward begins that may have a backward.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        gradients: GradientRepair,
        losses: LossExchange,
        oversight: Oversight,
        watch: Watch,
        channels: tuple[Channel, Channel],
        patches: Patches,
    ) -> None:
        self.meets_other_model = self.entered_no_sync = self._has_seen_no_sync = False
        self.on_forward: Callable[[], None] = lambda: None
        self._ddp, self._gradients, self._losses = ddp, gradients, losses
        self._oversight, self._watch, self._channel = oversight, watch, channels[0]
        own_parts: dict[str, Callable[[], None]] = {
            GRADIENTS: gradients.reduction.flush,
            REBUILD: lambda: torch_compat.rebuild_buckets(ddp),
            BUFFERS: lambda: torch_compat.sync_buffers(ddp),
        }
        self._mirror = Mirror(watch.recorder, ddp, own_parts)
        self._recovery = Recovery(*channels, self._mirror)
        watch.recorder.listeners.append(self._recovery.note)
        patches.on_undo(lambda: watch.recorder.listeners.remove(self._recovery.note))
        patches.on_undo(self._recovery.close)
        patches.wrap(DistributedDataParallel, 'no_sync', self._no_sync)
        torch_compat.intercept_reducers(patches, lambda _: None, self._forward)
        torch_compat.watch_other_models(
            patches, ddp, lambda: setattr(self, 'meets_other_model', True)
        )

    def _no_sync(self, original: Any, ddp: Any) -> Any:
        self.entered_no_sync |= ddp is self._ddp
        return original(ddp)

    def _forward(self, run: Callable[[], Any], reducer: Any) -> Any:
        if reducer is self._ddp.reducer and torch.is_grad_enabled():
            self.on_forward()
        return run()

    @property
    def accumulates(self) -> bool | None:
        """Whether the open step runs without a reduction. None if no step ever has."""
        is_local = self.entered_no_sync or not self._ddp.require_backward_grad_sync
        return is_local if is_local or self._has_seen_no_sync else None

    def begin_step(self) -> None:
        self._recovery.begin_step()
        self._has_seen_no_sync, self.entered_no_sync = self.accumulates is not None, False

    def run(self, step: int, report: Any, reports: dict[int, Any]) -> None:
        """Fills in every rank's ``report``. May raise ``CannotMirror``."""
        reduction, rank = self._gradients.reduction, self._channel.rank
        everyones: dict[int, Any] = {}
        with self._oversight.recovering(step), contextlib.ExitStack() as stack:
            stack.enter_context(self._gradients.standing_by())
            stack.callback(lambda: reports.update({r: own[0] for r, own in everyones.items()}))
            self._losses.abandon()
            has_begun = reduction.has_begun
            if has_begun:  # the peers must know that this rank will reduce
                self._oversight.first_ready()
            everyones[rank] = [report, reduction.must_hold, reduction.has_lost_its_end]
            self._recovery.give_up(everyones[rank])
            if has_begun:
                reduction.flush()
            self._recovery.catch_up(everyones)
            self._mirror.finish()
            if any(own[2] for own in everyones.values()):
                dist.barrier(self._ddp.process_group)  # the only way left to await its buckets
            self._channel.forget_failed_step()
            self._gradients.reset(must_hold=any(own[1] for own in everyones.values()))
            torch_compat.sync_buffers_next_time(self._ddp)
