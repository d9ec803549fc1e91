"""The one copy of the buffers, from the start of an accumulation window.

It serves a rollback, the emergency checkpoint, and statistics that a NaN has spoilt.
"""

from __future__ import annotations

import itertools
import math
from typing import Iterator, NamedTuple

import torch
from torch import Tensor, nn

from mmddp_guard import backend
from mmddp_guard.errors import failsafe

# In elements. Running statistics are far smaller than the first, and MoCo's queue than the second.
_SMALL, _LARGEST = 2**16, 2**25


class _Slot(NamedTuple):
    """A buffer, and the dict in which its module keeps it."""

    module: nn.Module
    table: dict[str, Tensor]
    name: str
    tensor: Tensor
    shape: torch.Size


class Snapshot(NamedTuple):
    """Small or changing buffers are copied. Others are held, in case a forward assigns new ones.

    Attributes:
        copied: The buffers of each device and dtype. ``flat`` has one copy for each such group.
        marks: For each buffer that is only held, what shows an edit of it.
        done: An event that finishes with the copies. It is None on the CPU.
        updates: The number of updates that came before it.
    """

    copied: list[list[_Slot]]
    held: list[_Slot]
    flat: list[Tensor]
    marks: list[tuple[int, int]]
    done: backend.StreamEvent | None
    updates: int

    def _copies(self, flat: list[Tensor]) -> Iterator[tuple[_Slot, Tensor]]:
        for slots, values in zip(self.copied, flat):
            for slot, part in zip(slots, values.split([slot.shape.numel() for slot in slots])):
                yield slot, part.view(slot.shape)

    def edited(self) -> list[_Slot]:
        """Return the held buffers that were changed in place, whose earlier values are lost."""
        now = backend.edit_marks([slot.tensor for slot in self.held])
        return [slot for slot, old, new in zip(self.held, self.marks, now) if old != new]

    def by_module(self) -> dict[nn.Module, dict[str, Tensor]]:
        """Return the earlier buffers without launching a kernel, as the GPU may be stuck."""
        found: dict[nn.Module, dict[str, Tensor]] = {}
        for slot in itertools.chain(self.held, *self.copied):
            found.setdefault(slot.module, {})[slot.name] = slot.tensor
        if self.done is None or self.done.query():  # until then, no later forward has run either
            for slot, earlier in self._copies([values.cpu() for values in self.flat]):
                found[slot.module][slot.name] = earlier.clone()
        return found

    def restore(self) -> None:
        """Put all buffers back, except for any edit of one that is only held."""
        for slot in self.held:
            slot.table[slot.name] = slot.tensor
        for slot, earlier in self._copies(self.flat):
            _put_back(slot, earlier)

    def restore_spoilt(self) -> list[tuple[nn.Module, str]]:
        """Put back the buffers that have become NaN, and return where they are."""
        if backend.are_finite(slot.table.get(slot.name) for slot in itertools.chain(*self.copied)):
            return []
        restored = []
        for slot, earlier in self._copies(self.flat):
            now = slot.table.get(slot.name)
            if now is None or backend.are_finite([now]) or not backend.are_finite([earlier]):
                continue
            # In any other buffer, infinity may be a mask.
            if slot.name.startswith('running_') or bool((now != now).any()):
                _put_back(slot, earlier)
                restored.append((slot.module, slot.name))
        return restored


def _put_back(slot: _Slot, earlier: Tensor) -> None:
    buffer = slot.table[slot.name] = slot.tensor
    if buffer.shape != earlier.shape or 0 in buffer.stride():
        buffer.data = earlier.clone()
    else:
        buffer.data.copy_(earlier)


class BufferCopier:
    """While the buffers stay where they are, a snapshot takes one kernel for each dtype.

    Args:
        may_drop: A buffer that changes is copied whatever its size, as a drop must put it back.

    Attributes:
        snapshot: The latest one. It is None before the first step, and after a bug in copying.
    """

    def __init__(self, model: nn.Module, may_drop: bool) -> None:
        self.snapshot: Snapshot | None = None
        self._model, self._largest = model, math.inf if may_drop else _LARGEST
        self._tables: list[tuple[nn.Module, dict[str, Tensor]]] = []
        self._further: list[tuple[nn.Module, dict[str, Tensor]]] = []
        self._layout = Snapshot([], [], [], [], None, 0)
        self._tensors: list[Tensor] = []
        self._views: list[list[Tensor]] = []
        self._places: list[int] = []
        self._taken = 0
        self._changing: set[tuple[nn.Module, str]] = set()

    def add(self, name: str, parameter: Tensor) -> None:
        """Treat this parameter as a buffer from now on."""
        holder = nn.Module()
        self._further.append((holder, {name: parameter}))
        self._changing.add((holder, name))

    def uncopied(self) -> dict[tuple[nn.Module, str], Tensor]:
        """Return the large buffers that have not been seen to change."""
        return {
            (module, name): tensor
            for module in self._model.modules()
            for name, tensor in backend.buffer_table(module).items()
            if backend.has_own_data(tensor) and tensor.numel() > _SMALL
            if (module, name) not in self._changing
        }

    def note_changing(self, module: nn.Module, name: str) -> None:
        """Copy this buffer from now on."""
        self._changing.add((module, name))
        self._places = []

    @failsafe('a step cannot be dropped, and there will be no emergency checkpoint')
    def take(self, updates: int) -> None:
        self.snapshot = None  # first, so that two copies never take memory at once
        if self._taken < 2:  # hooks and lazy layers add theirs up to the first step
            modules = filter(backend.buffer_table, self._model.modules())
            self._tables = [(module, backend.buffer_table(module)) for module in modules]
        self._taken += 1
        changing = {(slot.module, slot.name) for slot in self._layout.edited()} - self._changing
        self._changing |= changing
        if changing or self._places != self._find_places():
            self._lay_out()
        flat = [torch.cat(list(map(torch.flatten, views))) for views in self._views]
        done = backend.accelerator_of(flat[0].device).record_event() if flat else None
        marks = backend.edit_marks([slot.tensor for slot in self._layout.held])
        self._layout = self._layout._replace(marks=marks)
        self.snapshot = self._layout._replace(flat=flat, done=done, updates=updates)

    def since(self, updates: int) -> Snapshot | None:
        """Return the snapshot if it was taken after this many updates, so after the latest one."""
        snapshot = self.snapshot
        return snapshot if snapshot is not None and snapshot.updates == updates else None

    def _find_places(self) -> list[int]:
        """Return numbers that change when a buffer is replaced, moved or resized."""
        tables = [table.values() for _, table in (*self._tables, *self._further)]
        return [
            *map(id, itertools.chain.from_iterable(tables)),
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.numel, self._tensors),
        ]

    def _lay_out(self) -> None:
        copied: dict[object, list[_Slot]] = {}
        held = []
        for module, table in (*self._tables, *self._further):
            for name, tensor in table.items():
                if not backend.has_own_data(tensor):
                    continue
                slot = _Slot(module, table, name, tensor, tensor.shape)
                largest = self._largest if (module, name) in self._changing else _SMALL
                if tensor.numel() <= largest:
                    copied.setdefault((tensor.device, tensor.dtype), []).append(slot)
                else:
                    held.append(slot)
        self._layout = Snapshot(list(copied.values()), held, [], [], None, 0)
        self._tensors = [slot.tensor for slot in itertools.chain(held, *copied.values())]
        self._views = [[_flat_view(slot.tensor) for slot in slots] for slots in copied.values()]
        self._places = self._find_places()


def _flat_view(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()
