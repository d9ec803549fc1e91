"""What the guard must not do to a healthy job on GPUs, and how it measures waits there."""

import gc
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard, reduce_dict
from tests.cuda import job
from tests.support import gpu, launch, loop, toy, verdicts


@pytest.mark.parametrize(
    'setup',
    [{}, dict(amp=True, norm=True), dict(optimizer='fused AdamW', amp=True, side_stream=True)],
    ids=str,
)
def test_state_is_bit_identical(setup):
    stock, guarded = (launch.run(3, job.train, guarded=on, **setup) for on in (False, True))
    torch.testing.assert_close(guarded, stock, rtol=0, atol=0)


def garbage_after_close():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    pause = {'before': lambda: time.sleep(2)}  # so that the monitor asks about the GPU
    job.train([0], steps=job.FAULT_STEP, planted=pause, warn_after=0.5)
    gc.collect()
    held = gc.get_referents(*gc.garbage) + gc.garbage
    pinned = [it for it in held if type(it) is torch.Tensor and it.is_pinned()]
    return len(pinned), sum(type(it) is torch.cuda.Event for it in held)


def test_no_event_is_left_for_a_forked_worker_to_free():
    assert launch.run(2, garbage_after_close) == [(0, 0)] * 2


def train_without_a_current_device():
    """The script names its device everywhere, and never calls ``set_device``."""
    import softgpu

    rank = dist.get_rank()
    device, contexts = torch.device('cuda', rank), []

    def train():
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(device), [rank])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        guard = Guard(model, optimizer, '.', warn_after=0.5)
        for step in range(3):
            time.sleep(2 * (rank == 0 and step == 2))
            with guard.step():
                losses = {'loss': model(torch.ones(2, device=device)).sum()}
                guard.parse_losses(losses)[0].backward()
                optimizer.step()
        reduce_dict(losses)
        guard.close()
        contexts.extend(softgpu.contexts())

    thread = threading.Thread(target=train)  # a new thread's device is 0
    thread.start()
    thread.join()
    return contexts


@pytest.mark.softgpu_only
def test_no_context_on_a_device_that_the_rank_does_not_use():
    """Every other test checks this too, for a script that sets its device."""
    assert launch.run(2, train_without_a_current_device) == [[0], [1]]


def wait_in_a_barrier():
    guard = loop.ToyJob(toy.Setup()).guard
    dist.barrier()
    guard.scalars()
    time.sleep(1.5 * dist.get_rank())
    dist.barrier()
    waited = guard.scalars()['guard/wait_time']
    guard.close()
    return waited


def test_wait_in_a_barrier_is_no_work():
    early, late = launch.run(2, wait_in_a_barrier)
    assert early > late + 0.5


def straggle(how):
    training = loop.ToyJob(toy.Setup())
    forward, is_slow = training.forward, dist.get_rank() == 1

    def slow_forward(step, batch):
        if is_slow and how == 'compute':
            gpu.occupy(0.15)
        return forward(step, batch)

    training.forward = slow_forward
    for step in range(60):
        time.sleep(0.15 * (is_slow and how == 'data loading'))
        training.step(step, toy.HEALTHY)
    training.finish()


@pytest.mark.parametrize('how', ['compute', 'data loading'])
def test_straggler_is_named(how, tmp_path):
    output = verdicts.finish(tmp_path, 3, straggle, how)
    assert 'rank 1 keeps the others waiting' in output
    assert f' in {how}.' in output
