"""What the checks for silent mistakes, and keeping a batch for a replay, add to a healthy step.

That is far below the noise of a ratio between two jobs, so their CPU time is summed within one.
"""

import functools
import inspect
import time

import torch
from torch import nn
from torch.utils import data

from mmddp_guard import Guard
from mmddp_guard.checkpoint.capture import Capturer
from mmddp_guard.checks.averaging import AveragingCheck
from mmddp_guard.checks.sampling import SamplingCheck
from mmddp_guard.checks.settings import SettingsCheck
from mmddp_guard.step.batches import BatchTracker, LoaderTracker
from tests.support import launch, loop

WARM_UP, STEPS, BATCH = 5, 40, 4
PARTS = {
    BatchTracker: ['find'],
    Capturer: ['on_forward', 'after_update', 'end_step'],
    LoaderTracker: ['_epoch_of', '_read'],
    SamplingCheck: ['on_forward', 'end_step'],
    SettingsCheck: ['digest'],
    AveragingCheck: ['on_forward', 'before_update', 'after_update'],
}


def _timed(method, spent):
    @functools.wraps(method)
    def call(*args, **kwargs):
        started = time.thread_time()
        try:
            result = method(*args, **kwargs)
            return list(result) if inspect.isgenerator(result) else result
        finally:
            spent.append(time.thread_time() - started)

    return call


def _seconds_a_step():
    """Those parts', and the training thread's in all."""
    spent = []
    for kind, names in PARTS.items():
        for name in names:
            setattr(kind, name, _timed(getattr(kind, name), spent))
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(25)]
    model = loop.wrap(nn.Sequential(*sum(blocks, ())), bucket_cap_mb=25)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    image = torch.randn(32, 56, 56)
    images = [(image + at / 100, f'{at}.jpg') for at in range(2 * BATCH * (WARM_UP + STEPS))]
    loader = data.DataLoader(images, BATCH, sampler=data.DistributedSampler(images))
    guard = Guard(model, optimizer, 'out')
    for step, (x, _) in enumerate(loader):
        if step == WARM_UP:
            spent.clear()
            started = time.thread_time()
        with guard.step():
            guard.parse_losses({'loss': model(x.to(launch.device())).square()})[0].backward()
            optimizer.step()
            optimizer.zero_grad()
    whole = time.thread_time() - started
    guard.close()
    return sum(spent) / STEPS, whole / STEPS


if __name__ == '__main__':
    for rank, (part, whole) in enumerate(launch.run(2, _seconds_a_step)):
        print(
            f'rank {rank}: {1e6 * part:.0f} us of {1e3 * whole:.0f} ms a step, {part / whole:.2%}'
        )
