"""Decides, around each ``backward()``, when DDP's buckets may leave."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.repairs import Repair
from mmddp_guard.errors import GuardError
from mmddp_guard.patching import Patches
from mmddp_guard.step.branches import SyncedBranches
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.graph import is_placeholder, nodes_behind
from mmddp_guard.step.reduction import Observer, Reduction
from mmddp_guard.torch_compat import Node

_Run = Callable[[Sequence[Any], Sequence[Any]], None]


class GradientRepair:
    """Makes every rank launch the same collectives in the same order during backward.

    A rank that misses a parameter launches its bucket late. That is harmless while buckets are
    the only traffic. If backward has collectives of its own, all ranks hold their buckets until
    it has ended.

    Args:
        require_same_backward: Raises unless all ranks are about to reduce a second time.

    Attributes:
        after_reduction: may raise, which keeps the step from the optimizer.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        channel: Channel,
        patches: Patches,
        report: Callable[[Sequence[Repair]], None],
        require_same_backward: Callable[[], None],
        observer: Observer,
    ) -> None:
        self.reduction = Reduction(ddp, channel, patches, report, observer)
        self._branches = SyncedBranches(ddp, channel, patches)
        self._require_same_backward = require_same_backward
        self._ddp, self._rank = ddp, channel.rank
        self._in_step = self._in_backward = False
        self._totals: set[Node] = set()  # those parsed in this step
        self._total_ran = False
        self._launches = 0
        self._comm_hook_launches = False
        self.after_reduction: Callable[[], None] = lambda: None
        torch_compat.intercept_backward(patches, self._intercept)
        # Another model's buckets are collectives in backward too, and Python never sees them.
        torch_compat.watch_other_models(patches, ddp, self.reduction.hold_from_now_on)

    def note_collective(self, group: Any, pairwise: bool) -> None:
        self._launches += 1
        if not pairwise:
            self._branches.note_collective(group)

    def note_total(self, total: Tensor) -> None:
        """A backward through this tensor is the step's, even if it reaches no parameter."""

        def ran(*_: Any) -> None:
            self._total_ran = True

        if total.grad_fn is not None:
            total.grad_fn.register_hook(ran)
            if self._in_step:
                self._totals.add(total.grad_fn)

    def begin_step(self) -> None:
        self._in_step = self._branches.recording = True

    def end_step(self) -> None:
        self._in_step = self._branches.recording = False
        self.reduction.conclude()
        self._branches.forget()
        self._totals.clear()

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """For the backward by which a failed step's buckets are flushed."""
        self._in_backward, self._branches.recording = True, False
        try:
            yield
        finally:
            self._in_backward = False

    def reset(self, must_hold: bool) -> None:
        self.reduction.reset(must_hold)
        self._branches.restart()

    def reset_alone(self) -> None:
        if self.reduction.has_begun:
            with self.standing_by():
                self.reduction.flush()
        self.reset(self.reduction.must_hold)

    def require_reduced(self) -> None:
        """Stop if the step ends with gradients that DDP was due to reduce, and did not."""
        if self.reduction.owed and self.reduction.parameters.ready:
            raise GuardError(
                f"rank {self._rank}'s step ended with gradients that were never reduced: backward "
                'reached only some parameters, and retain_graph=True promised another. Call '
                'backward() on the total from parse_losses, or end with retain_graph=False.'
            )

    def _intercept(
        self, run: _Run, roots: Sequence[Any], gradients: Sequence[Any], retain_graph: bool
    ) -> None:
        if self._in_backward:  # a reentrant checkpoint, or our own touch
            return run(roots, gradients)
        self._in_backward, self._branches.recording = True, False
        try:
            return self._backward(run, roots, gradients, retain_graph)
        finally:
            self._in_backward, self._branches.recording = False, self._in_step

    def _backward(
        self, run: _Run, roots: Sequence[Any], gradients: Sequence[Any], retain_graph: bool
    ) -> None:
        reduction, branches = self.reduction, self._branches
        hold = reduction.holds or branches.any_recorded or branches.met_new_function
        if reduction.owed and not (reduction.armed or hold):
            reduction.arm()
        anchors = self._anchors(roots, retain_graph) if branches.any_recorded else []

        ready_before, launches_before = len(reduction.parameters.ready), self._launches
        self._total_ran = False
        run([*roots, *anchors], [*gradients, *map(torch.zeros_like, anchors)])

        reached_model = len(reduction.parameters.ready) > ready_before
        if not (reached_model or self._total_ran or self._is_stand_in(roots)):
            return  # another model's backward
        if self._launches > launches_before and not (reduction.armed and self._comm_hook_launches):
            reduction.hold_from_now_on()
        if self._continues_repaired_backward(reduction.parameters.ready[ready_before:]):
            self._require_same_backward()
            reduction.reopen()
        if not reduction.owed:
            reduction.keep_local()
        elif self._total_ran or not retain_graph or reduction.would_complete_unguarded():
            self._complete()

    def _complete(self) -> None:
        held, launches_before = not self.reduction.armed, self._launches
        self.reduction.complete()
        if held:
            self._comm_hook_launches = self._launches > launches_before
        self._branches.met_new_function = False
        if not self._in_step:
            self.reduction.conclude()
        self.after_reduction()

    def _continues_repaired_backward(self, ready: Sequence[int]) -> bool:
        """Whether this backward brings gradients for which an earlier one was topped up."""
        return (
            not self.reduction.owed
            and not self.reduction.topped_up.isdisjoint(ready)
            and self._ddp.require_backward_grad_sync
        )

    def _is_stand_in(self, roots: Sequence[Any]) -> bool:
        """Whether the user differentiates a constant of their own, in place of a loss."""
        return self._in_step and is_placeholder(nodes_behind(roots))

    def _anchors(self, roots: Sequence[Any], retain_graph: bool) -> list[Tensor]:
        fed = nodes_behind(roots)
        index_of = self.reduction.parameters.index_of
        if (
            fed.isdisjoint(self._totals)
            and fed.isdisjoint(index_of)
            and not self._is_stand_in(roots)
        ):
            return []
        anchors = self._branches.anchors_for(fed, retain_graph)
        if anchors:
            behind = nodes_behind(anchors) - fed
            self.reduction.note_anchors(
                len(anchors), [index_of[n] for n in behind if n in index_of]
            )
        return anchors
