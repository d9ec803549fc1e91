"""``Job``, with which tests train a model in a plain loop, and its default model and data.

All of it runs inside a rank. ``launch.run`` starts the ranks.
"""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import Guard
from tests.support.checks import as_text
from tests.support.launch import device


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def at(which_rank, step, now):
    return (rank(), now) == (which_rank, step)


def wrap(module, **options):
    module = module.to(device())
    if not dist.is_initialized():
        return module
    # Buckets of about one layer each, so that their order matters.
    return DistributedDataParallel(module, [device()], **{'bucket_cap_mb': 0.004, **options})


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def sgd(kind=torch.optim.SGD, lr=0.05, momentum=0.9, **more):
    return lambda parameters: kind(parameters, lr, momentum=momentum, **more)


def batch(step):
    generator = torch.Generator().manual_seed(1000 * rank() + step)
    return torch.randn(4, 8, generator=generator).to(device())


def squares(model, step):
    return (model(batch(step)) - 1).pow(2).mean()


def ones(*shape):
    return torch.ones(shape, device=device())


def nothing(*_):
    pass


class Job:
    """A model under DDP with its optimizer, and with a ``Guard`` unless ``guarded`` is false.

    Args:
        ddp: DDP's arguments.
        optimizer: It makes the optimizer from the parameters.
        options: The guard's options.
    """

    def __init__(self, guarded=True, net=None, ddp=(), optimizer=None, work_dir='.', **options):
        self.net = mlp() if net is None else net
        self.guard = self.scaler = None
        self._ddp, self._make_optimizer = dict(ddp), optimizer or sgd()
        self._guard_options = {'work_dir': work_dir, **options} if guarded else None
        self.wrap()

    def wrap(self):
        """Make the wrapper, the optimizer and the guard. A second call makes them anew."""
        self.close()
        self.model = None  # so that the earlier wrapper's hooks go first
        self.model = self.parallel(self.net)
        self.optimizer = self._make_optimizer(self.net.parameters())
        if self._guard_options is not None:
            self.guard = Guard(self.model, self.optimizer, **self._guard_options)

    def parallel(self, net):
        return wrap(net, **self._ddp)

    def in_step(self, **details):
        return self.guard.step(**details) if self.guard else contextlib.nullcontext()

    def parse(self, loss):
        return self.guard.parse_losses({'loss': loss})[0] if self.guard else loss

    def scaled(self, loss):
        return self.scaler.scale(loss) if self.scaler else loss

    def update(self):
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def train(self, loss=squares, steps=5, before_update=nothing, after=nothing, parses=True):
        """Steps count from 1. ``before_update`` may return False, to leave the update out."""
        for step in range(1, steps + 1):
            with self.in_step():
                total = loss(self.model, step)
                total = self.parse(total) if parses else total
                self.optimizer.zero_grad()
                self.scaled(total).backward()
                if before_update(step) is not False:
                    self.update()
            after(step)
        return self

    def close(self):
        if self.guard:
            self.guard.close()

    def finish(self):
        self.close()
        state = self.net.state_dict()
        return as_text(
            {k: v if v.layout is torch.strided else v.to_dense() for k, v in state.items()}
        )
