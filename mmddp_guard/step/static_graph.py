"""Names what changed under ``static_graph``. torch tells only that something has, a step later."""

from __future__ import annotations

from typing import Iterable

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.diagnosis import places
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import Finding
from mmddp_guard.state import Progress
from mmddp_guard.step.reducer import ReducedParameters
from mmddp_guard.wording import by_module


class StaticGraphCheck:
    """DDP expects the parameters of the first backward in every later one."""

    def __init__(self, ddp: DistributedDataParallel, rank: int, patches: Patches) -> None:
        self._ddp, self._rank = ddp, rank
        self._parameters = ReducedParameters(ddp, patches, lambda _: None)
        self._first: set[int] | None = None
        self._latest: set[int] = set()

    def end_backward(self) -> None:
        self._latest = set(self._parameters.ready) or self._latest
        self._first = self._first or self._latest
        self._parameters.forget()

    def find_missing(self, progress: Progress) -> Finding | None:
        """Before an update."""
        missing = (self._first or set()) - self._latest
        is_stuck = missing and backend.has_unfinished_reduction(self._ddp)
        return self._finding(progress, 'no longer used', missing) if is_stuck else None

    def find_added(self, progress: Progress, roots: Iterable[Tensor]) -> Finding | None:
        """After a backward that raised."""
        index_of = self._parameters.index_of
        reached = {index_of[node] for node in nodes_behind(roots) if node in index_of}
        added = reached - self._first if self._first else set()
        return self._finding(progress, 'newly used', added) if added else None

    def _finding(self, progress: Progress, what: str, indices: set[int]) -> Finding:
        lines = [f'{what} these parameters:', *by_module(self._parameters.named(indices), 6)]
        return Finding(
            'mismatch',
            (self._rank,),
            progress.steps,
            f"rank {self._rank}'s graph changed {progress.when}, under static_graph",
            [places.sides({self._rank: lines})],
            'with static_graph=True, every step must use the same parameters. Turn it off, and '
            'the guard repairs such steps.',
        )
