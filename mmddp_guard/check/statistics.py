"""Stands in for the statistics that a frozen batch norm gets with pretrained weights.

Without them, activations grow from layer to layer until a detector proposes no box at all. It then
takes branches that it never takes in training.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn


class FrozenStatistics:
    """Taken from the first batch. They only ever shrink values, so no other batch can overflow."""

    def __init__(self) -> None:
        self._variances: dict[str, Tensor] = {}

    def give_to(self, model: nn.Module) -> None:
        for name, layer in model.named_modules():
            if not layer.training and isinstance(getattr(layer, 'running_var', None), Tensor):
                layer.register_forward_pre_hook(functools.partial(self._set, name))

    def _set(self, name: str, layer: Any, inputs: Any) -> None:
        if name not in self._variances and inputs and inputs[0].numel():
            mean_square = inputs[0].detach().float().pow(2).mean()
            self._variances[name] = torch.max(layer.running_var, mean_square)
        layer.running_var = self._variances.get(name, layer.running_var)
