"""Steps whose time is the GPU's, so that a wait for it, or lost overlap, shows.

A kernel that only takes time stands for the computation, so these also run on the software GPU.
"""

import contextlib
import time

import torch
from torch import nn

from benchmarks.cost import workloads
from tests.support import gpu
from tests.support.launch import device

LINK = {'SOFTGPU_LINK_MB_S': '6.5'}  # a layer's gradients then take as long as its backward


class Busy(nn.Module):
    """Its forward takes a third of ``seconds``, and its layers' backward the rest."""

    def __init__(self, seconds, layers=16, width=16, norm=False):
        super().__init__()
        self.seconds, self.width = seconds, width
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.head = nn.SyncBatchNorm(width) if norm else nn.Identity()

    def forward(self, x):
        gpu.occupy(self.seconds / 3)
        for layer in self.layers:
            x = layer(x)
            x.register_hook(lambda _: gpu.occupy(2 * self.seconds / 3 / len(self.layers)))
        return {'loss': self.head(x).float().square().mean()}


def loop(variant, stack, loading=0.0, amp=False, batches=1, **shape):
    """It reads no value. The host takes ``loading`` seconds for each batch."""
    model, optimizer, guard = workloads.job(
        Busy(0.24 / batches, **shape), variant, stack, bucket_cap_mb=0.06
    )
    scaler, x = (
        torch.amp.GradScaler(enabled=amp),
        torch.randn(2, model.module.width, device=device()),
    )

    def step():
        for left in reversed(range(batches)):
            time.sleep(loading)
            with contextlib.ExitStack() as batch:
                batch.enter_context(guard.step() if guard else contextlib.nullcontext())
                batch.enter_context(model.no_sync() if left else contextlib.nullcontext())
                losses = model(x)
                scaler.scale(guard.parse_losses(losses)[0] if guard else losses['loss']).backward()
                if not left:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()

    return step


def on_mmengine(variant, stack, amp=False, batches=1):
    """It reads the logs after each batch, as the runner does."""
    from mmengine.model import BaseModel, MMDistributedDataParallel
    from mmengine.optim import AmpOptimWrapper, OptimWrapper

    from mmddp_guard.hosts.mmengine import GuardedDistributedDataParallel

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = Busy(0.24 / batches)

        def forward(self, x, mode):
            return self.net(x)

    workloads.silence_logs()
    kind = GuardedDistributedDataParallel if variant == 'guard' else MMDistributedDataParallel
    model = kind(
        Model().to(device()),
        device_ids=[device().index],
        broadcast_buffers=False,
        find_unused_parameters=variant == workloads.FIND_UNUSED,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    wrapper = (AmpOptimWrapper if amp else OptimWrapper)(
        optimizer=optimizer, accumulative_counts=batches
    )
    wrapper.initialize_count_status(model, 0, batches * 10**6)
    data = {'x': torch.randn(2, 16, device=device())}
    return lambda: [
        v.item() for _ in range(batches) for v in model.train_step(data, wrapper).values()
    ]
