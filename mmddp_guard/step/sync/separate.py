"""Gradient repair for MMEngine's separate-module wrapper, which has a DDP for each submodule."""

from __future__ import annotations

from typing import Callable, Iterable, Sequence

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.patching import Patches
from mmddp_guard.step.messages import Vote
from mmddp_guard.step.sync.parameters import SavedGradients
from mmddp_guard.step.sync.reducer import ReducerDriver, Votes


class SeparateReducers(ReducerDriver):
    """Holds all buckets, and after the vote reduces each submodule that any rank has gradients for.

    So a rank may leave out a submodule's forward too. A part is a DDP, by its index.
    """

    def __init__(
        self,
        wrapper: DistributedDataParallel,
        rank: int,
        patches: Patches,
        on_gradient_ready: Callable[[bool], None],
    ) -> None:
        super().__init__(wrapper, rank, patches, on_gradient_ready)
        self._parts = backend.ddp_parts(wrapper)
        index_of = {id(tensor): index for index, tensor in enumerate(self.parameters.tensors)}
        self._indices = [
            frozenset(index_of[id(p)] for p in part.parameters() if id(p) in index_of)
            for part in self._parts
        ]
        self._owed: dict[int, list[Tensor]] = {}  # with the outputs of its forward
        self._due: frozenset[int] = frozenset()
        self._reduced_before: set[int] = set()
        self._local: set[int] = set()
        self.hold_from_now_on()

    def owns(self, reducer: object) -> bool:
        return any(reducer is part.reducer for part in self._parts)

    def postpone(self, reducer: object, outputs: list[Tensor]) -> bool:
        """Take over a part's ``prepare_for_backward(outputs)``.

        From here to the step's end, every backward has a vote, even with nothing to reduce.
        """
        self.keep_local()
        self._owed[[part.reducer is reducer for part in self._parts].index(True)] = outputs
        self.is_owed = True
        return True

    def note_backward(self, roots: Sequence[Tensor]) -> None:
        """Search nothing yet: the buckets are always held."""

    def _parts_with_gradients(self) -> frozenset[int]:
        """Return the parts that owe a reduction and have gradients.

        A frozen part may hold an accumulation of its own, as a GAN's discriminator does.
        """
        tensors = self.parameters.tensors
        used = {*self.parameters.ready, *(i for i in self._accumulated if tensors[i].requires_grad)}
        return frozenset(part for part in self._owed if not self._indices[part].isdisjoint(used))

    def _expected(self, part: int) -> frozenset[int]:
        if not self._finds_unused:
            return self._indices[part]
        return self._indices[part] & self.parameters.behind(nodes_behind(self._owed[part]))

    def would_finish_unguarded(self) -> bool:
        ready = set(self.parameters.ready)
        return all(self._expected(part) <= ready for part in self._parts_with_gradients())

    def cast_vote(self) -> Vote:
        self._due, self._local = self._parts_with_gradients(), set(self._accumulated)
        ready = self._scope().intersection(self.parameters.ready)
        expected = frozenset().union(*map(self._expected, self._due))
        would_hang = bool(self._sync_layers) or not expected == self._awaited_in(self._due) == ready
        return super().cast_vote()._replace(would_hang=would_hang, parts=self._due)

    def note_votes(self, votes: Votes) -> None:
        self._due = self._due.union(*(vote.parts for vote in votes.values()))

    def _scope(self) -> frozenset[int]:
        return frozenset().union(*(self._indices[part] for part in self._due))

    def _awaited_in(self, parts: Iterable[int]) -> frozenset[int]:
        ready = self.parameters.ready
        if backend.skips_unused_buckets(self._parts[0]):  # ranks could skip different buckets
            ready = list(self._everything)
        return frozenset().union(
            *(self._search.after_backward(ready, self._indices[p]) for p in parts)
        )

    def launch_remaining_buckets(self) -> None:
        parameters = self.parameters
        ready = list(dict.fromkeys(parameters.ready))
        self._accumulated = (self._local | parameters.reached()) - self._scope()
        awaited = {part: self._awaited_in([part]) for part in self._due}
        for part in sorted(self._due):
            indices, ddp = awaited[part], self._parts[part]
            self._prepare(ddp, indices)
            order = [i for i in ready if i in indices] + sorted(
                indices.difference(ready), reverse=True
            )
            parameters.mark_ready(order, in_order=part not in self._reduced_before)
            self._reduced_before.add(part)
            backend.rebuild_buckets(ddp)  # a collective, and some rank may skip the next forward
        parameters.forget_reduced(self._scope())
        self.has_voted = False
        self.count += 1

    def commit(self, votes: Votes, saved: SavedGradients) -> None:
        scope, never_reached = self._scope(), self.never_reached
        in_scope = {
            ranks: vote._replace(
                idle=vote.idle & scope,
                unreached=vote.unreached & scope,
                would_hang=vote.would_hang or vote.parts != self._due,
                parts=frozenset(),
            )
            for ranks, vote in votes.items()
        }
        super().commit(in_scope, saved)
        self.never_reached |= never_reached - scope
        for part in self._due:  # a later backward may bring what was missing
            is_complete = self._indices[part].isdisjoint(self.unused_on_some_rank)
            self._owed.pop(part, None)
            self._owed.update({} if is_complete else {part: []})

    def flush(self) -> None:
        """Withdraw the vote and launch nothing: no bucket leaves before all ranks have voted."""
        self.has_voted = False

    def reset(self, must_hold: bool) -> None:
        super().reset(True)
        self.end_step()

    def end_step(self) -> None:
        self._owed, self.is_owed = {}, False
