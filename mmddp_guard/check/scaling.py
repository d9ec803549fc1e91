"""Compares the gradients of one rank and of two, on the same two images.

They differ if a loss is divided by a count that each rank takes from its own images.
"""

from __future__ import annotations

import math
from typing import Any, Dict, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from mmddp_guard import loss_values
from mmddp_guard.check import data
from mmddp_guard.check.compare import Difference
from mmddp_guard.check.models import ModelUnderTest
from mmddp_guard.check.trial import SimulatedPeer
from mmddp_guard.patching import Original, Patches
from mmddp_guard.records.schema import TOTAL
from mmddp_guard.wording import at_most

_IMAGES = ((data.ORDINARY, 0), (data.SPARSE, 1))  # with different numbers of objects
_ROUNDING = 0.001
# The batch size changes what these compute whatever the loss does, so they run in eval mode.
_LAYERS_AT_REST = ('BatchNorm', 'Drop')
_Gradients = Dict[str, Tensor]


class _Pass(NamedTuple):
    gradients: _Gradients
    losses: dict[str, float]


class Scaling(NamedTuple):
    """``gap`` is the distance between the gradients, as a share of one rank's. None is unknown."""

    gap: float | None
    notes: Sequence[Difference] = ()


def compare(tested: ModelUnderTest, peer: SimulatedPeer) -> Scaling:
    patches = Patches()
    patches.wrap(torch, 'randperm', _same_permutation)
    try:
        return _compare(tested, peer)
    finally:
        patches.undo()


def _same_permutation(original: Original, *args: object, **kwargs: Any) -> object:
    """Make a sampler of anchors or regions pick the same ones, whichever images came before."""
    kwargs['generator'] = torch.Generator(kwargs.get('device') or 'cpu').manual_seed(0)
    return original(*args, **kwargs)


def _compare(tested: ModelUnderTest, peer: SimulatedPeer) -> Scaling:
    def run(images: Sequence[tuple[str, int]], is_first: bool, seed: int = 0) -> _Pass:
        peer.begin(is_ordinary=is_first)
        return _run(tested, images, seed)

    # A peer that has the same images leaves every mean over the ranks as it is on one rank.
    one = run(_IMAGES, is_first=True)
    run(_IMAGES[:1], is_first=True)
    second = run(_IMAGES[1:], is_first=False)
    peer.take_latest_batch()
    first = run(_IMAGES[:1], is_first=False)
    gap = _distance(one.gradients, _mean(first.gradients, second.gradients))
    if not math.isfinite(gap):
        return Scaling(None)
    if gap <= _ROUNDING:
        return Scaling(0.0)
    if gap <= 2 * _distance(one.gradients, run(_IMAGES, is_first=True, seed=1).gradients):
        return Scaling(None)  # the model draws random numbers, which change as much
    two = _mean(first.losses, second.losses)
    keys = [
        k for k, x in one.losses.items() if not math.isclose(x, two.get(k, 0), rel_tol=_ROUNDING)
    ]
    lines = [
        f'{key}: {one.losses[key]:.4g} on one rank, {two.get(key, 0):.4g} on two' for key in keys
    ]
    note = Difference(
        'number of ranks',
        f'on the same images, the gradients of one rank and of two are {gap:.1%} apart. So 8 GPUs '
        'will not train exactly as 4 do. That is usual where each rank divides a loss by its own '
        'number of objects, and reduce_mean on that number changes it',
        tuple(keys),
        tuple(at_most(lines, 8, 'keys')),
    )
    return Scaling(gap, [note])


def _run(tested: ModelUnderTest, images: Sequence[tuple[str, int]], seed: int) -> _Pass:
    model = tested.fresh_model(_is_at_rest)
    losses: Any = tested.losses(model, images, seed)
    means = loss_values.means_by_key(losses, 0)
    total: Any = tested.custom_total(model, losses)
    total = loss_values.total_of(means) if total is None else total
    if getattr(total, 'requires_grad', False):
        total.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return _Pass(gradients, {key: float(mean) for key, mean in means.items() if TOTAL in key})


def _is_at_rest(layer: nn.Module) -> bool:
    return any(word in kind.__name__ for kind in type(layer).__mro__ for word in _LAYERS_AT_REST)


def _mean(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {key: (first.get(key, 0) + second.get(key, 0)) / 2 for key in {*first, *second}}


def _distance(reference: _Gradients, other: _Gradients) -> float:
    def squares(value: Any) -> float:
        return float(torch.as_tensor(value).double().pow(2).sum())

    gap = sum(squares(reference.get(n, 0) - other.get(n, 0)) for n in {*reference, *other})
    size = sum(map(squares, reference.values()))
    return math.sqrt(gap / size) if size else math.nan
