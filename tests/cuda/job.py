"""A plain loop on CUDA in which a test plants one fault. Runs inside a rank.

It never reads a value, so the host runs ahead of the GPU up to each update.
"""

import datetime
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard.backend import tensors
from tests.support import clock, gpu, launch
from tests.support.job import Job

STEPS, FAULT_STEP, FOREVER = 6, 4, 10**6


def line_of(tag, path):
    lines = Path(path).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f'  # <{tag}>')]
    return f'{Path(path).name}:{number} '


def nothing():
    pass


class Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_backward):
        ctx.in_backward = in_backward
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.in_backward()
        return gradient, None


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        self.norm = nn.SyncBatchNorm(8) if norm else nn.Identity()
        self.register_buffer('normaliser', torch.ones(()))

    def forward(self, x, in_forward, in_backward):
        features = Call.apply(self.norm(self.stem(x)), in_backward)
        in_forward()
        self.normaliser = 0.9 * self.normaliser + 0.2  # a new tensor, as in some detectors
        return {'loss': self.head(features).float().square().mean()}


class OutOfPlace(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]['params']:
            state = self.state[parameter]
            state['momentum'] = 0.9 * state.get('momentum', 0) + parameter.grad
            parameter -= 0.1 * state['momentum']


class Counting(torch.optim.AdamW):
    count = 0

    def step(self):
        self.count += 1
        super().step()


OPTIMIZERS = {
    'counting': lambda parameters: Counting(parameters, 0.1, fused=True),
    'SGD': lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    'AdamW': lambda parameters: torch.optim.AdamW(parameters, 0.1),
    'fused AdamW': lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
    'out of place': lambda parameters: OutOfPlace(parameters, 0.1),
}


def train(
    culprits=(1,),
    steps=STEPS,
    optimizer='AdamW',
    amp=False,
    norm=False,
    side_stream=False,
    guarded=True,
    parses=True,
    planted=(),
    **options,
):
    """``planted`` maps "before", "forward", "backward" or "after" to what the culprits do there."""
    rank, device = dist.get_rank(), launch.device()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        net = Net(norm)
        job = Job(guarded, net, dict(broadcast_buffers=False), OPTIMIZERS[optimizer], **options)
        model, optimizer = job.model, job.optimizer
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = gpu.scaler(init_scale=8.0, growth_interval=1, enabled=amp)
        batches = torch.randn(STEPS, 4, 8, generator=torch.Generator().manual_seed(rank)).to(device)
        for step in range(1, steps + 1):
            faults = dict(planted) if step == FAULT_STEP and rank in culprits else {}
            if faults:
                clock.strike()
            faults.get('before', nothing)()
            with job.in_step():
                with torch.autocast('cuda', enabled=amp):
                    calls = (faults.get(place, nothing) for place in ('forward', 'backward'))
                    losses = model(batches[step - 1], *calls)
                loss = job.guard.parse_losses(losses)[0] if guarded and parses else losses['loss']
                optimizer.zero_grad()
                scaler.scale(loss).backward()  # <backward>
                scaler.step(optimizer)
                scaler.update()
            schedule.step()
            faults.get('after', nothing)()
        job.close()
        state = dict(model=net.state_dict(), optimizer=optimizer.state_dict())
        return tensors.moved_to_host({**state, **({'scaler': scaler.state_dict()} if amp else {})})


def assert_saved(stop, step, **setup):
    """The file equals the state of a stock run of that many steps, bit for bit."""
    checkpoint = stop.verdict['checkpoint']
    assert (checkpoint['saved'], checkpoint['step']) == (True, step), stop.output
    saved = torch.load(checkpoint['path'])
    expected = launch.run(len(stop.statuses), train, steps=step, guarded=False, **setup)[0]
    torch.testing.assert_close({key: saved[key] for key in expected}, expected, rtol=0, atol=0)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def sleep():
    time.sleep(FOREVER)  # <sleep>


def work(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def occupy_for_good():
    gpu.occupy(FOREVER)


def with_default_timeout(seconds, function, *args, **kwargs):
    """Seconds stand for torch's ten minutes. Its watchdog aborts at once, as before torch 2.7."""
    os.environ['TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC'] = '1'
    short = datetime.timedelta(seconds=seconds)
    dist.constants.default_pg_nccl_timeout = dist.distributed_c10d.default_pg_nccl_timeout = short
    return in_a_new_group(function, *args, **kwargs)


def in_a_new_group(function, *args, variables=(), timeout=None, **kwargs):
    """torch reads its variables when a group is made."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore('new', dist.distributed_c10d._get_default_store())
    dist.destroy_process_group()
    os.environ.update(variables)
    limit = {'timeout': datetime.timedelta(seconds=timeout)} if timeout else {}
    dist.init_process_group('nccl', store=store, rank=rank, world_size=size, **limit)
    return function(*args, **kwargs)
