"""Names what changed under ``static_graph``. torch tells only that something has, a step later."""

from __future__ import annotations

from typing import NoReturn

from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend import RepairOff
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.backend.events import Backward
from mmddp_guard.diagnosis import places
from mmddp_guard.records.schema import Finding
from mmddp_guard.step.sync.base import GradientSync, Outcome, SyncContext
from mmddp_guard.step.sync.parameters import ReducedParameters
from mmddp_guard.wording import by_module


class StaticGraphSync(GradientSync):
    """Repairs nothing, since DDP expects the first backward's parameters in every later one."""

    def __init__(self, context: SyncContext, ddp: DistributedDataParallel) -> None:
        super().__init__(context, RepairOff.STATIC_GRAPH)
        self._ddp = ddp
        self._parameters = ReducedParameters(ddp, context.patches, lambda _: None)
        self._first: set[int] = set()
        self._latest: set[int] = set()

    def on_backward_error(self, call: Backward) -> None:
        index_of = self._parameters.index_of
        reached = {index_of[node] for node in nodes_behind(call.roots) if node in index_of}
        if self._first and reached - self._first:
            self._stop('newly used', reached - self._first)

    def after_backward(self, call: Backward) -> Outcome:
        self._latest = set(self._parameters.ready) or self._latest
        self._first = self._first or self._latest
        self._parameters.forget()
        return super().after_backward(call)

    def require_reduced(self) -> None:
        missing = self._first - self._latest
        if missing and backend.has_unfinished_reduction(self._ddp):
            self._stop('no longer used', missing)

    def _stop(self, what: str, indices: set[int]) -> NoReturn:
        rank, step = self._context.channel.rank, self._context.progress.step
        lines = [f'{what} these parameters:', *by_module(self._parameters.named(indices), 6)]
        finding = Finding(
            'mismatch',
            (rank,),
            step.number,
            f"rank {rank}'s graph changed {step.when}, under static_graph",
            [places.sides({rank: lines})],
            'with static_graph=True, every step must use the same parameters. Turn it off, and '
            'the guard repairs such steps.',
        )
        self._context.stopper.stop(finding)
