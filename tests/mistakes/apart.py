"""Loops whose ranks end with different weights, each with its fix, and look-alikes that are right.

Each is ``loop(job)``, and runs in a rank.
"""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard
from tests.support import launch, loop
from tests.support.loop import rank


class Job:
    """A loop with a ``Guard`` of its own, or one that knows nothing of the guard."""

    def __init__(self, has_guard):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
        self.has_guard, self.guard = has_guard, None

    def wrap(self):
        self.close()
        self.model = None  # so that the earlier wrapper's hooks go first
        self.model = loop.wrap(self.net)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1)
        self.guard = Guard(self.model, self.optimizer, 'out') if self.has_guard else None
        torch.manual_seed(1 + rank())

    def train(self, steps, backward=lambda output: output.square().mean().backward(), updates=True):
        for _ in range(steps):
            with self.guard.step() if self.guard else contextlib.nullcontext():
                self.net.zero_grad()
                backward(self.model(torch.randn(3, 4).to(launch.device())))
                if updates:
                    self.optimizer.step()

    def close(self):
        if self.guard:
            self.guard.close()


def run(name, has_guard=False, **how):
    job = Job(has_guard)
    globals()[name](job, **how)
    return {name: value.cpu() for name, value in job.net.state_dict().items()}


def cast(job, fix=None, part=slice(None), ranks=(0, 1)):
    job.wrap()
    job.train(5)
    if rank() in ranks:
        (copy.deepcopy(job.net) if fix == 'copy' else job.net)[part].double().float()  # the cast
    if fix == 'wrap':
        job.wrap()
    job.train(3)


def cast_through_data(job):
    job.wrap()
    job.train(5)
    for parameter in job.net.parameters():
        parameter.data = parameter.data.double()
        parameter.data = parameter.data.float()
    job.train(3)


def unfrozen(job, fix=None):
    job.net[0].requires_grad_(False)
    job.wrap()
    job.train(5)
    job.net.requires_grad_(True)
    if fix:
        job.wrap()
    job.train(5)


def replaced(job):
    job.wrap()
    job.train(5)
    old = job.net[0].bias
    job.net[0].bias = nn.Parameter(old.detach().clone())
    job.optimizer.add_param_group({'params': [job.net[0].bias]})
    job.train(5, lambda output: (output.square().mean() + 0 * old.sum()).backward())


def second_backward(job, fix=None):
    def backward(output):
        fit, small = output.square().mean(), output.abs().mean()
        if fix:
            (fit + small).backward()
        else:
            fit.backward(retain_graph=True)
            small.backward()  # the second

    job.wrap()
    job.train(3, backward)


def in_another_order(job, kind, fix=None):
    names = ['near', 'far'][:: -1 if rank() else 1]
    for name in sorted(names) if fix else names:
        value = torch.full((2,), float(len(name)))
        if kind == 'buffers':
            job.net[1].register_buffer(name, value)
        else:
            job.net[1].register_parameter(name, nn.Parameter(value, requires_grad=False))
    job.wrap()
    job.train(2)


def edited(job, after, steps):
    job.wrap()
    job.train(after)
    if rank() == 1:
        job.net[0].bias.data += 1
    job.train(steps - after)


def update_skipped(job):
    job.wrap()
    job.train(5)
    job.train(1, updates=rank() == 0)
    job.train(2)


def update_skipped_before_a_spare_backward(job):
    update_skipped(job)
    job.train(1, updates=False)


def last_update_skipped(job):
    job.wrap()
    job.train(5)
    job.train(1, updates=rank() == 0)


def rank_0_edits_what_is_not_sampled(job):
    job.net[0] = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 4))
    job.wrap()
    job.train(6)
    if rank() == 0:
        job.net[0][0].bias.data[-1] = 0


# Those that are right.


def cast_of_one_layer_after_training(job):
    job.wrap()
    job.train(3)
    job.net[2].double().float()
    job.net.eval()
    job.model(torch.ones(1, 4).to(launch.device()))


def _averaging(parameters):
    def backward(output):
        output.square().mean().backward()
        for parameter in parameters:
            dist.all_reduce(parameter.grad)

    return backward


def cast_that_changes_nothing(job):
    job.wrap()
    for _ in range(3):
        job.model.float().to(launch.device())
        job.train(2)


def cast_after_training(job):
    job.wrap()
    job.train(3)
    job.model.double().eval()(torch.ones(1, 4).double().to(launch.device()))


def cast_and_averaged_by_the_loop(job):
    job.wrap()
    job.train(2)
    job.net.double().float()
    job.train(5, _averaging(list(job.net.parameters())))


def unfrozen_and_averaged_by_the_loop(job):
    job.net[0].requires_grad_(False)
    job.wrap()
    job.train(2)
    job.net.requires_grad_(True)
    job.train(5, _averaging(list(job.net[0].parameters())))


def rank_0_loads_its_best_weights(job):
    job.wrap()
    best = copy.deepcopy(job.net.state_dict())
    job.train(6)
    if rank() == 0:
        job.net.load_state_dict(best)


def rank_0_prunes_at_the_end(job):
    job.wrap()
    job.train(6)
    if rank() == 0:
        job.net[2].weight.data[0] = 0
