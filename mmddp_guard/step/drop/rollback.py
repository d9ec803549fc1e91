"""Puts back what a step has changed before its update: the buffers and the gradients."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmddp_guard import backend
from mmddp_guard.backend.optimizers import all_optimizers
from mmddp_guard.state import Updates, Weights
from mmddp_guard.step.buffers import BufferCopier

_PROBATION = 8  # a warm-up may keep an average still for a few updates


class Rollback:
    """A frozen parameter that moves early in the run, as a momentum encoder's, counts as a buffer.

    Copying the other parameters, or large buffers that stay as they are, would cost too much.
    """

    def __init__(self, weights: Weights, updates: Updates, buffers: BufferCopier) -> None:
        self._weights, self._updates, self._buffers = weights, updates, buffers
        self._named = dict(weights.module.named_parameters())
        self._marks = backend.edit_marks(self._named.values())
        self._parameters: list[Tensor] = []
        self._had_gradient: set[int] = set()
        self._windows = 0
        self._moving: set[str] = set()
        self._sums: dict[str, complex] = {}
        self._checksums: dict[tuple[nn.Module, str], tuple[int, int]] = {}  # with the address

    def begin_step(self) -> bool:
        """Return whether most parameters have changed since the last step began."""
        earlier, self._marks = self._marks, backend.edit_marks(self._named.values())
        return backend.most_differ(earlier, self._marks, self._named.values())

    def begin_window(self) -> None:
        """Note the state of the gradients. The buffers are copied right after this."""
        if self._windows < 2:  # hooks and lazy layers add theirs up to the first step
            self._parameters = list(self._weights.trained())
        if self._windows < _PROBATION:
            self._find_moving()
            self._find_changing_buffers()
        self._windows += 1
        self._had_gradient = set(map(id, backend.with_gradient(self._parameters)))

    def _find_moving(self) -> None:
        for name, tensor in self._named.items():
            if (
                not tensor.requires_grad
                and backend.has_own_data(tensor)
                and name not in self._moving
            ):
                total = tensor.sum().item()
                if self._sums.setdefault(name, total) != total:
                    self._moving.add(name)
                    self._buffers.add(name, tensor)

    def _find_changing_buffers(self) -> None:
        """Compare the large buffers' values, as an edit through ``.data`` leaves no sign."""
        for place, tensor in self._buffers.uncopied().items():
            now = tensor.data_ptr(), backend.checksum(tensor)
            if self._checksums.setdefault(place, now) != now:
                self._buffers.note_changing(*place)

    def _edited_buffer(self) -> str:
        snapshot = self._buffers.snapshot
        if snapshot is None:
            return ''
        for slot in snapshot.held:
            address, checksum = self._checksums.get((slot.module, slot.name), (None, None))
            if address == slot.tensor.data_ptr() and checksum != backend.checksum(slot.tensor):
                return slot.name
        return next((slot.name for slot in snapshot.edited()), '')

    def edited_tensor(self) -> str:
        """Return a parameter or a buffer that has changed and that ``restore`` cannot put back."""
        marks = zip(self._named, self._marks, backend.edit_marks(self._named.values()))
        edited = (name for name, old, new in marks if old != new and name not in self._moving)
        return next(edited, '') or self._edited_buffer()

    def restore(self) -> None:
        """Put all back. Zeros and ``None`` differ to an optimizer, so each stays what it was."""
        if self._buffers.snapshot is not None:
            self._buffers.snapshot.restore()
        backend.reset_scaler(self._updates.scaler)
        with torch.no_grad():
            for optimizer in self._updates.auxiliary:
                optimizer.zero_grad()
            for parameter in self._weights.trained():
                if id(parameter) not in self._had_gradient:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.zero_()

    def clear_unknown_optimizers(self) -> None:
        """Clear a NaN from the optimizers that have not stepped yet, and that the step may feed."""
        for optimizer in all_optimizers():
            for parameter in backend.parameters_in(vars(optimizer).get('param_groups', ())):
                if not backend.are_finite(backend.plain_tensors([parameter.grad])):
                    parameter.grad = None
