"""Keeps one job alive for each variant, and lets them take turns. They use GPUs if they can."""

import contextlib
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings

import numpy
import torch
import torch.distributed as dist

from tests.support import launch


def _prepare(variant, rank, size, port):
    os.environ['TEST_BACKEND'] = 'nccl' if torch.cuda.is_available() else 'gloo'
    entries = '2000' if variant == 'Flight Recorder' else '0'
    os.environ['TORCH_FR_BUFFER_SIZE'] = entries
    if variant == 'DETAIL':
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        if not launch.on_gpu():  # with gloo, recent torch crashes in there
            dist.Logger.set_construction_data_and_log = lambda *_: None
            dist.Logger.set_runtime_stats_and_log = lambda *_: None
    if not launch.on_gpu():  # else a collective's time depends on where its threads happen to land
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
    warnings.simplefilter('ignore')
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    launch.choose_device(rank, size)
    launch.join(rank, size, port, 600)
    torch.manual_seed(0)


def _timed(step, count):
    """Seconds a step: on the clock, and of the training thread's CPU."""
    dist.barrier()
    started, used = time.perf_counter(), time.thread_time()
    for _ in range(count):
        step()
    if launch.on_gpu():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count, (time.thread_time() - used) / count


def _rank(pipe, workload, variant, *place):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chdir(folder)
        _prepare(variant, *place)
        step = workload(variant, stack)
        for order, count in iter(pipe.recv, None):
            pipe.send((_timed if order == 'time' else order)(step, count))


class Team:
    def __init__(self, workload, variant, size=2):
        torch.optim.SGD([torch.zeros(1)], lr=1)  # imports the compiler, once for all forks
        context, port = multiprocessing.get_context('fork'), launch.free_port()
        self._pipes, self.ranks = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, workload, variant, rank, size, port
            self.ranks.append(context.Process(target=_rank, args=arguments, daemon=True))
            self.ranks[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def ask(self, order, count):
        for pipe in self._pipes:
            pipe.send((order, count))
        return [pipe.recv() for pipe in self._pipes]

    def close(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for rank in self.ranks:
            rank.join(30)
            rank.kill()


def race(workload, variants, steps, rounds, launches, size=2, warm_up=2):
    """Seconds per step, by variant and round: on the clock, and of the training threads' CPU.

    Each launch starts new processes, since two alike can differ by a few percent for good.
    """
    times, work = ({variant: [] for variant in variants} for _ in range(2))
    shuffler = random.Random(0)
    for _ in range(launches):
        with contextlib.ExitStack() as stack:
            teams = {}
            for variant in variants:
                team = stack.enter_context(contextlib.closing(Team(workload, variant, size)))
                teams[variant] = team
                team.ask('time', max(steps, warm_up))
            for _ in range(rounds):
                for variant in shuffler.sample(variants, len(variants)):
                    clock, used = zip(*teams[variant].ask('time', steps))
                    times[variant].append(max(clock))
                    work[variant].append(statistics.mean(used))
    return times, work


def spread(ours, theirs):
    """The median and the quartiles of the rounds' ratios."""
    return numpy.quantile(numpy.divide(ours, theirs), [0.5, 0.25, 0.75]).round(3).tolist()
