"""Decides what becomes of a step: all ranks commit it, drop it, or stop."""

from __future__ import annotations

import traceback
from typing import Any, Callable, Mapping, NoReturn

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import codec, drops, nonfinite
from mmddp_guard.diagnosis.drops import Budget, Cause, Drop
from mmddp_guard.diagnosis.records import Finding
from mmddp_guard.diagnosis.windows import Window
from mmddp_guard.diagnosis.wording import name_ranks, printable
from mmddp_guard.errors import GuardError, StepDropped
from mmddp_guard.protection.checkups import Checkups
from mmddp_guard.protection.drop_log import DropLog
from mmddp_guard.protection.numerics import Numerics
from mmddp_guard.protection.progress import Progress
from mmddp_guard.protection.retreat import Retreat
from mmddp_guard.protection.stopper import Stopper
from mmddp_guard.step.rollback import Rollback
from mmddp_guard.step.updates import Updates
from mmddp_guard.watch import failures
from mmddp_guard.watch.mirror import CannotMirror


class BadSteps:
    """A drop travels as ``StepDropped``, so that every rank leaves the step's code alike.

    Args:
        rollback: Given only if bad steps are to be dropped.

    Attributes:
        retreat: comes with ``rollback`` where there are several ranks.
        reset_alone: stands in for it where DDP has a single rank.
        require_reduced, before_update: may raise, which keeps the step from the optimizer.
        is_unreduced: the peers are still in backward, and DDP is about to raise on this rank.
        obstacle: why the open step could not be dropped, if so. A host may set it.
        ends_window: whether the open step has an update. A host sets it, since it knows.
        has_scaler: a host sets it for a scaler that is not torch's.
        sees_updates: whether a NaN can wait for the update, which the loop may skip by itself.
        is_void: the latest step was dropped, or lies in the window of one that was.
    """

    def __init__(
        self,
        rank: int,
        progress: Progress,
        numerics: Numerics,
        updates: Updates,
        checkups: Checkups,
        stopper: Stopper,
        log: DropLog,
        rollback: Rollback | None,
        finish_losses: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self.retreat: Retreat | None = None
        self.reset_alone: Callable[[], None] = lambda: None
        self.require_reduced: Callable[[], None] = lambda: None
        self.before_update: Callable[[], bool] = lambda: True
        self.is_unreduced: Callable[[], bool] = lambda: False
        self.obstacle = ''
        self.ends_window: bool | None = None
        self.sees_updates: Callable[[], bool] = lambda: False
        self.has_scaler = self.is_void = self._told_skipped = self._forbids_update = False
        self._unless_skipped: Finding | None = None
        self._rank, self._progress, self._numerics = rank, progress, numerics
        self._updates, self._checkups, self._stopper = updates, checkups, stopper
        self._log, self._rollback = log, rollback
        self._finish_losses, self._warn = finish_losses, warn
        self._window, self._budget = Window(), Budget()
        self._is_settled = self._is_updating = self._ends_spoilt_window = False
        self._was_dropped = False
        self._causes: dict[int, Cause] = {}
        self._streak = self._streak_at = self._overflows = 0
        updates.may_update, updates.check_gradients = self._may_update, self._check_gradients
        updates.would_refuse = lambda optimizer: (
            self._checks_updates and not numerics.has_finite_gradients(optimizer)
        )
        updates.on_endless_overflow = lambda: self._stop_scaling({})

    @property
    def skips(self) -> bool:
        return self._rollback is not None

    def use(self, retreat: Retreat) -> None:
        self.retreat, retreat.on_forward = retreat, self._reopen

    def _reopen(self) -> None:
        """Another pass in the same step: the peers will wait for this rank again."""
        self._is_settled &= self._is_updating

    def stop_skipping(self) -> None:
        self._rollback = self.retreat = None

    def begin_step(self) -> None:
        if not (self._numerics.has_seen_backward or self._was_dropped):
            self._window.leave_out_step()
        self._numerics.begin_step()
        self._updates.begin_step()
        self.obstacle, self.ends_window, self._causes = '', None, {}
        self._is_settled = self._is_updating = self._ends_spoilt_window = self._was_dropped = False
        if self._rollback is not None:
            if self._rollback.begin_step() and not self._window.is_pristine:
                self._window.close()  # an optimizer that the guard was not given has stepped
            if self._window.is_pristine or not self._updates.optimizers:
                self._rollback.snapshot()
        self._window.begin_step()
        self.is_void = self._window.is_surely_spoilt
        if self.retreat is not None:
            self.retreat.begin_step()

    def after_reduction(self) -> None:
        if self._progress.in_step:
            self._is_settled = False
            self.settle(may_ask=True, is_reduced=True)
            if self.ends_window and self._window.is_surely_spoilt:
                self._may_update()  # ahead of the clipping, whose norm the hosts log

    def settle(self, may_ask: bool = False, is_reduced: bool = False) -> None:
        """Raises unless every rank's step is sound so far."""
        if self._is_settled or not self._progress.in_step:
            return
        self._finish_losses()
        is_scaled = self._is_scaled
        self._numerics.checks_gradients = not is_scaled
        causes = self._numerics.causes(may_ask, gradients_matter=not is_scaled)
        if causes:
            self._checkups.require_finite()
            self._causes = causes
            if self.skips:
                reason = self._why_not()
                if reason:
                    self._refuse(reason)
                raise StepDropped
            if is_scaled:
                self._bear(causes)
            else:
                self._stop_for(causes)
                # With finite gradients, an update is not the loop's own remedy for a NaN.
                self._forbids_update = is_reduced and self._numerics.has_finite_gradients()
        elif self._unless_skipped is not None and self._numerics.has_finite_gradients():
            self._go_on_after_nan()
        self._is_settled = True

    def _stop_for(self, causes: Mapping[int, Cause]) -> None:
        progress, size = self._progress, len(self._numerics.channel.peers) + 1
        finding = nonfinite.in_step(progress.steps, progress.label, causes, size)
        if not self.sees_updates():
            self._stopper.stop(finding)
        self._unless_skipped = self._unless_skipped or finding

    @property
    def _is_scaled(self) -> bool:
        return self.has_scaler or self._updates.scaler is not None

    @property
    def _checks_updates(self) -> bool:
        return not (self._is_scaled or (self.skips and self._progress.in_step))

    def _check_gradients(self, optimizer: Any) -> None:
        if not self._checks_updates:
            return
        progress, size = self._progress, len(self._numerics.channel.peers) + 1
        if self._unless_skipped is not None:
            if self._forbids_update or not self._numerics.has_finite_gradients(optimizer):
                self._stopper.stop(self._unless_skipped)
            self._go_on_after_nan()
        causes = self._numerics.gradient_causes(optimizer)
        if causes:
            self._stopper.stop(nonfinite.in_step(progress.steps, progress.label, causes, size))

    def _go_on_after_nan(self) -> None:
        finding, self._unless_skipped = self._unless_skipped, None
        if finding is not None and not self._told_skipped:
            self._told_skipped = True
            self._warn(
                printable(
                    f'mmddp_guard: {finding.summary}. It reached no update, so training goes on. '
                    'This is said once.'
                )
            )

    def _bear(self, causes: Mapping[int, Cause]) -> None:
        """The scaler skips the update. Warnings come at growing intervals."""
        steps = self._progress.steps_run
        self._streak = self._streak + 1 if self._streak_at == steps - 1 else 1
        self._streak_at, self._overflows = steps, self._overflows + 1
        if self._streak >= nonfinite.MOST_OVERFLOWS:
            self._stop_scaling(causes)
        if self._overflows & (self._overflows - 1) == 0:
            rank = min(causes)
            images = [path for path, _ in self._progress.batch.images] * (rank == self._rank)
            self._warn(
                printable(
                    f'mmddp_guard: {name_ranks([rank])} {causes[rank].what} at '
                    f'{self._progress.label}{"".join(f", {path}" for path in images[:4])}. The '
                    f'loss scaler skips such steps. So far: {self._overflows}.'
                )
            )

    def _stop_scaling(self, causes: Mapping[int, Cause]) -> None:
        progress = self._progress
        causes = causes or self._causes
        self._stopper.stop(nonfinite.no_recovery(progress.steps, progress.label, causes))

    def _may_update(self) -> bool:
        self.require_reduced()
        self.settle(may_ask=not self.is_unreduced())
        self._progress.fits = self.before_update()
        if self._progress.in_step and self.retreat is not None and self.retreat.entered_no_sync:
            self._window.restart()  # the step has its micro-batches inside
        if self._window.close():
            self._is_updating = True
            return True
        self.is_void = self._ends_spoilt_window = True
        if self._progress.in_step and not self.obstacle:
            raise StepDropped
        self._roll_back()
        return False

    def _why_not(self) -> str:
        if self._is_updating:
            return "the optimizer's update had begun"
        if self.retreat is not None and self.retreat.meets_other_model:
            return 'a second DDP model takes part'
        return self.obstacle

    def _refuse(self, reason: str) -> NoReturn:
        progress = self._progress
        causes = self._causes or {self._rank: Cause(drops.EXCEPTION, 'had to give up')}
        if not self._is_updating and not torch_compat.has_broken_context(self._numerics.device):
            self._roll_back()  # for the emergency checkpoint
        self._stopper.stop(drops.cannot_drop(progress.steps, progress.label, causes, reason))

    def recover(self, error: BaseException) -> bool:
        """Whether the step was dropped. If not, the error stands."""
        is_own = not isinstance(error, StepDropped)
        if not self.skips or (is_own and not self._admit(error)):
            return False
        if not self._ends_spoilt_window:
            # Else the traceback keeps the step's activations, and memory stays short.
            traceback.clear_frames(error.__traceback__)
            self._leave_together()
        self._roll_back()
        self.is_void = self._was_dropped = True
        return True

    def _admit(self, error: BaseException) -> bool:
        is_control_flow = not isinstance(error, Exception) or isinstance(error, StopIteration)
        if is_control_flow or isinstance(error, GuardError) or failures.is_follow_on(error):
            return False
        failure = failures.describe(error, self._progress.steps)
        self._causes = {self._rank: drops.cause_of(failure)}
        reason = self._why_not()
        if drops.breaks_the_device(failure) or torch_compat.has_broken_context(
            self._numerics.device
        ):
            reason = 'the CUDA context is broken'
        elif drops.is_from_nccl(failure):
            reason = 'NCCL has failed on this rank'
        elif self._is_settled and self.retreat is not None:
            reason = reason or 'the other ranks had gone on to their update'
        if reason and self.retreat is None:
            self._warn(f'mmddp_guard: {self._progress.label} cannot be dropped: {reason}.')
        elif reason:
            self._refuse(reason)
        return not reason

    def _leave_together(self) -> None:
        progress, retreat = self._progress, self.retreat
        own = {
            'causes': codec.plain(self._causes),
            'batch': codec.plain(progress.batch._replace(images=progress.batch.images[:256])),
            'accumulates': retreat and retreat.accumulates,
            'edited': self._rollback and self._rollback.edited_parameter(),
        }
        reports: dict[int, Any] = {self._rank: own}
        reason = ''
        if retreat is None:
            self.reset_alone()
        else:
            try:
                retreat.run(progress.steps, own, reports)
            except CannotMirror as error:
                reason = str(error)
        self._causes = _causes_in(reports)
        edited = next(filter(None, (reports[rank]['edited'] for rank in sorted(reports))), '')
        if reason or edited:
            self._refuse(reason or f'{edited} was changed inside the step, ahead of the update')
        batches = {rank: codec.batch(report['batch']) for rank, report in reports.items()}
        drop = Drop(progress.steps, self._causes, batches)
        exceeded = self._budget.spend(progress.steps_run)
        if exceeded:
            self._log.record(drop)
            self._roll_back()
            self._stopper.stop(drops.over_budget(drop, progress.label, exceeded, self._log.path))
        self._log.note(drop, progress.label)
        # A rank that raised may not have come as far as the others.
        further = [r for r in reports if r not in self._causes or not self._causes[r].failure]
        local = {reports[rank]['accumulates'] for rank in further or reports} - {None}
        closes = True not in local if local else None
        self._window.drop(closes if self.ends_window is None else self.ends_window)

    def _roll_back(self) -> None:
        self._numerics.forget()
        if self._rollback is not None:
            self._rollback.restore()


def _causes_in(reports: Mapping[int, Any]) -> dict[int, Cause]:
    causes = {}
    for _, report in sorted(reports.items()):
        for rank, cause in report['causes'].items():
            failure = cause.get('failure') and codec.failure(cause['failure'])
            causes[int(rank)] = Cause(cause['kind'], cause['what'], failure)
    return dict(sorted(causes.items()))
