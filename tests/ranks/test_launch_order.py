"""NCCL deadlocks unless all ranks launch in one order, across groups. gloo would not show that."""

import pickle

import pytest
import torch
import torch.distributed as dist

from mmddp_guard.step.sync.reducer import ReducerDriver
from tests.support import launch, loop, toy
from tests.support.checks import assert_close
from tests.support.toy import BACKGROUND, HEALTHY, ROUGH, Setup, plan_with

pytestmark = pytest.mark.on_nccl('NCCL pairs collectives only by their order')

needs_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, '_dump_fr_trace')
    if hasattr(torch._C, '_distributed_c10d')
    else True,
    reason="needs torch 2.8, whose Flight Recorder sees DDP's buckets on any backend",
)


def launches():
    """Everything that this rank launched, in order, as torch's own Flight Recorder saw it."""
    c10d = torch._C._distributed_c10d
    dump = c10d._dump_nccl_trace if launch.on_gpu() else c10d._dump_fr_trace
    entries = sorted(pickle.loads(dump())['entries'], key=lambda entry: entry['record_id'])
    return [(e['pg_id'], e['profiling_name'], e['input_sizes'], e['input_dtypes']) for e in entries]


def record(setup, plan, guarded=True):
    job = loop.ToyJob(setup, guarded)
    before = len(launches())
    job.run(plan).finish()
    return launches()[before:]


@needs_recorder
@pytest.mark.parametrize(
    'setup',
    [
        Setup(),
        Setup('torch'),
        Setup('torch', norm_group=True),
        Setup('torch', 'reentrant', norm_group=True, find_unused=True),
        Setup('own', 'non-reentrant', accumulate=2),
        Setup('torch', norm_group=True, comm_hook=True),
    ],
)
def test_ranks_launch_in_one_order_on_repaired_steps(setup):
    first, *others = launch.run(3, record, setup, ROUGH)
    assert others == [first, first]
    assert len({group for group, *_ in first}) == 1 + setup.norm_group
    buckets = [sizes for _, _, sizes, _ in first if sizes and sizes[0][0] >= toy.WIDTH**2]
    assert len(buckets) >= len(ROUGH)


def record_without_holding(setup, plan):
    postpone = ReducerDriver.postpone

    def postpone_and_prepare(self, *given):
        postpone(self, *given)
        self.must_hold = False
        self.prepare()
        return True

    ReducerDriver.postpone = postpone_and_prepare
    return record(setup, plan)


@needs_recorder
@pytest.mark.gloo_only('it shows an order of launches on which NCCL deadlocks')
def test_the_recording_shows_an_order_that_only_gloo_tolerates():
    plan = plan_with(toy.without('loss_box'), 2)
    first, second = launch.run(2, record_without_holding, Setup('torch', norm_group=True), plan)
    assert sorted(first) == sorted(second)
    assert first != second


@needs_recorder
def test_the_guard_adds_no_collective_and_saves_one_per_key():
    plan = [[HEALTHY] * 2] * 3
    stock, guarded = (launch.run(2, record, Setup(), plan, on)[0] for on in (False, True))
    assert guarded == [entry for entry in stock if entry[2] != [[]]]
    assert len(stock) - len(guarded) == len(plan) * (len(HEALTHY) + 1)


def buckets_before_the_stem(setup, plan, guarded):
    """For each step, the buckets that had left when backward came to the first layer."""
    job = loop.ToyJob(setup, guarded)
    left, counts = [], []

    def hook(state, bucket):
        left.append(bucket.index())
        return loop.averaging_hook(state, bucket)

    job.model.register_comm_hook(None, hook)
    job.net.stem[0].bias.register_hook(lambda _: counts.append(len(left)))
    for step, batches in enumerate(plan):
        left.clear()
        job.step(step, batches[loop.rank()])
    return job.finish(counts).extra


@pytest.mark.skipif(not toy.HAS_NON_REENTRANT, reason='needs comm hooks on gloo')
@pytest.mark.parametrize('first_batch', [HEALTHY, BACKGROUND, {}])
def test_buckets_overlap_with_backward_after_the_first_step(first_batch):
    plan = plan_with(first_batch, 2, steps=[0], ranks=[0])
    stock = launch.run(2, buckets_before_the_stem, Setup(), [[HEALTHY] * 2] * 5, False)
    guarded = launch.run(2, buckets_before_the_stem, Setup(), plan, True)
    # Parameters that rank 0 missed at first stay in the last buckets, and only those are late.
    late = 2 if first_batch == BACKGROUND else 0
    assert min(guarded[0][-3:]) >= max(stock[0][-3:]) - late > 0


class ReduceInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return reduce_and_pass(gradient)


def reduce_and_pass(gradient):
    dist.all_reduce(gradient.new_ones(7))
    return gradient


def train_with_backward_collective(plan, way, start):
    job = loop.ToyJob(Setup())

    def communicate(module, inputs, output):
        if len(job.logs) >= start:
            if way == 'function':
                return ReduceInBackward.apply(output)
            output.register_hook(reduce_and_pass)
        return output

    job.net.stem.register_forward_hook(communicate)
    return job.run(plan).finish()


@pytest.mark.parametrize(('way', 'start'), [('function', 0), ('function', 2), ('hook', 1)])
def test_collective_that_exists_in_backward_only(way, start):
    plan = plan_with(BACKGROUND, 2, steps=[2, 4])
    results = launch.run(2, train_with_backward_collective, plan, way, start)
    assert_close(results[1].weights, toy.replay(Setup(), plan)[0])
