"""Loops that differ from the textbook one: exact where that is possible, and loud where not."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import backward as backward_imported_early

from mmddp_guard import Guard
from tests.support import launch, loop, toy
from tests.support.checks import assert_close
from tests.support.job import Job, sgd
from tests.support.toy import BACKGROUND, HEALTHY, ROUGH, Setup, plan_with


def own_total(losses):
    means = toy.means_of(losses)
    return toy.plain_total(means) if means else torch.zeros((), requires_grad=True)


def without_parsing(job, losses):
    own_total(losses).backward()


def parsing_for_the_logs_alone(job, losses):
    job.guard.parse_losses(losses)
    own_total(losses).backward()


def by_imported_name(job, losses):
    backward_imported_early(job.guard.parse_losses(losses)[0])


def retaining_the_graph(job, losses):
    job.guard.parse_losses(losses)[0].backward(retain_graph=True)


def scaled_in_place(job, losses):
    loss, _ = job.guard.parse_losses(losses)
    loss *= 2
    loss /= 2
    loss.backward()


def after_another_models_backward(job, losses):
    loss, _ = job.guard.parse_losses(losses)
    if loop.rank() == 0:
        nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    loss.backward()


def after_asking_for_gradients(job, losses):
    loss, _ = job.guard.parse_losses(losses)
    head = job.net.heads['loss_cls'].weight
    torch.autograd.grad(loss, [head], retain_graph=True, allow_unused=True)
    loss.backward()


def train(setup, plan, differentiate, in_step=True):
    job = loop.ToyJob(setup)
    for step, batches in enumerate(plan):
        with job.guard.step() if in_step else contextlib.ExitStack():
            differentiate(job, job.forward(step, batches[loop.rank()]))
            job.update()
    return job.finish()


@pytest.mark.parametrize('norm', [None, 'torch'])
@pytest.mark.parametrize(
    'differentiate',
    [
        without_parsing,
        parsing_for_the_logs_alone,
        by_imported_name,
        retaining_the_graph,
        scaled_in_place,
        after_another_models_backward,
    ],
)
def test_other_ways_to_call_backward(differentiate, norm):
    for result in launch.run(3, train, Setup(norm), ROUGH, differentiate):
        assert_close(result.weights, toy.replay(Setup(norm), ROUGH)[0])


def test_autograd_grad_is_not_taken_for_backward():
    for result in launch.run(3, train, Setup(), ROUGH, after_asking_for_gradients):
        assert_close(result.weights, toy.replay(Setup(), ROUGH)[0])


def test_gradients_are_repaired_outside_a_step_too():
    for result in launch.run(3, train, Setup(), ROUGH, by_imported_name, in_step=False):
        assert_close(result.weights, toy.replay(Setup(), ROUGH)[0])


def test_partial_backward_that_nothing_completes_stops_the_job():
    outcomes = launch.attempt(2, train, Setup(), plan_with(BACKGROUND, 2), never_finishing)
    assert all(outcome.status == 1 for outcome in outcomes)
    assert "rank 1's step ended with gradients that were never reduced" in outcomes[1].output


def never_finishing(job, losses):
    own_total(losses).backward(retain_graph=True)


def train_two_models(plan):
    jobs = [loop.ToyJob(Setup('torch')), loop.ToyJob(Setup())]
    for step, batches in enumerate(plan):
        with jobs[0].guard.step(), jobs[1].guard.step():
            parsed = [j.guard.parse_losses(j.forward(step, batches[loop.rank()])) for j in jobs]
            for job, (loss, _) in zip(jobs, parsed):
                loss.backward()
                job.update()
    return [job.finish() for job in jobs]


def test_two_guarded_models_in_one_step():
    for first, second in launch.run(3, train_two_models, ROUGH):
        assert_close(first.weights, toy.replay(Setup('torch'), ROUGH)[0])
        assert_close(second.weights, toy.replay(Setup(), ROUGH)[0])


def train_in_a_subgroup(plan):
    group = dist.new_group([1, 2])
    if loop.rank() == 0:
        return None
    net = toy.Net(Setup())
    job = Job(True, net, dict(process_group=group), sgd(**toy.SGD))
    model, optimizer, guard, member = job.model, job.optimizer, job.guard, loop.rank() - 1
    for step, batches in enumerate(plan):
        with guard.step():
            x = toy.inputs(step, member, torch.float64).to(launch.device())
            guard.parse_losses(model(x, batches[member]))[0].backward()
            optimizer.step()
            toy.zero_grad(net, Setup())
    guard.close()
    return toy.weights_of(net)


def test_ddp_on_a_subgroup_needs_no_other_rank():
    plan = plan_with(BACKGROUND, 2)
    for weights in launch.run(3, train_in_a_subgroup, plan)[1:]:
        assert_close(weights, toy.replay(Setup(), plan)[0])


def train_with_a_local_look(plan):
    job = loop.ToyJob(Setup())
    for step, batches in enumerate(plan):
        job.step(step, batches[loop.rank()])
        if loop.rank() == 0:  # as for a saliency map
            x = toy.inputs(0, 0, torch.float64).to(launch.device())
            own_total(job.net(x, HEALTHY)).backward()
            toy.zero_grad(job.net, job.setup)
            copy.deepcopy(job.net)
    return job.finish()


def test_rank_0_may_use_the_bare_model_between_steps():
    for result in launch.run(3, train_with_a_local_look, ROUGH):
        assert_close(result.weights, toy.replay(Setup(), ROUGH)[0])


def train_with_sum_from(place, plan):
    """The hand-written norm calls its function through a name that was bound before the guard."""
    job = loop.ToyJob(Setup('own'), guarded=False)
    bound = toy.sum_over_ranks
    norms = [part for part in job.net.modules() if isinstance(part, toy.OwnNorm)]
    for owner in norms if place == 'instance' else [toy.OwnNorm]:
        owner.sum = staticmethod(bound) if place == 'staticmethod' else bound
    toy.sum_over_ranks = lambda x: norms[0].sum(x)
    job.guard = Guard(job.model, job.optimizer)
    return job.run(plan).finish()


@pytest.mark.parametrize('place', ['instance', 'class', 'staticmethod'])
def test_synced_function_called_through_an_alias(place):
    for result in launch.run(3, train_with_sum_from, place, ROUGH):
        assert_close(result.weights, toy.replay(Setup('own'), ROUGH)[0])


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def train_with_a_compiled_helper(plan):
    job = loop.ToyJob(Setup('torch'))
    same = torch.compile(lambda x: Double.apply(x) / 2, backend='aot_eager', fullgraph=True)
    for step, batches in enumerate(plan):
        with job.guard.step():
            losses = toy.means_of(job.forward(step, batches[loop.rank()]))
            job.guard.parse_losses({k: same(v) for k, v in losses.items()})[0].backward()
            job.update()
    return job.finish()


@pytest.mark.skipif(toy.TORCH < (2, 3), reason='needs a recent torch.compile')
def test_compiled_helper_that_calls_an_autograd_function():
    for result in launch.run(3, train_with_a_compiled_helper, ROUGH):
        assert_close(result.weights, toy.replay(Setup('torch'), ROUGH)[0])


def train_with_other_wiring():
    job = loop.ToyJob(Setup('torch'))
    first, second = job.net.kernel
    with job.guard.step():
        x = toy.inputs(0, 0, torch.float64).to(launch.device())
        inner = first(x)
        outer = second(inner if loop.rank() else x)
        job.guard.parse_losses({'loss': None if loop.rank() else outer.sum()})[0].backward()


def test_synced_layers_that_cannot_be_matched_stop_the_job():
    outcomes = launch.attempt(2, train_with_other_wiring)
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert 'on rank 1 one synchronised layer (SyncBN) feeds another' in outcomes[1].output
