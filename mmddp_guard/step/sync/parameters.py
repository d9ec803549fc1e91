"""The parameters that DDP reduces: which are ready, and how to mark the others so."""

from __future__ import annotations

import collections
from typing import Any, Callable, Dict, Iterable, Mapping, Optional, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend import Node
from mmddp_guard.patching import Patches

SavedGradients = Dict[int, Optional[Tensor]]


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
        awaited: how many the prepared reducer waits for.
        sparse: those whose gradients are sparse.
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
        self.awaited = len(named)
        sparse = {
            id(module.weight)
            for module in ddp.module.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        self.sparse = frozenset(i for i, tensor in enumerate(self.tensors) if id(tensor) in sparse)
        self._in_used_map: set[int] = set()
        for index, parameter in enumerate(self.tensors):
            node = backend.accumulator(parameter)
            self.index_of[node] = index
            patches.on_undo(node.register_hook(self._recorder(index)).remove)

    def _recorder(self, index: int) -> Callable[[object, Sequence[Tensor | None]], None]:
        ready, parameter = self.ready, self.tensors[index]

        def record(_: object, gradients: Sequence[Tensor | None]) -> None:
            ready.append(index)
            if len(ready) in (1, self.awaited):
                self._on_ready(len(ready) == self.awaited)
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
        if self.finds_unused:
            self._in_used_map |= self.reached()
        self.ready.clear()
        self.undefined.clear()

    def forget_reduced(self, indices: Iterable[int]) -> None:
        """Begin anew after a reduction of these, at whose end DDP clears its map of used ones."""
        self.forget()
        self.awaited = len(self.tensors)
        if self._in_used_map:
            self._in_used_map.difference_update(indices)

    def needing_zeros(self) -> frozenset[int]:
        """Return those for which the reducer refuses a gradient of None.

        They are the sparse ones, and those in DDP's map whose gradient has been cleared since.
        """
        return self.sparse.union(i for i in self._in_used_map if self.tensors[i].grad is None)

    def behind(self, nodes: Iterable[Node]) -> frozenset[int]:
        return frozenset(map(self.index_of.__getitem__, self.index_of.keys() & nodes))

    def named(self, indices: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[index] for index in sorted(indices))

    def as_output(self, indices: Iterable[int]) -> Tensor:
        """Return a tensor behind which ``find_unused_parameters`` finds just these parameters."""
        tensors = [self.tensors[index] for index in indices]
        with torch.enable_grad(), backend.requiring_grad(tensors):
            return _MarkReady.apply(*tensors)  # type: ignore[no-any-return]

    def mark_ready(self, indices: Sequence[int], in_order: bool) -> None:
        """Tell the prepared reducer that these parameters' ``.grad`` is final."""
        tensors = [self.tensors[index] for index in indices]
        is_old_search = self.finds_unused and not backend.UNDEFINED_MEANS_UNUSED
        # Elsewhere the reducer fills in zeros itself.
        for index in indices if is_old_search else self.needing_zeros().intersection(indices):
            if self.tensors[index].grad is None:
                self.tensors[index].grad = self._zeros(index)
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

    def _zeros(self, index: int) -> Tensor:
        tensor = self.tensors[index]
        if index not in self.sparse:
            return torch.zeros_like(tensor)
        rows = tensor.new_empty((1, 0), dtype=torch.long)
        return torch.sparse_coo_tensor(rows, tensor.new_empty((0, tensor.size(1))), tensor.size())
