"""The protocol of one training step, on every rank.

A step is seven events. Torch's calls, ``Guard`` and ``UpdateGate`` trigger them, in this order:

1. ``step`` begins: a new ``StepRecord``, and a copy of the buffers if an update came before.
2. ``on_forward``: the batch gets its name.
3. ``on_losses``: this rank's losses leave for the other ranks. Nothing waits.
4. ``on_backward``: backward runs, and ``GradientSync`` finishes the reduction. In a *repaired* step
   this rank has missed some parameters, and DDP would wait for them for ever. ``GradientSync`` then
   has DDP reduce zeros for those, and puts ``.grad`` back where no rank had a gradient. So when
   ``backward()`` returns, the gradients are exact, and a repaired step goes on like any other.
5. ``before_update`` and ``may_apply``: the host waits for the GPU, the ranks exchange one report,
   and ``decide`` says whether all of them commit the step, drop it or stop.
6. ``after_update``: the weights are those of a completed step.
7. ``step`` ends. A drop arrives here as ``StepDropped``, so all ranks skip the same lines.

With ``on_bad_step='skip'`` the ranks also ``agree`` after backward, so that a bad step is dropped
before its gradients are clipped or its losses logged. They also exchange reports there if the guard
may never see the update, as in a loop without an optimizer. Checks and saving only listen.
Nothing here uses a process group.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from typing import Any, Callable, Iterator, Mapping, NamedTuple, TypeVar, cast

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.errors import StepDropped
from mmddp_guard.loss_values import Value
from mmddp_guard.step.batches import BatchTracker
from mmddp_guard.step.buffers import BufferCopier
from mmddp_guard.step.bugs import POSSIBLE_BUGS
from mmddp_guard.step.decide import Action, Decision, Gradients, Policy, decide
from mmddp_guard.step.drop.dropper import Dropper
from mmddp_guard.step.listener import Listener, Listeners
from mmddp_guard.step.log_vars import LogVars
from mmddp_guard.step.losses import Exchange
from mmddp_guard.step.record import StepPhase, StepRecord
from mmddp_guard.step.reports import ReportExchange, Reports
from mmddp_guard.step.sync.base import FindArguments, GradientSync, Outcome, SyncContext

_T = TypeVar('_T')
_Method = TypeVar('_Method', bound=Callable[..., object])


def _unless_disabled(event: _Method) -> _Method:
    """Make a bug in this event disable the guard. From then on the event returns None at once."""

    @functools.wraps(event)
    def run(self: StepController, *arguments: object) -> object:
        return self._bugs.run(event, self, *arguments)

    return cast(_Method, run)


class StepParts(NamedTuple):
    """What the controller works with. ``marks_steps`` is False if the host only infers steps."""

    context: SyncContext
    sync: GradientSync
    dropper: Dropper
    reports: ReportExchange
    batches: BatchTracker
    buffers: BufferCopier
    listeners: Listeners
    on_bad_step: str
    marks_steps: bool


class StepController:
    """Runs one model's steps. ``Guard`` and ``Host`` are its public face."""

    def __init__(self, parts: StepParts) -> None:
        context = self._context = parts.context
        self._parts, self.sync, self._dropper = parts, parts.sync, parts.dropper
        self._progress, self._reports, self._bugs = context.progress, parts.reports, context.bugs
        self._emit, self._debug = parts.listeners.emit, context.reporter.debug
        self._bugs.on_disable(self._disable)

    @property
    def record(self) -> StepRecord:
        return self._progress.step

    def amend(self, **changes: Any) -> None:
        """Replace the record of the latest step by one with these changes."""
        self._progress.step = self._progress.step._replace(**changes)

    @property
    def on_bad_step(self) -> str:
        """The policy in force. A disabled guard checks nothing, and 'skip' is not always on."""
        if self._bugs.is_disabled:
            return 'warn'
        if self._parts.on_bad_step == 'skip' and not self._dropper.is_on:
            return 'stop'
        return self._parts.on_bad_step

    # 1 and 7: the step begins and ends.

    @contextlib.contextmanager
    def step(self, detail: str) -> Iterator[None]:
        previous, trace = self.record, self._context.trace
        self._progress.step = previous.following(detail)
        trace.begin_step(self.record.batch)
        error = None
        try:
            self._begin_step(previous)
            try:
                yield
                self._require_reduced()
                self._finish_step()
            except (Exception, StepDropped) as raised:
                if not self._drop_after(raised):
                    raise
            else:
                self._emit(Listener.finish_step, self.record)
        except (Exception, SystemExit) as raised:
            error = raised
            self._emit(Listener.on_error, self.record, raised)
            raise
        finally:
            trace.end_step(error)
            del error  # it would keep the step's tensors, through this frame
            self._call_sync(lambda sync: sync.end_step())
            self.amend(is_open=False)
            trace.keep_all_reduces(self._reports.has_unreported_backwards)
            self._emit(Listener.end_step, self.record)
            self._debug('dropped' if self.record.is_dropped else 'end')

    @_unless_disabled
    def _begin_step(self, previous: StepRecord) -> None:
        self._debug('begin')
        self.sync.begin_step()
        self._reports.begin_step()
        self._context.updates.begin_step()
        buffers, updates = self._parts.buffers, self._progress.update.total
        begins_window = self._dropper.begin_step(previous)
        if begins_window or buffers.since(updates) is None:
            buffers.take(updates)
        if self._dropper.is_in_dropped_window:
            self.amend(in_dropped_window=True)
        self._emit(Listener.begin_step, self.record)

    @_unless_disabled
    def _finish_step(self) -> None:
        self._context.collectives.check()
        self.agree()
        if self.record.has_backward or self.on_bad_step == 'warn':
            self._context.losses.collect_arrived()
        else:  # no update will come that waits for them
            self._context.losses.collect()

    # 2 and 3: forward.

    @_unless_disabled
    def on_forward(self, find_arguments: FindArguments) -> None:
        step, first = self.record, None
        if step.phase is StepPhase.BACKWARD:  # the guard itself has DDP rebuild its buckets
            return
        if step.is_open and not (step.has_updated or step.was_rolled_back):
            self.amend(phase=StepPhase.FORWARD)  # the other ranks will wait for this one again
        if step.is_open and not step.has_forward:
            first, batch = self._parts.batches.find(step.batch, find_arguments)
            self.amend(has_forward=True, batch=batch)
        self._emit(Listener.on_forward, self.record, first)

    @_unless_disabled
    def on_losses(self, log_vars: LogVars, lacks_graph: bool, are_losses: bool) -> Exchange:
        """Send the local values of ``log_vars``, which is filled once all ranks' have come."""
        self._emit(Listener.on_losses, self.record)
        exchange = Exchange(log_vars, self.record, self.sync.before_losses(), are_losses)
        self._context.losses.send(exchange, lacks_graph and self.sync.repair_off is None)
        if exchange.is_training:
            self._reports.note_exchange(exchange)
        self._debug('sent the losses %s', list(exchange.log_vars.local))
        return exchange

    @_unless_disabled
    def note_loss(self, total: Value, parts: Mapping[str, Value], is_part: bool) -> None:
        """Keep this rank's loss for its next report."""
        if self.record.is_open and self.record.phase is not StepPhase.BACKWARD:
            self._reports.note_loss(total, parts, is_part)

    # 4: backward.

    def on_backward(self, proceed: Callable[[Backward], None], call: Backward) -> None:
        if self.record.phase is StepPhase.BACKWARD:  # a reentrant checkpoint, or the guard's call
            proceed(call)
            return
        if self._call_sync(lambda sync: sync.must_reduce_before(call)):
            self.finish_deferred_reduction()
        with self._running_autograd():
            try:
                proceed(self._call_sync(lambda sync: sync.before_backward(call)))
            except RuntimeError:
                self._call_sync(lambda sync: sync.on_backward_error(call))
                raise
            outcome = self._call_sync(lambda sync: sync.after_backward(call))
        self._after_backward(outcome, call)

    def finish_deferred_reduction(self) -> None:
        """Reduce now what a partial backward has left open, since no further backward has come."""
        if self.sync.has_deferred_reduction:
            with self._running_autograd(), backend.outside_inference_mode():
                self._call_sync(lambda sync: sync.finish_deferred_reduction())
            self._after_reduction()

    @_unless_disabled
    def _after_backward(self, outcome: Outcome, call: Backward) -> None:
        if outcome is Outcome.OTHER_MODEL or not self.record.is_open:
            self.amend(backward_is_latest=False)
        else:
            is_first = self.record.phase is StepPhase.FORWARD
            phase = StepPhase.ACCUMULATED if is_first else self.record.phase
            self.amend(phase=phase, has_backward=True, backward_is_latest=True)
        if outcome is not Outcome.OTHER_MODEL:
            self._reports.note_backward(self.record, call.roots, self.sync.local_gradient)
        if outcome is Outcome.REDUCED:
            self._after_reduction()

    @_unless_disabled
    def _after_reduction(self) -> None:
        self._reports.note_reduction(self.record)
        step, updates = self.record, self._context.updates
        if step.is_open and not step.was_rolled_back:
            self.amend(phase=StepPhase.ACCUMULATED)
            self.agree()
            may_miss_update = not updates.optimizers or updates.has_other_scaler
            if may_miss_update and self._parts.marks_steps and not self._dropper.is_on:
                self._carry_out(self._decide(self._reports.after_reduction()))
            self.amend(phase=StepPhase.AGREED)
            if step.in_dropped_window and step.ends_window:
                self.before_update()  # which refuses it now, before hosts clip and log the norm
        self._emit(Listener.after_reduction, self.record)

    # 5: commit, drop or stop.

    @_unless_disabled
    def agree(self) -> None:
        """With 'skip', wait for every rank's report, and raise ``StepDropped`` for a bad one."""
        step = self.record
        is_due = step.is_open and step.phase in (StepPhase.FORWARD, StepPhase.ACCUMULATED)
        if is_due and self._dropper.is_on and self._parts.marks_steps:
            obstacle = self._dropper.obstacle(step, self.sync) or step.obstacle_to_drop
            decision = self._decide(self._reports.with_all_ranks(obstacle))
            if decision.action is Action.DROP:
                raise StepDropped(decision.causes)
            self._carry_out(decision)
            self.amend(phase=StepPhase.AGREED)

    def before_update(self) -> bool:
        """Return whether an update may begin. It runs before the gradients are unscaled."""
        self._require_reduced()
        self._before_update()
        return not self.record.was_rolled_back

    @_unless_disabled
    def _before_update(self) -> None:
        if self.record.phase is StepPhase.UPDATE_SKIPPED:
            return
        self.agree()
        self._context.collectives.check_since_reduction()
        if self._dropper.close_window(self.record) and not self.record.was_rolled_back:
            self._debug('update')
            self.amend(in_dropped_window=False)  # the step may have held a whole window
            self._emit(Listener.before_update, self.record)
        else:
            self._debug('no update: a step of this window was dropped')
            self._dropper.roll_back()
            self._skip_update({})

    def may_apply(self, gradients: Gradients, optimizer: object) -> bool:
        """Return whether the optimizer may write these gradients to the weights."""
        self._may_apply(gradients, optimizer)
        return not self.record.was_rolled_back

    @_unless_disabled
    def _may_apply(self, gradients: Gradients, optimizer: object) -> None:
        obstacle = self._dropper.obstacle(self.record, self.sync)
        digest = self._parts.listeners.digest
        reports = self._reports.before_update(gradients, optimizer, obstacle, digest)
        decision = self._decide(reports)
        if decision.action is Action.DROP:
            self.amend(ends_window=True)
            self._skip_update(self._drop(decision.causes))
            return
        self._carry_out(decision)
        if len({report.digest for report in reports.values()}) > 1:
            self._emit(Listener.on_unequal_digests, self.record, self._reports.round_number)
        if self._context.updates.includes(optimizer):  # an auxiliary one leaves the model as it is
            self.amend(phase=StepPhase.UPDATING)

    def _decide(self, reports: Reports) -> Decision:
        weights, updates = self._context.weights, self._context.updates
        policy = Policy(
            self.on_bad_step,
            self._context.channel.size,
            sees_updates=bool(updates.optimizers),
            has_equal_gradients=weights.has_equal_gradients,
            is_sharded=weights.is_sharded,
        )
        return decide(self.record, reports, policy)

    def _carry_out(self, decision: Decision) -> None:
        if decision.action is Action.STOP and decision.finding is not None:
            self._context.stopper.stop(decision.finding)
        if decision.excuse is not None:
            self._emit(Listener.on_excused_nan, self.record, decision)

    # 6: after the update.

    @_unless_disabled
    def count_update(self) -> None:
        """Note a finished optimizer step, while no checkpoint can be saved."""
        is_averaged, has_local_gradients = self.sync.describe_update()
        self._progress.update = self._progress.update.following(
            self.record.number, is_averaged, has_local_gradients, self._context.collectives.fit
        )
        self.amend(phase=StepPhase.UPDATED, has_updated=True)

    def after_update(self) -> None:
        self._emit(Listener.after_update, self.record)

    @_unless_disabled
    def finish_run(self) -> None:
        """Mention a NaN that no update has followed, and run the last checks."""
        decision = self._decide(self._reports.at_end())
        if decision.action is Action.COMMIT:
            self._carry_out(decision)
        self._emit(Listener.finish_run, self.record)

    # Dropping.

    @_unless_disabled
    def _drop_after(self, error: BaseException) -> bool:
        """Return whether all ranks have dropped the step. If not, the error stands."""
        if self.record.phase is StepPhase.UPDATE_SKIPPED:
            return isinstance(error, StepDropped)
        if isinstance(error, StepDropped):
            causes = error.causes
        else:
            causes = self._dropper.causes_for(error, self.record, self.sync)
            if not causes:
                return False
        self._debug('dropping, after %s', type(error).__name__)
        traceback.clear_frames(error.__traceback__)  # they keep the step's activations in memory
        causes = self._drop(causes)
        self._note_drop(StepPhase.DROPPED, causes, error)
        return True

    def _drop(self, causes: Mapping[int, Cause]) -> Mapping[int, Cause]:
        with self._running_autograd():
            return self._dropper.drop(self.record, causes, self.sync)

    def _skip_update(self, causes: Mapping[int, Cause]) -> None:
        """Refuse every optimizer until the next step. Where the host can, leave the step too."""
        self._note_drop(StepPhase.UPDATE_SKIPPED, causes, None)
        if self.record.is_open and self._parts.marks_steps and not self.record.obstacle_to_drop:
            raise StepDropped  # without causes, as the drop has been carried out

    def _note_drop(
        self, phase: StepPhase, causes: Mapping[int, Cause], error: BaseException | None
    ) -> None:
        self.amend(phase=phase)
        self._reports.forget()
        self._emit(Listener.after_drop, self.record, causes, error)

    def stop_dropping(self) -> None:
        self._dropper = Dropper()

    # Calling the GradientSync.

    def _require_reduced(self) -> None:
        self.finish_deferred_reduction()
        with self._running_autograd():
            self._call_sync(lambda sync: sync.require_reduced())

    @contextlib.contextmanager
    def _running_autograd(self) -> Iterator[None]:
        phase = self.record.phase
        self.amend(phase=StepPhase.BACKWARD)
        try:
            yield
        finally:
            self.amend(phase=phase)

    def _call_sync(self, event: Callable[[GradientSync], _T]) -> _T:
        """Pass an event to the ``GradientSync``. After a bug, a disabled one takes its place."""
        try:
            return event(self.sync)
        except POSSIBLE_BUGS as error:
            self._bugs.handle(error)
        return event(self.sync)  # DDP's reduction must still finish

    def _disable(self) -> None:
        self.sync = self.sync.disabled()
        self._context.trace.stop_following()
        self.stop_dropping()
