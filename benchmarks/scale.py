"""How the guard's cost grows with steps, keys and parameters; its memory and start-up."""

import functools
import logging
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.cost import teams, workloads
from mmddp_guard import Guard
from mmddp_guard.comm.link import Link
from mmddp_guard.diagnosis import verdict
from mmddp_guard.diagnosis.judge import judge
from tests.support import crowds
from tests.support.processes import own_monitors

USUAL = dict(layers=15, keys=12)


def _mebibytes(pid):
    return int(Path(f'/proc/{pid}/statm').read_text().split()[1]) * resource.getpagesize() / 2**20


def _sample(step, count):
    """A rank's bytes sent and CPU seconds a step, and then its memory and its monitor's."""
    sent, flush = [0], Link.flush

    def counted(link):
        sent[0] += link.backlog
        flush(link)

    Link.flush, started = counted, time.thread_time()
    for _ in range(count):
        step()
    seconds, Link.flush = time.thread_time() - started, flush
    monitors = sum(map(_mebibytes, own_monitors()))
    return sent[0] / count, seconds / count, _mebibytes(os.getpid()), monitors


def samples(variant, counts, **shape):
    team = teams.Team(functools.partial(workloads.chain, **{**USUAL, **shape}), variant)
    team.ask('time', 3)
    found = [team.ask(_sample, count)[0] for count in counts]
    team.close()
    return found


def growth():
    print('A rank, in a step: bytes that the guard sends, and CPU time against stock')
    for name, shape in [
        ('12 keys, 30 parameters', {}),
        ('120 keys', dict(keys=120)),
        ('300 parameters', dict(layers=150)),
    ]:
        (ours,), (stock,) = (samples(own, [60], **shape) for own in ('guard', 'stock'))
        print(
            f'  {name:32} {ours[0]:6.0f} B  {ours[1] / stock[1]:.2f}x of {1000 * stock[1]:.1f} ms'
        )


def over_time():
    """An old job against a young one, in turns. After 800 steps the journal's ring is full."""
    workload = functools.partial(workloads.chain, layers=2)
    old, young, stock = (teams.Team(workload, own) for own in ('guard', 'guard', 'stock'))
    *_, base, _ = stock.ask(_sample, 1000)[0]
    young.ask('time', 1000)
    for steps, more in ((1000, 1000), (10000, 9000), (20000, 10000)):
        sent, _, rank, monitor = old.ask(_sample, more)[0]
        print(
            f'After {steps} steps: {sent:.0f} B a step, {rank - base:.1f} MiB more than stock '
            f'(target 32), monitor {monitor:.1f} MiB (64)'
        )
    times = [[team.ask('time', 20)[0][1] for team in (old, young)] for _ in range(50)]
    print('Its CPU time against a young job: {} ({} to {})'.format(*teams.spread(*zip(*times))))
    for team in (old, young, stock):
        team.close()


def _start_up(step, _):
    model = torch.nn.parallel.DistributedDataParallel(workloads.Chain().to(workloads.device()))
    logging.disable(logging.WARNING)
    torch.distributed.barrier()
    started = time.perf_counter()
    guard = Guard(model, None, 'out')
    seconds = time.perf_counter() - started
    guard.close()
    return seconds


def start_up():
    team = teams.Team(workloads.chain, 'stock')
    seconds = statistics.median(max(team.ask(_start_up, 1)) for _ in range(3))
    team.close()
    command = 'import time, torch; t = time.time(); from mmddp_guard import Guard; '
    command += 'print(time.time() - t)'
    seconds += float(subprocess.check_output([sys.executable, '-c', command]))
    print(f'Import and Guard(): {seconds:.2f} of the target of 1 s')


def diagnosis():
    for fault in crowds.FAULTS:
        records = crowds.records_of(1024, fault, 777)
        started = time.perf_counter()
        text = verdict.render(judge(records, {}, crowds.job_of(1024)).verdict)
        seconds, lines = time.perf_counter() - started, len(text.splitlines())
        print(f'1,024 ranks, {fault}: {seconds:.2f} of the target of 1 s, {lines} lines')


if __name__ == '__main__':
    parts = (start_up, growth, over_time, diagnosis)
    for part in parts:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
            sys.stdout.flush()
