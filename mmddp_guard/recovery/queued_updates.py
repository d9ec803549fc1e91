"""Takes back updates that the host has queued on the GPU: a bad one, or those behind a hang.

Waiting to learn whether the gradients are finite would leave the GPU idle while the host runs the
optimizer. So ``Backup`` copies the weights and the optimizer's state, to undo a bad update.

Behind a stuck collective the weights are intact. But the host has already counted the updates: in
Adam's ``step``, in new momentum buffers that no kernel has filled, in schedulers.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import operator
import time
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors

_ALWAYS_FITS = 32 * 2**20  # bytes
_kind_of = operator.attrgetter('device', 'dtype', 'layout')
_MOST_QUEUED = 8
_GPU_SECONDS = 3.0  # for a GPU that is only slow
_STUCK_SECONDS = 0.5

Restore = Callable[[], None]
_LateCopy = Callable[[], 'dict[object, object]']


class CannotRewind(Exception):
    """The text ends the sentence "no emergency checkpoint: ..."."""


def can_be_undone(optimizer: Optimizer) -> bool:
    """These write in place, to nothing but the weights and ``state``. A hook could do anything."""
    return type(optimizer) in (SGD, Adam, AdamW) and not tensors.has_step_hooks(optimizer)


class Backup:
    """What one ``optimizer.step()`` changes on the GPU. ``QueuedUpdates`` has the host's part."""

    def __init__(self, originals: list[Tensor]) -> None:
        self._originals, self._copies = originals, tensors.copies_of(originals)

    @classmethod
    def take(cls, optimizer: Optimizer) -> Backup | None:
        """None unless it fits into memory that torch has cached, which backward has just freed."""
        parameters = list(backend.with_gradient(backend.parameters_in(optimizer.param_groups)))
        states: Any = filter(None, map(optimizer.state.get, parameters))
        state = list(itertools.chain.from_iterable(map(dict.values, states)))
        originals = [*parameters, *itertools.compress(state, backend.which_are_on_device(state))]
        if not {Tensor, nn.Parameter}.issuperset(map(type, originals)):
            return None
        if len(set(map(_kind_of, originals))) != 1 or not backend.is_on_device(originals[0]):
            return None
        size = sum(map(Tensor.numel, originals)) * originals[0].element_size()
        accelerator = backend.accelerator_of(originals[0].device)
        # The optimizer needs up to as much again, for its intermediate results.
        if size > _ALWAYS_FITS and 2 * size > accelerator.cached_bytes():
            return None
        try:
            return cls(originals)
        except RuntimeError as error:
            if not backend.is_out_of_memory(error):
                raise
            return None

    @property
    def can_restore_on_device(self) -> bool:
        return tensors.can_copy_unless(self._originals, self._copies)

    def restore_unless(self, is_good: Tensor) -> None:
        """Queued on the GPU. It frees the copies, so the next forward has all its memory."""
        tensors.copy_unless(is_good, self._originals, self._copies)
        self._copies = []

    def restore(self) -> bool:
        """Returns whether there was anything left to do."""
        copies, self._copies = self._copies, []
        with torch.no_grad():
            for original, earlier in zip(self._originals, copies):
                original.copy_(earlier)
        return bool(copies)


class _Address(int):
    """Stands for a tensor that only kernels write to. Holding it could double its memory."""


class _Scalar(float):
    """The value of a tensor on the host."""


class _Queued(NamedTuple):
    """The host's side of the state before an update.

    Attributes:
        start: an event that finishes when the GPU reaches this update.
        previous_end: one that finishes with the update before.
    """

    start: Any
    previous_end: Any
    parameters: list[int]
    optimizers: list[tuple[Optimizer, _LateCopy, list[dict[str, object]]]]
    restore_others: Restore | None


class QueuedUpdates:
    """Does nothing on the CPU, and never makes the training thread wait."""

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._parameters, self._optimizers = list(module.parameters()), optimizers
        self._queued: collections.deque[_Queued] = collections.deque(maxlen=_MOST_QUEUED)
        self._end: Any = None
        self._stream: Any = None
        self._ended_at = 0.0
        self._must_stay_pending: Any = None

    @property
    def _accelerator(self) -> backend.Accelerator:
        return backend.accelerator_of(self._parameters[0].device)

    def before_update(self, snapshot_others: Callable[[], Restore], may_be_undone: bool) -> None:
        if self._end is None:
            return
        while self._queued and self._queued[0].start.query():
            self._queued.popleft()
        if not may_be_undone and self._stream.query():  # nothing on the GPU holds this one up
            return
        start = self._accelerator.record_event()
        is_known = all(map(_keeps_all_in_state, self._optimizers))
        optimizers = [
            (
                optimizer,
                _state_on_host(optimizer),
                list(map(_settings, optimizer.param_groups)),
            )
            for optimizer in self._optimizers
            if is_known
        ]
        addresses = _addresses(self._parameters)
        self._queued.append(
            _Queued(
                start, self._end, addresses, optimizers, snapshot_others() if is_known else None
            )
        )

    def after_update(self) -> None:
        if self._parameters and backend.is_on_device(self._parameters[0]):
            self._stream = self._accelerator.stream()
            self._end = self._accelerator.record_event(self._stream)
            self._ended_at = time.monotonic()

    def rewind(self, may_go_back: bool) -> bool:
        """Make the host's state fit the GPU's. No update may start from now on.

        Returns whether the GPU has made the latest update.
        """
        if self._end is None:
            return True
        deadline = self._ended_at + _GPU_SECONDS
        while not self._end.query() and time.monotonic() < deadline:
            time.sleep(0.01)
        is_made = bool(self._end.query())
        if not is_made:
            self._go_back(may_go_back)
        self._rule_out_abort()
        return is_made

    def undo_latest(self) -> None:
        self._restore(self._queued.pop())

    def _go_back(self, is_allowed: bool) -> None:
        first = next((update for update in self._queued if not update.start.query()), None)
        if first is None or not first.previous_end.query() or not is_allowed:
            raise CannotRewind('the GPU has not finished the last update')
        self._restore(first)
        self._must_stay_pending = first.start

    def _restore(self, first: _Queued) -> None:
        if first.restore_others is None:
            raise CannotRewind('the optimizer has counted an update that the GPU has not made')
        if _addresses(self._parameters) != first.parameters:
            raise CannotRewind('the GPU has not finished an update that replaces the weights')
        for optimizer, states, groups in first.optimizers:
            _put_back(optimizer.state, states())
            for group, settings in zip(optimizer.param_groups, groups):
                group.update({key: _restored(group.get(key), old) for key, old in settings.items()})
        first.restore_others()

    def _rule_out_abort(self) -> None:
        """An abort lets the GPU update with wrong gradients. One that stays stuck has had none."""
        if backend.may_have_aborted_collectives():
            if self._must_stay_pending is None:
                self._must_stay_pending = self._accelerator.record_event(self._stream)
            time.sleep(_STUCK_SECONDS)
            if self.has_moved_on:
                raise CannotRewind(
                    'NCCL has failed, so the last update may have had wrong gradients'
                )

    @property
    def has_moved_on(self) -> bool:
        """Whether the GPU has got past the point at which ``rewind`` found it stuck."""
        return self._must_stay_pending is not None and bool(self._must_stay_pending.query())

    def forget(self) -> None:
        """An event that a forked worker frees aborts that worker."""
        self._queued.clear()
        self._end = self._must_stay_pending = None


def _keeps_all_in_state(optimizer: Any) -> bool:
    """Others may count in attributes of their own. accelerate's wrapper does not."""
    if type(optimizer).__name__ == 'AcceleratedOptimizer':
        optimizer = optimizer.optimizer
    return type(optimizer).__module__.startswith('torch.optim')


def _addresses(parameters: Iterable[Tensor]) -> list[int]:
    with contextlib.suppress(RuntimeError):  # a tensor without storage
        return list(map(Tensor.data_ptr, parameters))
    return []


def _settings(group: dict[str, object]) -> dict[str, object]:
    return {key: _on_host(value) for key, value in group.items() if key != 'params'}


def _state_on_host(optimizer: Optimizer) -> _LateCopy:
    """``_on_host`` of its state. For torch's usual one, Python runs only if the copy is needed."""
    keys, tables = list(optimizer.state), list(optimizer.state.values())
    is_flat = {dict}.issuperset(map(type, tables))
    values: list[Any] = [*itertools.chain(*map(dict.values, tables))] if is_flat else [None]
    places = backend.which_are_on_device(values)
    counters = list(itertools.compress(values, map(operator.not_, places)))
    is_usual = {Tensor}.issuperset(map(type, values)) and {1}.issuperset(
        map(Tensor.numel, counters)
    )
    if not is_usual or any(map(operator.attrgetter('is_sparse'), values)):
        whole: dict[object, object] = dict(zip(keys, map(_on_host, tables)))
        return lambda: whole
    names, scalars = list(map(tuple, tables)), list(map(Tensor.item, counters))
    addresses = list(map(Tensor.data_ptr, itertools.compress(values, places)))

    def assemble() -> dict[object, object]:
        kinds: dict[bool, Iterator[object]] = {
            True: map(_Address, addresses),
            False: map(_Scalar, scalars),
        }
        copies = (next(kinds[place]) for place in places)
        return {key: dict(zip(own, copies)) for key, own in zip(keys, names)}

    return assemble


def _on_host(value: object) -> object:
    """A copy of what Python keeps. A large tensor on the host counts as changed."""
    if isinstance(value, Tensor):
        if backend.is_on_device(value):
            return _Address(
                value.data_ptr() if type(value) is Tensor and not value.is_sparse else -1
            )
        return _Scalar(value.item()) if value.numel() == 1 else _Address(-1)
    if isinstance(value, dict):
        return {key: _on_host(part) for key, part in value.items()}
    return [_on_host(part) for part in value] if type(value) is list else value


def _put_back(table: Any, earlier: dict[object, object]) -> None:
    for key in [key for key in table if key not in earlier]:
        del table[key]
    for key, value in earlier.items():
        table[key] = _restored(table.get(key), value)


def _restored(now: object, earlier: object) -> object:
    if type(earlier) is _Scalar and isinstance(now, Tensor):
        return now.new_full(now.shape, float(earlier) if now.is_floating_point() else int(earlier))
    if type(earlier) is _Address and _on_host(now) == earlier != -1:
        return now
    if type(earlier) is dict and isinstance(now, dict):
        now = copy.copy(now)
        _put_back(now, earlier)
        return now
    if type(earlier) is list and type(now) is list and len(now) >= len(earlier):
        return [_restored(*pair) for pair in zip(now, earlier)]
    if type(earlier) in (_Scalar, _Address, dict, list):
        raise CannotRewind("the GPU has not finished an update that replaces the optimizer's state")
    return earlier
