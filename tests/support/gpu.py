"""Faults and delays of a GPU, on hardware or on the software GPU. Runs inside a rank."""

import os

import torch

_CYCLES_A_SECOND = 1.5e9


def is_software():
    return 'SOFTGPU' in os.environ


def scaler(**options):
    return getattr(torch.amp, 'GradScaler', torch.cuda.amp.GradScaler)(**options)


def occupy(seconds):
    """Queues a kernel that takes about this long."""
    if is_software():
        import softgpu

        softgpu.occupy(seconds)
    else:
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))


def device_assert():
    """Behind a busy stream, an index out of range is found late on the software GPU too."""
    ones = torch.ones(2, device='cuda')
    index = torch.full((1,), 9, device='cuda')
    ones.gather(0, index * 0)  # a kernel's first launch would wait for the stream
    occupy(0.2)
    ones.gather(0, index)


def cut_link(noticed=False):
    """For tests that are marked ``softgpu_only``."""
    import softgpu

    softgpu.cut_link(noticed)
