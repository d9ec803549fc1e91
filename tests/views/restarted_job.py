"""A loop of 24 steps that drops step 4, and whose first start is killed in step 9."""

import os
import signal
import time

import torch.distributed as dist

from tests.support import launch, loop, toy


def main():
    launch.join_from_launcher()
    job = loop.ToyJob(toy.Setup(), on_bad_step='skip')
    is_restart = os.environ['TORCHELASTIC_RESTART_COUNT'] != '0'
    job.guard.steps = 8 if is_restart else 0
    for step in range(job.guard.steps + 1, 25):
        time.sleep(0.02)
        if (step, dist.get_rank(), is_restart) == (9, 1, False):
            os.kill(os.getpid(), signal.SIGKILL)
        job.step(step, toy.HEALTHY, float('nan') if (step, dist.get_rank()) == (4, 1) else 1.0)
    job.finish()


if __name__ == '__main__':
    main()
