"""The parameters that DDP reduces: which ones backward reached, and marking the others as ready."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend import Node
from mmddp_guard.patching import Patches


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
        self._finds_unused = ddp.find_unused_parameters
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
        """The parameters that got a gradient since ``forget``."""
        if not self.undefined:
            return set(self.ready)
        undefined = collections.Counter(index for index, _ in self.undefined)
        return set(collections.Counter(self.ready) - undefined)

    def forget(self) -> None:
        self.ready.clear()
        self.undefined.clear()

    def named(self, indices: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[index] for index in sorted(indices))

    def as_output(self) -> Tensor:
        """A tensor in which ``find_unused_parameters`` finds every parameter used."""
        with torch.enable_grad(), backend.requiring_grad(self.tensors):
            return _MarkReady.apply(*self.tensors)  # type: ignore[no-any-return]

    def mark_ready(self, indices: Sequence[int], in_order: bool) -> None:
        """Tell the prepared reducer that these parameters' ``.grad`` is final."""
        tensors = [self.tensors[index] for index in indices]
        for tensor in tensors:
            # Elsewhere the reducer fills in zeros itself.
            if tensor.grad is None and (self._finds_unused or id(tensor) in self._sparse):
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

    def save_gradients(self, indices: Iterable[int]) -> dict[int, Tensor | None]:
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
