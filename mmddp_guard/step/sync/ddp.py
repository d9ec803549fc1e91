"""Gradient repair for DDP: when its buckets may leave, and how its reduction always finishes."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend import RepairOff
from mmddp_guard.backend.autograd import Node, is_placeholder, nodes_behind
from mmddp_guard.backend.events import Backward, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.errors import GuardError
from mmddp_guard.step.drop.zero_fill import FailedStep
from mmddp_guard.step.log_vars import LogVars
from mmddp_guard.step.losses import Exchange
from mmddp_guard.step.record import StepPhase
from mmddp_guard.step.reports import LocalGradient
from mmddp_guard.step.sync.base import (
    GradientSync,
    Outcome,
    ReductionState,
    SyncContext,
    SyncEvents,
    place_of,
    sum_of,
)
from mmddp_guard.step.sync.disabled import DisabledDdpSync
from mmddp_guard.step.sync.reducer import ReducerDriver
from mmddp_guard.step.sync.reduction import Reductions
from mmddp_guard.step.sync.sync_layers import SyncLayers


class DdpSync(GradientSync):
    """Makes every rank launch the same collectives in the same order during backward.

    DDP's ``prepare_for_backward`` is postponed from the end of forward to the start of backward.
    After backward the ranks vote, and each marks the parameters that it missed as ready.

    A rank that misses a parameter so launches its bucket late. That is harmless while buckets are
    the only traffic. If backward has collectives of its own, all ranks *hold* their buckets: until
    the last synchronised layer's backward has run, or, for any other collective, to the end.

    Args:
        driver: The class that drives the reducer, or the reducers of the submodules.
        may_drop: A step with a NaN may be dropped, so no communication hook may keep that NaN.
    """

    sees_forward = True

    def __init__(
        self,
        context: SyncContext,
        ddp: DistributedDataParallel,
        driver: type[ReducerDriver],
        may_drop: bool,
    ) -> None:
        super().__init__(context, None)
        self._ddp, self._may_drop = ddp, may_drop
        channel, patches = context.channel, context.patches
        self._reducer = driver(ddp, channel.rank, patches, context.bugs.contain(self._on_ready))
        self._reductions = Reductions(ddp, self._reducer, channel)
        self._layers = SyncLayers(ddp, channel, patches, self._may_be_in_forward)
        self._totals: set[Node] = set()  # those parsed in this step
        self._layers_left = self._reductions_at_update = 0
        self._launches = self._launches_before = 0  # of collectives that Python sees
        self._count_before: int | None = None  # of all collectives, before the first backward
        self._layers_had_collectives = self._comm_hook_launches = False
        patches.on_undo(self._reductions.stop_deferring)
        context.trace.follow(ddp)

    def install(self, events: SyncEvents) -> None:
        self._events, patches = events, self._context.patches
        contain = self._context.bugs.contain
        TorchEvents.rebuild_buckets.listen(patches, Order.STEP, contain(self._on_forward))
        TorchEvents.collective.listen(patches, Order.STEP, contain(self._on_collective))
        TorchEvents.prepare_for_backward.subscribe(patches, Order.STEP, self._on_forward_end)

    def notice_mode(self) -> None:
        was_off = self.repair_off
        if was_off is None or was_off is RepairOff.JOIN:
            self.repair_off = backend.reducer_mode(self._ddp)
        if was_off is RepairOff.JOIN and self.repair_off is not was_off:
            self._reset(must_hold=True)

    def begin_step(self) -> None:
        if self._clears_nan:
            self._reducer.hold_from_now_on()

    @property
    def _clears_nan(self) -> bool:
        """Whether a communication hook may keep what it is given, as PowerSGD's does its errors."""
        return self._may_drop and backend.has_comm_hook_with_state(self._ddp)

    # Forward.

    def _may_be_in_forward(self) -> bool:
        step = self._context.progress.step
        is_on = self.repair_off is None and not self._context.bugs.is_disabled
        return is_on and step.is_open and step.phase is not StepPhase.BACKWARD

    def _on_forward(self, call: TorchCall) -> None:
        if not torch.is_grad_enabled():
            return
        if self._reducer.owns(call.args[0]):
            self._events.on_forward(backend.forward_arguments)
        else:  # another model's buckets are collectives in backward that Python never sees
            self._reducer.hold_from_now_on()
            if self._context.channel.peers:
                self.obstacle_to_drop = 'a second DDP model takes part'

    def _on_collective(self, call: TorchCall) -> None:
        if call.name == backend.MONITORED_BARRIER:
            return
        self._launches += 1
        if call.name not in backend.POINT_TO_POINT:
            self._layers.note_collective(call.args[0])
            if self._reducer.is_prepared and self._context.trace.in_backward:
                # So the order on record is the same, whichever parameter a rank reaches first.
                self._trace_reduction()

    def _on_forward_end(self, proceed: Proceed, call: TorchCall) -> None:
        """Postpone ``prepare_for_backward``. Unlike ``no_sync``, that still syncs buffers."""
        is_ddps_call = self._reducer.owns(call.args[0]) and not self._reducer.is_preparing
        if is_ddps_call:
            self._context.reporter.note_repairs(self._reducer.take_repairs())
        if not (is_ddps_call and self._reducer.postpone(*call.args[:2])):
            proceed(call)

    def note_total(self, total: Tensor, has_graph: bool) -> None:
        super().note_total(total, has_graph)
        self._reductions.note_total(total)
        if total.grad_fn is not None and self._context.progress.step.is_open:
            self._totals.add(total.grad_fn)

    def before_losses(self) -> int:
        super().before_losses()
        return self._place(again=False)

    def _place(self, again: bool) -> int:
        step, reducer = self._context.progress.step, self._reducer
        return place_of(
            step.run, step.is_open, reducer.count, reducer.is_owed and step.is_open, again
        )

    # Backward.

    def must_reduce_before(self, call: Backward) -> bool:
        return self._reductions.must_reduce_before(call)

    def before_backward(self, call: Backward) -> Backward:
        """Let the buckets overlap with backward if that is safe, and add SyncBN layers."""
        reducer, layers = self._reducer, self._layers
        self._reductions.begin_backward(call)
        self.local_gradient, self._launches_before, self._layers_left = None, self._launches, 0
        has_unknowns = layers.met_new_function or self._layers_had_collectives
        must_hold = reducer.holds or layers.any_recorded or has_unknowns
        if reducer.is_owed:
            if not (reducer.is_prepared or must_hold):
                reducer.prepare()
            how = 'overlapping' if reducer.is_prepared else 'held'
            self._context.reporter.debug('backward, with buckets %s', how)
        self._count_before = None if reducer.count else self._launch_count()
        return self._with_sync_layers(call) if layers.any_recorded else call

    def _with_sync_layers(self, call: Backward) -> Backward:
        """Add a zero gradient for each synchronised layer that only other ranks' losses use."""
        nodes, extra = self._layers.nodes(), self._extra_roots(call)
        nodes -= self._layers.nodes()  # which leaves those that this backward runs, on every rank
        self._layers_left = len(nodes)
        for node in nodes:
            node.register_hook(self._context.bugs.contain(self._after_sync_layer))
        zeros = map(torch.zeros_like, extra)
        return Backward([*call.roots, *extra], [*call.gradients, *zeros], call.retain_graph)

    def _extra_roots(self, call: Backward) -> list[Tensor]:
        reached, index_of = nodes_behind(call.roots), self._reducer.parameters.index_of
        is_foreign = reached.isdisjoint(self._totals) and reached.isdisjoint(index_of)
        if is_foreign and not self._is_placeholder(call):
            return []
        roots = self._layers.roots_for(reached, call.retain_graph)
        if roots:
            self._reducer.note_backward(roots)
            behind = nodes_behind(roots) - reached
            self._reducer.note_sync_layers(
                len(roots), [index_of[n] for n in behind if n in index_of]
            )
        return roots

    def _is_placeholder(self, call: Backward) -> bool:
        """Return whether the user differentiates a constant of their own, in place of a loss."""
        return self._context.progress.step.is_open and is_placeholder(nodes_behind(call.roots))

    def _after_sync_layer(self, *_: object) -> None:
        """Release the buckets after the last synchronised layer. It runs in autograd's thread."""
        self._layers_left -= 1
        if self._layers_left:
            return
        # Only a collective from here on could meet a bucket. But those so far may not all have
        # been the layers' own, so a step without such layers holds its buckets.
        self._launches_before, self._layers_had_collectives = self._launches, True
        layers = self._layers
        if not (layers.any_recorded or layers.met_new_function) and self._reducer.can_release:
            text = 'SyncBN is done, so the buckets overlap with the rest of backward'
            self._context.reporter.debug(text)
            self._trace_reduction()
            self._reducer.release()

    def _on_ready(self, is_last: bool) -> None:
        """Note that the first or the last parameter is ready. It runs in autograd's thread."""
        if self._reducer.is_prepared:
            self._trace_reduction()
            if is_last:
                if self._reductions.running is None:  # DDP is about to write the averages
                    self._keep_local_gradient()
                self._context.trace.wait_for_reduction()

    def _keep_local_gradient(self) -> None:
        if self.local_gradient is None and not self._context.updates.is_scaled:
            is_in_place = getattr(self._ddp, 'gradient_as_bucket_view', False)
            is_averaged = is_in_place and self._reducer.is_prepared
            cause = nonfinite.MAYBE_AVERAGED if is_averaged else nonfinite.FROM_A_FINITE_LOSS
            gradient = self._reducer.parameters.last_gradient(self._reductions.newly_ready)
            self.local_gradient = sum_of(gradient, cause)

    def after_backward(self, call: Backward) -> Outcome:
        reductions, reducer, context = self._reductions, self._reducer, self._context
        if not (reductions.newly_ready or reductions.total_ran or self._is_placeholder(call)):
            return Outcome.OTHER_MODEL
        if self.repair_off is not None and context.trace.has_ended_backward:
            context.collectives.check()
        if self._has_launched_collectives():
            reducer.hold_from_now_on()
        self._keep_local_gradient()
        if self._clears_nan and not (context.updates.is_scaled or reducer.is_prepared):
            self._clear_nan()
        if reductions.needs_second_reduction():
            place = self._place(again=True)
            context.losses.send(Exchange(LogVars.pending({}), context.progress.step, place, False))
            context.losses.collect()  # which raises unless all ranks do this
            reducer.reopen()
        if not reducer.is_owed:
            context.reporter.debug('gradients stay on this rank')
            reducer.keep_local()
        elif reductions.is_complete() or not (call.retain_graph or reductions.newly_ready):
            self._reduce()
            return Outcome.REDUCED
        elif not call.retain_graph:
            context.reporter.debug(
                'some gradients are missing, and another backward may bring them'
            )
            reductions.defer(self._events.finish_deferred_reduction)
        return Outcome.ACCUMULATED

    def _has_launched_collectives(self) -> bool:
        """Return whether this backward had collectives other than buckets and SyncBN's."""
        is_comm_hook = self._reducer.is_prepared and self._comm_hook_launches
        if self._launches > self._launches_before and not is_comm_hook:
            return True
        # Compiled code launches from C++. The first backward is held, so no bucket counts.
        is_counted = self._count_before is not None and not self._layers_had_collectives
        return is_counted and self._launch_count() != self._count_before

    def _launch_count(self) -> int | None:
        return backend.launch_count(backend.ddp_parts(self._ddp)[0].process_group)

    def _clear_nan(self) -> None:
        gradients = self._context.weights.gradients([None])
        if not backend.are_finite(gradients):
            self.local_gradient = LocalGradient(math.nan, nonfinite.FROM_A_FINITE_LOSS)
            for gradient in filter(backend.has_own_data, gradients):
                gradient.zero_()

    # The reduction.

    def _reduce(self) -> None:
        reducer, trace, collectives = self._reducer, self._context.trace, self._context.collectives
        reduction = self._reductions.begin()
        was_held, launches = not reducer.is_prepared, self._launches
        reducer.has_voted = True  # once the reduction is on record, there is no way back
        collectives.post(*trace.begin_reduction(self._context.progress.step.run))
        unused = reduction.send_vote().idle
        self._context.reporter.debug(
            'reducing, with %d parameters unused on this rank', len(unused)
        )
        if reducer.must_hold:
            # All ranks hold, so none is blocked in its reducer. Hearing from them first means that
            # our buckets cannot pair up with some other collective of theirs.
            reduction.collect_votes()
            collectives.check()
        if not reducer.has_launched_all:
            trace.wait_for_reduction()
        reduction.launch_buckets()
        trace.end_reduction()
        collectives.note_reduction()
        if was_held:
            self._comm_hook_launches = self._launches > launches
        self._layers.met_new_function = False
        reduction.collect_votes()
        collectives.check()
        reduction.commit()
        self._reductions.running = None
        if not self._context.progress.step.is_open:
            self._context.reporter.note_repairs(reducer.take_repairs())

    def _trace_reduction(self) -> None:
        self._context.trace.begin_reduction(self._context.progress.step.run)

    @property
    def has_deferred_reduction(self) -> bool:
        return self._reductions.is_deferred

    def finish_deferred_reduction(self) -> None:
        self._reduce()

    def require_reduced(self) -> None:
        if self._reductions.has_unreduced_gradients:
            raise GuardError(
                f"rank {self._context.channel.rank}'s step ended with gradients that were never "
                'reduced: backward reached only some parameters, and retain_graph=True promised '
                'another. Call backward() on the total from parse_losses, or end with '
                'retain_graph=False.'
            )

    def describe_update(self) -> tuple[bool, bool]:
        if self.repair_off is not None:
            return super().describe_update()
        earlier, self._reductions_at_update = self._reductions_at_update, self._reducer.count
        return earlier != self._reducer.count, self._reducer.has_local_gradients

    # The end of the step.

    def leave_failed_step(self, failed: FailedStep) -> None:
        reducer, trace = self._reducer, self._context.trace

        def flush() -> None:
            self._trace_reduction()
            reducer.flush()
            trace.end_reduction()

        self._reductions.stop_deferring()
        has_begun = reducer.has_begun
        if has_begun:  # the peers must know that this rank will reduce
            self._trace_reduction()
        failed.give_up(reducer.must_hold, reducer.has_launched_all)
        if has_begun:
            flush()
        reports = failed.catch_up(flush).values()
        if any(report.lost_its_wait for report in reports):
            flush()  # that rank's reducer still expects gradients, and only a reduction ends that
        self._reset(must_hold=any(report.must_hold for report in reports))

    def _reset(self, must_hold: bool) -> None:
        self._reductions.stop_deferring()
        self._reductions.running = None
        self._reducer.reset(must_hold)
        self._layers.restart()

    def end_step(self) -> None:
        self._layers.forget()
        self._totals.clear()
        self._reductions.end_step()
        self._context.reporter.note_repairs(self._reducer.take_repairs())

    def disabled(self) -> GradientSync:
        finish_deferred = self._events.finish_deferred_reduction
        return DisabledDdpSync(self._context, self._reductions, finish_deferred)

    @property
    def state(self) -> ReductionState:
        return self._reductions.state

    def never_used_parameters(self) -> tuple[str, ...]:
        parameters = self._reducer.parameters
        if parameters.finds_unused or self._reducer.count < 2:  # stock finishes such a job too
            return ()
        never_reached = self._reducer.never_reached
        return parameters.named(i for i in never_reached if parameters.tensors[i].requires_grad)
