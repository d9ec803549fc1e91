"""Models whose parts share nothing, so that one step may have several backward passes."""

import contextlib
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmddp_guard import Guard
from tests.support import launch, loop, toy
from tests.support.checks import Messages, Result, assert_close, assert_identical
from tests.support.job import Job, sgd
from tests.support.toy import Setup


class Towers(nn.Module):
    """Two parts that share nothing, and odd kinds of parameter."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        self.left = nn.Linear(8, 8)
        self.right = nn.Embedding(9, 8, sparse=True) if kind == 'sparse' else nn.Linear(8, 8)
        if kind == 'tied':
            self.right.bias = self.left.bias
        self.register_buffer('seen', torch.zeros(()))

    def forward(self, x, both=True):
        self.seen.data += x.sum().detach()
        if self.kind == 'checkpointed twice':
            options = {'use_reentrant': True} if toy.HAS_NON_REENTRANT else {}
            x = checkpoint(self.left, x.requires_grad_(), **options)
            left = checkpoint(self.left, x, **options)
        else:
            left = self.left(x)
        losses = {'loss_left': left.pow(2).mean()}
        if both:
            source = x.argmax(1) if self.kind == 'sparse' else x.detach()
            losses['loss_right'] = self.right(source).pow(2).mean()
        return losses


def tower_inputs(step, rank):
    return toy.inputs(step, rank, torch.float32)[:, :8].clone()


def once(model, x, both, parse):
    parse(model(x, both)).backward()


def per_tower(model, x, both, parse):
    losses = model(x, both)
    parse(losses)  # for the logs alone
    for loss in losses.values():
        loss.backward()


def retaining(model, x, both, parse):
    sum(model(x, both).values()).backward(retain_graph=True)


def per_tower_retaining(model, x, both, parse):
    for loss in model(x, both).values():
        loss.backward(retain_graph=True)


def per_tower_after_a_look(model, x, both, parse):
    losses = model(x, both)
    with torch.no_grad():
        model(x)
    for loss in losses.values():
        loss.backward()


def after_a_critic(model, x, both, parse):
    losses = model(x, both)
    parse({'loss': nn.Linear(8, 1).to(x.device)(x).sum()}).backward()
    parse(losses).backward()


def after_refining_a_target(model, x, both, parse):
    losses, target = model(x, both), x.clone().requires_grad_()
    for _ in range(1 + loop.rank()):
        target.pow(2).sum().backward()
    parse(losses).backward()


def without_forward(model, x, both, parse):
    parse(model(x) if both else None).backward()


def train_towers(kind, guarded, skips=(), differentiate=once, **options):
    net, messages = Towers(kind), Messages()
    job = Job(guarded, net, options, sgd(lr=0.1, momentum=0))
    model, optimizer, guard = job.model, job.optimizer, job.guard

    def parse(losses):
        return guard.parse_losses(losses)[0] if guard else sum(losses.values())

    for step in range(4):
        with job.in_step():
            x = tower_inputs(step, loop.rank()).to(launch.device())
            differentiate(model, x, (step, loop.rank()) not in skips, parse)
            optimizer.step()
            toy.zero_grad(net, Setup())
    job.close()
    return Result(
        {name: value.cpu() for name, value in net.state_dict().items()}, [], messages.lines
    )


def replay_towers(kind, size, skips=()):
    net = Towers(kind)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(4):
        for rank in range(size):
            losses = net(tower_inputs(step, rank), (step, rank) not in skips)
            (sum(losses.values()) / size).backward()
        optimizer.step()
        toy.zero_grad(net, Setup())
    return toy.weights_of(net)


def assert_towers_match(states, expected):
    for state, *_ in states:
        assert_close({name: state[name] for name in expected}, expected, 1e-6)


@pytest.mark.parametrize(
    'kind',
    [
        pytest.param('sparse', marks=pytest.mark.gloo_only('NCCL reduces no sparse tensor')),
        'tied',
        'checkpointed twice',
    ],
)
def test_odd_parameters(kind):
    skips = [(0, 0), (2, 1), (3, 0), (3, 1)]
    states = launch.run(2, train_towers, kind, True, skips)
    assert_towers_match(states, replay_towers(kind, 2, skips))


def finding_unused(differentiate):
    reason = 'from torch 1.9, find_unused_parameters ties all outputs into one graph'
    return pytest.param(
        differentiate, True, marks=pytest.mark.skipif(toy.TORCH > (1, 8), reason=reason)
    )


@pytest.mark.parametrize(
    ('differentiate', 'find_unused'),
    [
        (per_tower, False),
        finding_unused(per_tower),
        (per_tower_after_a_look, False),
        (after_a_critic, False),
        (after_a_critic, True),
    ],
)
def test_healthy_step_with_several_backward_passes(differentiate, find_unused):
    options = dict(differentiate=differentiate, find_unused_parameters=find_unused)
    results = launch.run(3, train_towers, 'plain', True, **options)
    assert_towers_match(results, replay_towers('plain', 3))
    assert results[0].messages[1:] == ['mmddp_guard: repaired 0 of 4 steps.']


@pytest.mark.parametrize(
    ('differentiate', 'find_unused'),
    [
        (once, False),
        (per_tower_retaining, False),
        finding_unused(per_tower_retaining),
        (retaining, True),
        (after_refining_a_target, True),
    ],
)
def test_healthy_towers_and_their_buffers_are_untouched(differentiate, find_unused):
    skips = [(1, 0), (2, 2)] if find_unused else []
    arguments = (skips, differentiate)
    stock, guarded = (
        launch.run(3, train_towers, 'plain', on, *arguments, find_unused_parameters=find_unused)
        for on in (False, True)
    )
    for theirs, ours in zip(stock, guarded):
        assert_identical(ours.weights, theirs.weights)


@pytest.mark.parametrize('step', [2, 3])
def test_a_tower_without_its_backward_is_repaired(step):
    results = launch.run(2, train_towers, 'plain', True, [(step, 1)], per_tower)
    assert_towers_match(results, replay_towers('plain', 2, [(step, 1)]))


@pytest.mark.parametrize('step', [2, 3])
def test_a_skipped_call_stops_the_job(step):
    arguments = ('plain', True, [(step, 1)], without_forward)
    outcomes = launch.attempt(2, train_towers, *arguments, broadcast_buffers=False)
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert re.search('mmddp_guard: .* Stopping all 2 ranks', launch.report(outcomes))


def train_a_chain(guards):
    """Two DDP models in one backward, with buckets of equal size that gloo would gladly swap."""
    torch.manual_seed(0)
    nets = {'head': Towers('plain'), 'encoder': nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))}
    models = {name: loop.wrap(net) for name, net in nets.items()}
    both = nn.ModuleDict(nets)
    optimizer = torch.optim.SGD(both.parameters(), lr=0.1)
    guards = [Guard(models[name], optimizer) for name in guards]
    for step in range(4):
        with contextlib.ExitStack() as stack:
            for guard in guards:
                stack.enter_context(guard.step())
            ranks = [loop.rank()] if guards else [0, 1]
            for rank in ranks:
                features = models['encoder'](tower_inputs(step, rank).to(launch.device()))
                losses = models['head'](features, (step, rank) != (2, 1))
                (sum(losses.values()) / len(ranks)).backward()
            optimizer.step()
            toy.zero_grad(both, Setup())
    return toy.weights_of(both)


@pytest.mark.parametrize('guards', [['head'], ['head', 'encoder'], ['encoder', 'head']])
def test_two_ddp_models_in_one_backward(guards):
    (expected,) = launch.run(0, train_a_chain, [])
    for weights in launch.run(2, train_a_chain, guards):
        assert_close(weights, expected, 1e-6)
