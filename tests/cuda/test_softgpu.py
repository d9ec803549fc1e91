"""The software GPU itself, on stock torch. Nothing here uses the guard."""

import copy
import os
import pickle
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.cuda.job import in_a_new_group
from tests.support import gpu, launch, processes

pytestmark = pytest.mark.softgpu_only


def train_beside_one_process():
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)]
    single = nn.Sequential(*layers).double()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(single)).cuda()
    ddp = nn.parallel.DistributedDataParallel(synced, [rank])
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in (single, ddp)]
    for _ in range(4):
        batch = torch.randn(size, 2, 3, 8, 8, dtype=torch.double)
        gpu.occupy(0.02 * rank)
        single(batch.flatten(0, 1)).pow(2).mean().backward()
        ddp(batch[rank].cuda(non_blocking=True)).pow(2).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return synced.cpu().state_dict(), single.state_dict()


def test_ddp_with_sync_batch_norm_equals_one_cpu_process():
    for ours, expected in launch.run(2, train_beside_one_process):
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-10)


def launch_before_the_peer():
    dist.barrier()
    value = torch.ones(1, device='cuda') * 1  # a kernel's first launch would wait for the peer
    if dist.get_rank():
        processes.wait_until(Path('returned').exists, "the peer's call had returned")
    dist.all_reduce(value)
    doubled, is_pending = value * 2, not torch.cuda.current_stream().query()
    Path('returned').touch()
    return is_pending, doubled.item()


def test_collective_returns_before_it_has_finished():
    first, second = launch.run(2, launch_before_the_peer)
    assert (first, second[1]) == ((True, 4), 4)


def exchange():
    import softgpu

    rank, gathered = dist.get_rank(), [None] * 3
    dist.all_gather_object(gathered, {'rank': rank})
    sent, received = torch.full((1,), rank, device='cuda'), torch.full((1,), -1, device='cuda')
    ring = [
        dist.P2POp(dist.isend, sent, (rank + 1) % 3),
        dist.P2POp(dist.irecv, received, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return gathered, received.item(), softgpu.contexts()


def test_objects_sends_and_contexts():
    everyones = [{'rank': rank} for rank in range(3)]
    assert launch.run(3, exchange) == [(everyones, (rank - 1) % 3, [rank]) for rank in range(3)]


def test_context_on_another_device_aborts():
    outcomes = launch.attempt(1, torch.ones, 1, device='cuda:1')
    assert outcomes[0].status == -signal.SIGABRT
    assert 'opened a context on device 1' in outcomes[0].output


def reduce_on_a_cut_link(noticed):
    dist.barrier()
    gpu.cut_link(noticed)
    value = torch.ones(1, device='cuda')
    dist.all_reduce(value)
    print(f'the GPU went on with {value.item()}', flush=True)  # one write, amid torch's log
    os._exit(0)


@pytest.mark.parametrize(
    ('noticed', 'timeout', 'words'),
    [(False, 2, 'collective operation timeout'), (True, None, 'ncclRemoteError')],
)
def test_watchdog_aborts_a_rank_on_a_cut_link(noticed, timeout, words):
    variables = {'TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC': '1'}
    arguments = dict(variables=variables, timeout=timeout)
    for outcome in launch.attempt(2, in_a_new_group, reduce_on_a_cut_link, noticed, **arguments):
        assert outcome.status == -signal.SIGABRT
        assert words in outcome.output


def test_abort_lets_the_gpu_go_on_with_wrong_data():
    variables = {'TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC': '1', 'TORCH_NCCL_ASYNC_ERROR_HANDLING': '2'}
    outcomes = launch.attempt(2, in_a_new_group, reduce_on_a_cut_link, True, variables=variables)
    assert 'the GPU went on with 1.0' in outcomes[0].output


def fail_in_a_kernel():
    gpu.device_assert()
    for call in (torch.cuda.synchronize, lambda: torch.ones(1, device='cuda')):
        with pytest.raises(RuntimeError, match='device-side assert'):
            call()
    return 'both raised'


def test_failed_kernel_breaks_the_context():
    assert launch.run(0, fail_in_a_kernel) == ['both raised']


def run_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, device='cuda')
    return torch.ones(1, device='cuda').item()


def test_failed_allocation_leaves_the_context_intact():
    assert launch.run(0, run_out_of_memory) == [1]


def destroy_at_different_times():
    dist.barrier()
    if dist.get_rank():
        time.sleep(1)
        Path('came').touch()
    dist.destroy_process_group()
    os._exit(int(not Path('came').exists()))


def test_destroying_a_group_waits_for_the_peers():
    assert [outcome.status for outcome in launch.attempt(2, destroy_at_different_times)] == [0, 0]


def account_for_a_stream():
    import softgpu

    ones = torch.ones(2, device='cuda')
    torch.cuda.synchronize()
    before = softgpu.stream_seconds()
    gpu.occupy(0.1)
    ones.neg_()
    torch.cuda.synchronize()
    return [now - then for now, then in zip(softgpu.stream_seconds(), before)]


def test_a_streams_time_is_accounted_for():
    ((computing, occupied, waiting),) = launch.run(1, account_for_a_stream)
    assert occupied >= 0.1
    assert min(computing, waiting) >= 0


def pickle_behind_a_queued(kernel):
    ones = torch.ones(2, device='cuda')
    factor, pinned = torch.tensor(2.0), torch.zeros(2).pin_memory()
    pinned.untyped_storage()  # gives the storage a Python object
    gpu.occupy(0.1)
    ones.mul_(torch.tensor(1.0))  # the first queued kernel takes long to launch
    gpu.occupy(0.5)
    if kernel == 'product':
        ones.mul_(factor)
    else:
        pinned.copy_(ones.mul_(2), non_blocking=True)
    del factor, pinned
    return pickle.loads(pickle.dumps(ones)).tolist()  # waits for the stream with the GIL held


@pytest.mark.parametrize('kernel', ['product', 'copy'])
def test_queued_kernels_do_not_need_the_gil(kernel):
    assert launch.run(1, pickle_behind_a_queued, kernel) == [[2, 2]]
