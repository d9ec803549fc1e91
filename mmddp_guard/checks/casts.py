"""Stops a job whose parameters have lost DDP's hooks, by a cast or a move after the wrap."""

from __future__ import annotations

import itertools
import sys
from typing import Iterator

from torch import nn

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import averaging
from mmddp_guard.errors import failsafe
from mmddp_guard.records.schema import Site
from mmddp_guard.records.stacks import outwards, site_of
from mmddp_guard.step.batches import Forward
from mmddp_guard.step.listener import PreventedDrift, Result
from mmddp_guard.step.record import StepRecord

_UNCHECKED = 'a cast after the DDP wrap is noticed only as drift'


class CastCheck(Check):
    """DDP hooks on to each parameter's gradient accumulator, and a cast gives it a new one.

    All accumulators are compared after a module was cast. Each forward also compares one, in turn,
    which finds a cast through ``.data``.
    """

    lost = _UNCHECKED

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        weights = context.weights
        named = weights.module.named_parameters() if context.channel.peers else ()
        self._hooked = {
            id(p): (name, p, backend.accumulator(p)) for name, p in named if name in weights.reduced
        }
        self._in_turn = itertools.cycle(self._hooked)
        self._exchange = TimedExchange[int](context.channel, 'gradients after a cast')
        self._was_cast, self._site, self._updates = False, Site(), 0
        self._unhooked: dict[str, nn.Parameter] = {}  # at the latest forward that asked to reduce
        if self._hooked:
            TorchEvents.module_apply.subscribe(context.patches, Order.STEP, self._on_apply)

    def _on_apply(self, proceed: Proceed, call: TorchCall) -> object:
        earlier = self._kinds(call.args[0])
        result = proceed(call)
        if not self._was_cast and earlier != self._kinds(call.args[0]):
            self._was_cast, self._site = True, site_of(outwards(sys._getframe()))
        return result

    @failsafe(_UNCHECKED)
    def _kinds(self, module: nn.Module) -> list[object]:
        parameters = module.parameters(recurse=False)
        return [(p.dtype, p.device) for p in parameters if id(p) in self._hooked]

    def _is_unhooked(self, identity: int) -> bool:
        _, parameter, accumulator = self._hooked[identity]
        return parameter.requires_grad and backend.accumulator(parameter) is not accumulator

    def on_forward(self, step: StepRecord, first: Forward | None) -> Iterator[Result]:
        ddp, self._unhooked = self.context.weights.ddp, {}
        if ddp is None or not self._hooked:
            return
        if self._is_unhooked(next(self._in_turn)):
            self._was_cast = True
        if not (self._was_cast and backend.ddp_parts(ddp)[0].require_backward_grad_sync):
            return
        self._unhooked = dict(self._hooked[i][:2] for i in self._hooked if self._is_unhooked(i))
        trained = sum(parameter.requires_grad for _, parameter, _ in self._hooked.values())
        # The guard would finish this reduction, which cannot be done without the hooks.
        would_reduce = self.context.marks_steps or (
            len(self._unhooked) < trained and ddp.module.training
        )
        if self._unhooked and step.is_open and would_reduce:
            yield self._finding(step)

    def before_update(self, step: StepRecord) -> Iterator[Result]:
        """Compare the gradients, since an unedited script may average them itself."""
        if not (self._unhooked and self.context.channel.peers):
            return
        self._updates += 1
        if self._updates & (self._updates - 1):  # only at growing intervals
            return
        given = ((n, p.grad) for n, p in self._unhooked.items() if backend.has_own_data(p.grad))
        checksum = backend.fingerprint(given)  # type: ignore[arg-type]
        answers = self._exchange.exchange(self._updates, checksum, is_patient=True)
        if answers.differ or not answers.are_complete:  # a rank that kept its hooks waits in DDP
            yield self._finding(step)

    def _finding(self, step: StepRecord) -> PreventedDrift:
        rank, names = self.context.channel.rank, list(self._unhooked)
        return PreventedDrift(averaging.after_cast(rank, step.number, step.when, names, self._site))
