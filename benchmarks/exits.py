"""How often a finished job aborts as Python shuts down, with and without the guard.

Run it on the software GPU, as ``nox -s cuda -- benchmarks.exits [RUNS]``.
"""

import collections
import subprocess
import sys
import tempfile

import torch

from mmddp_guard import Guard
from tests.support import launch, stack


def train(variant):
    """Run as a rank. Like many scripts, it neither closes the guard nor destroys the group."""
    torch.distributed.init_process_group('nccl')
    torch.cuda.set_device(torch.distributed.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = Guard(model, optimizer, 'out') if variant == 'guard' else None
    for _ in range(4):
        loss = model(torch.ones(2, 8, device='cuda')).mean()
        (guard.parse_losses({'loss': loss})[0] if guard else loss).backward()
        optimizer.step()


def run(variant):
    """Return the last line of a rank that has failed, or 'ended well'."""
    variables = dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(launch.free_port()), WORLD_SIZE='2')
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [sys.executable, '-m', 'benchmarks.exits', variant],
                cwd=folder,
                env=stack.environment(RANK=str(rank), **variables),
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(2)
        ]
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    failed = [text for rank, text in zip(ranks, errors) if rank.returncode]
    return failed[0].strip().rpartition('\n')[2][:120] if failed else 'ended well'


if __name__ == '__main__':
    argument = sys.argv[1] if sys.argv[1:] else '48'
    if argument.isdigit():
        variants = ['stock', 'guard'] * int(argument)
        counts = collections.Counter((variant, run(variant)) for variant in variants)
        for (variant, outcome), count in sorted(counts.items()):
            print(f'{variant}: {count} of {argument} {outcome}')
    else:
        train(argument)
