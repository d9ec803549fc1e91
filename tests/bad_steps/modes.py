"""One small loop in every mode that a NaN can meet, with or without the guard. Runs in a rank."""

import contextlib
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard
from tests.scripts.loops import unedited
from tests.support import launch, loop, toy
from tests.support.checks import as_text
from tests.support.job import batch

NAN, STEPS, BAD_STEP = float('nan'), 6, 4


class Mode(NamedTuple):
    """The first two faults are rank 1's."""

    fault: str  # 'input', 'backward', 'edit on all', 'edit on one' or 'edit after unscaling'
    scaler: str  # 'none', 'in use', or 'used earlier'
    steps: str  # 'marked' or 'inferred'
    optimizer: str  # "the model's", 'master weights' or 'centre first'
    dtype: str  # 'real' or 'complex'

    @property
    def is_left_to_the_scaler(self):
        """Whether every rank's scaler sees the NaN as it unscales."""
        return self.scaler == 'in use' and self.fault in ('input', 'backward', 'edit on all')

    def __str__(self):
        return ', '.join(self)


def _can_run(mode):
    if mode.fault == 'edit after unscaling' and mode.scaler != 'in use':
        return False
    if mode.dtype == 'complex':  # GradScaler takes no complex gradients
        return mode.scaler == 'none' and toy.TORCH >= (2, 4)
    return mode.scaler == 'none' or loop.HAS_CPU_SCALER or launch.on_gpu()


ALL = list(
    filter(
        _can_run,
        itertools.starmap(
            Mode,
            itertools.product(
                ['input', 'backward', 'edit on all', 'edit on one', 'edit after unscaling'],
                ['none', 'in use', 'used earlier'],
                ['marked', 'inferred'],
                ["the model's", 'master weights', 'centre first'],
                ['real', 'complex'],
            ),
        ),
    )
)


def covering_all_pairs(modes):
    """Return a few of the modes in which any two values meet that meet in all of them."""

    def pairs(mode):
        return set(itertools.combinations(enumerate(mode), 2))

    missing, chosen = set().union(*map(pairs, modes)), []
    while missing:
        chosen.append(max(modes, key=lambda mode: len(pairs(mode) & missing)))
        missing -= pairs(chosen[-1])
    return chosen


class Training:
    def __init__(self, mode, on_bad_step=None):
        torch.manual_seed(0)
        self.mode = mode
        if mode.dtype == 'complex':
            self.net = nn.Sequential(*(nn.Linear(8, 8, dtype=torch.cfloat) for _ in range(2)))
        else:
            self.net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        self.model = loop.wrap(self.net, broadcast_buffers=False)
        self.used = list(self.net.parameters())
        self.trained, self.centre = self.used, torch.zeros(8, device=launch.device())
        if mode.optimizer == 'master weights':
            self.trained = [p.detach().clone().requires_grad_() for p in self.used]
        self.optimizers = [torch.optim.SGD(self.trained, 0.05, momentum=0.9)]
        given = self.optimizers[0] if mode.optimizer != 'master weights' else None
        if mode.optimizer == 'centre first':
            self.optimizers.insert(0, torch.optim.SGD([self.centre.requires_grad_()], 0.1))
        self.scaler = None
        if mode.scaler != 'none':
            self.scaler = torch.amp.GradScaler(launch.device().type, init_scale=16.0)
        self.guard = None
        if on_bad_step and mode.steps == 'marked':
            self.guard = Guard(self.model, given, 'out', on_bad_step=on_bad_step)

    def step(self, number, is_bad):
        fault = self.mode.fault if is_bad else None
        scaler = self.scaler if self.mode.scaler == 'in use' or number < 3 else None
        is_culprit, x = dist.get_rank() == 1, batch(number).to(self.used[0].dtype)
        output = self.model(x * NAN if fault == 'input' and is_culprit else x)
        loss = (output - self.centre).abs().pow(2).mean()
        if fault == 'backward' and is_culprit:
            loss.register_hook(lambda gradient: gradient * NAN)
        if self.guard:
            loss = self.guard.parse_losses({'loss': loss})[0]
        for parameter in (*self.used, self.centre):
            parameter.grad = None
        (scaler.scale(loss) if scaler else loss).backward()
        for trained, used in zip(self.trained, self.used):
            trained.grad = used.grad
        if fault == 'edit after unscaling':
            for optimizer in self.optimizers:
                scaler.unscale_(optimizer)
        if fault in ('edit on all', 'edit after unscaling') or (
            fault == 'edit on one' and is_culprit
        ):
            for optimizer in self.optimizers:
                optimizer.param_groups[0]['params'][-1].grad.mul_(NAN)
        for optimizer in self.optimizers:
            scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
        for trained, used in zip(self.trained, self.used):
            used.data.copy_(trained)

    def run(self, numbers=range(1, STEPS + 1), bad=BAD_STEP):
        """Return each tensor of the final state as text."""
        for number in numbers:
            with self.guard.step() if self.guard else contextlib.nullcontext():
                self.step(number, number == bad)
        if self.guard:
            self.guard.close()
        return {k: as_text(v) for k, v in {**self.net.state_dict(), 'centre': self.centre}.items()}


def guarded(mode, on_bad_step):
    def train():
        return Training(mode, on_bad_step).run()

    return unedited(train, guarded=mode.steps == 'inferred', options={'on_bad_step': on_bad_step})


def stock(mode, **how):
    return Training(mode).run(**how)
