"""Where a GPU-bound step's time goes on the software GPU's compute stream.

``nox -s cuda -- benchmarks.cost.stream`` runs it.
"""

import contextlib
import os
import time
from unittest import mock

import numpy
import softgpu
import torch
import torch.distributed as dist

from benchmarks.cost import teams
from benchmarks.cost.__main__ import RACES, WARM_UP

COLUMNS = ['kernels', 'ms in them', 'in occupy', 'for NCCL', 'idle', 'in all']


def _profile(step, count):
    """Runs inside a rank."""

    def read():
        torch.cuda.synchronize()
        *parts, clock = (1000 * own for own in (*softgpu.stream_seconds(), time.perf_counter()))
        return numpy.array([softgpu.kernels(), *parts, clock - sum(parts), clock])

    dist.barrier()
    before = read()
    for _ in range(count):
        step()
    return (read() - before) / count


def show(name, race, rounds=3, steps=6):
    with mock.patch.dict(os.environ, race.variables), contextlib.ExitStack() as stack:
        jobs = [teams.Team(race.workload, variant) for variant in ('stock', 'guard')]
        for job in jobs:
            stack.callback(job.close)
            job.ask('time', WARM_UP)
        results = [[job.ask(_profile, steps) for job in jobs] for _ in range(rounds)]
    stock, guard = numpy.median(numpy.mean(results, axis=2), axis=0)
    print(f'{name:34}', *(f'{column:>10}' for column in COLUMNS))
    for title, row in (('stock', stock), ('the guard adds', guard - stock)):
        print(f'  {title:32}', *(f'{value:10.1f}' for value in row), flush=True)


if __name__ == '__main__':
    for name, race in RACES.items():
        if name.startswith('GPU-bound'):
            show(name, race)
