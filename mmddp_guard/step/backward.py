"""Tells, around each ``backward()``, whether DDP's buckets may leave and when it must finish."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterator

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend.autograd import Node, is_placeholder, nodes_behind
from mmddp_guard.backend.events import Backward, Order, TorchEvents
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis.repairs import Repair
from mmddp_guard.errors import GuardError
from mmddp_guard.patching import Patches
from mmddp_guard.step.reducer import ReducerDriver
from mmddp_guard.step.separate import SeparateReducers
from mmddp_guard.step.sync_layers import SyncLayers

# For each model whose reduction is deferred, oldest first, the call that finishes it.
_deferred: list[Callable[[], None]] = []


class GradientRepair:
    """Makes every rank launch the same collectives in the same order during backward.

    A rank that misses a parameter launches its bucket late. That is harmless while buckets are
    the only traffic. If backward has collectives of its own, all ranks *hold* their buckets: until
    the last synchronised layer's backward has run, or, for any other collective, to the end.

    A backward that misses parameters may be followed by another that brings them. Unless it was the
    step's whole loss, the reduction is *deferred* until something needs it to be complete.

    Attributes:
        total_ran: The latest backward went through the total from ``parse_losses``.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        channel: Channel,
        patches: Patches,
        on_gradient_ready: Callable[[bool], None],
        on_sync_layers_done: Callable[[], None],
    ) -> None:
        self._parts = backend.ddp_parts(ddp)
        driver = ReducerDriver if self._parts[0] is ddp else SeparateReducers
        self.reducer = driver(ddp, channel.rank, patches, on_gradient_ready)
        self.in_backward = self.total_ran = self._in_step = False
        self._layers = SyncLayers(ddp, channel, patches)
        self._ddp, self._rank, self._on_sync_layers_done = ddp, channel.rank, on_sync_layers_done
        self._layers_left, self._layers_had_collectives = 0, False
        self._totals: set[Node] = set()  # those parsed in this step
        self._deferral: tuple[int, Patches] | None = None  # with the thread that trains
        self._own = set(map(id, self.reducer.parameters.tensors))
        self._launches = self._launches_before = self._ready_before = 0
        self._count_before: int | None = None
        self._was_held = self._comm_hook_launches = False
        patches.on_undo(self._stop_deferring)

    def begin_step(self, hold: bool) -> None:
        self._in_step = True
        self._layers.recording = backend.reducer_mode(self._ddp) is None
        if hold:
            self.reducer.hold_from_now_on()

    def note_collective(self, group: ProcessGroup, is_pairwise: bool) -> None:
        self._launches += 1
        if not is_pairwise:
            self._layers.note_collective(group)

    def note_total(self, total: Tensor) -> None:
        """A backward through this tensor is the step's, even if it reaches no parameter."""
        if total.grad_fn is not None:
            total.grad_fn.register_hook(lambda *_: setattr(self, 'total_ran', True))
            if self._in_step:
                self._totals.add(total.grad_fn)

    @property
    def must_hold(self) -> bool:
        has_unknowns = self._layers.met_new_function or self._layers_had_collectives
        return self.reducer.holds or self._layers.any_recorded or has_unknowns

    @contextlib.contextmanager
    def running_backward(self) -> Iterator[None]:
        """A ``backward()`` that starts in here is left alone."""
        self._stop_deferring()
        self._ready_before = len(self.reducer.parameters.ready)
        self._launches_before = self._launches
        earlier = self.in_backward, self._layers.recording
        self.in_backward, self._layers.recording, self.total_ran = True, False, False
        try:
            yield
        finally:
            self.in_backward, self._layers.recording = earlier

    def begin_backward(self, call: Backward) -> Backward:
        """Adds a zero gradient for each synchronised layer that only other ranks' losses use."""
        self._layers_left = 0
        self._count_before = None if self.reducer.count else self._launch_count()
        if not self._layers.any_recorded:
            return call
        nodes, extra = self._layers.nodes(), self._extra_roots(call)
        nodes -= self._layers.nodes()  # which leaves those that this backward runs, on every rank
        self._layers_left = len(nodes)
        for node in nodes:
            node.register_hook(self._after_sync_layer)
        zeros = map(torch.zeros_like, extra)
        return Backward([*call.roots, *extra], [*call.gradients, *zeros], call.retain_graph)

    def _after_sync_layer(self, *_: object) -> None:
        self._layers_left -= 1
        if not self._layers_left:
            # Only a collective from here on could meet a bucket. But those so far may not all have
            # been the layers' own, so a step without such layers holds its buckets.
            self._launches_before, self._layers_had_collectives = self._launches, True
            layers = self._layers
            if not (layers.any_recorded or layers.met_new_function) and self.reducer.can_release:
                self._on_sync_layers_done()

    def _extra_roots(self, call: Backward) -> list[Tensor]:
        reached, index_of = nodes_behind(call.roots), self.reducer.parameters.index_of
        is_foreign = reached.isdisjoint(self._totals) and reached.isdisjoint(index_of)
        if is_foreign and not self._is_placeholder(call):
            return []
        roots = self._layers.roots_for(reached, call.retain_graph)
        if roots:
            behind = nodes_behind(roots) - reached
            self.reducer.note_sync_layers(
                len(roots), [index_of[n] for n in behind if n in index_of]
            )
        return roots

    def _is_placeholder(self, call: Backward) -> bool:
        """Whether the user differentiates a constant of their own, in place of a loss."""
        return self._in_step and is_placeholder(nodes_behind(call.roots))

    @property
    def _newly_ready(self) -> list[int]:
        return self.reducer.parameters.ready[self._ready_before :]

    def end_backward(self, call: Backward) -> bool:
        """Returns whether it was this model's."""
        if not (self._newly_ready or self.total_ran or self._is_placeholder(call)):
            return False
        is_comm_hook = self.reducer.is_prepared and self._comm_hook_launches
        if self._launches > self._launches_before and not is_comm_hook:
            self.reducer.hold_from_now_on()
        # Compiled code launches from C++. The first backward is held, so no bucket counts.
        is_counted = self._count_before is not None and not self._layers_had_collectives
        if is_counted and self._launch_count() != self._count_before:
            self.reducer.hold_from_now_on()
        return True

    def _launch_count(self) -> int | None:
        return backend.launch_count(self._parts[0].process_group)

    def needs_second_reduction(self) -> bool:
        """Whether this backward brought gradients that an earlier reduction took to be missing."""
        reducer = self.reducer
        return (
            not reducer.is_owed
            and not reducer.unused_on_some_rank.isdisjoint(self._newly_ready)
            and self._parts[0].require_backward_grad_sync
        )

    def is_last_backward(self, call: Backward) -> bool:
        if self.total_ran or self.reducer.would_finish_unguarded():
            return True
        return not (call.retain_graph or self._newly_ready)

    def is_due_unguarded(self, finish: Callable[[], None], call: Backward) -> bool:
        """After a bug of ours: whether to reduce now, decided without a message."""
        reducer = self.reducer
        if self.needs_second_reduction():
            reducer.reopen()
        if not self.has_unreduced_gradients:
            return reducer.is_owed and self.total_ran
        if self.total_ran or reducer.would_finish_unguarded():
            return True
        if not call.retain_graph:
            self.defer(finish)
        return False

    def defer(self, finish: Callable[[], None]) -> None:
        """Call ``finish`` once a gradient is looked at, or this rank is about to communicate."""
        patches, order = Patches(), Order.DEFERRED_REDUCTION
        self._deferral = threading.get_ident(), patches
        _deferred.append(finish)
        patches.on_undo(lambda: _deferred.remove(finish))
        TorchEvents.grad_access.listen(
            patches, order, lambda p: finish() if id(p) in self._own else None
        )
        for event in (
            TorchEvents.ddp_verify,
            TorchEvents.rebuild_buckets,
            TorchEvents.ddp_broadcast,
            TorchEvents.collective,
        ):
            event.listen(patches, order, lambda _: finish())

    @property
    def is_deferred(self) -> bool:
        return self._deferral is not None

    @property
    def is_deferred_by_this_thread(self) -> bool:
        return self._deferral is not None and self._deferral[0] == threading.get_ident()

    def brings_missing_gradients(self, call: Backward) -> bool:
        index_of, missing = self.reducer.parameters.index_of, self.reducer.missing()
        return any(index_of.get(node) in missing for node in nodes_behind(call.roots))

    def _stop_deferring(self) -> None:
        deferral, self._deferral = self._deferral, None
        if deferral is not None:
            deferral[1].undo()

    def begin_reduction(self) -> None:
        for finish in list(_deferred):  # a rank that missed nothing has finished that one
            finish()
        self._was_held, self._launches_before = not self.reducer.is_prepared, self._launches

    def end_reduction(self) -> None:
        if self._was_held:
            self._comm_hook_launches = self._launches > self._launches_before
        self._layers.met_new_function = False

    @property
    def has_unreduced_gradients(self) -> bool:
        return self.reducer.is_owed and bool(self.reducer.parameters.ready)

    def require_reduced(self) -> None:
        """Stop if the step ends with gradients that DDP was due to reduce, and did not."""
        if self.has_unreduced_gradients:
            raise GuardError(
                f"rank {self._rank}'s step ended with gradients that were never reduced: backward "
                'reached only some parameters, and retain_graph=True promised another. Call '
                'backward() on the total from parse_losses, or end with retain_graph=False.'
            )

    def end_step(self) -> list[Repair]:
        self._in_step = self._layers.recording = False
        self._stop_deferring()
        self._layers.forget()
        self._totals.clear()
        self.reducer.end_step()
        return self.reducer.take_repairs()

    def reset(self, must_hold: bool) -> None:
        """After a failed step."""
        self._stop_deferring()
        self.reducer.reset(must_hold)
        self._layers.restart()

    def reset_alone(self) -> None:
        """The same where DDP has a single rank."""
        for _ in range(self.reducer.has_begun + self.reducer.has_launched_all):
            with self.running_backward():
                self.reducer.flush()
        self.reset(self.reducer.must_hold)
