"""Keeps what differs between the ranks after an update, so that another rank can save it.

That is the random state, the place in the data, and the statistics of unsynchronised norm layers.
Each record goes to memory that the rank's monitor can read even after the rank has been killed.
"""

from __future__ import annotations

import marshal
from typing import Any, Dict, Mapping

import torch
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.backend import plain
from mmddp_guard.step.buffers import BufferCopier
from mmddp_guard.step.listener import Listener, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext
from mmddp_guard.tracing.tracer import RankTracer

# Its keys are 'step', 'position', 'random', 'random_at_next_step' and 'buffers'.
RankState = Dict[str, Any]

_BUFFER_BYTES, _BUFFER_BYTES_OF_ALL_RANKS = 2**19, 2**22  # all records must fit into one message
_EMA_PREFIX = 'ema_'  # MMCV 1.x keeps its EMA of all weights in such buffers
_UPDATES_BETWEEN_SEARCHES = 100  # a schedule may unfreeze layers


def decode_rank_state(content: bytes) -> RankState:
    return dict(marshal.loads(content))


def earlier_label(label: str) -> str:
    return f'{label}, a step earlier'


def restore_buffers(state: RankState, label: str, buffers: Mapping[str, Tensor]) -> list[Tensor]:
    """Write the values kept under ``label`` into the buffers of the same names. Return those."""
    restored = []
    for names, sizes, dtype, content in state['buffers'].get(label, ()):
        parts = plain.tensor_of(content, getattr(torch, dtype)).split(sizes)
        for name, part in zip(names, parts):
            if name in buffers and buffers[name].numel() == part.numel():
                buffers[name].data.copy_(part.view(buffers[name].shape))
                restored.append(buffers[name])
    return restored


class _HostCopy:
    """Copies tensors to the host without waiting for the GPU: one copy for each dtype."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.marks = backend.edit_marks(tensors.values())
        groups: dict[object, list[str]] = {}
        for name, tensor in tensors.items():
            groups.setdefault((tensor.device, tensor.dtype), []).append(name)
        self._parts, self._events = [], []
        with torch.no_grad():
            for names in groups.values():
                flat = torch.cat([tensors[name].reshape(-1) for name in names])
                sizes = [tensors[name].numel() for name in names]
                self._parts.append((names, sizes, flat.to('cpu', non_blocking=True)))
                self._events.append(backend.accelerator_of(flat.device).record_event())
        self._result: list[object] | None = None

    def result(self) -> list[object] | None:
        """Return the values as built-in types, or None while the GPU has not copied them."""
        if self._result is None and all(event is None or event.query() for event in self._events):
            self._result = [
                (names, sizes, str(flat.dtype).rpartition('.')[2], plain.bytes_of(flat))
                for names, sizes, flat in self._parts
            ]
        return self._result


class _Record:
    def __init__(self, step: int, position: object, random: object) -> None:
        self.state: RankState = {'step': step, 'position': position, 'random': random}
        self.state.update(random_at_next_step=None, buffers={})
        self.copies: dict[str, _HostCopy] = {}

    @property
    def is_waiting(self) -> bool:
        return any(label not in self.state['buffers'] for label in self.copies)

    def collect_copies(self) -> None:
        for label, copy in self.copies.items():
            result = self.state['buffers'][label] = copy.result()
            if result is None:
                del self.state['buffers'][label]


class RankStateKeeper(Listener):
    """A record is first made before backward, since a peer may finish the update on its own.

    Attributes:
        position: The host's description of the open step's batch, in built-in types. Buffers are
            kept only with one, as they serve only an exact resume.
        may_update: False if the host knows that the open step ends no accumulation window.
        buffer_names: The buffers that each rank updates on its own.
    """

    lost = 'a resumed run may draw other random numbers'

    def __init__(
        self, context: SyncContext, tracer: RankTracer | None, copier: BufferCopier
    ) -> None:
        self._copier, self._progress = copier, context.progress
        self._tracer, self.rank = tracer, context.channel.rank
        self.size = len(backend.ranks_and_own_rank(backend.group_of(context.weights.ddp))[0])
        self._module, self._accelerator = context.weights.module, context.weights.accelerator
        self.position: object = None
        self.may_update = True
        self.buffer_names: dict[str, tuple[dict[str, Tensor], str]] = {}
        self._searches_due = 0
        self._added: dict[str, _HostCopy] = {}
        self._open = self._latest = _Record(0, None, None)
        self._random_to_restore: Mapping[str, object] | None = None

    @property
    def latest(self) -> RankState:
        """The state after the latest update. Its step is 0 before the first."""
        return self._latest.state

    def encoded(self) -> bytes:
        """Return the latest state for another rank. Only the training thread may call it."""
        self._latest.collect_copies()
        return marshal.dumps(self._latest.state)

    def buffers_at_update(self) -> dict[str, Tensor]:
        """Return the buffers as they were after the latest update, if steps have followed it."""
        snapshot = self._copier.since(self._progress.update.total)
        earlier = {} if snapshot is None else snapshot.by_module()
        return {
            f'{prefix}.{name}'.lstrip('.'): tensor.cpu()
            for prefix, module in self._module.named_modules()
            for name, tensor in earlier.get(module, {}).items()
            if not name.startswith(_EMA_PREFIX)
        }

    def new_state(self, step: int, position: object) -> RankState:
        """Return a state with the generators as they are now, in place of one that was lost."""
        return _Record(step, position, plain.random_state(self._accelerator)).state

    def resume_from(self, state: RankState) -> None:
        """Take this for the latest state, and set the generators.

        They are set again as the next step begins, in case a hook has drawn from them.
        """
        self._latest.state = {**state, 'buffers': dict(state['buffers'])}
        plain.set_random_state(state['random'], self._accelerator)
        self._random_to_restore = state['random_at_next_step']

    def add_buffers(self, label: str, buffers: Mapping[str, Tensor]) -> None:
        """Keep further buffers with the latest update, such as an EMA's statistics.

        Until the next update has its own, its record holds these under ``earlier_label(label)``.
        """
        self._latest.copies[label] = self._added[label] = _HostCopy(buffers)
        self._latest.copies.pop(earlier_label(label), None)
        self._latest.state['buffers'].pop(earlier_label(label), None)
        self._publish(self._latest)

    def begin_step(self, step: StepRecord) -> Results:
        if self._random_to_restore is not None:
            plain.set_random_state(self._random_to_restore, self._accelerator)
            self._random_to_restore = None
        if 0 < self.latest['step'] == step.number - 1:
            self.latest['random_at_next_step'] = plain.random_state(self._accelerator)
            self._publish(self._latest)
        return None

    def on_losses(self, step: StepRecord) -> Results:
        if self._latest.is_waiting:
            self._publish(self._latest)
        if step.has_forward and self.may_update and step.ends_window is not False:
            self._begin_record(step)
        return None

    def after_update(self, step: StepRecord) -> Results:
        if self._open.state['step'] != step.number:
            self._begin_record(step)
        self._latest = self._open
        if self._latest.is_waiting:
            self._publish(self._latest)
        return None

    def end_step(self, step: StepRecord) -> Results:
        record = self._latest
        if record.state['step'] != step.number:
            return None
        record.state['random'] = plain.random_state(self._accelerator)  # an optimizer may draw
        buffers, copy = self._buffers(), record.copies.get('model')
        if copy is not None and copy.marks != backend.edit_marks(buffers.values()):
            record.copies['model'] = _HostCopy(buffers)  # a backward hook has changed them
        self._publish(record)
        return None

    def before_close(self, step: StepRecord) -> Results:
        self._open.copies.clear()  # a forked worker must never free an event
        self._latest.copies.clear()
        self._added.clear()
        return None

    def _begin_record(self, step: StepRecord) -> None:
        self._open = _Record(step.number, self.position, plain.random_state(self._accelerator))
        if self.position is not None and self.size > 1 and not self._searches_due:
            self.find_buffers()
            self._searches_due = _UPDATES_BETWEEN_SEARCHES
        self._searches_due = max(self._searches_due - 1, 0)
        if self.buffer_names:
            self._open.copies['model'] = _HostCopy(self._buffers())
        if self.latest['step'] == step.number - 1:
            self._open.copies.update({earlier_label(k): copy for k, copy in self._added.items()})
        self._publish(self._open)

    def find_buffers(self) -> None:
        room = min(_BUFFER_BYTES, _BUFFER_BYTES_OF_ALL_RANKS // self.size)
        self.buffer_names = {}
        for prefix, module in self._module.named_modules():
            if not module.training or 'Sync' in type(module).__name__:
                continue
            table = backend.buffer_table(module)
            for name, tensor in table.items():
                if name.startswith(_EMA_PREFIX) or not backend.has_own_data(tensor):
                    continue
                size = tensor.numel() * tensor.element_size()
                if 0 < size <= room:
                    room -= size
                    self.buffer_names[f'{prefix}.{name}'.lstrip('.')] = table, name

    def _buffers(self) -> dict[str, Tensor]:
        found = ((path, table.get(name)) for path, (table, name) in self.buffer_names.items())
        return {path: tensor for path, tensor in found if tensor is not None}

    def _publish(self, record: _Record) -> None:
        record.collect_copies()
        if self._tracer is not None:
            self._tracer.keep_rank_state(record.state['step'], marshal.dumps(record.state))
