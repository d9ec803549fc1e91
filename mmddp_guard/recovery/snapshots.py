"""Copies of what a step changes before its update, for a checkpoint and for a rollback."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from mmddp_guard import backend
from mmddp_guard.backend.tensors import checksum, most_differ

# In elements. Running statistics are far smaller than the first, and MoCo's queue than the second.
_SMALL, _LARGEST = 2**16, 2**25
_PROBATION = 8  # a warm-up may keep an average still for a few updates


class Snapshot(NamedTuple):
    """Small or changing buffers are copied. Others are held, in case a forward assigns new ones.

    Attributes:
        batches: for each copy in ``flat``, the places in ``tensors`` that it has, and their shapes.
        done: an event that finishes with the copies. None on the CPU.
        marks: by place, what shows an edit of a buffer that is only held.
    """

    names: list[tuple[nn.Module, str]]
    tensors: list[Tensor]
    batches: list[list[tuple[int, torch.Size]]]
    flat: list[Tensor]
    done: backend.StreamEvent | None
    marks: dict[int, tuple[int, int]]

    def moved(self) -> list[int]:
        now = backend.edit_marks([self.tensors[place] for place in self.marks])
        return [place for place, mark in zip(self.marks, now) if mark != self.marks[place]]

    def edited(self) -> list[str]:
        """The buffers whose earlier values are lost."""
        return [
            self.names[at][1]
            for at in self.moved()
            if self.tensors[at].is_contiguous() and self.tensors[at].numel()
        ]

    def by_module(self) -> dict[nn.Module, dict[str, Tensor]]:
        """Launches no kernel. Until the GPU has made the copies, no later forward has run."""
        values = list(self.tensors)
        for places, flat in (
            zip(self.batches, self.flat) if self.done is None or self.done.query() else ()
        ):
            parts = flat.cpu().split([shape.numel() for _, shape in places])
            for (place, shape), part in zip(places, parts):
                values[place] = part.view(shape).clone()
        found: dict[nn.Module, dict[str, Tensor]] = {}
        for (module, name), value in zip(self.names, values):
            found.setdefault(module, {})[name] = value
        return found


class BufferCopier:
    """While the buffers stay where they are, a snapshot is one kernel for each dtype."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables: list[dict[str, Tensor]] = []
        self._modules: list[nn.Module] = []
        self._layout = Snapshot([], [], [], [], None, {})
        self._views: list[list[Tensor]] = []
        self._identities: list[int] = []
        self._addresses: list[int] = []
        self._snapshots = 0
        self._changing: set[tuple[nn.Module, str]] = set()

    def snapshot(self) -> Snapshot:
        if self._snapshots < 2:  # hooks and lazy layers add theirs up to the first step
            self._modules = list(filter(backend.buffer_table, self._model.modules()))
            self._tables = list(map(backend.buffer_table, self._modules))
        self._snapshots += 1
        identities = list(map(id, itertools.chain.from_iterable(map(dict.values, self._tables))))
        addresses = list(map(Tensor.data_ptr, self._layout.tensors))
        moved = {self._layout.names[place] for place in self._layout.moved()} - self._changing
        self._changing |= moved
        if moved or (identities, addresses) != (self._identities, self._addresses):
            self._lay_out()
            self._identities = identities
        flat = list(map(torch.cat, self._views))
        done = backend.accelerator_of(flat[0].device).record_event() if flat else None
        held = list(self._layout.marks)
        marks = dict(zip(held, backend.edit_marks([self._layout.tensors[at] for at in held])))
        self._layout = self._layout._replace(marks=marks)
        return self._layout._replace(flat=flat, done=done)

    def _lay_out(self) -> None:
        names = [
            (module, name)
            for module, table in zip(self._modules, self._tables)
            for name, buffer in table.items()
            if backend.has_own_data(buffer)
        ]
        tensors = [backend.buffer_table(module)[name] for module, name in names]
        batches: dict[object, list[tuple[int, torch.Size]]] = {}
        held: dict[int, tuple[int, int]] = {}
        for place, tensor in enumerate(tensors):
            is_changing = names[place] in self._changing
            if (
                0 < tensor.numel() <= (_LARGEST if is_changing else _SMALL)
                and tensor.is_contiguous()
            ):
                batches.setdefault((tensor.device, tensor.dtype), []).append((place, tensor.shape))
            else:
                held[place] = 0, 0
        self._layout = Snapshot(names, tensors, list(batches.values()), [], None, held)
        self._views = [[tensors[at].detach().view(-1) for at, _ in own] for own in batches.values()]
        self._addresses = list(map(Tensor.data_ptr, tensors))


@contextlib.contextmanager
def in_state_dict(buffers: dict[nn.Module, dict[str, Tensor]]) -> Iterator[None]:
    """``state_dict()`` gives these. The model keeps its own, on which a forward may be running."""

    def replace(
        own: dict[str, Tensor], _: object, state: dict[str, Tensor], prefix: str, __: object
    ) -> None:
        state.update(
            {prefix + name: value for name, value in own.items() if prefix + name in state}
        )

    with contextlib.ExitStack() as stack:
        for module, own in buffers.items():
            stack.callback(backend.edit_state_dict(module, functools.partial(replace, own)))
        yield


class WeightSample:
    """Values from a few parameters. They show a swap through ``.data``, which leaves no mark."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._all = parameters
        self._chosen: list[Tensor] = []
        self._addresses: list[int] = []
        self._views: list[Tensor] = []
        self._values: Tensor | None = None

    def take(self) -> None:
        if not self._chosen or self._addresses != list(map(Tensor.data_ptr, self._chosen)):
            own = [p for p in self._all if p.requires_grad and backend.has_own_data(p)]
            alike = [p for p in own if (p.device, p.dtype) == (own[0].device, own[0].dtype)]
            self._chosen = [p for p in alike[:: max(len(alike) // 8, 1)] if p.numel()]
            self._addresses = list(map(Tensor.data_ptr, self._chosen))
            self._views = [p.detach().as_strided([min(p.numel(), 16)], [1]) for p in self._chosen]
        self._values = torch.cat(self._views) if self._views else None

    def forget(self) -> None:
        self._values = None

    def has_changed(self) -> bool:
        """In most of them: clamping one or two is part of a normal step. Launches no kernel."""
        if self._values is None:
            return False
        earlier = self._values.cpu().split([len(view) for view in self._views])
        changed = [checksum(a) != checksum(b) for a, b in zip(self._views, earlier)]
        return 2 * sum(changed) > len(changed)


class Rollback:
    """Each device and dtype takes one copy, however many buffers there are.

    A frozen parameter that is seen to move at the start of the run, as a momentum encoder's does,
    counts as a buffer. Copying the others would cost too much.
    """

    def __init__(self, model: nn.Module, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._model, self._all_parameters = model, parameters
        self._parameters: list[Tensor] = []
        self._tables: list[dict[str, Tensor]] = []
        self._buffers: list[tuple[dict[str, Tensor], dict[str, Tensor]]] = []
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
        self._had_gradient = set(map(id, backend.with_gradient(self._parameters)))

    def restore_buffers(self) -> None:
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

    def restore(self) -> None:
        """Zeros and ``None`` differ to an optimizer with momentum, so each stays what it was."""
        self.restore_buffers()
        with torch.no_grad():
            for parameter in self._all_parameters():
                if id(parameter) not in self._had_gradient:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.zero_()
