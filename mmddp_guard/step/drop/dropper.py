"""Drops a step on all ranks, whichever point of it each has reached."""

from __future__ import annotations

from typing import Callable, Mapping, NoReturn

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, TorchCall, TorchEvents
from mmddp_guard.diagnosis import drops, known_errors
from mmddp_guard.diagnosis.drops import Cause, Drop, DropLimit
from mmddp_guard.errors import GuardError
from mmddp_guard.step.buffers import BufferCopier
from mmddp_guard.step.connect import Peers
from mmddp_guard.step.drop.log import DropLog
from mmddp_guard.step.drop.rollback import Rollback
from mmddp_guard.step.drop.window import AccumulationWindow
from mmddp_guard.step.drop.zero_fill import (
    CannotZeroFill,
    CatchUp,
    FailedStep,
    FailureReport,
    ZeroFiller,
)
from mmddp_guard.step.record import StepPhase, StepRecord
from mmddp_guard.step.sync.base import GradientSync, SyncContext
from mmddp_guard.tracing import exits

Causes = Mapping[int, Cause]


class Dropper:
    """Drops nothing. It stands in where ``on_bad_step`` is not 'skip', or dropping cannot work."""

    is_on = False

    def begin_step(self, previous: StepRecord) -> bool:
        """Return whether the new step is the first of an accumulation window, if that is known."""
        return False

    @property
    def is_in_dropped_window(self) -> bool:
        return False

    def close_window(self, step: StepRecord) -> bool:
        """End the accumulation window at an update, and return whether that may take place."""
        return True

    def obstacle(self, step: StepRecord, sync: GradientSync) -> str:
        """Return why this rank could not drop the step for a NaN, if so."""
        return ''

    def causes_for(self, error: BaseException, step: StepRecord, sync: GradientSync) -> Causes:
        """Return the causes of a drop after this error, or none if the error must stand."""
        return {}

    def drop(self, step: StepRecord, causes: Causes, sync: GradientSync) -> Causes:
        """Leave the step together with the other ranks, and return all ranks' causes."""
        raise NotImplementedError

    def roll_back(self) -> None:
        pass

    def end_run(self, steps: int) -> None:
        pass


class StepDropper(Dropper):
    """Every rank reaches the same decisions, from the same reports."""

    is_on = True

    def __init__(
        self, context: SyncContext, peers: Peers, buffers: BufferCopier, marks_steps: bool
    ) -> None:
        self._marks_steps = marks_steps
        self._context, self._buffers, reporter = context, buffers, context.reporter
        self._log = DropLog(reporter.warn, context.stopper.folder, writes=reporter.is_first)
        self._rollback = Rollback(context.weights, context.updates, buffers)
        self._window, self._limit = AccumulationWindow(), DropLimit()
        self._entered_no_sync = self._has_seen_no_sync = False
        self._ddps = []
        self._catch_up: CatchUp | None = None
        recorder, ddp = context.trace.recorder, context.weights.ddp
        if peers.alarms is not None and recorder is not None:
            self._ddps = [] if ddp is None else backend.ddp_parts(ddp)
            filler = ZeroFiller(recorder, context.weights)
            self._catch_up = CatchUp(context.channel, peers.alarms, filler)
            context.patches.on_undo(self._catch_up.close)
            TorchEvents.no_sync.listen(context.patches, Order.STEP, self._on_no_sync)
            note_launch = context.bugs.contain(self._catch_up.note)
            recorder.launches.listen(context.patches, Order.STEP, note_launch)

    def _on_no_sync(self, call: TorchCall) -> None:
        if call.args[0] in self._ddps:
            self._entered_no_sync = True

    @property
    def _accumulates(self) -> bool | None:
        """Whether the open step runs without a reduction. It is None if no step ever has."""
        if not self._ddps:
            return None
        is_local = self._entered_no_sync or not self._ddps[0].require_backward_grad_sync
        return is_local if is_local or self._has_seen_no_sync else None

    def begin_step(self, previous: StepRecord) -> bool:
        window = self._window
        if not (previous.has_backward or previous.was_rolled_back):
            window.leave_out_step()
        if self._rollback.begin_step() and not window.is_empty:
            window.close()  # the weights have been updated without an optimizer
        begins_window = window.is_empty or not self._context.updates.optimizers
        if begins_window:
            self._rollback.begin_window()
        window.begin_step()
        if self._catch_up is not None:
            self._catch_up.begin_step()
        self._has_seen_no_sync, self._entered_no_sync = self._accumulates is not None, False
        return begins_window

    @property
    def is_in_dropped_window(self) -> bool:
        return self._window.is_dropped

    def close_window(self, step: StepRecord) -> bool:
        if step.is_open and self._entered_no_sync and not step.was_rolled_back:
            self._window.restart()  # the step has its micro-batches inside
        return self._window.close()

    def obstacle(self, step: StepRecord, sync: GradientSync) -> str:
        if step.phase is StepPhase.UPDATING or step.has_updated:
            return "the optimizer's update had begun"
        if self._buffers.snapshot is None:
            return 'there is no copy of the buffers'
        # Where steps are inferred, a second model has a guard too, which drops its own step.
        return sync.obstacle_to_drop if self._marks_steps else ''

    def causes_for(self, error: BaseException, step: StepRecord, sync: GradientSync) -> Causes:
        if isinstance(error, (GuardError, StopIteration)) or exits.is_follow_on(error):
            return {}
        context, failure = self._context, exits.describe(error, step.number)
        if known_errors.is_death_of_a_worker(failure):  # the loader cannot go on either
            return {}
        causes = {context.channel.rank: drops.cause_of(failure)}
        reason = self.obstacle(step, sync) or step.obstacle_to_drop or sync.obstacle_after_error
        if (
            known_errors.breaks_the_device(failure)
            or context.weights.accelerator.has_broken_context()
        ):
            reason = 'the CUDA context is broken'
        elif known_errors.is_from_nccl(failure):
            reason = 'NCCL has failed on this rank'
        elif step.phase is StepPhase.AGREED and self._catch_up is not None:
            reason = reason or 'the other ranks had gone on to their update'
        if not reason:
            return causes
        if self._catch_up is not None:
            self._stop(step, causes, reason)
        context.reporter.warn(f'mmddp_guard: {step.label} cannot be dropped: {reason}.')
        return {}

    def drop(self, step: StepRecord, causes: Causes, sync: GradientSync) -> Causes:
        cause, kept = causes.get(self._context.channel.rank), self._context.stopper.kept_batch
        # A NaN may have come from an earlier step of the window.
        bad_batch = kept if kept and cause and not cause.failure else step.batch
        batch = step.batch._replace(images=bad_batch.images[:256])
        edited = self._rollback.edited_tensor()
        report = FailureReport(dict(causes), batch, self._accumulates, edited)
        failed = FailedStep(self._context.channel.rank, report, self._catch_up)
        try:
            self._leave(step, lambda: sync.leave_failed_step(failed))
        except CannotZeroFill as error:
            self._stop(step, failed.causes, str(error))
        self._count(step, failed)
        self.roll_back()
        if not self._context.progress.update.total:
            self._rollback.clear_unknown_optimizers()
        return failed.causes

    def _leave(self, step: StepRecord, join_collectives: Callable[[], None]) -> None:
        """Join the peers' collectives, and forget the step's messages."""
        context = self._context
        if self._catch_up is None:
            join_collectives()
            return
        with context.trace.leaving_failed_step(step.number):
            context.losses.abandon()
            join_collectives()
            context.channel.forget_failed_step()
            context.collectives.forget()

    def _count(self, step: StepRecord, failed: FailedStep) -> None:
        """Log the drop. Stop the job if the step has changed a weight, or after too many drops."""
        reports, causes = failed.reports, failed.causes
        edited = next(filter(None, (reports[rank].edited for rank in sorted(reports))), '')
        if edited:
            self._stop(step, causes, f'{edited} was changed inside the step, ahead of the update')
        drop = Drop(step.number, causes, {rank: report.batch for rank, report in reports.items()})
        exceeded = self._limit.spend(step.run)
        if exceeded:
            self._log.record(drop)
            self.roll_back()
            self._context.stopper.stop(
                drops.over_budget(drop, step.label, exceeded, self._log.path)
            )
        self._log.note(drop, step.label)
        self._context.reporter.count_drop()
        # A rank that raised may not have come as far as the others.
        further = [rank for rank in reports if rank not in causes or not causes[rank].failure]
        accumulate = {reports[rank].accumulates for rank in further or reports} - {None}
        closes = True not in accumulate if accumulate else None
        self._window.drop(closes if step.ends_window is None else step.ends_window)

    def _stop(self, step: StepRecord, causes: Causes, reason: str) -> NoReturn:
        causes = causes or {self._context.channel.rank: Cause(drops.EXCEPTION, 'had to give up')}
        self._context.stopper.stop(drops.cannot_drop(step.number, step.label, causes, reason))

    def roll_back(self) -> None:
        self._rollback.restore()

    def end_run(self, steps: int) -> None:
        self._log.end_run(steps)
