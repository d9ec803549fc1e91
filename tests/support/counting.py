"""Counts, on the CPU, what would cost a GPU its overlap. Runs inside a rank."""

import threading

import torch

from mmddp_guard.step import host_copy


class Reads:
    """The training thread's reads of a tensor's value, each of which waits for a GPU.

    The losses take the way that they take on a GPU: a copy that another thread waits for.
    """

    def __init__(self):
        self.events, self._thread = [], threading.get_ident()
        host_copy.start_copy = lambda values: (values.clone(), lambda: None)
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
