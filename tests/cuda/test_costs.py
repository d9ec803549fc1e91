"""The kernels and the GPU memory that the guard adds, which are counts and not times."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard.backend import tensors
from tests.scripts.loops import unedited
from tests.support import gpu, launch, toy
from tests.support.job import Job, sgd
from tests.support.marks import slow

MOST_KERNELS, MOST_MEMORY = 20, 1.02


def await_the_watchdog():
    """NCCL's watchdog keeps a finished collective's tensors until its next look, in stock too."""
    torch.cuda.synchronize()
    if toy.TORCH >= (2, 7):
        dist.distributed_c10d._get_default_group()._wait_for_pending_works()
    else:
        time.sleep(0.2)


def train(net, rows, marked, options, steps=4, amp=False, after_step=lambda: None):
    def loss(model, step):
        x = torch.full((rows, width), 0.1 * step + dist.get_rank(), device='cuda')
        return model(x).square().mean()

    width = next(net.parameters()).size(1)
    job = Job(marked, net, dict(broadcast_buffers=False, bucket_cap_mb=25), sgd(lr=0.01), **options)
    job.scaler = gpu.scaler(enabled=amp)
    for step in range(steps):
        await_the_watchdog()
        with job.in_step():
            job.optimizer.zero_grad()
            job.scaled(job.parse(loss(job.model, step))).backward()
            job.update()
        after_step()
    job.close()
    await_the_watchdog()


def measure(job, front_end, **options):
    """Return the larger of two ranks' results. ``front_end`` is 'stock', 'Guard' or 'run'."""
    under_run = dict(guarded=front_end == 'run', options=options)
    return max(launch.run(2, unedited, job, front_end == 'Guard', options, **under_run))


def count_kernels(marked, options, amp=False):
    import softgpu

    counts, net = [], nn.Sequential(*(nn.Linear(4, 4) for _ in range(150)), nn.BatchNorm1d(4))
    train(net, 2, marked, options, 11, amp, lambda: counts.append(softgpu.kernels()))
    return counts[-1] - counts[-2]


def count_kernels_with_amp(marked, options):
    return count_kernels(marked, options, amp=True)


@pytest.mark.softgpu_only
@pytest.mark.parametrize('job', [count_kernels, count_kernels_with_amp])
def test_kernels_added_to_a_step_of_300_tensors(job):
    stock = measure(job, 'stock')
    added = {front_end: measure(job, front_end) - stock for front_end in ('Guard', 'run')}
    print(f'stock launches {stock}, and the guard adds {added}')
    assert 0 < min(added.values()) <= max(added.values()) <= MOST_KERNELS


def large_weights(marked, options):
    train(nn.Linear(1024, 1280, bias=False), 1, marked, options)
    return torch.cuda.max_memory_allocated()


def large_batch(marked, options):
    train(nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), 2**16, marked, options)
    return torch.cuda.max_memory_allocated()


def constant_buffer(marked, options):
    net = nn.Linear(64, 64)
    net.register_buffer('packed', torch.zeros(2**22, dtype=torch.int32))
    # DDP's broadcast at the wrap has a peak of its own.
    train(net, 1, marked, options, after_step=reset_peak_once())
    return torch.cuda.max_memory_allocated()


def reset_peak_once():
    calls = iter([torch.cuda.reset_peak_memory_stats])
    return lambda: next(calls, bool)()


def three_folds(marked, options):
    for _ in range(3):
        large_weights(marked, options)
        gc.collect()
    return torch.cuda.max_memory_allocated()


def after_deleting_the_model(marked, options):
    kept = torch.empty(2**24, device='cuda')  # so that the allocator's rounding, 1 MiB, is no 2%
    large_weights(marked, options)
    gc.collect()
    assert kept.numel()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize(
    'job',
    [
        large_weights,
        large_batch,
        slow(constant_buffer),
        slow(three_folds),
        after_deleting_the_model,
    ],
)
def test_memory(job):
    stock = measure(job, 'stock')
    cases = [('Guard', 'stop'), ('Guard', 'skip'), ('run', 'stop'), ('run', 'skip')]
    ratios = {case: measure(job, case[0], on_bad_step=case[1]) / stock for case in cases}
    print(f'stock takes {stock / 2**20:.0f} MiB, and the guard {ratios} times that')
    assert max(ratios.values()) <= MOST_MEMORY


def check_gradients():
    """Return whether each list counts as finite. The check must leave the values as they are."""
    results = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        largest = torch.finfo(dtype).max
        for value in (largest, -largest, float('inf'), float('-inf'), float('nan')):
            given = [torch.full((size,), value, dtype=dtype) for size in (3, 0)]
            on_gpu = [torch.ones(2, dtype=dtype).cuda(), *(tensor.cuda() for tensor in given)]
            witnesses = tensors.finite_witnesses(on_gpu, may_rewrite=True)
            results.append(all(bool(witness.isfinite()) for witness in witnesses))
            torch.testing.assert_close(on_gpu[1].cpu(), given[0], rtol=0, atol=0, equal_nan=True)
    return results


def test_the_check_in_few_kernels_is_exact_also_before_an_empty_tensor():
    assert launch.run(0, check_gradients) == [[True, True, False, False, False] * 3]
