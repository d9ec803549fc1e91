"""The interface through which the controller has gradients reduced, and its plainest form."""

from __future__ import annotations

import enum
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.backend import RepairOff
from mmddp_guard.backend.events import Backward, Order, TorchCall, TorchEvents
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.errors import GuardError, Protocol, failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.state import Updates, Weights
from mmddp_guard.step.bugs import BugHandler
from mmddp_guard.step.collectives import CollectiveCheck
from mmddp_guard.step.drop.zero_fill import FailedStep
from mmddp_guard.step.host_copy import PendingValues
from mmddp_guard.step.losses import LossExchange
from mmddp_guard.step.record import Progress
from mmddp_guard.step.reporting import Reporter
from mmddp_guard.step.reports import LocalGradient
from mmddp_guard.step.stop import Stopper
from mmddp_guard.tracing.steps import StepTracer

FindArguments = Callable[[], 'backend.Arguments | None']


class Outcome(enum.Enum):
    """What a backward has done to this model's gradients."""

    OTHER_MODEL = enum.auto()
    ACCUMULATED = enum.auto()
    REDUCED = enum.auto()


class ReductionState(NamedTuple):
    """Where DDP's reduction stands, for a host that infers the steps.

    Attributes:
        awaits_backward: A forward has asked for a reduction that has not happened yet.
        awaits_more_gradients: A backward has reached some parameters, and promised another.
        is_bypassed: The guard drives the reducer, and no backward has gone through it so far.
        ranks_differ: The ranks had reached different parameters at the latest reduction.
    """

    awaits_backward: bool = False
    awaits_more_gradients: bool = False
    is_bypassed: bool = False
    ranks_differ: bool = False


class SyncEvents(Protocol):
    """The controller's events that a ``GradientSync`` detects."""

    def on_forward(self, find_arguments: FindArguments) -> None: ...

    def finish_deferred_reduction(self) -> None: ...


class SyncContext(NamedTuple):
    """The parts of the guard that a ``GradientSync`` works with."""

    weights: Weights
    updates: Updates
    progress: Progress
    channel: Channel
    trace: StepTracer
    collectives: CollectiveCheck
    losses: LossExchange
    reporter: Reporter
    stopper: Stopper
    bugs: BugHandler
    patches: Patches


class GradientSync:
    """Leaves the reduction to the wrapper. It serves one process, and wrappers without repair.

    The methods stand in the order of a step.

    Attributes:
        repair_off: Why gradients are not repaired. It is None if they are, or in one process.
        local_gradient: Of the latest backward, if it gave any and no loss scaler is in use.
        obstacle_to_drop, obstacle_after_error: Why no step, or no step that raised, can be dropped.
    """

    sees_forward = False
    obstacle_to_drop = obstacle_after_error = ''

    def __init__(self, context: SyncContext, repair_off: RepairOff | None) -> None:
        self._context, self.repair_off = context, repair_off
        self.local_gradient: LocalGradient | None = None
        self._ddp_will_reduce = False

    def install(self, events: SyncEvents) -> None:
        """Subscribe to torch's calls."""
        ddp = self._context.weights.ddp

        def on_forward(call: TorchCall) -> None:
            if ddp and call.args[0] is getattr(ddp, 'reducer', None) and torch.is_grad_enabled():
                self._ddp_will_reduce = ddp.require_backward_grad_sync
                events.on_forward(backend.forward_arguments)

        if ddp is not None:
            self.sees_forward = True
            TorchEvents.rebuild_buckets.listen(self._context.patches, Order.STEP, on_forward)

    def notice_mode(self) -> None:
        """Notice that the program has switched a mode of DDP on or off, such as ``join()``."""

    def begin_step(self) -> None:
        pass

    def note_total(self, total: Tensor, has_graph: bool) -> None:
        """Take this for the step's loss. Without ``has_graph`` it depends on no parameter."""
        if self.repair_off is not None and not has_graph:
            self._refuse_backward(total, f'gradient repair is off with {self._why_off()}')

    def _why_off(self) -> str:
        return '' if self.repair_off is None else self.repair_off.of(self._context.weights.wrapper)

    def _refuse_backward(self, total: Tensor, reason: str) -> None:
        def refuse(_: Tensor) -> None:
            raise GuardError(
                f'rank {self._context.channel.rank} has no loss with a graph, and {reason}. The '
                'other ranks would wait for its gradients. Return a loss that depends on the '
                'outputs on every batch, such as output.sum() * 0.'
            )

        if total.requires_grad:
            total.register_hook(refuse)

    def before_losses(self) -> int:
        """Return a number that is equal on all ranks that send their losses at the same point."""
        step = self._context.progress.step
        if self.repair_off is not None and step.is_open:
            self._context.collectives.post()  # no vote will follow backward
        return place_of(step.run, step.is_open)

    def must_reduce_before(self, call: Backward) -> bool:
        """Return whether a deferred reduction must be finished ahead of this backward."""
        return False

    def before_backward(self, call: Backward) -> Backward:
        """Return the backward to run in place of ``call``."""
        return call

    def on_backward_error(self, call: Backward) -> None:
        """Stop the job if the reason for the error is known."""

    def after_backward(self, call: Backward) -> Outcome:
        """Finish the reduction, if this backward was the last before it."""
        context = self._context
        if context.trace.has_ended_backward:
            context.collectives.check()
        cause = nonfinite.MAYBE_AVERAGED if context.channel.peers else nonfinite.FROM_A_FINITE_LOSS
        self.local_gradient = (
            None if context.updates.is_scaled else sum_of(context.weights.first_gradient(), cause)
        )
        is_reduced = self._ddp_will_reduce or (context.weights.ddp is None)
        self._ddp_will_reduce = False
        is_open = context.progress.step.is_open
        return Outcome.REDUCED if is_reduced and is_open else Outcome.ACCUMULATED

    @property
    def has_deferred_reduction(self) -> bool:
        return False

    def finish_deferred_reduction(self) -> None:
        """Finish a reduction that has waited for a further backward, which did not come."""

    def require_reduced(self) -> None:
        """Stop the job if gradients that were due to be reduced have not been."""

    def describe_update(self) -> tuple[bool, bool]:
        """Return whether the update had averaged gradients, and whether it had local ones too."""
        ddp = self._context.weights.ddp
        # The peers may still be in backward, and DDP is then about to raise on this rank.
        return ddp is None or not backend.has_unfinished_reduction(ddp), False

    def leave_failed_step(self, failed: FailedStep) -> None:
        """Join what the other ranks still launch in a dropped step, and then start afresh."""
        failed.give_up()
        failed.catch_up()

    def end_step(self) -> None:
        pass

    def disabled(self) -> GradientSync:
        """Return what takes over after a bug of the guard."""
        return DisabledSync(self._context, None)

    @property
    def state(self) -> ReductionState:
        return ReductionState()

    def never_used_parameters(self) -> tuple[str, ...]:
        return ()


class DisabledSync(GradientSync):
    """Does nothing at all, after a bug of the guard where it never drove the reduction."""

    def before_losses(self) -> int:
        return 0

    def after_backward(self, call: Backward) -> Outcome:
        return Outcome.OTHER_MODEL


def place_of(
    steps: int, in_step: bool, reductions: int = 0, is_owed: bool = False, again: bool = False
) -> int:
    """Return a number for a point of training. ``again`` is a second reduction of one forward."""
    flags = sum(bit for bit, is_set in ((1, in_step), (2, is_owed), (4, again)) if is_set)
    return (steps % 2**24 << 32 | reductions % 2**32) << 3 | flags


@failsafe('a verdict may not name the rank that made a NaN')
def sum_of(gradient: Tensor | None, cause: Cause) -> LocalGradient | None:
    """Start copying the gradient's sum to the host. It is finite only if the gradient is."""
    if gradient is None:
        return None
    return LocalGradient(PendingValues(backend.wide_sum(gradient)), cause)
