"""What a healthy job can observe of torch, and of its own data, is the same under the guard."""

import collections
import os
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import samples
from mmddp_guard.comm import timed
from mmddp_guard.hosts import runner
from tests.scripts.loops import unedited
from tests.support import job as job_module
from tests.support import launch, toy, verdicts
from tests.support.job import Job, batch, sgd, squares

pytestmark = pytest.mark.on_old_torch("DDP's own behaviour differs")

SKIPS_BUCKETS = toy.TORCH >= (2, 8)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.extra, self.trunk = nn.Linear(64, 64), nn.Linear(8, 8)

    def forward(self, x, uses_extra):
        loss = self.trunk(x).square().mean()
        return loss + self.extra(x.repeat(1, 8)).square().mean() if uses_extra else loss


PATTERNS = {
    'never': lambda step: False,
    'always': lambda step: True,
    'every other step': lambda step: step % 2,
    'on rank 1': lambda step: dist.get_rank() == 1 and step != 3,
}


def observe(guarded, pattern, **ddp):
    """Return the weights, the sizes of the buckets that were sent, the maps, and torch's advice."""
    job, sent, maps = Job(guarded, Branches(), dict(find_unused_parameters=True, **ddp)), [], []

    def send(_, bucket):
        sent.append(bucket.buffer().numel())
        work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def look(_):
        maps.append([p.grad is None for p in job.net.parameters()])
        if hasattr(job.model.reducer, '_get_local_used_map'):
            maps.append(job.model.reducer._get_local_used_map().tolist())

    if toy.TORCH >= (1, 10):
        job.model.register_comm_hook(None, send)
    with tempfile.TemporaryFile() as said:
        console = os.dup(2)
        os.dup2(said.fileno(), 2)
        job.train(lambda model, step: model(batch(step), PATTERNS[pattern](step)), 5, look)
        os.dup2(console, 2)
        said.seek(0)
        text = said.read()
    assert b'mmddp_guard' not in text, text
    return job.finish(), sent, maps, b'did not find any unused parameters' in text


@pytest.mark.parametrize('pattern', PATTERNS)
def test_find_unused_parameters_sends_and_says_what_stock_does(pattern):
    assert launch.run(3, observe, True, pattern) == launch.run(3, observe, False, pattern)


@pytest.mark.skipif(not SKIPS_BUCKETS, reason='needs skip_all_reduce_unused_params')
def test_unused_buckets_stay_on_their_rank():
    guarded, stock = (
        launch.run(2, observe, is_on, 'never', skip_all_reduce_unused_params=True)
        for is_on in (True, False)
    )
    assert guarded == stock
    assert 64 * 64 not in guarded[0][1]


@pytest.mark.skipif(not SKIPS_BUCKETS, reason='needs skip_all_reduce_unused_params')
def test_a_bucket_that_only_some_ranks_would_skip_is_sent():
    guarded = launch.run(2, observe, True, 'on rank 1', skip_all_reduce_unused_params=True)
    assert guarded[0][0] == guarded[1][0] == launch.run(2, observe, False, 'on rank 1')[0][0]


def clear_a_gradient_from_no_sync(guarded):
    """DDP's map still has the parameter as used, for which stock raises."""
    job = Job(guarded, Branches(), dict(find_unused_parameters=guarded))

    def loss(model, step):
        if guarded:
            with model.no_sync():
                model(batch(step), True).backward()
            for parameter in model.parameters():
                parameter.grad = None
        return model(batch(step), False)

    if not guarded:
        job.net.extra.requires_grad_(False)
        job = Job(False, job.net)
    return job.train(loss).finish()


def test_a_gradient_that_was_cleared_after_no_sync():
    guarded, stock = (launch.run(2, clear_a_gradient_from_no_sync, on) for on in (True, False))
    assert guarded == stock


def touched(*_):
    pytest.fail("the user's code was run")  # which no `except Exception` hides


NAMES = (
    '__getitem__ __iter__ __len__ __contains__ __bool__ __getattr__ __str__ items values keys get'
)
TRAPS = dict.fromkeys(NAMES.split(), touched)


def trapped(base, content):
    value = type('Lazy', (base,), {})(content)
    value.__class__ = type('Lazy', (type(value),), TRAPS)
    return value


def proxy():
    return type('Proxy', (), {**TRAPS, '__class__': property(touched)})()


def named():
    return {'file_name': 'a.jpg', 'boxes': proxy(), 'x': torch.ones(1)}


@pytest.mark.parametrize(
    ('make', 'names'),
    [
        (lambda: type('Lazy', (collections.abc.Mapping,), TRAPS)(), []),
        (lambda: [proxy(), {'path': proxy(), 'image_id': proxy(), 'data_samples': [proxy()]}], []),
        (lambda: {'data_samples': proxy(), 'img_metas': proxy(), 'paths': [proxy()]}, []),
        (lambda: trapped(dict, named()), ['a.jpg']),
        (lambda: trapped(collections.UserDict, named()), ['a.jpg']),
        (lambda: trapped(list, [named()]), ['a.jpg']),
        (lambda: trapped(tuple, [named()]), ['a.jpg']),
    ],
)
def test_reading_a_batch_runs_none_of_its_code(make, names):
    assert runner.images_of(make()) == ([], [])
    assert [name for name, _ in samples.images_in(make())] == names
    assert len(list(samples.tensors_by_key(make()))) == len(names)
    assert samples.checksum_of(make(), []) == 0


def warm_up_on_rank_0():
    job = Job(False)
    for step in range(3 * (dist.get_rank() == 0)):
        job.optimizer.zero_grad()
        squares(job.net, step).backward()
        torch.optim.SGD(job.net.parameters(), 0.1).step()
    broadcast(job)
    return job.train().finish()


def broadcast(job):
    for parameter in job.net.parameters():
        dist.broadcast(parameter.data, 0)


def update_on_rank_0(guarded=False):
    timed.SECONDS = 0.1  # which only shortens the test
    job = Job(guarded, drift_interval=2)
    alone = dict(before_update=lambda _: dist.get_rank() == 0, after=lambda _: broadcast(job))
    return job.train(**alone).finish()


def ascend_alone(size=0.05, undoes=1.0):
    """Sharpness-aware minimisation, whose ascent is each rank's own, so that last bits differ."""
    job = Job(False)
    for step in range(12):
        with job.model.no_sync():
            job.optimizer.zero_grad()
            squares(job.model, step).backward()
        moves = [(p.data, size * p.grad) for p in job.net.parameters()]
        for values, move in moves:
            values.add_(move)
        job.optimizer.zero_grad()
        squares(job.model, step).backward()
        for values, move in moves:
            values.sub_(move * undoes)
        job.optimizer.step()
    return job.finish()


@pytest.mark.parametrize(
    ('script', 'lines'), [(warm_up_on_rank_0, 2), (update_on_rank_0, 2), (ascend_alone, 3)]
)
def test_ranks_that_do_not_step_alike(script, lines):
    outcomes = launch.attempt(2, unedited, script, options=dict(drift_interval=2))
    output = launch.report(outcomes)
    assert [outcome.value for outcome in outcomes] == launch.run(2, script), output
    assert output.count('mmddp_guard: ') == lines, output


def test_an_update_on_one_rank_inside_a_marked_step():
    assert launch.run(2, update_on_rank_0, True) == launch.run(2, update_on_rank_0)


def test_a_small_real_drift_still_stops_the_job(tmp_path):
    options = dict(drift_interval=2)
    stop = verdicts.stop(tmp_path, 2, unedited, ascend_alone, undoes=0.99, options=options)
    assert (stop.verdict['kind'], stop.verdict['step']) == ('drift', 2)  # each forward is a step


class Deprecated(torch.optim.SGD):
    def step(self):
        warnings.warn('from Python', stacklevel=3 if toy.TORCH >= (1, 8) else 2)


def places_of_warnings(guarded):
    job = Job(guarded, optimizer=sgd(Deprecated))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        job.train(steps=1)
        squares(job.net, 0).backward(create_graph=True)  # warns from C++
        torch.optim.lr_scheduler.StepLR(job.optimizer, 1).step(3)
    job.finish()
    return [(str(each.message)[:20], each.filename, each.lineno) for each in caught]


def test_warnings_name_the_lines_that_they_do_in_stock():
    stock = launch.run(2, places_of_warnings, False)
    assert stock[0][0][:2] == ('from Python', job_module.__file__)
    assert launch.run(2, places_of_warnings, True) == stock
