"""Gradient repair for FSDP2, whose reduce-scatter leaves out the parameters without a gradient."""

from __future__ import annotations

import collections

import torch
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.backend import FsdpUnit
from mmddp_guard.backend.events import Backward, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.bitmask import mask_of, numbers_in
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.errors import DisagreementError
from mmddp_guard.records.schema import FSDP_FIX
from mmddp_guard.step.drop.zero_fill import FailedStep
from mmddp_guard.step.sync.base import GradientSync, Outcome, SyncContext, SyncEvents, sum_of

_TOPIC = 'fsdp units'


class FsdpSync(GradientSync):
    """Before each unit's reduce-scatter, a rank tells which of its parameters have a gradient.

    Only a rank that lacks some waits for the peers. It gives zeros to those that any peer has, so a
    parameter that no rank used keeps its ``.grad``, and a healthy step sends what stock does.
    """

    sees_forward = True

    def __init__(self, context: SyncContext) -> None:
        super().__init__(context, None)
        self._root, self._channel = context.weights.module, context.channel
        self._names = backend.fsdp_units(self._root)
        self._numbers = {unit: number for number, unit in enumerate(self._names)}
        self._unanswered: collections.deque[tuple[FsdpUnit, int]] = collections.deque()
        self._unused: dict[int, list[str]] = {}
        self._has_run = False  # the running backward has reached this model
        if not backend.can_reset_fsdp(self._root):
            self.obstacle_after_error = "this torch's FSDP2 cannot leave a step half-way"

    def install(self, events: SyncEvents) -> None:
        def on_forward(call: TorchCall) -> None:
            if backend.starting_fsdp_root(call.args[0]) is self._root and torch.is_grad_enabled():
                events.on_forward(lambda: (call.args[2], call.args[3]))

        patches = self._context.patches
        TorchEvents.fsdp_forward.listen(patches, Order.STEP, on_forward)
        TorchEvents.fsdp_unshard.subscribe(patches, Order.STEP, self._naming_the_unit)
        TorchEvents.fsdp_reduce.subscribe(patches, Order.STEP, self._on_reduce_scatter)

    def note_total(self, total: Tensor, has_graph: bool) -> None:
        if not has_graph:
            self._refuse_backward(total, 'FSDP2 needs one')

    def _label(self, unit: FsdpUnit) -> str:
        return self._names[unit] or type(self._root).__name__

    def _naming_the_unit(self, proceed: Proceed, call: TorchCall) -> object:
        """Record the unit's name with its collectives, or two of one size would pair up unseen."""
        unit, recorder = call.args[0], self._context.trace.recorder
        if recorder is None or unit not in self._names:
            return proceed(call)
        with recorder.in_unit(self._label(unit)):
            return proceed(call)

    def _on_reduce_scatter(self, proceed: Proceed, call: TorchCall) -> object:
        if call.args[0] in self._names:
            self._context.bugs.run(self._repair, call.args[0])
        return self._naming_the_unit(proceed, call)

    def _repair(self, unit: FsdpUnit) -> None:
        self._has_run = True
        present = backend.unit_gradients(unit)
        reached = mask_of(index for index in present if present[index])
        # A unit that runs twice comes here without gradients too. The root comes once.
        if not (reached or (present and not self._names[unit])):
            return
        self._channel.post(_TOPIC, b'%x %x' % (self._numbers[unit], reached))
        self._unanswered.append((unit, reached))
        if not all(present.values()):
            for index in numbers_in(self._hear_peers() & ~reached):
                backend.give_zero_gradient(unit, index)

    def _hear_peers(self) -> int:
        """Return the parameters of the latest unit that have a gradient on any rank."""
        channel, used = self._channel, 0
        while self._unanswered:
            unit, used = self._unanswered.popleft()
            masks = [(1 << channel.rank, used)]
            for reply in channel.collect(_TOPIC, f'to reduce the FSDP unit {self._label(unit)}'):
                number, mask = (int(word, 16) for word in reply.payload.split())
                if number != self._numbers[unit]:
                    other = self._label(list(self._names)[number])
                    reason = f'they reduced different FSDP units, {self._label(unit)} and {other}'
                    channel.fail(DisagreementError(reason, FSDP_FIX))
                masks.append((reply.senders, mask))
                used |= mask
            for ranks, mask in masks:
                names = [backend.unit_parameter_name(unit, at) for at in numbers_in(used & ~mask)]
                for rank in numbers_in(ranks) if names else ():
                    self._unused.setdefault(rank, []).extend(names)
        return used

    def after_backward(self, call: Backward) -> Outcome:
        context = self._context
        if not self._has_run:
            return Outcome.OTHER_MODEL
        self._has_run = False
        context.collectives.post()
        context.collectives.check()
        self._hear_peers()
        unused, self._unused = self._unused, {}
        repairs = [Repair(Kind.UNUSED_PARAMETERS, r, tuple(unused[r])) for r in sorted(unused)]
        context.reporter.note_repairs(repairs)
        shard = None if context.updates.is_scaled else context.weights.first_gradient()
        self.local_gradient = sum_of(shard, nonfinite.IN_A_SHARD)
        return Outcome.REDUCED

    def leave_failed_step(self, failed: FailedStep) -> None:
        super().leave_failed_step(failed)
        self._unanswered.clear()
        self._unused, self._has_run = {}, False
        backend.reset_fsdp(self._root, list(self._names))
