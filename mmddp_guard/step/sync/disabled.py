"""What keeps DDP's gradients exact after a bug has disabled the guard."""

from __future__ import annotations

from typing import Callable

from torch import Tensor

from mmddp_guard.backend.events import Backward
from mmddp_guard.errors import PeerDisabled
from mmddp_guard.step.bugs import POSSIBLE_BUGS
from mmddp_guard.step.sync.base import DisabledSync, Outcome, ReductionState, SyncContext
from mmddp_guard.step.sync.reduction import Reductions


class DisabledDdpSync(DisabledSync):
    """Holds all buckets until backward has ended, and sends nothing but the votes.

    That order of collectives fits whatever a peer does that has yet to hear of the bug. If the bug
    came in the middle of a reduction, this finishes it.
    """

    def __init__(
        self, context: SyncContext, reductions: Reductions, finish_deferred: Callable[[], None]
    ) -> None:
        super().__init__(context, None)
        self._reductions, self._finish_deferred = reductions, finish_deferred
        self._is_voting, self._has_vote_bug = True, False

    def note_total(self, total: Tensor, has_graph: bool) -> None:
        self._reductions.note_total(total)

    def must_reduce_before(self, call: Backward) -> bool:
        return self._reductions.must_reduce_before(call)

    def before_backward(self, call: Backward) -> Backward:
        self._reductions.begin_backward(call)
        return call

    def after_backward(self, call: Backward) -> Outcome:
        reductions = self._reductions
        if reductions.running is None and reductions.needs_second_reduction():
            reductions.reducer.reopen()
        if reductions.running is not None or (reductions.reducer.is_owed and reductions.total_ran):
            self.finish_deferred_reduction()
        elif reductions.has_unreduced_gradients:
            if reductions.is_complete():
                self.finish_deferred_reduction()
            elif not call.retain_graph:
                reductions.defer(self._finish_deferred)
        return Outcome.OTHER_MODEL

    @property
    def has_deferred_reduction(self) -> bool:
        return self._reductions.is_deferred

    def finish_deferred_reduction(self) -> None:
        reductions = self._reductions
        reduction = reductions.running or reductions.begin()
        self._while_voting(reduction.send_vote)
        if reductions.reducer.must_hold:
            self._while_voting(reduction.collect_votes)
        reduction.launch_buckets()
        self._while_voting(reduction.collect_votes)
        self._while_voting(reduction.commit)
        if self._has_vote_bug:  # the peers may have had all votes
            reduction.commit_without_votes()
        reductions.running = None

    def _while_voting(self, action: Callable[[], object]) -> None:
        """Run a part of the votes, and end them on all ranks if the bug is in there."""
        try:
            if self._is_voting:
                action()
        except POSSIBLE_BUGS as error:
            self._context.bugs.handle(error)
            self._is_voting, self._has_vote_bug = False, not isinstance(error, PeerDisabled)
            self._context.channel.announce_disabled(stops_voting=True)

    def require_reduced(self) -> None:
        if self._reductions.has_unreduced_gradients:  # for a backward that never came
            self.finish_deferred_reduction()

    def end_step(self) -> None:
        self._reductions.end_step()

    @property
    def state(self) -> ReductionState:
        return self._reductions.state
