"""Decides, around each ``backward()``, when DDP's buckets may leave."""

from __future__ import annotations

import contextlib
import threading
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
_deferring: list[GradientRepair] = []


class GradientRepair:
    """Makes every rank launch the same collectives in the same order during backward.

    A rank that misses a parameter launches its bucket late. That is harmless while buckets are
    the only traffic. If backward has collectives of its own, all ranks hold their buckets until
    it has ended.

    A backward that misses parameters may be followed by another that brings them. Unless it was the
    step's whole loss, the reduction is *deferred* until something needs it to be complete.

    Args:
        require_same_backward: Raises unless all ranks are about to reduce a second time.

    Attributes:
        after_reduction: each may raise, which keeps the step from the optimizer.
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
        self._deferred: tuple[int, Patches] | None = None  # with the thread that trains
        self._own = set(map(id, self.reduction.parameters.tensors))
        self._launches = 0
        self._comm_hook_launches = False
        self.after_reduction: list[Callable[[], None]] = []
        patches.on_undo(self._stop_deferring)
        torch_compat.intercept_backward(patches, self._intercept)
        # Another model's buckets are collectives in backward too, and Python never sees them.
        torch_compat.watch_other_models(patches, ddp, self.reduction.hold_from_now_on)

    def note_collective(self, group: Any, pairwise: bool) -> None:
        if self._deferred is not None:
            self.finish_deferred()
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
        self._in_step, self._branches.recording = True, self._is_repairing

    def end_step(self) -> None:
        self._in_step = self._branches.recording = False
        self._stop_deferring()
        self.reduction.conclude()
        self._branches.forget()
        self._totals.clear()

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """For the backward by which a failed step's buckets are flushed."""
        self._stop_deferring()
        self._in_backward, self._branches.recording = True, False
        try:
            yield
        finally:
            self._in_backward = False

    def reset(self, must_hold: bool) -> None:
        self._stop_deferring()
        self.reduction.reset(must_hold)
        self._branches.restart()

    def reset_alone(self) -> None:
        if self.reduction.has_begun:
            with self.standing_by():
                self.reduction.flush()
        self.reset(self.reduction.must_hold)

    def require_reduced(self) -> None:
        """Stop if the step ends with gradients that DDP was due to reduce, and did not."""
        self.finish_deferred()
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
        if self._deferred is not None and not self._brings_missing_gradients(roots):
            self.finish_deferred()
        with self._inside_backward():
            return self._backward(run, roots, gradients, retain_graph)

    @property
    def _is_repairing(self) -> bool:
        return torch_compat.reducer_mode(self._ddp) is None

    @contextlib.contextmanager
    def _inside_backward(self) -> Iterator[None]:
        self._stop_deferring()
        was_recording = self._branches.recording
        self._in_backward, self._branches.recording = True, False
        try:
            yield
        finally:
            self._in_backward, self._branches.recording = False, was_recording

    def _brings_missing_gradients(self, roots: Sequence[Any]) -> bool:
        index_of, missing = self.reduction.parameters.index_of, self.reduction.missing()
        return any(index_of.get(node) in missing for node in nodes_behind(roots))

    def _defer(self) -> None:
        """Until a gradient is looked at, or this rank is about to communicate."""
        patches = Patches()
        self._deferred = threading.get_ident(), patches
        _deferring.append(self)
        patches.on_undo(lambda: _deferring.remove(self))
        torch_compat.intercept_gradient_access(
            patches,
            lambda parameter: self.finish_deferred() if id(parameter) in self._own else None,
        )
        torch_compat.intercept_reducers(patches, lambda _: None, self._finish_before)
        torch_compat.intercept_ddp_broadcasts(patches, self._finish_before, self._finish_before)

    def _finish_before(self, run: Callable[[], Any], *_: Any) -> Any:
        self.finish_deferred()
        return run()

    @property
    def is_deferred(self) -> bool:
        return self._deferred is not None

    def finish_deferred(self) -> None:
        if self._deferred is not None and self._deferred[0] == threading.get_ident():
            with self._inside_backward(), torch_compat.outside_inference_mode():
                self._complete()

    def _stop_deferring(self) -> None:
        deferred, self._deferred = self._deferred, None
        if deferred is not None:
            deferred[1].undo()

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
        elif self._total_ran or reduction.would_complete_unguarded():
            self._complete()
        elif not retain_graph and reached_model:
            self._defer()
        elif not retain_graph:
            self._complete()

    def _complete(self) -> None:
        for earlier in list(_deferring):  # a rank that missed nothing has completed that one
            earlier.finish_deferred()
        held, launches_before = not self.reduction.armed, self._launches
        self.reduction.complete()
        if held:
            self._comm_hook_launches = self._launches > launches_before
        self._branches.met_new_function = False
        if not self._in_step:
            self.reduction.conclude()
        for listener in self.after_reduction:
            listener()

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
