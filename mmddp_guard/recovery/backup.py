"""Lets an update be queued on the GPU before the host knows that its gradients are finite.

Waiting for that answer would leave the GPU idle while the host runs the optimizer. So the weights
and the optimizer's state are copied first, and a bad update is undone.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors

_ALWAYS_FITS = 32 * 2**20  # bytes
_kind_of = operator.attrgetter('device', 'dtype', 'layout')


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
        parameters = [p for group in optimizer.param_groups for p in group['params']]
        parameters = [p for p in parameters if p.grad is not None]
        states: Any = filter(None, map(optimizer.state.get, parameters))
        state = itertools.chain.from_iterable(map(dict.values, states))
        originals = [*parameters, *filter(backend.is_on_device, state)]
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
            for original, copy in zip(self._originals, copies):
                original.copy_(copy)
        return bool(copies)
