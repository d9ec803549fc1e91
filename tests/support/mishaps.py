"""Bad steps for the toy model, and the replay without them. Steps count from 0 here."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import loop, toy
from tests.support.checks import assert_close, assert_identical
from tests.support.toy import HEALTHY

KINDS = ('nan', 'memory', 'exception')
# "late backward" comes after the last parameter's gradient.
PLACES = ('before forward', 'forward', 'loss', 'backward', 'late backward')


class Mishap(NamedTuple):
    step: int
    rank: int
    kind: str = 'exception'
    place: str = 'forward'


class BadBatch(Exception):
    pass


def spoil(kind, tensor):
    if kind == 'memory':
        torch.empty(2**40 if tensor.is_cuda else 2**60, dtype=torch.uint8, device=tensor.device)
    if kind == 'exception':
        raise BadBatch('corrupt annotation')
    return tensor * float('nan')


def losses_with(mishap, net, call, x):
    """``call(x)`` runs the model. Half-way is after the first norm layer."""
    if mishap is None:
        return call(x)
    kind, place = mishap.kind, mishap.place

    def half_way(_, inputs, output):
        if place == 'forward':
            return spoil(kind, output)
        if place == 'backward' or (place == 'late backward' and kind == 'nan'):
            output = output.clone()
            if output.requires_grad:
                output.register_hook(lambda gradient: spoil(kind, gradient))
        return output

    if place == 'before forward':
        x = spoil(kind, x)
    if place == 'late backward':
        x = x.requires_grad_() * 1
        x.register_hook(lambda gradient: spoil(kind, gradient))
    hook = net.stem.register_forward_hook(half_way)
    try:
        losses = call(x)
    finally:
        hook.remove()
    if place == 'loss':
        losses['loss_box'] = spoil(kind, losses['loss_box'])
    return losses


def find(mishaps, step):
    return next((m for m in mishaps if (m.step, m.rank) == (step, loop.rank())), None)


class MishapJob(loop.ToyJob):
    def __init__(self, setup, mishaps, guarded=True, **options):
        super().__init__(setup, guarded, **options)
        self.mishaps = mishaps

    def forward(self, step, batch):
        if self.guard:
            self.guard.note_images([f'train/{loop.rank()}_{step}.jpg'])
        x = toy.inputs(step, loop.rank(), self.setup.dtype).to(loop.device())
        return losses_with(find(self.mishaps, step), self.net, lambda x: self.model(x, batch), x)


def state_of(net):
    return {name: value.detach().cpu().double() for name, value in net.state_dict().items()}


def train(setup, mishaps, steps=6, **options):
    job = MishapJob(setup, mishaps, **{'on_bad_step': 'skip', **options})
    for step in range(steps):
        job.step(step, HEALTHY)
    return job.finish(state_of(job.net))


def lost_steps(setup, mishaps):
    size = setup.accumulate
    return {m.step // size * size + offset for m in mishaps for offset in range(size)}


def replay(setup, mishaps, size, steps, plan=None):
    nets = set()
    plan = plan or [[HEALTHY] * size] * steps
    omitted = lost_steps(setup, mishaps)
    toy.replay(setup, plan, before_step=lambda _, net: nets.add(net), omitted=omitted)
    return state_of(nets.pop())


def assert_left_no_trace(states, setup, mishaps, steps=6, tolerance=1e-9):
    assert_close(states[0], replay(setup, mishaps, len(states), steps), tolerance)
    for state in states[1:]:
        assert_identical(state, states[0])


def listed_drops(folder):
    paths = Path(folder).glob('**/dropped_steps.jsonl')
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]
