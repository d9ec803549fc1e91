"""Repair and dropped steps under ``torch.compile``, inside and outside DDP."""

import pytest
import torch

from mmddp_guard import Guard
from tests.support import launch, loop, toy
from tests.support.checks import assert_close, assert_identical, assert_matches_replay
from tests.support.marks import slow
from tests.support.toy import BACKGROUND, HEALTHY, Setup, plan_with

pytestmark = pytest.mark.skipif(toy.TORCH < (2, 3), reason='needs a recent torch.compile')
PLAN = plan_with(BACKGROUND, 2, steps=(0, 2), length=4)


def compiled_job(where, setup, guarded=True, **options):
    # torch's compiler refuses the tests' usual tiny buckets.
    job = loop.ToyJob(setup, guarded=False, ddp=dict(bucket_cap_mb=25))
    if where == 'outside':
        job.model = torch.compile(job.model, backend='aot_eager')
    else:
        job.net.compile(backend='aot_eager')
    job.guard = Guard(job.model, job.optimizer, 'out', **options) if guarded else None
    return job


def train(where, setup, plan):
    return compiled_job(where, setup).run(plan).finish()


@pytest.mark.parametrize(
    ('where', 'norm'),
    [slow('outside', None), ('inside', 'torch'), slow('inside', None), slow('outside', 'torch')],
)
def test_repair_is_exact(where, norm):
    results = launch.run(2, train, where, Setup(norm), PLAN)
    assert_matches_replay(results, Setup(norm), PLAN)
    assert 'heads.loss_box: weight, bias' in results[0].messages[1]


def train_and_count(where, guarded):
    from torch._dynamo.utils import counters

    result = compiled_job(where, Setup(), guarded).run([[HEALTHY] * 3] * 4).finish()
    breaks = sum(counters['graph_break'].values())
    return result.weights, (breaks, counters['frames']['total'], counters['stats']['unique_graphs'])


@pytest.mark.parametrize('where', ['outside', slow('inside')])
def test_no_graph_break_and_no_compilation_is_added(where):
    stock, guarded = (launch.run(3, train_and_count, where, on)[0] for on in (False, True))
    assert_identical(guarded[0], stock[0])
    assert guarded[1] == stock[1]
    assert stock[1][2] > 0


def train_with_bad_steps(where):
    job = compiled_job(where, Setup(), on_bad_step='skip')
    for step in range(5):
        is_culprit = loop.rank() == 1
        batch = {'loss_cls': 'no such form'} if (step, is_culprit) == (1, True) else HEALTHY
        job.step(step, batch, float('nan') if (step, is_culprit) == (3, True) else 1.0)
    return job.finish().weights


@pytest.mark.slow
@pytest.mark.parametrize('where', ['inside', slow('outside')])
def test_dropped_steps_leave_no_trace(where):
    expected, _ = toy.replay(Setup(), [[HEALTHY] * 2] * 5, omitted=(1, 3))
    for weights in launch.run(2, train_with_bad_steps, where):
        assert_close(weights, expected)
