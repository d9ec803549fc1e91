"""A plain PyTorch loop over the toy model, guarded or stock. Runs inside a rank."""

import contextlib
from collections import OrderedDict

import torch
import torch.distributed as dist

from tests.support import toy
from tests.support.checks import Messages, Result
from tests.support.job import Job, sgd
from tests.support.job import rank as rank
from tests.support.job import wrap as wrap
from tests.support.launch import device

HAS_CPU_SCALER = hasattr(getattr(torch, 'amp', None), 'GradScaler')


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


class ToyJob(Job):
    """Trains the toy model on a plan, whose result ``toy.replay`` knows. Steps count from 0."""

    def __init__(self, setup, guarded=True, net=None, ddp=(), work_dir='out', **options):
        self.setup, self.messages, self.logs = setup, Messages(), []
        net = toy.Net(setup, synced=dist.is_initialized()) if net is None else net
        ddp = dict(
            ddp, find_unused_parameters=setup.find_unused, gradient_as_bucket_view=setup.bucket_view
        )
        super().__init__(guarded, net, ddp, sgd(**toy.SGD), work_dir, **options)
        if setup.comm_hook:
            self.model.register_comm_hook(None, averaging_hook)
        if setup.scaler:
            self.scaler = torch.amp.GradScaler(device().type, init_scale=1024.0)
            assert self.scaler.is_enabled()

    def forward(self, step, batch):
        return self.model(toy.inputs(step, rank(), self.setup.dtype).to(device()), batch)

    def step(self, step, batch, factor=1.0):
        setup, guard = self.setup, self.guard
        updates = (step + 1) % setup.accumulate == 0
        with self.in_step(), contextlib.ExitStack() as stack:
            if setup.no_sync and not updates:
                stack.enter_context(self.model.no_sync())
            parse = guard.parse_losses if guard else per_key_parser
            loss, log_vars = parse(self.forward(step, batch))
            loss = loss * factor / setup.accumulate
            self.scaled(loss).backward()
            if updates:
                self.update()
            self.logs.append(log_vars)

    def update(self):
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        toy.clip(self.net, self.setup)
        super().update()
        toy.zero_grad(self.net, self.setup)

    def run(self, plan, start=0):
        for step in range(start, len(plan)):
            self.step(step, plan[step][rank()])
        return self

    def finish(self, extra=None):
        self.close()
        return Result(toy.weights_of(self.net), self.logs, self.messages.lines, extra)


def train(setup, plan, guarded=True):
    return ToyJob(setup, guarded).run(plan).finish()
