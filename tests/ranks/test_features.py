"""Gradients stay exact together with the features that people train with."""

import copy
import dataclasses

import pytest
import torch

from mmddp_guard import Guard
from tests.support import launch, loop, toy
from tests.support.checks import assert_close, assert_identical, assert_matches_replay
from tests.support.toy import BACKGROUND, HEALTHY, ROUGH, Setup, plan_with, without

needs_scaler = pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler')
needs_non_reentrant = pytest.mark.skipif(not toy.HAS_NON_REENTRANT, reason='needs torch 1.11')
needs_comm_hook = pytest.mark.skipif(toy.TORCH < (1, 10), reason='needs GradBucket.buffer')
SETUPS = [
    pytest.param(Setup(), id='plain'),
    pytest.param(Setup(keep_zeros=True), id='zeroed gradients'),
    pytest.param(Setup(checkpoint='reentrant'), id='reentrant'),
    pytest.param(Setup('torch', 'reentrant'), id='SyncBN, reentrant'),
    pytest.param(Setup('torch', 'non-reentrant'), id='non-reentrant', marks=needs_non_reentrant),
    pytest.param(Setup('own', 'non-reentrant'), id='own, non-reentrant', marks=needs_non_reentrant),
    pytest.param(Setup('torch'), id='SyncBN'),
    pytest.param(Setup('torch', norm_group=True), id='SyncBN in its own group'),
    pytest.param(Setup('own'), id='hand-written SyncBN'),
    pytest.param(Setup(accumulate=2), id='accumulation'),
    pytest.param(Setup(accumulate=4, no_sync=False, bucket_view=True), id='synced accumulation'),
    pytest.param(Setup('torch', accumulate=2), id='SyncBN, accumulation'),
    pytest.param(Setup(clip=0.3), id='clipping'),
    pytest.param(Setup(find_unused=True), id='find_unused_parameters'),
    pytest.param(Setup(bucket_view=True, keep_zeros=True), id='gradient_as_bucket_view'),
    pytest.param(Setup(comm_hook=True), id='comm hook', marks=needs_comm_hook),
    pytest.param(Setup('torch', comm_hook=True), id='SyncBN, comm hook', marks=needs_comm_hook),
    pytest.param(Setup(scaler=True, clip=0.3), id='loss scaling', marks=needs_scaler),
]


@pytest.mark.on_nccl("DDP's buckets and hooks use streams of their own")
@pytest.mark.parametrize('setup', SETUPS)
def test_rough_run_matches_one_process(setup):
    assert_matches_replay(launch.run(3, loop.train, setup, ROUGH), setup, ROUGH)


def train_stock_and_guarded(setup, plan):
    return [loop.train(setup, plan, guarded).weights for guarded in (False, True)]


@pytest.mark.parametrize('setup', SETUPS)
def test_healthy_run_is_bit_identical(setup):
    """On three ranks, since the sum of two numbers is the same in either order."""
    setup = dataclasses.replace(setup, dtype=torch.float32)
    for stock, guarded in launch.run(3, train_stock_and_guarded, setup, [[HEALTHY] * 3] * 8):
        assert_identical(guarded, stock)


def test_branch_that_no_rank_uses_is_left_alone():
    setup = Setup('torch', find_unused=True, dtype=torch.float32)
    plan = [[without('loss_kernel')] * 3] * 4
    for stock, guarded in launch.run(3, train_stock_and_guarded, setup, plan):
        assert_identical(guarded, stock)


@pytest.mark.parametrize('size', [0, 1], ids=['no group', 'a group of one'])
def test_one_process(size):
    plan = [[row[1]] for row in ROUGH] + [[dict.fromkeys(HEALTHY, 'none')], [HEALTHY]]
    assert_matches_replay(launch.run(size, loop.train, Setup(), plan), Setup(), plan)


def train_with_overflow(setup, plan):
    job = loop.ToyJob(setup)
    for step, batches in enumerate(plan):
        overflows = step == 2 and loop.rank() == 0
        job.step(step, batches[loop.rank()], factor=1e308 if overflows else 1.0)
    return job.finish(job.scaler.get_scale())


@needs_scaler
def test_overflow_on_a_repaired_step_is_skipped_by_all_ranks():
    setup, plan = Setup(scaler=True), plan_with(BACKGROUND, 3)
    results = launch.run(3, train_with_overflow, setup, plan)
    assert_matches_replay(results, setup, plan, skipped=[2])
    assert [result.extra for result in results] == [512.0] * 3


def train_and_resume(setup, plan):
    first = loop.ToyJob(setup).run(plan[:2])
    first.finish()
    second = loop.ToyJob(setup)
    second.net.load_state_dict(first.net.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.logs = first.logs
    return second.run(plan, start=2).finish()


def test_resuming_into_a_repaired_step():
    setup = Setup('torch')
    assert_matches_replay(launch.run(3, train_and_resume, setup, ROUGH), setup, ROUGH)


def train_with_gradient_hooks(plan):
    job = loop.ToyJob(Setup('torch'))
    calls = []
    for parameter in job.net.heads['loss_box'].parameters():
        parameter.register_hook(lambda gradient: calls.append(gradient.sum().item()))
    return job.run(plan).finish(len(calls))


def test_users_gradient_hooks_see_only_real_gradients():
    plan = plan_with(BACKGROUND, 2)
    results = launch.run(2, train_with_gradient_hooks, plan)
    assert_matches_replay(results, Setup('torch'), plan)
    assert [result.extra for result in results] == [2 * 5, 2 * 4]


def train_and_freeze(when):
    """``when`` is the step before which a head is frozen. -1 is before the guard exists."""
    job = loop.ToyJob(Setup(), guarded=False)
    for step in range(-1, 4):
        if step == when:
            job.net.heads['loss_box'].requires_grad_(False)
        if step == -1:
            job.guard = Guard(job.model, job.optimizer)
        else:
            job.step(step, HEALTHY)
    return job.finish()


@pytest.mark.parametrize('when', [-1, 2])
def test_parameters_frozen_after_the_wrap(when):
    def freeze(step, net):
        net.heads['loss_box'].requires_grad_(step < when)

    results = launch.run(2, train_and_freeze, when)
    expected, _ = toy.replay(Setup(), [[HEALTHY] * 2] * 4, before_step=freeze)
    assert_close(results[1].weights, expected)
