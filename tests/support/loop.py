"""A plain PyTorch loop over the toy model, guarded or stock. Runs inside a rank."""

import contextlib
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import Guard
from tests.support import toy
from tests.support.checks import Messages, Result
from tests.support.launch import device

HAS_CPU_SCALER = hasattr(getattr(torch, 'amp', None), 'GradScaler')


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def wrap(module, **options):
    module = module.to(device())
    if not dist.is_initialized():
        return module
    # Buckets of about one layer each, so that their order matters.
    return DistributedDataParallel(module, [device()], **{'bucket_cap_mb': 0.004, **options})


def per_key_parser(losses):
    """Behaves like MMCV 1.x's parser: tensors only, and one all-reduce for each key."""
    means = OrderedDict()
    for key, value in losses.items():
        parts = value if isinstance(value, list) else [value]
        if not all(map(torch.is_tensor, parts)):
            raise TypeError(f'{key} is not a tensor or list of tensors')
        means[key] = sum(part.mean() for part in parts)
    total = means['loss'] = toy.plain_total(means)
    log_vars = OrderedDict()
    for key, mean in means.items():
        mean = mean.detach().double().clone()
        if dist.is_initialized():
            dist.all_reduce(mean.div_(dist.get_world_size()))
        log_vars[key] = mean.item()
    return total, log_vars


def averaging_hook(_, bucket):
    tensor = bucket.buffer().div_(dist.get_world_size())
    return dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value()[0])


class Job:
    def __init__(self, setup, guarded=True, **options):
        self.setup, self.messages, self.logs = setup, Messages(), []
        self.net = toy.Net(setup, synced=dist.is_initialized())
        self.model = wrap(
            self.net,
            find_unused_parameters=setup.find_unused,
            gradient_as_bucket_view=setup.bucket_view,
        )
        self.optimizer = torch.optim.SGD(self.net.parameters(), **toy.SGD)
        self.guard = Guard(self.model, self.optimizer, 'out', **options) if guarded else None
        if setup.comm_hook:
            self.model.register_comm_hook(None, averaging_hook)
        self.scaler = None
        if setup.scaler:
            self.scaler = torch.amp.GradScaler(device().type, init_scale=1024.0)
            assert self.scaler.is_enabled()

    def forward(self, step, batch):
        return self.model(toy.inputs(step, rank(), self.setup.dtype).to(device()), batch)

    def step(self, step, batch, factor=1.0):
        setup, guard = self.setup, self.guard
        updates = (step + 1) % setup.accumulate == 0
        with contextlib.ExitStack() as stack:
            if guard:
                stack.enter_context(guard.step())
            if setup.no_sync and not updates:
                stack.enter_context(self.model.no_sync())
            parse = guard.parse_losses if guard else per_key_parser
            loss, log_vars = parse(self.forward(step, batch))
            loss = loss * factor / setup.accumulate
            (self.scaler.scale(loss) if self.scaler else loss).backward()
            if updates:
                self.update()
            self.logs.append(log_vars)

    def update(self):
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        toy.clip(self.net, self.setup)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        toy.zero_grad(self.net, self.setup)

    def run(self, plan, start=0):
        for step in range(start, len(plan)):
            self.step(step, plan[step][rank()])
        return self

    def finish(self, extra=None):
        if self.guard:
            self.guard.close()
        return Result(toy.weights_of(self.net), self.logs, self.messages.lines, extra)


def train(setup, plan, guarded=True):
    return Job(setup, guarded).run(plan).finish()
