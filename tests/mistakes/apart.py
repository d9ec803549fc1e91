"""Loops whose ranks end with different weights, each with its fix, and look-alikes that are right.

Each is ``loop(start)``, runs in a rank, and gets its ``Job`` from ``start()``.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn

from tests.support import launch
from tests.support.job import Job, nothing, sgd
from tests.support.loop import rank


def new_job(has_guard, prepare=nothing):
    """``prepare`` changes the model before it is wrapped."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    prepare(net)
    job = Job(has_guard, net, optimizer=sgd(lr=0.1, momentum=0), work_dir='out')
    torch.manual_seed(1 + rank())
    return job


def train(job, steps, backward=lambda output: output.square().mean().backward(), updates=True):
    for _ in range(steps):
        with job.in_step():
            job.net.zero_grad()
            backward(job.model(torch.randn(3, 4).to(launch.device())))
            if updates:
                job.update()


def run(name, has_guard=False, closes=False, **how):
    jobs = []

    def start(prepare=nothing):
        jobs.append(new_job(has_guard, prepare))
        return jobs[0]

    globals()[name](start, **how)
    if closes:
        jobs[0].close()
    return {name: value.cpu() for name, value in jobs[0].net.state_dict().items()}


def cast(start, fix=None, part=slice(None), ranks=(0, 1)):
    job = start()
    train(job, 5)
    if rank() in ranks:
        (copy.deepcopy(job.net) if fix == 'copy' else job.net)[part].double().float()  # the cast
    if fix == 'wrap':
        job.wrap()
    train(job, 3)


def cast_through_data(start):
    job = start()
    train(job, 5)
    for parameter in job.net.parameters():
        parameter.data = parameter.data.double()
        parameter.data = parameter.data.float()
    train(job, 3)


def unfrozen(start, fix=None):
    job = start(lambda net: net[0].requires_grad_(False))
    train(job, 5)
    job.net.requires_grad_(True)
    if fix:
        job.wrap()
    train(job, 5)


def replaced(start):
    job = start()
    train(job, 5)
    old = job.net[0].bias
    job.net[0].bias = nn.Parameter(old.detach().clone())
    job.optimizer.add_param_group({'params': [job.net[0].bias]})
    train(job, 5, lambda output: (output.square().mean() + 0 * old.sum()).backward())


def second_backward(start, fix=None):
    def backward(output):
        fit, small = output.square().mean(), output.abs().mean()
        if fix:
            (fit + small).backward()
        else:
            fit.backward(retain_graph=True)
            small.backward()  # the second

    job = start()
    train(job, 3, backward)


def in_another_order(start, kind, fix=None):
    def register(net):
        names = ['near', 'far'][:: -1 if rank() else 1]
        for name in sorted(names) if fix else names:
            value = torch.full((2,), float(len(name)))
            if kind == 'buffers':
                net[1].register_buffer(name, value)
            else:
                net[1].register_parameter(name, nn.Parameter(value, requires_grad=False))

    job = start(register)
    train(job, 2)


def edited(start, after, steps):
    job = start()
    train(job, after)
    if rank() == 1:
        job.net[0].bias.data += 1
    train(job, steps - after)


def update_skipped(start):
    job = start()
    train(job, 5)
    train(job, 1, updates=rank() == 0)
    train(job, 2)
    return job


def update_skipped_before_a_spare_backward(start):
    job = update_skipped(start)
    train(job, 1, updates=False)


def last_update_skipped(start):
    job = start()
    train(job, 5)
    train(job, 1, updates=rank() == 0)


def rank_0_edits_what_is_not_sampled(start):
    job = start(lambda net: net.add_module('0', nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 4))))
    train(job, 6)
    if rank() == 0:
        job.net[0][0].bias.data[-1] = 0


# Those that are right.


def cast_of_one_layer_after_training(start):
    job = start()
    train(job, 3)
    job.net[2].double().float()
    job.net.eval()
    job.model(torch.ones(1, 4).to(launch.device()))


def _averaging(parameters):
    def backward(output):
        output.square().mean().backward()
        for parameter in parameters:
            dist.all_reduce(parameter.grad)

    return backward


def cast_that_changes_nothing(start):
    job = start()
    for _ in range(3):
        job.model.float().to(launch.device())
        train(job, 2)


def cast_after_training(start):
    job = start()
    train(job, 3)
    job.model.double().eval()(torch.ones(1, 4).double().to(launch.device()))


def cast_and_averaged_by_the_loop(start):
    job = start()
    train(job, 2)
    job.net.double().float()
    train(job, 5, _averaging(list(job.net.parameters())))


def unfrozen_and_averaged_by_the_loop(start):
    job = start(lambda net: net[0].requires_grad_(False))
    train(job, 2)
    job.net.requires_grad_(True)
    train(job, 5, _averaging(list(job.net[0].parameters())))


def rank_0_loads_its_best_weights(start):
    job = start()
    best = copy.deepcopy(job.net.state_dict())
    train(job, 6)
    if rank() == 0:
        job.net.load_state_dict(best)


def rank_0_prunes_at_the_end(start):
    job = start()
    train(job, 6)
    if rank() == 0:
        job.net[2].weight.data[0] = 0
