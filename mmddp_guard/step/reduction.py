"""Completes DDP's reduction whichever parameters a rank reached."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Iterator, Sequence

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.failsafe import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.graph import nodes_behind
from mmddp_guard.step.messages import Vote
from mmddp_guard.step.parameters import ReducedParameters

if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object

_TOPIC = 'votes'
_INEXACT = 'a parameter that no rank has used may get a gradient of zero instead of none'


class Observer(Protocol):
    """Follows each reduction. With held buckets, ``before_vote`` comes first."""

    def armed(self) -> None: ...

    def first_ready(self) -> None:
        """From now on, buckets may leave."""

    def all_ready(self) -> None:
        """All have left, and the rank waits for its peers."""

    def before_vote(self) -> None: ...

    def after_votes(self) -> None:
        """May raise, which keeps the step from the optimizer."""

    def reduced(self) -> None: ...


class Reduction:
    """One model's gradient reductions.

    When DDP would arm its reducer, a reduction becomes ``owed``. It may be armed before backward,
    which overlaps the buckets with it. Otherwise the buckets are *held* until ``complete``.

    Attributes:
        count: the reductions completed so far.
        must_hold: no overlap, because all ranks agreed so or this is the first reduction.
        on_local_gradients: called when they are complete, and not yet averaged.
        never_reached: the parameters that no rank has reached so far.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        channel: Channel,
        patches: Patches,
        report: Callable[[Sequence[Repair]], None],
        observer: Observer,
    ) -> None:
        self.parameters = ReducedParameters(ddp, patches)
        self.parameters.on_first_and_last = self._note_ready
        self._observer = observer
        self._everything = frozenset(range(len(self.parameters.names)))
        self.owed = self.armed = False
        self.must_hold = True
        self.count = 0
        self.never_reached = self._everything
        self._ddp, self._channel, self._report = ddp, channel, report
        self._accumulated: set[int] = set()
        self._anchored: set[int] = set()
        self._anchors = 0
        self._wants_hold = False
        self._outputs: list[Tensor] = []
        self._still_idle = self._everything
        self._votes: dict[int, Vote] = {}
        self._is_unfinished = self._has_voted = False
        self.on_local_gradients: Callable[[], None] = lambda: None
        self._arm_reducer = torch_compat.intercept_arming(patches, ddp, self._defer_arming)
        torch_compat.skip_rebuilds(patches, ddp, lambda: self._is_unfinished)

    def _defer_arming(self, outputs: list[Tensor]) -> bool:
        self.conclude()
        self.keep_local()
        self._outputs = outputs
        self.owed = torch_compat.reducer_mode(self._ddp) is None
        return self.owed

    def arm(self) -> None:
        # DDP's own search for unused parameters cannot see into reentrant checkpoints.
        outputs = [self.parameters.as_output()] if self._ddp.find_unused_parameters else []
        self._arm_reducer(outputs)
        self.armed = True
        self._observer.armed()

    def _note_ready(self) -> None:
        if self.armed:
            self._observer.first_ready()
            if len(self.parameters.ready) == len(self._everything):
                self.on_local_gradients()
                self._observer.all_ready()

    @property
    def holds(self) -> bool:
        return self.must_hold or self._wants_hold

    @property
    def topped_up(self) -> frozenset[int]:
        """The parameters that some rank lacked in this step's reduction."""
        return frozenset().union(*(vote.idle for vote in self._votes.values()))

    def missing(self) -> frozenset[int]:
        return self._everything.difference(self.parameters.ready)

    def would_complete_unguarded(self) -> bool:
        expected = self._everything
        if self._ddp.find_unused_parameters:
            index_of = self.parameters.index_of
            expected = frozenset(index_of[n] for n in nodes_behind(self._outputs) if n in index_of)
        return expected.issubset(self.parameters.ready)

    def keep_local(self) -> None:
        """Add a backward under ``no_sync`` to the accumulation window."""
        self._accumulated |= self.parameters.reached()
        self.parameters.forget()

    def hold_from_now_on(self) -> None:
        """The next vote tells the other ranks."""
        self._wants_hold = True

    def note_anchors(self, count: int, parameters: Sequence[int]) -> None:
        self._anchors += count
        self._anchored.update(parameters)

    def reopen(self) -> None:
        """Owe another reduction without a forward. Gradients that are means already stay so."""
        torch_compat.rebuild_buckets(self._ddp)
        self._still_idle = self._votes[self._channel.rank].idle
        self.owed = True

    @failsafe('repairs are not logged')
    def conclude(self) -> None:
        """Report the last reduction's repairs, now that no further backward can add to it."""
        votes, self._votes, self._outputs = self._votes, {}, []
        self._still_idle = self._everything
        self._report(list(self._repairs(votes)) if any(map(any, votes.values())) else [])

    def complete(self) -> None:
        """Called by every rank after backward, and before unscaling, clipping or stepping."""
        ready = list(dict.fromkeys(self.parameters.ready))
        if len(ready) < len(self.parameters.ready):
            self.hold_from_now_on()  # an armed reducer refuses a parameter that is ready twice
        self.on_local_gradients()
        vote = self._cast_vote()
        self._has_voted = True
        self._observer.before_vote()
        self._channel.post(_TOPIC, vote.encode())
        saved = self._save_gradients(vote.unreached)
        # If all ranks hold, none is blocked in its reducer. Hearing from them first means that
        # our buckets cannot pair up with some other collective of theirs.
        votes = self._collect_votes(vote) if self.must_hold else None

        # DDP lays out its buckets for good by rank 0's first order. Keeping backward's own makes
        # a healthy run round as it would unguarded; reverse order for the rest keeps the overlap.
        to_touch = sorted(self._everything.difference(ready), reverse=True)
        if not self.armed:
            self.arm()
            to_touch = ready + to_touch
        if to_touch:
            self._observer.all_ready()
            self.parameters.touch(to_touch, in_order=self.count == 0)
        self._is_unfinished = False
        self._note_reduced()
        self._commit(votes or self._collect_votes(vote), saved)

    def _note_reduced(self) -> None:
        self.parameters.forget()
        self.owed = self.armed = self._has_voted = False
        self._observer.reduced()
        self.count += 1

    @property
    def has_begun(self) -> bool:
        """There is no way back: a reducer cannot be disarmed, and a vote is on record."""
        return self.armed or self._has_voted

    @property
    def has_lost_its_end(self) -> bool:
        """A backward that fails after the last gradient drops DDP's wait for its buckets."""
        return self.armed and self._everything.issubset(self.parameters.ready)

    def flush(self) -> None:
        """Launch the buckets that have not left, for a step that will be thrown away."""
        self._is_unfinished = self.has_lost_its_end
        if not self.armed:
            self.parameters.forget()
            self.arm()
        to_touch = sorted(self._everything.difference(self.parameters.ready), reverse=True)
        if to_touch:
            self.parameters.touch(to_touch, in_order=self.count == 0)
        self._note_reduced()

    def reset(self, must_hold: bool) -> None:
        """Forget a failed step, and the accumulation window with it."""
        self.parameters.forget()
        self.owed, self.must_hold = False, must_hold
        self._accumulated, self._anchored, self._anchors = set(), set(), 0
        self._votes, self._outputs = {}, []

    def _collect_votes(self, own: Vote) -> dict[int, Vote]:
        replies = self._channel.collect(_TOPIC, 'to finish backward')
        self._observer.after_votes()
        return {self._channel.rank: own, **{peer: Vote.decode(v) for peer, v in replies.items()}}

    @failsafe(_INEXACT, lambda _: Vote())
    def _cast_vote(self) -> Vote:
        tensors = self.parameters.tensors
        idle = self._everything - self.parameters.reached()
        unreached = frozenset(
            index for index in idle if index not in self._accumulated or tensors[index].grad is None
        )
        idle &= self._still_idle
        topped_up = bool(self._anchors or self.missing())
        vote = Vote(
            idle, unreached, frozenset(self._anchored), self._anchors, self._wants_hold, topped_up
        )
        self._accumulated, self._anchored, self._anchors = set(), set(), 0
        return vote

    @failsafe(_INEXACT, lambda *_: {})
    def _save_gradients(self, unreached: frozenset[int]) -> dict[int, Tensor | None]:
        """Copy what the reducer is about to overwrite, in case no other rank reached it either."""
        handed_over = dict(self.parameters.blank) if self.armed else {}
        saved = self.parameters.save_gradients(unreached.difference(handed_over))
        saved.update((index, None) for index, was_none in handed_over.items() if was_none)
        return saved

    def _commit(self, votes: dict[int, Vote], saved: dict[int, Tensor | None]) -> None:
        # A function may give a parameter None. Where stock gets through, its zeros stand.
        if not any(vote.topped_up for vote in votes.values()):
            if self._ddp.find_unused_parameters and torch_compat.UNDEFINED_MEANS_UNUSED:
                # It still averages any gradient that exists.
                saved = {index: old for index, old in saved.items() if old is None}
            else:
                votes = {rank: Vote(hold=vote.hold) for rank, vote in votes.items()}
        nobody = frozenset.intersection(*(vote.unreached for vote in votes.values()))
        self.parameters.restore_gradients({i: old for i, old in saved.items() if i in nobody})
        self.never_reached &= nobody
        self.must_hold = self._wants_hold = any(vote.hold for vote in votes.values())
        self._votes = votes

    def _repairs(self, votes: dict[int, Vote]) -> Iterator[Repair]:
        # With find_unused_parameters, a part that all ranks skip is meant to be skipped.
        intended: frozenset[int] = frozenset()
        if self._ddp.find_unused_parameters:
            intended = frozenset.intersection(*(vote.idle for vote in votes.values()))
        named = self.parameters.named
        for rank, vote in sorted(votes.items()):
            if vote.idle - intended:
                yield Repair(Kind.UNUSED_PARAMETERS, rank, named(vote.idle - intended))
            if vote.anchors:
                yield Repair(Kind.SYNCED_BRANCH, rank, named(vote.anchored))
