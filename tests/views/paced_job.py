"""A loop that trains until it is told otherwise, by files in its folder."""

import sys
import time
from pathlib import Path

import torch.distributed as dist

from tests.support import launch, loop, toy


def evaluate():
    while Path('evaluate').exists():
        sum(range(10**5))


def main(late_by):
    launch.join_from_launcher()
    job, stop = loop.ToyJob(toy.Setup()), [False]
    job.net.register_forward_pre_hook(lambda *_: time.sleep(0.05))
    while not stop[0]:
        time.sleep(late_by * dist.get_rank())
        job.step(1, toy.BACKGROUND if job.guard.steps == dist.get_rank() == 1 else toy.HEALTHY)
        if dist.get_rank() == 0:
            evaluate()
        stop = [Path('stop').exists()]
        dist.broadcast_object_list(stop, 0)
    job.finish()


if __name__ == '__main__':
    main(float(sys.argv[-1]))
