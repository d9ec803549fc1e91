"""Completes DDP's reduction whichever parameters a rank reached."""

from __future__ import annotations

import collections
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Optional, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend import Node
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.bitmask import Mask, lowest, numbers_in
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.step.messages import Vote

SavedGradients = Dict[int, Optional[Tensor]]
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
        self._accumulated: set[int] = set()
        self._behind_sync_layers: set[int] = set()
        self._sync_layers = 0
        self._wants_hold = self.has_voted = False
        self._outputs: list[Tensor] = []
        self._votes: Votes = {}
        self._idle: frozenset[int] = frozenset()

    def owns(self, reducer: object) -> bool:
        return reducer is self._ddp.reducer

    def postpone(self, reducer: object, outputs: list[Tensor]) -> bool:
        """Take over DDP's ``prepare_for_backward(outputs)``, unless its mode forbids that."""
        self.keep_local()
        self._outputs = outputs
        self.is_owed = backend.reducer_mode(self._ddp) is None
        return self.is_owed

    def prepare(self) -> None:
        self._prepare(self._ddp)
        self.is_prepared = True

    def _prepare(self, ddp: DistributedDataParallel) -> None:
        # DDP's own search for unused parameters cannot see into reentrant checkpoints.
        outputs = [self.parameters.as_output()] if self._finds_unused else []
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
        return is_held and len(set(ready)) == len(ready) < len(self._everything)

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
        expected = self._everything
        if self._finds_unused:
            index_of = self.parameters.index_of
            expected = frozenset(index_of[n] for n in nodes_behind(self._outputs) if n in index_of)
        return expected.issubset(self.parameters.ready)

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

    def end_step(self) -> None:
        """End the step. A reduction that is owed may still come in a later step."""

    def launch_remaining_buckets(self) -> None:
        """Launch the buckets that have not left, and return once DDP has averaged them."""
        # DDP lays out its buckets for good by rank 0's first order. Keeping backward's own makes
        # a healthy run round as it would unguarded; reverse order for the rest keeps the overlap.
        ready = list(dict.fromkeys(self.parameters.ready))
        remaining = sorted(self._everything.difference(ready), reverse=True)
        self._idle = frozenset(remaining)  # until the votes tell better, if they come
        if not self.is_prepared:
            self.prepare()
            remaining = ready + remaining
        if remaining:
            self.parameters.mark_ready(remaining, in_order=self.count == 0)
        self.parameters.forget()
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
        return self.is_prepared and self._everything.issubset(self.parameters.ready)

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
        would_hang = bool(self._sync_layers or self.missing())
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

    def save_gradients(self, vote: Vote) -> SavedGradients:
        """Copy what the reducer is about to overwrite, in case no other rank reached it either."""
        handed_over = dict(self.parameters.undefined) if self.is_prepared else {}
        saved = self.parameters.save_gradients(vote.unreached.difference(handed_over))
        saved.update((index, None) for index, was_none in handed_over.items() if was_none)
        return saved

    def commit(self, votes: Votes, saved: SavedGradients) -> None:
        """Give the parameters that no rank reached their old gradients back."""
        # A function may give a parameter None. Where stock gets through, its zeros stand.
        if not any(vote.would_hang for vote in votes.values()):
            if self._finds_unused and backend.UNDEFINED_MEANS_UNUSED:
                # It still averages any gradient that exists.
                saved = {index: old for index, old in saved.items() if old is None}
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
            if not self.parameters.tensors[index].grad.abs().sum():  # type: ignore[union-attr]
                self.parameters.restore_gradients({index: old})

    def _repairs(self, votes: Votes) -> Iterator[Repair]:
        # With find_unused_parameters, a part that all ranks skip is meant to be skipped.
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


class _MarkReady(torch.autograd.Function):
    """Runs its inputs' accumulators with no gradient, which DDP takes as "ready"."""

    @staticmethod
    def forward(ctx: object, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: object) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class ReducedParameters:
    """Numbers the parameters alike on every rank, and records when each becomes ready.

    ``on_ready(is_last)`` is called as the first parameter becomes ready, and as the last does.

    Attributes:
        ready: the parameters whose accumulators ran since ``forget``, in order.
        undefined: those of them that got an undefined gradient, and whether ``.grad`` was None.
    """

    def __init__(
        self, ddp: DistributedDataParallel, patches: Patches, on_ready: Callable[[bool], None]
    ) -> None:
        named = [
            (name, parameter)
            for name, parameter in ddp.module.named_parameters()
            if backend.is_reduced(ddp, name, parameter)
        ]
        self.names = [name for name, _ in named]
        self.tensors = [parameter for _, parameter in named]
        self.index_of: dict[Node, int] = {}
        self.ready: list[int] = []
        self.undefined: list[tuple[int, bool]] = []
        self._on_ready = on_ready
        self.finds_unused = backend.ddp_parts(ddp)[0].find_unused_parameters
        self._sparse = {
            id(module.weight)
            for module in ddp.module.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        for index, parameter in enumerate(self.tensors):
            node = backend.accumulator(parameter)
            self.index_of[node] = index
            patches.on_undo(node.register_hook(self._recorder(index)).remove)

    def _recorder(self, index: int) -> Callable[[object, Sequence[Tensor | None]], None]:
        ready, parameter, ends = self.ready, self.tensors[index], {1, len(self.tensors)}

        def record(_: object, gradients: Sequence[Tensor | None]) -> None:
            ready.append(index)
            if len(ready) in ends:
                self._on_ready(len(ready) == len(self.tensors))
            if gradients[0] is None:
                self.undefined.append((index, parameter.grad is None))

        return record

    def reached(self) -> set[int]:
        """Return the parameters that got a gradient since ``forget``."""
        if not self.undefined:
            return set(self.ready)
        undefined = collections.Counter(index for index, _ in self.undefined)
        return set(collections.Counter(self.ready) - undefined)

    def last_gradient(self, indices: Sequence[int]) -> Tensor | None:
        """Return the gradient of the last of these parameters that backward has given one."""
        undefined = {index for index, _ in self.undefined}
        gradients = (self.tensors[i].grad for i in reversed(indices) if i not in undefined)
        return next((gradient for gradient in gradients if gradient is not None), None)

    def forget(self) -> None:
        self.ready.clear()
        self.undefined.clear()

    def named(self, indices: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[index] for index in sorted(indices))

    def as_output(self) -> Tensor:
        """Return a tensor in which ``find_unused_parameters`` finds every parameter used."""
        with torch.enable_grad(), backend.requiring_grad(self.tensors):
            return _MarkReady.apply(*self.tensors)  # type: ignore[no-any-return]

    def mark_ready(self, indices: Sequence[int], in_order: bool) -> None:
        """Tell the prepared reducer that these parameters' ``.grad`` is final."""
        tensors = [self.tensors[index] for index in indices]
        for tensor in tensors:
            # Elsewhere the reducer fills in zeros itself.
            if tensor.grad is None and (self.finds_unused or id(tensor) in self._sparse):
                tensor.grad = self._zeros(tensor)
        with torch.enable_grad(), backend.requiring_grad(tensors):
            if in_order:
                root = _MarkReady.apply(tensors[-1])
                for tensor in reversed(tensors[:-1]):
                    root = _MarkReady.apply(tensor, root)
            else:
                root = _MarkReady.apply(*tensors)
            with backend.tensor_hooks_off(tensors):
                backend.run_backward(root)

    def mark_ready_again(self) -> None:
        """Mark again the parameters that were ready before the reducer was prepared.

        The record stays as it is.
        """
        ready, undefined = list(self.ready), list(self.undefined)
        on_ready, self._on_ready = self._on_ready, lambda _: None
        try:
            if ready:
                self.mark_ready(ready, in_order=False)
        finally:
            self._on_ready, self.ready[:], self.undefined[:] = on_ready, ready, undefined

    def save_gradients(self, indices: Iterable[int]) -> SavedGradients:
        gradients = {index: self.tensors[index].grad for index in indices}
        return {i: None if old is None else old.detach().clone() for i, old in gradients.items()}

    def restore_gradients(self, saved: Mapping[int, Tensor | None]) -> None:
        with torch.no_grad():
            for index, old in saved.items():
                tensor = self.tensors[index]
                if old is None or old.is_sparse or tensor.grad is None:
                    tensor.grad = old
                else:
                    tensor.grad.copy_(old)  # it may be a view of DDP's bucket

    def _zeros(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._sparse:
            return torch.zeros_like(tensor)
        rows = tensor.new_empty((1, 0), dtype=torch.long)
        return torch.sparse_coo_tensor(rows, tensor.new_empty((0, tensor.size(1))), tensor.size())
