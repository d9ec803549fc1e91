"""Takes back what a step has left in the model: its gradients, and its buffers."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor, nn

from mmddp_guard import torch_compat


class Rollback:
    """Each device and dtype takes one copy, however many buffers there are."""

    def __init__(self, model: nn.Module, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._model, self._all_parameters = model, parameters
        self._parameters: list[Tensor] = []
        self._tables: list[dict[str, Any]] = []
        self._buffers: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._copies: list[tuple[list[tuple[Tensor, torch.Size]], Tensor]] = []
        self._had_gradient: set[int] = set()
        self._snapshots = 0

    def snapshot(self) -> None:
        if self._snapshots in (0, 1):  # hooks and lazy layers add theirs up to the first step
            self._tables = [t for t in map(torch_compat.buffer_table, self._model.modules()) if t]
            self._parameters = list(self._all_parameters())
        self._snapshots += 1
        self._buffers = [(table, dict(table)) for table in self._tables]
        batches: dict[Any, list[Tensor]] = {}
        for table in self._tables:
            for buffer in table.values():
                if torch_compat.has_own_data(buffer) and not buffer.is_sparse:
                    batches.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        self._copies = []
        with torch.no_grad():
            self._copies = [
                ([(b, b.shape) for b in batch], torch.cat([b.reshape(-1) for b in batch]))
                for batch in batches.values()
            ]
        self._had_gradient = {id(p) for p in self._parameters if p.grad is not None}

    def restore(self) -> None:
        """Zeros and ``None`` differ to an optimizer with momentum, so each stays what it was."""
        for table, entries in self._buffers:
            table.update(entries)
        with torch.no_grad():
            for buffers, flat in self._copies:
                parts = flat.split([shape.numel() for _, shape in buffers])
                for (buffer, shape), part in zip(buffers, parts):
                    if buffer.shape != shape or 0 in buffer.stride():
                        buffer.data = part.view(shape).clone()
                    else:
                        buffer.copy_(part.view(shape))
            for parameter in self._all_parameters():
                if id(parameter) not in self._had_gradient:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.zero_()
