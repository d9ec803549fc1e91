"""What the results of the step's all-reduces tell: where a NaN came in, and local SGD."""

from __future__ import annotations

import collections
from typing import Callable, Sequence

from torch import Tensor, nn

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.diagnosis.records import Call, Finding, Site
from mmddp_guard.failsafe import failsafe

_MOST_KEPT, _LARGEST_KEPT = 256, 2**14


class Sums:
    """Keeps the forward's small results until the next step, and reads them only for a verdict."""

    def __init__(self) -> None:
        self._kept: collections.deque[tuple[Tensor, Call, Site, Sequence[int]]] = (
            collections.deque()
        )
        self._signs: list[tuple[set[int], int, list[bool]]] = []

    def forget(self) -> None:
        self._kept.clear()

    def note_in_forward(self, tensor: Tensor, call: Call, site: Site, ranks: Sequence[int]) -> None:
        if len(self._kept) < _MOST_KEPT and tensor.numel() <= _LARGEST_KEPT:
            # With a graph, it would keep the step's activations.
            self._kept.append(
                (tensor.detach() if tensor.requires_grad else tensor, call, site, ranks)
            )

    def note_after_update(self, tensor: Tensor) -> None:
        for addresses, total, seen in self._signs:
            is_own = torch_compat.has_own_data(tensor) and tensor.data_ptr() in addresses
            seen[0] |= is_own or tensor.numel() == total

    def follow(self, model: nn.Module) -> Callable[[], bool]:
        """The result says whether a parameter, or a flat copy of all, has been summed so far."""
        own = [p for p in model.parameters() if p.requires_grad and torch_compat.has_own_data(p)]
        seen = [False]
        self._signs = [
            *self._signs[-7:],
            ({p.data_ptr() for p in own}, sum(map(Tensor.numel, own)), seen),
        ]
        return lambda: seen[0]

    @failsafe('a verdict may not say where a NaN came from', lambda _, finding: finding)
    def explain_nan(self, finding: Finding) -> Finding:
        for tensor, call, site, ranks in self._kept:
            if tensor.is_floating_point() and not bool(tensor.isfinite().all()):
                return nonfinite.through_collective(finding, call, site, ranks)
        return finding
