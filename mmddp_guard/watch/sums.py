"""What the results of the step's all-reduces tell: where a NaN came in, and local SGD."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

from torch import Tensor, nn

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.diagnosis.records import Call, Finding, Site
from mmddp_guard.failsafe import failsafe

_MOST_KEPT, _LARGEST_KEPT = 256, 2**14


class _Sum(NamedTuple):
    given: Tensor
    result: Tensor
    call: Call
    site: Site
    ranks: Sequence[int]


class Sums:
    """Keeps the forward's small all-reduces until the next step. Only a verdict reads them."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._kept: list[_Sum] = []
        self._signs: list[tuple[set[int], int, list[bool]]] = []

    def forget(self) -> None:
        self._kept.clear()

    def note_in_forward(self, tensor: Tensor, call: Call, site: Site, ranks: Sequence[int]) -> None:
        is_small = len(self._kept) < _MOST_KEPT and tensor.numel() <= _LARGEST_KEPT
        if is_small and tensor.is_floating_point():
            tensor = tensor.detach()  # with a graph, it would keep the step's activations
            self._kept.append(_Sum(tensor.clone(), tensor, call, site, ranks))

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
        for own in self._kept:
            if not bool(own.result.isfinite().all()):
                # A rank that reduces its own NaN loss, for a log, is rightly blamed.
                is_source = not bool(own.given.isfinite().all())
                if is_source != (self._rank in finding.culprits):
                    return nonfinite.through_collective(finding, own.call, own.site, own.ranks)
                break
        return finding
