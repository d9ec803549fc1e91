"""SyncBatchNorm for the CPU, with the traffic of the real one.

It gathers once in forward, and reduces once in backward if its input needs a gradient.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def forward(layer: Any, x: Tensor) -> Tensor:
    """Run the forward of torch's ``SyncBatchNorm`` or mmcv's ``MMSyncBN`` on the CPU."""
    tracks = layer.running_mean is not None and (layer.track_running_stats or not layer.training)
    mean, variance = (layer.running_mean, layer.running_var) if tracks else (None, None)
    momentum = layer.momentum or 0.0
    if layer.training and tracks and layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:
            momentum = 1.0 / float(layer.num_batches_tracked)

    if layer.training and dist.is_initialized():
        group = getattr(layer, 'process_group', None) or getattr(layer, 'group', None)
        group = dist.group.WORLD if group is None else group
        if dist.get_world_size(group) > 1:
            arguments = (x, layer.weight, layer.bias, mean, variance, momentum, layer.eps, group)
            return _SyncBatchNorm.apply(*arguments)  # type: ignore[no-any-return]
    use_batch = layer.training or not tracks
    return torch.nn.functional.batch_norm(
        x, mean, variance, layer.weight, layer.bias, use_batch, momentum, layer.eps
    )


class _SyncBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
        group: Any,
    ) -> Tensor:
        values = x.double()  # so that the variance survives being a difference of two means
        local_count = values.new_full((1,), x.numel() // x.size(1))
        local_sums = torch.cat([_per_channel(values), _per_channel(values * values), local_count])
        gathered = [torch.empty_like(local_sums) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, local_sums, group=group)
        sums = torch.stack(gathered).sum(0)
        count = max(float(sums[-1]), 1.0)
        mean, mean_square = (sums[:-1] / count).chunk(2)
        variance = (mean_square - mean * mean).clamp(min=0)
        if running_mean is not None and running_var is not None:
            unbiased = variance * (count / max(count - 1, 1))
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)

        dtype = torch.promote_types(x.dtype, torch.float32)
        scale = _spread(torch.rsqrt(variance + eps).to(dtype), x)
        normal = (x.to(dtype) - _spread(mean.to(dtype), x)) * scale
        ctx.save_for_backward(normal, scale, weight)
        ctx.group, ctx.count = group, count
        y = normal.clone() if weight is None else normal * _spread(weight, x)
        return (y if bias is None else y + _spread(bias, x)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        normal, scale, weight = ctx.saved_tensors
        dy = gradients[0].to(normal.dtype)
        d_bias, d_weight = _per_channel(dy), _per_channel(dy * normal)
        dx = None
        if ctx.needs_input_grad[0]:
            sums = torch.cat([d_bias, d_weight])
            dist.all_reduce(sums, group=ctx.group)
            mean_dy, mean_dy_normal = (sums / ctx.count).chunk(2)
            dx = (dy - _spread(mean_dy, dy) - normal * _spread(mean_dy_normal, dy)) * scale
            if weight is not None:
                dx = dx * _spread(weight, dy)
        _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return (dx, d_weight if needs_weight else None, d_bias if needs_bias else None, *[None] * 5)


def _per_channel(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _spread(channels: Tensor, like: Tensor) -> Tensor:
    return channels.view(1, -1, *[1] * (like.dim() - 2))
