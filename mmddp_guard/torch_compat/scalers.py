"""Loss scaling."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from mmddp_guard.patching import Patches


def let_scaler_step_without_gradients(patches: Patches, optimizer: Any) -> None:
    """``GradScaler.step`` asserts that it saw a gradient. If no rank had a loss, there is none."""

    def unscale(
        original: Any, scaler: Any, target: Any, inv_scale: Any, found_inf: Any, *rest: Any
    ) -> Any:
        checks = original(scaler, target, inv_scale, found_inf, *rest)
        if not checks and target is optimizer:
            return {found_inf.device: found_inf}
        return checks

    patches.wrap(scaler_types()[0], '_unscale_grads_', unscale)


def scaler_types() -> list[type]:
    """Subclasses, such as FSDP's, override some of the methods."""
    kinds = [getattr(getattr(torch, 'amp', None), 'GradScaler', torch.cuda.amp.GradScaler)]
    for kind in kinds:
        kinds += [sub for sub in kind.__subclasses__() if sub not in kinds]
    return kinds


def overflow_of(scaler: Any, optimizers: Sequence[Any]) -> Tensor | None:
    """Before ``update()``: 1 if the scaler found these optimizers' gradients not finite, else 0."""
    states = getattr(scaler, '_per_optimizer_states', {})
    found = [
        flag
        for optimizer in optimizers
        for flag in states.get(id(optimizer), {}).get('found_inf_per_device', {}).values()
    ]
    return (sum(flag.to(found[0].device).sum() for flag in found) > 0).float() if found else None  # type: ignore[union-attr]
