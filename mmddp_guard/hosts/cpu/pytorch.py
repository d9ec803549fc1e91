"""Lets code written for one GPU per rank start on the CPU."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.hosts.cpu import sync_batchnorm
from mmddp_guard.patching import Patches


def move_to_cpu(patches: Patches) -> None:
    # Hiding the GPUs by variable comes too late if CUDA has already counted them.
    patches.wrap(torch.cuda, 'is_available', lambda _: False)
    patches.wrap(torch.cuda, 'set_device', lambda *_, **__: None)
    patches.wrap(torch.cuda, 'current_device', lambda _: 0)
    patches.set(torch.Tensor, 'cuda', lambda tensor, *_, **__: tensor)

    for name in ('init_process_group', 'new_group'):
        patches.wrap(dist, name, _with_arguments(backend='gloo', device_id=None, pg_options=None))
    patches.wrap(
        DistributedDataParallel, '__init__', _with_arguments(device_ids=None, output_device=None)
    )

    torch_compat.allow_cpu_sync_batchnorm(patches)
    patches.set(torch.nn.SyncBatchNorm, 'forward', sync_batchnorm.forward)


def _with_arguments(**forced: Any) -> Callable[..., Any]:
    """Overrule these arguments, where this version of torch has them."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(original)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update((k, v) for k, v in forced.items() if k in signature.parameters)
        return original(*call.args, **call.kwargs)

    return around
