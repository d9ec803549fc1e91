"""On the PYTHONPATH, this breaks a process's all-reduce as bad hardware would.

BROKEN is "HOW CURE RANK": hang, crash or lie, until the variable CURE is 1, on that rank.
"""

import os
import signal
import time
from pathlib import Path

how, cure, culprit = os.environ['BROKEN'].split()


def broken(tensor, *args, **kwargs):
    is_hit = os.environ.get(cure) != '1' and dist.get_rank() == int(culprit)
    if is_hit and how == 'hang':
        time.sleep(10**6)
    if is_hit and how == 'crash':
        os.kill(os.getpid(), signal.SIGSEGV)
    all_reduce(tensor, *args, **kwargs)
    if is_hit and tensor.numel() > 1000:
        tensor[-1] += 1


words = Path('/proc/self/cmdline').read_bytes().split(b'\0')
if {b'doctor.probe', b'tests.doctor.job'}.intersection(words):
    import torch.distributed as dist

    all_reduce, dist.all_reduce = dist.all_reduce, broken
