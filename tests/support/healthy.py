"""Jobs that look odd and are correct. Each runs inside a rank, and must never be stopped."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

from tests.support import clock, launch, loop, toy
from tests.support.faults import reduce_mean
from tests.support.toy import HEALTHY, Setup

STEPS = 4
LONG = clock.STALL_SECONDS + 1


def ones(*shape):
    return torch.ones(shape, device=launch.device())


def compute():
    deadline = time.monotonic() + LONG
    while time.monotonic() < deadline:
        pass


def write_slowly():
    with open('checkpoint', 'wb', buffering=0) as file:
        for _ in range(5 * LONG):
            file.write(b'weights')
            time.sleep(0.2)


def compute_in_a_child():
    pid = os.fork()
    if not pid:
        compute()
        os._exit(0)
    os.waitpid(pid, 0)


def alone(work, barrier=True):
    def between(step, rank, groups):
        if step == 1:
            if rank == 0:
                with clock.quick_meanwhile():
                    work()
            if barrier:
                dist.barrier()

    return {'between': between}


def resume(step, rank, groups):
    if step == 0 and rank == 1:
        with clock.quick_meanwhile():
            compute()


def from_other_lines(step, rank, groups):
    if rank == 0:
        dist.broadcast(ones(2, 2), 0)
    else:
        dist.broadcast(ones(4), 0)
    for level in range(3):
        if (rank + level + step) % 2:  # noqa: SIM108, as the two lines are the point
            total = reduce_mean(ones(1) * level)
        else:
            total = reduce_mean(ones())
    assert total > 0


def taking_turns(step, rank, groups):
    for source in range(dist.get_world_size()):
        if rank == source:
            mine = dist.broadcast(ones(4) * rank, source)
        else:
            theirs = dist.broadcast(ones(4), source)
    assert mine is theirs is None


def with_a_caught_exit(step, rank, groups):
    """As argparse does with a bad value."""
    with contextlib.suppress(SystemExit):
        try:
            int('x' * (rank == 1) or 1)
        except ValueError:
            sys.exit(2)


def in_subgroups(step, rank, groups):
    for members, group in groups.items():
        for _ in range(len(members) + members[0] if rank in members else 0):
            dist.all_reduce(ones(1 + members[0]), group=group)


def asynchronously(step, rank, groups):
    """One rank launches and then sends; the other receives and only then launches."""
    if rank == 1:
        dist.recv(ones(3), 0)
    work = dist.all_reduce(ones(2), async_op=True)
    if rank == 0:
        dist.send(ones(3), 1)
    work.wait()


def with_messages(step, rank, groups):
    size = dist.get_world_size()
    works = [dist.isend(ones(rank + 1), (rank + 1) % size)]
    works.append(dist.irecv(ones((rank - 1) % size + 1), (rank - 1) % size))
    for work in works:
        work.wait()
    if rank == 0:
        for _ in range(size - 1):
            dist.recv(ones(1), tag=5)
    else:
        dist.send(ones(1), 0, tag=5)


def with_a_batch_of_messages(step, rank, groups):
    size = dist.get_world_size()
    send = dist.P2POp(dist.isend, ones(2), (rank + 1) % size)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, ones(2), (rank - 1) % size)]):
        work.wait()


def along_a_pipeline(step, rank, groups):
    if rank:
        dist.recv(ones(rank), rank - 1)
    if rank + 1 < dist.get_world_size():
        dist.send(ones(rank + 1), rank + 1)


def with_objects(step, rank, groups):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, 'x' * 100 * rank)
    dist.broadcast_object_list([list(range(step))] if rank == 1 else [None], 1)
    dist.gather(ones(2), [ones(2) for _ in everyones] if rank == 2 else None, 2)
    dist.scatter(ones(2), [ones(2) for _ in everyones] if rank == 1 else None, 1)
    dist.reduce(ones(3), 1, dist.ReduceOp.MAX)
    assert everyones[2] == 'x' * 200


def refused(step, rank, groups):
    if rank == 1:
        with contextlib.suppress(RuntimeError, ValueError):
            dist.broadcast(ones(1), 99)


def while_handling_an_error(step, rank, groups):
    try:
        raise KeyError('handled')
    except KeyError:
        dist.barrier()


def from_a_thread(step, rank, groups):
    group = groups[0, 1, 2]
    thread = threading.Thread(target=lambda: time.sleep(0.3 * rank) or dist.barrier(group))
    thread.start()
    dist.barrier()
    thread.join()


def with_a_pool(step, rank, groups):
    """Its workers inherit our signal handlers, and are ended by SIGTERM."""
    multiprocessing.current_process()._config['daemon'] = False
    with multiprocessing.get_context('fork').Pool(1) as pool:
        assert pool.apply(abs, [-1]) == 1


def raise_everywhere(step, rank, groups):
    if step == 2:
        raise ZeroDivisionError


SLOW = {
    'rank 0 evaluates alone': alone(compute),
    'rank 0 evaluates while the others start the next step': alone(compute, barrier=False),
    'rank 0 saves slowly': alone(write_slowly),
    "rank 0's child compiles": alone(compute_in_a_child),
    'resuming skips batches': {'between': resume},
}
ODD = {
    'the same collective from other lines': {'inside': from_other_lines},
    'each rank broadcasts in turn': {'inside': taking_turns},
    'an exit that is caught': {'between': with_a_caught_exit},
    'sub-groups': {'inside': in_subgroups, 'between': in_subgroups},
    'asynchronous calls': {'inside': asynchronously},
    'send and receive': {'inside': with_messages},
    'a pipeline': {'inside': along_a_pipeline},
    'objects and roots': {'between': with_objects},
    'a call that torch refuses': {'inside': refused},
    'a handled error': {'inside': while_handling_an_error},
    'a second thread': {'between': from_a_thread},
    'a pool of workers': {'between': with_a_pool},
    'all ranks skip a batch': {'inside': raise_everywhere},
    'SyncBN and accumulation': {'setup': Setup('torch', accumulate=2, no_sync=True)},
}
if toy.TORCH >= (1, 9):
    ODD["a user's comm hook"] = {'setup': Setup(comm_hook=True)}
    ODD['a batch of sends and receives'] = {'inside': with_a_batch_of_messages}
if loop.HAS_CPU_SCALER:
    ODD['AMP overflow'] = {'setup': Setup(scaler=True, dtype=torch.float32), 'overflow': True}
# Lockstep compares a call before torch has had the chance to refuse it.
IN_LOCKSTEP = [name for name in ODD if name != 'a call that torch refuses']
ODD_JOBS = [*((name, False) for name in ODD), *((name, True) for name in IN_LOCKSTEP)]
NOT_ON_NCCL = {
    'asynchronous calls': 'on NCCL, two ranks that launch in different orders deadlock',
    'send and receive': 'NCCL has no tags, and no receive from any source',
    'a second thread': 'on NCCL, two threads that launch at once can deadlock',
}


def train(name, folder, **options):
    odd, rank = {**SLOW, **ODD}.get(name, {}), dist.get_rank()
    groups = {members: dist.new_group(members) for members in [(0, 1), (1, 2), (0, 1, 2)]}
    job = loop.ToyJob(odd.get('setup', Setup()), work_dir=folder, **options)
    forward = job.forward
    job.forward = lambda step, batch: (
        odd.get('inside', lambda *_: None)(step, rank, groups) or forward(step, batch)
    )
    for step in range(STEPS):
        odd.get('between', lambda *_: None)(step, rank, groups)
        overflows = odd.get('overflow') and (step, rank) == (1, 1)
        with contextlib.suppress(ZeroDivisionError):
            job.step(step, HEALTHY, factor=1e38 if overflows else 1.0)
    if odd.get('overflow'):
        assert job.scaler.get_scale() < 1024
    job.finish()
    dist.barrier()
