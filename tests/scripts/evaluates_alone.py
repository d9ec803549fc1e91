"""Shaped like YOLOX's trainer: it starts its own ranks, and rank 0 finishes each evaluation alone.

python -m tests.scripts.evaluates_alone CASE START_METHOD
"""

import os
import socket
import sys
import time
import traceback

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.file_baton import FileBaton

ON_GPU = os.environ.get('TEST_BACKEND') == 'nccl'


def evaluate(model, case):
    if case == 'slow':
        until = time.monotonic() + 5
        while time.monotonic() < until:
            pass
    elif case == 'stale lock':
        baton = FileBaton('build/lock')
        if not baton.try_acquire():
            baton.wait()
    elif case == 'collective':
        dist.all_reduce(torch.ones(3))
    elif case == 'forward':
        with torch.no_grad():
            model(torch.ones(2, 4))


def train(rank, case):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    model = nn.parallel.DistributedDataParallel(net)
    for _ in range(2):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).square().mean().backward()
            optimizer.step()
        if rank == 0:
            evaluate(model.eval(), case)
            model.train()
        jammed.append(case == 'dead link')
        dist.barrier()
        case = ''
    print(f'rank {rank} has finished', flush=True)


def _barrier(group, *args, **kwargs):
    """A dead link. On gloo it is a real receive, for which nobody sends."""
    if any(jammed) and ON_GPU:
        sys.modules['softgpu'].cut_link()
    elif any(jammed):
        return _receive(group, [torch.ones(1)], 1 - dist.get_rank(), 99)
    return _real_barrier(group, *args, **kwargs)


jammed = []
_real_barrier, _receive = dist.ProcessGroup.barrier, dist.ProcessGroup.recv
dist.ProcessGroup.barrier = _barrier


def worker(rank, port, case):
    if ON_GPU:
        torch.cuda.set_device(rank)
        torch.set_default_device('cuda')
    backend = 'nccl' if ON_GPU else 'gloo'
    dist.init_process_group(backend, f'tcp://127.0.0.1:{port}', world_size=2, rank=rank)
    dist.new_group([0, 1])
    dist.barrier()
    try:
        train(rank, case)
    except Exception:  # as under loguru's @logger.catch
        traceback.print_exc()


if __name__ == '__main__':
    holder = socket.socket()  # stays open, so that no other job is given the port
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(('127.0.0.1', 0))
    free_port = holder.getsockname()[1]
    os.makedirs('build', exist_ok=True)
    with open('build/lock', 'w'):
        pass
    mp.start_processes(worker, (free_port, sys.argv[1]), nprocs=2, start_method=sys.argv[2])
