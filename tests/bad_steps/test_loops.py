"""Loops as people write them. Each must end as it does when the bad steps are left out by hand."""

import contextlib

import pytest
import torch
from torch import nn

from tests.support import launch, loop, toy, verdicts
from tests.support.checks import assert_identical
from tests.support.job import Job, sgd
from tests.support.mishaps import state_of

STEPS = 18


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(toy.WIDTH, 4), nn.BatchNorm1d(4))
        self.average = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x, fails):
        y = self.body(x)
        if fails:
            raise KeyError('bad batch')
        self.average.data.mul_(0.5).add_(self.body[0].bias.data)  # a momentum encoder
        return {'loss': (y - self.average).pow(3).abs().mean()}


def one_pass(job, step, fails):
    x = toy.inputs(step, loop.rank(), torch.float32).to(launch.device())
    job.guard.parse_losses(job.model(x, fails))[0].backward()


def update(job):
    job.optimizer.step()
    job.optimizer.zero_grad()


def with_validation(job, step, fails):
    for _ in range(3 * (step == 2)):
        with job.guard.step(), torch.no_grad():
            job.guard.parse_losses({'loss': 1.0})
    with job.guard.step():
        one_pass(job, step, fails)
        if step != 1:  # as after a spike
            update(job)


def with_the_flag(job, step, fails):
    with job.guard.step():
        job.model.require_backward_grad_sync = step % 3 == 2
        one_pass(job, step, fails)
        if step % 3 == 2:
            update(job)


def with_micro_batches(job, step, fails):
    with job.guard.step():
        with job.model.no_sync() if step < 9 else contextlib.ExitStack():
            one_pass(job, step, False)
        one_pass(job, step + 50, fails)
        update(job)


def with_a_new_optimizer(job, step, fails):
    if step == 2:
        job.optimizer = torch.optim.SGD(job.model.parameters(), lr=0.01)
    with job.guard.step():
        one_pass(job, step, fails)
        update(job)


def with_a_perturbation(job, step, fails):
    with job.guard.step():
        with torch.no_grad():
            job.model.module.body[0].weight += 0.1
        one_pass(job, step, fails)
        update(job)


def train(body, bad=(), left_out=()):
    job = Job(True, Net(), dict(broadcast_buffers=False), sgd(**toy.SGD), on_bad_step='skip')
    with contextlib.closing(job.guard):
        for step in sorted(set(range(STEPS)).difference(left_out)):
            body(job, step, step in bad and loop.rank() == 1)
    return state_of(job.model.module)


def both(body, bad, lost):
    return train(body, bad=bad), train(body, left_out=lost)


@pytest.mark.parametrize(
    ('body', 'bad', 'lost'),
    [
        (with_validation, [6, 12], [6, 12]),
        (with_the_flag, [6, 14], [6, 7, 8, 12, 13, 14]),
        (with_micro_batches, [4, 12], [4, 12]),
        (with_a_new_optimizer, [7], [7]),
    ],
)
def test_loop(body, bad, lost):
    for dropped, by_hand in launch.run(2, both, body, bad, lost):
        assert_identical(dropped, by_hand)


def test_edit_of_the_weights_inside_the_step_is_a_verdict(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, with_a_perturbation, [3])
    assert 'body.0.weight was changed inside the step' in stop.text
