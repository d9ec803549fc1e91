"""Counts what would cost a GPU its overlap. Runs inside a rank."""

import threading

import torch

from mmddp_guard.backend.accelerator import Accelerator
from tests.support import launch


class _Finished:
    def query(self):
        return True

    def synchronize(self):
        pass


class Reads:
    """The training thread's reads of a tensor's value, each of which waits for a GPU.

    On the CPU too, the losses take a GPU's way: a copy that another thread waits for.
    """

    def __init__(self):
        self.events, self._thread = [], threading.get_ident()
        if not launch.on_gpu():
            Accelerator.copy_to_host = lambda _, values: (values.clone(), _Finished())
        for name in ('item', 'tolist', 'cpu', 'numpy', '__bool__', '__float__', '__int__'):
            self._count(torch.Tensor, name, 'read')
        self._count(torch.autograd, 'backward', 'backward')

    def _count(self, owner, name, event):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            if threading.get_ident() == self._thread:
                self.events.append(event)
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    def before_backward(self):
        return self.events[: self.events.index('backward')].count('read')
