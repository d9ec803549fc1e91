"""Where a rank waits for no other, and where DDP's buckets wait for no backward."""

import contextlib
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import checks, launch, loop, toy, verdicts
from tests.support.job import Job, at, squares
from tests.support.processes import wait_until
from tests.support.toy import ROUGH, Setup


def accumulate(size, spoils=False):
    """Rank 1 begins the third window only when rank 0 has come to its last batch."""
    job, logs = Job(), []
    for step in range(1, 3 * size + 1):
        mark, is_last = Path('ahead'), step % size == 0
        if at(1, 2 * size + 1, step):
            wait_until(mark.exists, 'rank 0 had run ahead')
        elif at(0, 3 * size, step):
            mark.touch()
        with job.guard.step(), contextlib.nullcontext() if is_last else job.model.no_sync():
            job.guard.note_images([f'{step}.jpg'])
            loss = squares(job.model, step) * (
                float('nan') if spoils and at(1, 2 * size + 2, step) else 1
            )
            total, log_vars = job.guard.parse_losses({'loss': loss, 'step': step + dist.get_rank()})
            total.backward()
            if is_last:
                job.optimizer.step()
                job.optimizer.zero_grad()
        logs.append(log_vars)
    return job.finish(), [own['step'] for own in logs]


def test_no_rank_waits_under_no_sync():
    first, second = launch.run(2, accumulate, 4)
    assert first == second
    assert first[1] == [step + 0.5 for step in range(1, 13)]


def test_a_nan_early_in_a_window_keeps_its_step_and_its_batch(tmp_path):
    stop = verdicts.stop(tmp_path, 2, accumulate, 12, spoils=True)
    assert [stop.verdict[key] for key in ('kind', 'culprits', 'step')] == ['nonfinite', [1], 26]
    assert '26.jpg' in stop.text
    assert stop.verdict['checkpoint']['step'] == 24


def end_without_close():
    job = Job()
    with job.guard.step(), job.model.no_sync():
        total, log_vars = job.guard.parse_losses(
            {'loss': squares(job.model, 0), 'n': dist.get_rank()}
        )
        total.backward()
    if dist.get_rank() == 1:
        time.sleep(1)
        print(f'mean: {log_vars["n"]}', flush=True)


def test_the_last_logs_can_be_read_after_the_others_have_ended(tmp_path):
    assert 'mean: 1.0' in verdicts.finish(tmp_path, 3, end_without_close)


def train_with_sync_bn_in_the_head(guarded, in_trunk=None):
    """For each step, the buckets that had left when backward came to the first layer."""
    torch.manual_seed(0)
    trunk = [nn.Linear(8, 64), *(nn.Linear(64, 64) for _ in range(4))]
    job = Job(guarded, nn.Sequential(*trunk, nn.SyncBatchNorm(64), nn.Linear(64, 4)))
    left, counts = [], []

    def hook(state, bucket):
        left.append(bucket.index())
        return loop.averaging_hook(state, bucket)

    job.model.register_comm_hook(None, hook)
    trunk[0].bias.register_hook(lambda _: counts.append(len(left)))
    if in_trunk:
        trunk[1].weight.register_hook(lambda own: dist.all_reduce(own.new_ones(7)))
    job.train(after=lambda _: left.clear())
    return counts[-1], job.finish()


needs_hooks = pytest.mark.skipif(not toy.HAS_NON_REENTRANT, reason='needs comm hooks on gloo')


@needs_hooks
def test_buckets_overlap_with_what_follows_the_last_sync_bn():
    stock, guarded = (launch.run(3, train_with_sync_bn_in_the_head, on) for on in (False, True))
    assert guarded == stock
    assert stock[0][0] > 2


@needs_hooks
def test_buckets_stay_held_for_a_collective_that_follows_it():
    assert launch.run(2, train_with_sync_bn_in_the_head, True, in_trunk=True)[0][0] == 0


def relayed(function, *args, **kwargs):
    launch.relay_in_a_chain()
    return function(*args, **kwargs)


@pytest.mark.parametrize('setup', [Setup(), Setup('torch', norm_group=True, accumulate=2)], ids=str)
def test_repairs_are_exact_through_relays(setup):
    checks.assert_matches_replay(launch.run(3, relayed, loop.train, setup, ROUGH), setup, ROUGH)
