"""Each takes a variant and an exit stack, runs inside a rank, and returns one step."""

import contextlib
import functools
import itertools
import logging
import time

import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard, backend
from mmddp_guard.check import data
from tests.support import stack as installed
from tests.support.launch import device
from tests.support.loop import per_key_parser

GUARDED = {
    'guard': {},
    'lockstep': dict(lockstep=True),
    'skip': dict(on_bad_step='skip'),
    'warn': dict(on_bad_step='warn'),
}
FIND_UNUSED = 'find_unused_parameters'
# Stock with nothing but the least that one part of the guard has to do.
BARE_CHECK, BARE_HOOKS = 'a bare check', 'empty hooks'


class Chain(nn.Module):
    """Many small tensors, so that the host's time decides. With ``odd``, rank 1 skips a tenth."""

    def __init__(self, layers=150, keys=12, norm=False, odd=False, reductions=2):
        super().__init__()
        self.keys, self.reductions = keys, 0 if norm else reductions
        self.used = layers - layers // 10 * (odd and dist.get_rank() == 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 128), *[nn.SyncBatchNorm(128)] * norm)
            for _ in range(layers)
        )

    def forward(self, x):
        for layer in itertools.islice(self.layers, self.used):
            x = x + 0.01 * layer(x)
        for _ in range(self.reductions):
            dist.all_reduce(x.new_ones(()))
        return {f'loss_{key}': x[:, key % 128].pow(2).mean() for key in range(self.keys)}


def _parse_alone(losses):
    return sum(losses.values()), losses


def _parse_as_mmcv1(losses):
    dist.all_reduce(torch.tensor(len(losses), device=device()))  # it compares the counts of keys
    return per_key_parser(losses)


def silence_logs():
    logging.disable(logging.WARNING)


def job(net, variant, stack, **ddp):
    net = net.to(device())
    model = nn.parallel.DistributedDataParallel(
        net,
        [device()] if device().type == 'cuda' else None,
        broadcast_buffers=False,
        find_unused_parameters=variant == FIND_UNUSED,
        **ddp,
    )
    optimizer, guard = torch.optim.SGD(net.parameters(), lr=1e-4), None
    if variant in GUARDED:
        logging.getLogger('mmddp_guard').setLevel(logging.ERROR)
        guard = Guard(model, optimizer, 'out', **GUARDED[variant])
        stack.callback(guard.close)
    return model, optimizer, guard


def chain(variant, stack, uneven=0, **shape):
    """With ``uneven``, an update takes four batches, in each of which one rank is that late.

    Its logs are then read at the update: a mean over the ranks cannot be had before all have come.
    """
    model, optimizer, guard = job(Chain(**shape), variant, stack)
    parse = _parse_as_mmcv1 if variant == 'per-key logging' else _parse_alone
    parse, frame = (guard.parse_losses, guard.step) if guard else (parse, contextlib.nullcontext)
    x = torch.ones(64, 128, device=device()).cumsum(0) / 64 + dist.get_rank()
    model.module.reductions *= not uneven
    parameters = list(model.parameters())
    for parameter in parameters if variant == BARE_HOOKS else ():
        backend.accumulator(parameter).register_hook(lambda *_: None)

    def batch(updates=True):
        with frame():
            loss, log_vars = parse(model(x))
            loss.backward()
            if variant == BARE_CHECK:
                torch.stack(torch._foreach_norm([p.grad for p in parameters])).max().item()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
            return log_vars if uneven else [float(value) for value in log_vars.values()]

    def window():
        logs = []
        for index in range(4):
            time.sleep(uneven * (index % 2 == dist.get_rank()))
            with contextlib.nullcontext() if index == 3 else model.no_sync():
                logs.append(batch(updates=index == 3))
        return [float(value) for own in logs for value in own.values()]

    return window if uneven else batch


def parsing(variant, stack, keys):
    *_, guard = job(nn.Linear(2, 2), variant, stack)
    parse = guard.parse_losses if guard else _parse_as_mmcv1
    weight = torch.ones((), device=device(), requires_grad=True)
    losses = {f'loss_{key}': weight * key for key in range(keys)}
    return lambda: list(parse(losses)[1].values())


def all_reduce(variant, stack):
    job(nn.Linear(2, 2), variant, stack)
    return functools.partial(_reduce_mean, torch.zeros((), device=device()))


def finished_all_reduce(variant, stack):
    """The group returns a finished collective at once, which leaves only the Python around it."""
    tensor = torch.zeros((), device=device())
    work, original = dist.all_reduce(tensor, async_op=True), dist.ProcessGroup.allreduce
    work.wait()
    dist.ProcessGroup.allreduce = lambda group, own, *rest: (
        work if own[0] is tensor else original(group, own, *rest)
    )
    job(nn.Linear(2, 2), variant, stack)
    return functools.partial(_reduce_mean, tensor)


def _reduce_mean(tensor):
    dist.all_reduce(tensor)


def detector(variant, stack):
    """ATSS with a ResNet-18, on two images of 128 pixels, through its host's ``train_step``."""
    import mmddp_guard
    from mmddp_guard.check import models

    config = installed.folder('mmdet') / '.mim/configs/atss/atss_r50_fpn_1x_coco.py'
    smaller = ['model.backbone.depth=18', 'model.neck.in_channels=[64,128,256,512]']
    loaded = models.load(str(config), smaller)
    silence_logs()
    subject = models.ModelUnderTest(loaded, data.targets_of(loaded.config), 128, str(device()))
    net, batch = subject.fresh_model(), subject.batch(data.images_of(data.ORDINARY))
    kind = mmddp_guard.GuardedDistributedDataParallel
    model = (kind if variant == 'guard' else kind.__base__)(
        net,
        device_ids=[device().index],
        broadcast_buffers=False,
        find_unused_parameters=variant == FIND_UNUSED,
    )
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-6, momentum=0.9)
    if not installed.HAS_MMCV1:
        from mmengine.optim import OptimWrapper

        wrapper = OptimWrapper(optimizer)
        return lambda: [value.item() for value in model.train_step(batch, wrapper).values()]

    def step():
        outputs = model.train_step(batch, optimizer)
        optimizer.zero_grad()
        outputs['loss'].backward()
        optimizer.step()

    return step
