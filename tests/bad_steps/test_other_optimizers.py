"""Loops with more than one optimizer or model, in which each must count for what it is."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard
from mmddp_guard.comm.channel import Channel
from tests.programs.training import Noam
from tests.scripts.loops import unedited
from tests.support import launch, loop, verdicts
from tests.support.checks import as_text
from tests.support.job import Job, at, batch, mlp, sgd, squares
from tests.support.marks import slow

NAN, BAD_STEP, ALL_STEPS = float('nan'), 4, range(1, 7)
GOOD_STEPS = [step for step in ALL_STEPS if step != BAD_STEP]


def state_of(*models):
    return [as_text(value) for model in models for value in model.state_dict().values()]


def spoil(parameter):
    parameter.grad.mul_(NAN)


def train_adversarially(steps=ALL_STEPS, on_bad_step=None):
    """Each step makes a new optimizer for its input."""
    job = Job(guarded=bool(on_bad_step), on_bad_step=on_bad_step)
    model, optimizer, guard = job.model, job.optimizer, job.guard
    for step in steps:
        with job.in_step():
            change = torch.zeros_like(batch(step), requires_grad=True)
            attack = torch.optim.SGD([change], 0.1)
            with model.no_sync():
                model(batch(step) + change).square().mean().neg().backward()
            attack.step()
            optimizer.zero_grad()
            x = batch(step) * (NAN if at(1, BAD_STEP, step) else 1)
            model(x + change.detach()).square().mean().backward()
            optimizer.step()
        assert not guard or guard.dropped == (step == BAD_STEP)
    return state_of(model.module)


@pytest.mark.parametrize('front_end', ['Guard', 'run'])
def test_step_can_be_dropped_after_an_attack_has_stepped(front_end):
    skip = dict(on_bad_step='skip')
    how = dict(skip, guarded=False) if front_end == 'Guard' else dict(options=skip)
    expected = launch.run(2, train_adversarially, GOOD_STEPS)
    assert launch.run(2, unedited, train_adversarially, **how) == expected


def test_checkpoint_is_saved_after_an_attack_has_stepped(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train_adversarially, on_bad_step='stop')
    checkpoint = stop.verdict['checkpoint']
    assert (checkpoint['saved'], checkpoint['step']) == (True, BAD_STEP - 1), stop.output
    saved = torch.load(os.path.join(tmp_path, checkpoint['path']))
    expected = launch.run(2, train_adversarially, range(1, BAD_STEP))[0]
    assert list(map(as_text, saved['model'].values())) == expected
    assert len(saved['optimizer']['state']) == 4


def step_two_optimizers_after_the_block():
    model = loop.wrap(mlp())
    first, second = (torch.optim.SGD(model.module[i].parameters(), 0.1) for i in (0, 2))
    guard = Guard(model, first, '.')
    for step in ALL_STEPS:
        with guard.step():
            model.zero_grad()
            squares(model, step).backward()
        if step == BAD_STEP:
            spoil(model.module[2].bias)
        first.step()
        second.step()


def test_half_an_update_is_never_saved(tmp_path):
    stop = verdicts.stop(tmp_path, 2, step_two_optimizers_after_the_block)
    assert 'an update was under way' in stop.verdict['checkpoint']['text'], stop.output
    assert not list(tmp_path.glob('*.pth'))


def step_with_a_closure():
    model = loop.wrap(mlp())
    optimizer, guard = torch.optim.SGD(model.parameters(), 0.1), Guard(model, None, '.')

    def closure():
        optimizer.zero_grad()
        squares(model, guard.steps).backward()
        if guard.steps == BAD_STEP:
            spoil(model.module[2].bias)

    for _ in ALL_STEPS:
        with guard.step():
            optimizer.step(closure)


def test_closure_of_an_optimizer_that_the_guard_was_not_given(tmp_path):
    stop = verdicts.stop(tmp_path, 2, step_with_a_closure)
    checkpoint = stop.verdict['checkpoint']
    facts = stop.verdict['kind'], checkpoint['saved'], checkpoint['step']
    assert facts == ('nonfinite', True, BAD_STEP - 1), stop.output


def train_two_models(shares_optimizer, steps=ALL_STEPS):
    torch.manual_seed(0)
    nets = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(2)]
    first, second = (loop.wrap(net, broadcast_buffers=False) for net in nets)
    trained = [nn.ModuleList(nets)] if shares_optimizer else nets
    optimizers = [torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in trained]
    for step in steps:
        x = batch(step) * (NAN if at(1, BAD_STEP, step) else 1)
        (second(first(x)) - x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return state_of(*nets)


@pytest.mark.parametrize('shares_optimizer', [True, False])
def test_run_drops_the_step_of_two_models(shares_optimizer):
    skip = dict(on_bad_step='skip')
    expected = launch.run(2, train_two_models, shares_optimizer, GOOD_STEPS)
    assert launch.run(2, unedited, train_two_models, shares_optimizer, options=skip) == expected


def count_waits_beside_a_probe(windows):
    """Rank 0 alone steps a probe after each batch. Return how often a report did not come."""
    model, probe, misses = loop.wrap(mlp()), nn.Linear(4, 1).to(launch.device()), []
    optimizer, probes = (torch.optim.SGD(part.parameters(), 0.01) for part in (model, probe))
    guard, collect = Guard(model, optimizer, '.'), Channel.collect_round

    def counted(channel, seconds, topic, *rest):
        messages = collect(channel, seconds, topic, *rest)
        if seconds and topic == 'report' and not messages:
            misses.append(guard.steps)
        return messages

    Channel.collect_round = counted
    for step in range(2 * windows):
        with guard.step():
            output = model(batch(step))
            (output.square().mean() + probe(output.detach()).square().mean()).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            if not dist.get_rank():
                probes.step()
    guard.close()
    return len(misses)


def test_an_optimizer_of_one_rank_is_waited_for_ever_more_rarely():
    assert launch.run(2, count_waits_beside_a_probe, 16)[0] <= 6


class Queue(nn.Module):
    """Its buffer is too large to be copied before it is seen to change."""

    def __init__(self, first_edit):
        super().__init__()
        self.net, self.first_edit = mlp(), first_edit
        self.register_buffer('queue', torch.zeros(2**17))

    def forward(self, x, step):
        if step >= self.first_edit:
            self.queue.data[step] = x.sum()
        return self.net(x)


def train_with_a_queue(first_edit):
    def loss(model, step):
        x = batch(step) * (NAN if at(1, BAD_STEP, step) else 1)
        return model(x, step).square().mean()

    job = Job(True, Queue(first_edit), dict(broadcast_buffers=False), on_bad_step='skip')
    job.train(loss, len(ALL_STEPS), parses=False)
    return job.net.queue.nonzero().flatten().tolist()


def test_large_buffer_that_has_changed_before_is_put_back():
    assert launch.run(2, train_with_a_queue, 1) == [GOOD_STEPS] * 2


def test_large_buffer_that_first_changes_in_the_bad_step_stops_the_job(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train_with_a_queue, BAD_STEP)
    assert 'queue was changed inside the step' in stop.text


def step_with_closures(steps, raises):
    job = Job(optimizer=lambda parameters: Noam(sgd()(parameters)), on_bad_step='skip')
    for step in steps:

        def closure(step=step, is_bad=at(1, BAD_STEP, step)):  # noqa: B008
            job.net.zero_grad()
            loss = job.model(batch(step)).square().mean()
            if is_bad and raises:
                raise ValueError('a bad batch')
            (loss * (NAN if is_bad else 1)).backward()

        with job.in_step():
            job.optimizer.step(closure)
    return job.optimizer.count, job.finish()


@pytest.mark.parametrize('raises', [False, True])
def test_a_step_that_is_dropped_in_a_closure_is_not_counted_by_the_wrapper(raises):
    expected = launch.run(2, step_with_closures, GOOD_STEPS, raises)
    assert launch.run(2, step_with_closures, ALL_STEPS, raises) == expected


class TwoUpdates(Noam):
    """Runs a backward of its own between two steps of the inner optimizer."""

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self):
        super().step()
        self.backward()
        super().step()


def update_twice_in_one_call(steps, on_bad_step):
    job = Job(optimizer=lambda parameters: TwoUpdates(sgd()(parameters)), on_bad_step=on_bad_step)

    def prepare_second_backward(step):
        def backward():
            job.net.zero_grad()
            (squares(job.model, step) * (NAN if at(1, BAD_STEP, step) else 1)).backward()

        job.optimizer.backward = backward

    job.train(steps=steps, before_update=prepare_second_backward, parses=False).finish()


@pytest.mark.parametrize(
    ('steps', 'on_bad_step'), [(6, 'stop'), slow(BAD_STEP, 'stop'), slow(6, 'skip')]
)
def test_nan_in_a_wrappers_second_update_stops_the_job_and_is_not_saved(
    tmp_path, steps, on_bad_step
):
    stop = verdicts.stop(tmp_path, 2, update_twice_in_one_call, steps, on_bad_step)
    assert stop.verdict['kind'] == 'nonfinite', stop.output
    assert not list(tmp_path.glob('*.pth'))


def step_two_wrappers():
    model = loop.wrap(mlp())
    first, second = (Noam(sgd()(model.module[i].parameters())) for i in (0, 2))
    guard = Guard(model, first, '.')
    for step in ALL_STEPS:
        with guard.step():
            model.zero_grad()
            (squares(model, step) * (NAN if at(1, BAD_STEP, step) else 1)).backward()
            first.step()
            second.step()


def test_checkpoint_holds_the_given_wrapper_and_the_optimizer_inside_another(tmp_path):
    stop = verdicts.stop(tmp_path, 2, step_two_wrappers)
    saved = torch.load(os.path.join(tmp_path, stop.verdict['checkpoint']['path']))
    wrapper, inner = saved['optimizer']
    assert wrapper['count'] == BAD_STEP - 1
    assert len(wrapper['optimizer']['state']) == len(inner['state']) == 2
