"""Completes DDP's reduction whichever parameters a rank reached."""

from __future__ import annotations

from typing import Callable, Dict, Iterator, Sequence

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.bitmask import Mask, lowest, numbers_in
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.step.messages import Vote
from mmddp_guard.step.sync.parameters import ReducedParameters, SavedGradients
from mmddp_guard.step.sync.search import NoSearch, UnusedSearch

Votes = Dict[Mask, Vote]  # by the ranks that have cast it


class ReducerDriver:
    """Drives one model's gradient reductions.

    When DDP's forward would call ``prepare_for_backward``, a reduction becomes *is_owed*. If the
    reducer is prepared before backward, the buckets overlap with it. Otherwise they are held.

    Attributes:
        count: the reductions completed so far.
        must_hold: no overlap, because all ranks agreed so or this is the first reduction.
        never_reached: the parameters that no rank has reached so far.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        rank: int,
        patches: Patches,
        on_gradient_ready: Callable[[bool], None],
    ) -> None:
        self.parameters = ReducedParameters(ddp, patches, on_gradient_ready)
        self._everything = frozenset(range(len(self.parameters.names)))
        self.is_owed = self.is_prepared = self.is_preparing = False
        self.must_hold, self.count = True, 0
        self.never_reached = self._still_idle = self._everything
        self._ddp, self._rank = ddp, rank
        self._finds_unused = self.parameters.finds_unused
        self._search = (UnusedSearch if self._finds_unused else NoSearch)(self.parameters)
        self._awaited = self._everything  # by the prepared reducer
        self._left_out_as_none: list[int] = []  # not awaited, and without a gradient before
        self._used_by_some_rank = self._everything
        self._accumulated: set[int] = set()
        self._behind_sync_layers: set[int] = set()
        self._sync_layers = 0
        self._wants_hold = self.has_voted = False
        self._outputs: list[Tensor] = []
        self._votes: Votes = {}
        self._idle: frozenset[int] = frozenset()
        if backend.skips_unused_buckets(ddp):  # all ranks must skip the same, so they vote first
            self.hold_from_now_on()

    def owns(self, reducer: object) -> bool:
        return reducer is self._ddp.reducer

    def postpone(self, reducer: object, outputs: list[Tensor]) -> bool:
        """Take over DDP's ``prepare_for_backward(outputs)``, unless its mode forbids that."""
        self.keep_local()
        self._outputs = outputs
        self.is_owed = backend.reducer_mode(self._ddp) is None
        return self.is_owed

    def note_backward(self, roots: Sequence[Tensor]) -> None:
        self._search.note_backward(self._outputs, roots)

    def prepare(self) -> None:
        """Let the buckets overlap with the backward that has been noted."""
        self._prepare_for(self._search.before_backward())
        if not backend.UNDEFINED_MEANS_UNUSED:
            # Such a DDP gives these zeros during backward, if a peer only marks them as ready.
            left_out, tensors = self._everything - self._awaited, self.parameters.tensors
            self._left_out_as_none = [index for index in left_out if tensors[index].grad is None]

    def _prepare_for(self, awaited: frozenset[int]) -> None:
        self._prepare(self._ddp, awaited)
        self._awaited, self.parameters.awaited, self.is_prepared = awaited, len(awaited), True

    def _prepare(self, ddp: DistributedDataParallel, awaited: frozenset[int]) -> None:
        outputs = self._search.outputs_for(awaited)
        self.is_preparing = True
        try:
            backend.prepare_for_backward(ddp, outputs)
        finally:
            self.is_preparing = False

    def release(self) -> None:
        """Launch the complete buckets in the middle of a backward, and let the others overlap."""
        self.prepare()
        self.parameters.mark_ready_again()

    @property
    def can_release(self) -> bool:
        """Return whether the held buckets can be released.

        A prepared reducer refuses a parameter that is ready twice.
        """
        ready = self.parameters.ready
        is_held = self.is_owed and not (self.is_prepared or self.holds)
        return is_held and len(set(ready)) == len(ready) < len(self._search.before_backward())

    @property
    def holds(self) -> bool:
        return self.must_hold or self._wants_hold

    @property
    def unused_on_some_rank(self) -> frozenset[int]:
        return self._idle.union(*(vote.idle for vote in self._votes.values()))

    @property
    def ranks_differ(self) -> bool:
        """Return whether the ranks reached different parameters before the last reduction."""
        return len({vote.idle for vote in self._votes.values()}) > 1

    def missing(self) -> frozenset[int]:
        return self._everything.difference(self.parameters.ready)

    def would_finish_unguarded(self) -> bool:
        return self._search.found.issubset(self.parameters.ready)

    def keep_local(self) -> None:
        """Add a backward under ``no_sync`` to the accumulation window."""
        self._accumulated |= self.parameters.reached()
        self.parameters.forget()

    @property
    def has_local_gradients(self) -> bool:
        """Return whether a backward has come since the last reduction."""
        return bool(self._accumulated)

    def hold_from_now_on(self) -> None:
        """Hold the buckets from now on. The next vote tells the other ranks."""
        self._wants_hold = True

    def note_sync_layers(self, count: int, parameters: Sequence[int]) -> None:
        self._sync_layers += count
        self._behind_sync_layers.update(parameters)

    def reopen(self) -> None:
        """Owe another reduction without a forward. Gradients that are means already stay so."""
        backend.rebuild_buckets(self._ddp)
        idle_here = (vote.idle for ranks, vote in self._votes.items() if ranks >> self._rank & 1)
        self._still_idle = next(idle_here, self._idle)
        self.is_owed = True

    @failsafe('repairs are not logged', lambda _: [])
    def take_repairs(self) -> list[Repair]:
        """Return the last reduction's repairs, now that no further backward can add to it."""
        votes, self._votes, self._outputs = self._votes, {}, []
        self._still_idle, self._idle = self._everything, frozenset()
        return list(self._repairs(votes)) if any(map(any, votes.values())) else []

    def note_votes(self, votes: Votes) -> None:
        """Note the votes, before buckets that all ranks have held are launched."""
        if votes and backend.skips_unused_buckets(self._ddp):
            nobody = frozenset.intersection(*(vote.unreached for vote in votes.values()))
            self._used_by_some_rank = self._everything - nobody

    def _awaited_after_backward(self, scope: frozenset[int]) -> frozenset[int]:
        is_shared = backend.skips_unused_buckets(self._ddp)
        used = self._used_by_some_rank if is_shared else self.parameters.ready
        return self._search.after_backward(used, scope)

    def end_step(self) -> None:
        """End the step. A reduction that is owed may still come in a later step."""

    def launch_remaining_buckets(self) -> None:
        """Launch the buckets that have not left, and return once DDP has averaged them."""
        # DDP lays out its buckets for good by rank 0's first order. Keeping backward's own makes
        # a healthy run round as it would unguarded; reverse order for the rest keeps the overlap.
        ready = list(dict.fromkeys(self.parameters.ready))
        self._idle = self._everything.difference(ready)  # until the votes tell better, if they come
        remaining = []
        if not self.is_prepared:
            self._prepare_for(self._awaited_after_backward(self._everything))
            remaining = [index for index in ready if index in self._awaited]
        remaining += sorted(self._awaited & self._idle, reverse=True)
        if remaining:
            self.parameters.mark_ready(remaining, in_order=self.count == 0)
        self.parameters.forget_reduced(self._everything)
        self._search.end_reduction()
        self._used_by_some_rank = self._everything
        self.is_owed = self.is_prepared = self.has_voted = False
        self.count += 1

    @property
    def has_begun(self) -> bool:
        """Return whether the reduction has begun.

        There is no way back: prepare_for_backward cannot be undone, and a vote is on record.
        """
        return self.is_prepared or self.has_voted

    @property
    def has_launched_all(self) -> bool:
        return self.is_prepared and self._awaited.issubset(self.parameters.ready)

    def flush(self) -> None:
        """Launch the buckets that have not left, for a step that will be thrown away."""
        if not self.is_prepared:
            self.parameters.forget()
        self.launch_remaining_buckets()

    def reset(self, must_hold: bool) -> None:
        """Forget a failed step, and the accumulation window with it."""
        self.parameters.forget()
        self.is_owed, self.must_hold = False, must_hold
        self._accumulated, self._behind_sync_layers, self._sync_layers = set(), set(), 0
        self._votes, self._outputs, self._idle = {}, [], frozenset()

    def cast_vote(self) -> Vote:
        ready = self.parameters.ready
        if len(set(ready)) < len(ready):
            self.hold_from_now_on()  # a prepared reducer refuses a parameter that is ready twice
        tensors = self.parameters.tensors
        idle = self._everything - self.parameters.reached()
        unreached = frozenset(
            index for index in idle if index not in self._accumulated or tensors[index].grad is None
        )
        idle &= self._still_idle
        would_hang = bool(self._sync_layers) or not self._goes_as_in_stock()
        vote = Vote(
            idle,
            unreached,
            frozenset(self._behind_sync_layers),
            self._sync_layers,
            self._wants_hold,
            would_hang,
        )
        self._accumulated, self._behind_sync_layers, self._sync_layers = set(), set(), 0
        return vote

    def _goes_as_in_stock(self) -> bool:
        """Return whether stock would finish this reduction, and the guard adds nothing to it."""
        if not self._finds_unused:
            return not self.missing()
        return self._search.found == self._search.expected() == set(self.parameters.ready)

    def save_gradients(self, vote: Vote) -> SavedGradients:
        """Copy what the reducer is about to overwrite, in case no other rank reached it either."""
        handed_over = dict(self.parameters.undefined) if self.is_prepared else {}
        unreached = vote.unreached & self._awaited if self.is_prepared else vote.unreached
        saved = self.parameters.save_gradients(unreached.difference(handed_over))
        saved.update((index, None) for index, was_none in handed_over.items() if was_none)
        if self.is_prepared:
            saved.update(dict.fromkeys(vote.unreached.intersection(self._left_out_as_none)))
        return saved

    def commit(self, votes: Votes, saved: SavedGradients) -> None:
        """Give the parameters that no rank reached their old gradients back."""
        # A function may give a parameter None. Where stock gets through, its zeros stand.
        if not any(vote.would_hang for vote in votes.values()):
            if self._finds_unused:
                # It still averages any gradient that exists. Older torch makes zeros of the others.
                is_none_kept = backend.UNDEFINED_MEANS_UNUSED
                saved = {i: old for i, old in saved.items() if old is None and is_none_kept}
            else:
                votes = {ranks: Vote(hold=vote.hold) for ranks, vote in votes.items()}
        nobody = frozenset.intersection(*(vote.unreached for vote in votes.values()))
        self.parameters.restore_gradients({i: old for i, old in saved.items() if i in nobody})
        self.never_reached &= nobody
        self.must_hold = self._wants_hold = any(vote.hold for vote in votes.values())
        self._votes, self._idle = votes, frozenset()

    def commit_without_votes(self, saved: SavedGradients) -> None:
        """Restore the unused parameters' gradients without the votes, which the peers may have had.

        A parameter that none used has an average of zero.
        """
        for index, old in saved.items():
            gradient = self.parameters.tensors[index].grad
            if gradient is not None and not gradient.abs().sum():
                self.parameters.restore_gradients({index: old})

    def _repairs(self, votes: Votes) -> Iterator[Repair]:
        # With find_unused_parameters, DDP deals with most by itself. And a part that all ranks skip
        # is meant to be skipped.
        if self._finds_unused and not any(vote.would_hang for vote in votes.values()):
            return
        intended: frozenset[int] = frozenset()
        if self._finds_unused:
            intended = frozenset.intersection(*(vote.idle for vote in votes.values()))
        named = self.parameters.named
        for ranks, vote in sorted(votes.items(), key=lambda pair: lowest(pair[0])):
            unused, behind = named(vote.idle - intended), named(vote.behind_sync_layers)
            for rank in numbers_in(ranks) if unused or vote.sync_layers else ():
                if unused:
                    yield Repair(Kind.UNUSED_PARAMETERS, rank, unused)
                if vote.sync_layers:
                    yield Repair(Kind.SYNCED_BRANCH, rank, behind)
