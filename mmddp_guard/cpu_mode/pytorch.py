"""Lets code written for one GPU per rank start on the CPU."""

from __future__ import annotations

import inspect
from typing import Callable

import torch
import torch.distributed as dist

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.cpu_mode import sync_batchnorm
from mmddp_guard.patching import Original, Patches


def move_to_cpu(patches: Patches) -> None:
    # Hiding the GPUs by variable comes too late if CUDA has already counted them.
    patches.wrap(torch.cuda, 'is_available', lambda _: False)
    patches.wrap(torch.cuda, 'set_device', lambda *_, **__: None)
    patches.wrap(torch.cuda, 'current_device', lambda _: 0)
    patches.set(torch.Tensor, 'cuda', lambda tensor, *_, **__: tensor)

    for name in ('init_process_group', 'new_group'):
        patches.wrap(dist, name, _with_arguments(backend='gloo', device_id=None, pg_options=None))
    TorchEvents.ddp_init.subscribe(patches, Order.SIMULATION, _without_devices)

    backend.allow_cpu_sync_batchnorm(patches)
    patches.set(torch.nn.SyncBatchNorm, 'forward', sync_batchnorm.forward)


def _without_devices(proceed: Proceed, call: TorchCall) -> object:
    """Construct DDP without ``device_ids`` and ``output_device``.

    As positional arguments, they come after ``self`` and the module.
    """
    args = (*call.args[:2], *[None] * len(call.args[2:4]), *call.args[4:])
    kwargs = {k: v for k, v in call.kwargs.items() if k not in ('device_ids', 'output_device')}
    return proceed(call._replace(args=args, kwargs=kwargs))


def _with_arguments(**forced: object) -> Callable[..., object]:
    """Return a wrapper that overrules these arguments, where this version of torch has them."""

    def around(original: Original, *args: object, **kwargs: object) -> object:
        signature = inspect.signature(original)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update((k, v) for k, v in forced.items() if k in signature.parameters)
        return original(*call.args, **call.kwargs)

    return around
