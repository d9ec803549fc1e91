"""Takes back what a step has left in the model: its gradients, and its buffers."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor, nn

from mmddp_guard import backend
from mmddp_guard.backend.tensors import most_differ

_PROBATION = 8  # a warm-up may keep an average still for a few updates


class Rollback:
    """Each device and dtype takes one copy, however many buffers there are.

    A frozen parameter that is seen to move at the start of the run, as a momentum encoder's does,
    counts as a buffer. Copying the others would cost too much.
    """

    def __init__(self, model: nn.Module, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._model, self._all_parameters = model, parameters
        self._parameters: list[Tensor] = []
        self._tables: list[dict[str, Any]] = []
        self._buffers: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._copies: list[tuple[list[tuple[Tensor, torch.Size]], Tensor]] = []
        self._had_gradient: set[int] = set()
        self._snapshots = 0
        self._named = dict(model.named_parameters())
        self._moving: dict[str, Tensor] = {}
        self._sums: dict[str, float] = {}
        self._marks = backend.edit_marks(self._named.values())

    def begin_step(self) -> bool:
        """Returns whether most parameters have changed since the last step began."""
        earlier, self._marks = self._marks, backend.edit_marks(self._named.values())
        return most_differ(earlier, self._marks, self._named.values())

    def edited_parameter(self) -> str:
        """One that has changed since the step began, and that ``restore`` does not put back."""
        marks = zip(self._named, self._marks, backend.edit_marks(self._named.values()))
        return next(
            (name for name, old, new in marks if old != new and name not in self._moving), ''
        )

    def _find_moving(self) -> None:
        for name, tensor in self._named.items():
            if not tensor.requires_grad and backend.has_own_data(tensor):
                total = tensor.sum().item()
                if self._sums.setdefault(name, total) != total:
                    self._moving[name] = tensor

    def snapshot(self) -> None:
        if self._snapshots in (0, 1):  # hooks and lazy layers add theirs up to the first step
            self._tables = [t for t in map(backend.buffer_table, self._model.modules()) if t]
            self._parameters = list(self._all_parameters())
        if self._snapshots < _PROBATION:
            self._find_moving()
        self._snapshots += 1
        self._buffers = [(table, dict(table)) for table in self._tables]
        batches: dict[object, list[Tensor]] = {}
        for table in (*self._tables, self._moving):
            for buffer in table.values():
                if backend.has_own_data(buffer):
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
