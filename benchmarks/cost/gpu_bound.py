"""Steps whose time is the GPU's, so that a wait for it, or lost overlap, shows.

A kernel that only takes time stands for the computation, so these also run on the software GPU.
"""

import contextlib
import logging
import math
import time

import torch
from torch import nn

from benchmarks.cost import workloads
from mmddp_guard import backend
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


def _sgd(model, variant):
    """With ``BARE_CHECK``, stock waits for one check of the gradients before each update."""

    class Checked(torch.optim.SGD):
        def step(self):
            gradients = [parameter.grad for parameter in self.param_groups[0]['params']]
            assert all(map(math.isfinite, backend.finite_witnesses(gradients, may_rewrite=True)))
            super().step()

    kind = Checked if variant == workloads.BARE_CHECK else torch.optim.SGD
    return kind(model.parameters(), lr=1e-4, momentum=0.9)


def loop(variant, stack, loading=0.0, amp=False, batches=1, **shape):
    """It reads no value. The host takes ``loading`` seconds for each batch."""
    model, optimizer, guard = workloads.job(
        Busy(0.24 / batches, **shape), variant, stack, bucket_cap_mb=0.06
    )
    scaler, x = (
        gpu.scaler(enabled=amp),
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


def on_mmengine(variant, stack, amp=False, batches=1, **shape):
    """It reads the logs after each batch, as the runner does."""
    from mmengine.model import BaseModel, MMDistributedDataParallel
    from mmengine.optim import AmpOptimWrapper, OptimWrapper

    from mmddp_guard.hosts.mmengine import GuardedDistributedDataParallel

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = Busy(0.24 / batches, **shape)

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
    optimizer = _sgd(model, variant)
    wrapper = (AmpOptimWrapper if amp else OptimWrapper)(
        optimizer=optimizer, accumulative_counts=batches
    )
    wrapper.initialize_count_status(model, 0, batches * 10**6)
    data = {'x': torch.randn(2, 16, device=device())}
    return lambda: [
        v.item() for _ in range(batches) for v in model.train_step(data, wrapper).values()
    ]


def on_mmcv1(variant, stack, amp=False, batches=1, **shape):
    """It has mmdet's loss parser and MMCV 1.x's optimizer hooks, as a runner would call them."""
    from mmcv import runner as hooks
    from mmcv.parallel import MMDistributedDataParallel
    from mmdet.models import BaseDetector

    import mmddp_guard

    class Model(nn.Module):
        _parse_losses = BaseDetector._parse_losses

        def __init__(self):
            super().__init__()
            self.net = Busy(0.24 / batches, **shape)

        def train_step(self, data, optimizer):
            loss, log_vars = self._parse_losses(self.net(data['x']))
            return dict(loss=loss, log_vars=log_vars, num_samples=2)

    workloads.silence_logs()
    is_guarded = variant == 'guard'
    kind = mmddp_guard.GuardedDistributedDataParallel if is_guarded else MMDistributedDataParallel
    model = kind(Model().to(device()), device_ids=[device().index], broadcast_buffers=False)
    optimizer = _sgd(model, variant)
    hook = hooks.Fp16OptimizerHook(loss_scale='dynamic') if amp else hooks.OptimizerHook()
    if batches > 1:
        hook = hooks.GradientCumulativeOptimizerHook(cumulative_iters=batches)
    runner = hooks.IterBasedRunner(
        model, optimizer=optimizer, logger=logging.getLogger('cost'), meta={}, max_iters=10**6
    )
    hook.before_run(runner)
    data = {'x': torch.randn(2, 16, device=device())}

    def step():
        for _ in range(batches):
            runner.outputs = model.train_step(data, optimizer)
            runner.log_buffer.update(runner.outputs['log_vars'], 2)
            hook.after_train_iter(runner)
            runner._iter += 1

    return step
