"""``reduce_dict``, which averages logged values whose keys may differ between ranks."""

from __future__ import annotations

import json
from typing import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from mmddp_guard import backend, loss_values
from mmddp_guard.step.host_copy import HostCopier
from mmddp_guard.step.messages import Losses, reduce_over_ranks


def reduce_dict(
    data: Mapping[str, object] | None, avg: bool = True, *, average: bool | None = None
) -> dict[str, Tensor]:
    """Return each key's mean over the ranks that have it, for logging. Every rank must call it.

    It needs no ``Guard``. Like the function that it replaces, it uses the default group.

    Args:
        data: Tensors, numbers, ``None``, or lists or tuples of those, by key.
        avg: False gives sums. ``average`` is the same, under the name that DETR uses.

    Returns:
        Scalar tensors without a graph, by sorted key. A key that no rank has is left out.
    """
    is_distributed = backend.default_group() is not None
    rank = dist.get_rank() if is_distributed else 0
    with torch.no_grad():
        means = loss_values.means_by_key(data, rank)
    copier = HostCopier()
    try:
        floats = copier.read(list(means.values()), tuple).result()
    finally:
        copier.close()
    local = Losses(1 << rank, 0, False, tuple(means), floats)
    tensors = [value for value in means.values() if isinstance(value, Tensor)]
    device = backend.collective_device() if is_distributed else torch.device('cpu')
    if device.type != 'cpu':  # a script need not have set the current device
        device = next((tensor.device for tensor in tensors if backend.is_on_device(tensor)), device)
    everyones = _gather(local, device) if is_distributed else [local]
    reduced = reduce_over_ranks(everyones, avg if average is None else average)
    keys = sorted(reduced)
    results = [reduced[key] for key in keys]
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    stacked = torch.tensor(results, dtype=torch.float64 if is_double else torch.float32)
    return dict(zip(keys, stacked.to(tensors[0].device if tensors else device)))


def _gather(local: Losses, device: torch.device) -> list[Losses]:
    data = json.dumps([local.keys, local.sums]).encode()
    longest = torch.tensor([len(data)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padded = torch.tensor(list(data.ljust(int(longest), b'\0')), dtype=torch.uint8, device=device)
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    # All zeros, as from a rank that is dropping the step, read as no keys.
    rows = [
        json.loads(bytes(row).rstrip(b'\0') or '[[],[]]') for row in torch.stack(parts).tolist()
    ]
    return [Losses(1 << rank, 0, False, keys, sums) for rank, (keys, sums) in enumerate(rows)]
