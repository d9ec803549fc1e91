"""Finishes DDP's reduction, and exchanges the votes. A disabled guard still runs all of this."""

from __future__ import annotations

import threading
from typing import Callable

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.backend.events import Backward, Order, TorchEvents
from mmddp_guard.comm.channel import VOTES, Channel
from mmddp_guard.comm.link import Message
from mmddp_guard.patching import Patches
from mmddp_guard.step.messages import Vote
from mmddp_guard.step.sync.base import ReductionState
from mmddp_guard.step.sync.parameters import SavedGradients
from mmddp_guard.step.sync.reducer import ReducerDriver, Votes

# For each model whose reduction is deferred, oldest first, the call that finishes it.
_deferred: list[Callable[[], None]] = []


class Reduction:
    """One reduction. Each method does its work once, so that another caller can resume it.

    Attributes:
        votes: All ranks' votes, once they have come.
    """

    def __init__(self, reducer: ReducerDriver, channel: Channel) -> None:
        self._reducer, self._channel, self._number = reducer, channel, reducer.count
        self._vote: Vote | None = None
        self._saved: SavedGradients | None = None  # None until the vote has been sent
        self._replies: list[Message] | None = None
        self.votes: Votes = {}

    def send_vote(self) -> Vote:
        """Tell the other ranks which parameters got no gradient on this one."""
        vote = self._vote = self._vote or self._reducer.cast_vote()
        if self._saved is None:
            saved = self._reducer.save_gradients(vote)
            self._channel.post(VOTES, vote.encode())
            self._saved = saved
        return vote

    def collect_votes(self) -> None:
        if self._replies is None:
            self._replies = self._channel.collect(VOTES, 'to finish backward')
        if not self.votes:
            votes = {reply.senders: Vote.decode(reply.payload) for reply in self._replies}
            self.votes = {1 << self._channel.rank: self.send_vote(), **votes}

    def launch_buckets(self) -> None:
        """Mark the parameters without a gradient as ready, and wait until DDP has averaged all."""
        if self._reducer.count == self._number:
            self._reducer.note_votes(self.votes)
            self._reducer.launch_remaining_buckets()

    def commit(self) -> None:
        """Give the parameters that no rank has used their earlier gradients back."""
        self._reducer.commit(self.votes, self._saved or {})

    def commit_without_votes(self) -> None:
        self._reducer.commit_without_votes(self._saved or {})


class Reductions:
    """Knows when one model's reduction is due.

    A backward that misses parameters may be followed by another that brings them. Unless it was the
    step's whole loss, the reduction is *deferred* until something needs it to be complete.

    Attributes:
        total_ran: The latest backward went through the total from ``parse_losses``.
        running: The reduction that has begun and not ended.
    """

    def __init__(
        self, ddp: DistributedDataParallel, reducer: ReducerDriver, channel: Channel
    ) -> None:
        self.reducer, self._channel = reducer, channel
        self.total_ran = False
        self.running: Reduction | None = None
        self._first_ddp = backend.ddp_parts(ddp)[0]
        self._parameters = set(map(id, reducer.parameters.tensors))
        self._deferral: tuple[int, Patches] | None = None  # with the thread that trains
        self._ready_before = 0

    def note_total(self, total: Tensor) -> None:
        """Count a backward through this tensor as the step's, even if it reaches no parameter."""
        if total.grad_fn is not None:
            total.grad_fn.register_hook(lambda *_: setattr(self, 'total_ran', True))

    def begin_backward(self, call: Backward) -> None:
        self.stop_deferring()
        if self.reducer.is_owed:
            self.reducer.note_backward(call.roots)
        self._ready_before, self.total_ran = len(self.reducer.parameters.ready), False

    @property
    def newly_ready(self) -> list[int]:
        """The parameters that the latest backward has reached, in that order."""
        return self.reducer.parameters.ready[self._ready_before :]

    @property
    def has_unreduced_gradients(self) -> bool:
        return self.reducer.is_owed and bool(self.reducer.parameters.ready)

    @property
    def state(self) -> ReductionState:
        reducer, awaits_more = self.reducer, self.has_unreduced_gradients and not self.is_deferred
        return ReductionState(reducer.is_owed, awaits_more, not reducer.count, reducer.ranks_differ)

    def needs_second_reduction(self) -> bool:
        """Return whether this backward brought gradients that the last reduction lacked."""
        return (
            not self.reducer.is_owed
            and not self.reducer.unused_on_some_rank.isdisjoint(self.newly_ready)
            and self._first_ddp.require_backward_grad_sync
        )

    def is_complete(self) -> bool:
        """Return whether no further backward can belong to this reduction."""
        return self.total_ran or self.reducer.would_finish_unguarded()

    def begin(self) -> Reduction:
        self.stop_deferring()
        running = self.running = Reduction(self.reducer, self._channel)
        for finish in list(_deferred):  # a rank that missed nothing has finished that model's
            finish()
        return running

    def defer(self, finish: Callable[[], None]) -> None:
        """Call ``finish`` once a gradient is looked at, or this rank is about to communicate."""
        patches, order = Patches(), Order.DEFERRED_REDUCTION
        self._deferral = threading.get_ident(), patches
        _deferred.append(finish)
        patches.on_undo(lambda: _deferred.remove(finish))
        TorchEvents.grad_access.listen(
            patches, order, lambda p: finish() if id(p) in self._parameters else None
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
        """Whether the calling thread has deferred a reduction."""
        return self._deferral is not None and self._deferral[0] == threading.get_ident()

    def must_reduce_before(self, call: Backward) -> bool:
        """Return whether a reduction is deferred, and this backward brings nothing it lacks."""
        if not self.is_deferred:
            return False
        index_of, missing = self.reducer.parameters.index_of, self.reducer.missing()
        return not any(index_of.get(node) in missing for node in nodes_behind(call.roots))

    def stop_deferring(self) -> None:
        deferral, self._deferral = self._deferral, None
        if deferral is not None:
            deferral[1].undo()

    def end_step(self) -> None:
        self.stop_deferring()
        self.running = None
        self.reducer.end_step()
