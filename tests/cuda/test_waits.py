"""The host waits for the GPU once for each update, just before it, and with 'warn' never."""

import contextlib
import sys
import threading

import pytest
import torch
from torch import nn

from mmddp_guard import Guard
from mmddp_guard.records.stacks import is_ours
from tests.scripts.loops import unedited
from tests.support import gpu, launch, loop
from tests.support.job import batch


class Loop:
    """Each window has two batches if it accumulates. ``on`` is told where the loop is."""

    def __init__(self, marked, amp=False, fused=None, accumulates=False, clips=False, **options):
        self.model = loop.wrap(
            nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), broadcast_buffers=False
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=fused)
        self.guard = Guard(self.model, self.optimizer, '.', **options) if marked else None
        self.scaler, self.x = gpu.scaler(enabled=amp, init_scale=4.0), batch(0)
        self.accumulates, self.clips = accumulates, clips

    def window(self, on=lambda _: None):
        guard, model, scaler = self.guard, self.model, self.scaler
        for updates in [False, True] if self.accumulates else [True]:
            with guard.step() if guard else contextlib.nullcontext():
                with contextlib.nullcontext() if updates else model.no_sync():
                    loss = model(self.x).square().mean()
                    scaler.scale(
                        guard.parse_losses({'loss': loss})[0] if guard else loss
                    ).backward()
                if updates:
                    if self.clips:
                        scaler.unscale_(self.optimizer)
                        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    on('before the update')
                    scaler.step(self.optimizer)
                    on('after the update')
                    scaler.update()
                    self.optimizer.zero_grad()


def record_waits():
    """Return a list that gets each call with which the guard blocks this thread on the GPU."""
    waits, thread = [], threading.get_ident()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(target, *args):
            is_on_gpu = getattr(target, 'is_cuda', True)
            is_guards = is_ours(sys._getframe(1).f_code.co_filename)
            if is_on_gpu and is_guards and threading.get_ident() == thread:
                waits.append(f'{name} in {sys._getframe(1).f_code.co_name}')
            return original(target, *args)

        setattr(owner, name, counted)

    for name in ('item', 'tolist', 'cpu', '__bool__', '__float__'):
        count(torch.Tensor, name)
    count(torch.cuda.Event, 'synchronize')
    return waits


def where_the_gpu_is_behind(seconds, **setup):
    training, reached, seen = Loop(**setup), torch.cuda.Event(), {}
    for _ in range(11):  # DDP waits for the GPU in its first ten steps, to time them
        training.window()
    waits = record_waits()
    gpu.occupy(seconds)
    reached.record()
    training.window(lambda place: seen.update({place: not reached.query()}))
    if setup.get('on_bad_step') == 'warn':
        training.window()
    return [*seen.values(), not reached.query()], list(waits)  # closing waits too


SETUPS = [
    dict(marked=True),
    dict(marked=False, accumulates=True),
    dict(marked=True, accumulates=True, clips=True),
    dict(marked=True, amp=True, fused=True, accumulates=True),
    dict(marked=False, amp=True, fused=True, clips=True),
]


@pytest.mark.parametrize('setup', [*SETUPS, dict(marked=True, amp=True, clips=True)], ids=str)
def test_one_wait_just_before_the_update(setup):
    is_left_to_the_scaler = setup.get('amp') and not setup.get('fused')
    arguments = dict(setup, guarded=not setup['marked'])
    for is_behind, waits in launch.run(2, unedited, where_the_gpu_is_behind, 4, **arguments):
        assert is_behind == [True, False, False]
        assert waits == ([] if is_left_to_the_scaler else ['synchronize in read'])


@pytest.mark.parametrize('setup', SETUPS, ids=str)
def test_warn_never_waits(setup):
    warn = dict(on_bad_step='warn')
    arguments = dict(setup, **warn, guarded=not setup['marked'], options=warn)
    assert (
        launch.run(2, unedited, where_the_gpu_is_behind, 4, **arguments) == [([True] * 3, [])] * 2
    )
