"""The order of one step's events, as docs/how-it-works.md gives it."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard.comm.channel import Channel
from tests.support import launch, toy
from tests.support.job import Job, at, batch, sgd

pytestmark = [
    pytest.mark.gloo_only('on a GPU, a thread sends the losses whenever they are ready'),
    pytest.mark.skipif(toy.TORCH < (1, 10), reason='needs a communication hook'),
]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, x, both):
        return self.always(x).sum() + (self.sometimes(x).sum() if both else 0)


def record(options):
    steps, post = [[]], Channel.post

    def note(event):
        steps[-1].append(event)

    def note_post(self, topic, *rest, **how):
        if topic != 'early weights':  # which only a few steps have
            note(f'send {topic}')
        post(self, topic, *rest, **how)

    def all_reduce(_, bucket):
        note('all-reduce')
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0])

    class Optimizer(torch.optim.SGD):
        def step(self):
            note('update')

    def loss(model, step):
        total = model(batch(step), both=step != 3)
        total.register_hook(lambda _: note('backward'))
        return total

    job = Job(net=TwoHeads(), optimizer=sgd(Optimizer), **options)
    job.model.register_comm_hook(None, all_reduce)
    Channel.post = note_post
    job.train(loss, 3, lambda _: note('backward returns'), lambda _: steps.append([]))
    return steps[:3]


@pytest.mark.parametrize('on_bad_step', ['stop', 'skip'])
def test_order_of_events(on_bad_step):
    first, healthy, repaired = launch.run(2, record, {'on_bad_step': on_bad_step})[0]
    start, votes = ['send losses', 'backward'], ['send collectives', 'send votes']
    end = [
        *['send backward report'] * (on_bad_step == 'skip'),
        'backward returns',
        'send report',
        'update',
    ]
    assert first == [*start, *votes, 'all-reduce', *end]  # its buckets are held
    assert healthy == [*start, 'all-reduce', *votes, *end]
    assert repaired == [*start, *votes, 'all-reduce', *end]


def train_with_the_log(value):
    os.environ['MMDDP_GUARD_LOG'] = value
    Job(net=TwoHeads()).train(lambda m, step: m(batch(step), both=not at(1, 3, step)), 3).finish()


def test_debug_log_shows_each_decision():
    output = launch.attempt(2, train_with_the_log, 'DEBUG ')[1].output
    assert re.findall(r'^mmddp_guard: rank 1, step 3: (.*)', output, re.M) == [
        'begin',
        "sent the losses ['loss']",
        'backward, with buckets overlapping',
        'reducing, with 2 parameters unused on this rank',
        'update',
        'end',
    ]
    assert 'step 1: backward, with buckets held' in output
    assert launch.attempt(2, train_with_the_log, '')[1].output.count('step 1:') == 0


def test_misspelt_debug_log_is_refused():
    outcome = launch.attempt(1, train_with_the_log, '1')[0]
    assert "MMDDP_GUARD_LOG must be 'debug' or unset, not '1'" in outcome.output
