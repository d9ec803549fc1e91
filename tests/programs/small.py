"""The parts of a small loop that runs with or without a guard. Runs inside a rank."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard
from tests.programs.training import as_text
from tests.support import launch, loop


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def batch(step):
    generator = torch.Generator().manual_seed(1000 * dist.get_rank() + step)
    return torch.randn(4, 8, generator=generator).to(launch.device())


def squares(model, step):
    return (model(batch(step)) - 1).pow(2).mean()


def ones(*shape):
    return torch.ones(shape, device=launch.device())


def at(rank, step, now):
    return (dist.get_rank(), now) == (rank, step)


def nothing(_):
    pass


class Job:
    def __init__(self, guarded=True, net=None, ddp=(), optimizer=torch.optim.SGD, **options):
        self.net = mlp() if net is None else net
        self.model = loop.wrap(self.net, **dict(ddp))
        self.optimizer = optimizer(self.net.parameters(), 0.05, momentum=0.9)
        self.guard = Guard(self.model, self.optimizer, '.', **options) if guarded else None

    def train(self, loss=squares, steps=5, before_update=nothing, after=nothing):
        """``before_update`` may return False, to leave the update out."""
        for step in range(1, steps + 1):
            with self.guard.step() if self.guard else contextlib.nullcontext():
                total = loss(self.model, step)
                total = self.guard.parse_losses({'loss': total})[0] if self.guard else total
                self.optimizer.zero_grad()
                total.backward()
                if before_update(step) is not False:
                    self.optimizer.step()
            after(step)
        return self

    def finish(self):
        if self.guard:
            self.guard.close()
        return as_text(
            {k: v.to_dense() if k == 'graph' else v for k, v in self.net.state_dict().items()}
        )
