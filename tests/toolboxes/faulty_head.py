"""Heads, for either generation, that go wrong on an image without ground truth."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from mmdet.models import ATSSHead

from tests.support import gpu, stack

try:
    from mmdet.registry import MODELS
    from mmdet.utils import reduce_mean
except ImportError:
    from mmdet.core import reduce_mean
    from mmdet.models import HEADS as MODELS


def die(*_):
    Path('mended').touch()
    os.kill(os.getpid(), signal.SIGKILL)


class Faulty:
    def __init__(self, *args, fault, **kwargs):
        super().__init__(*args, **kwargs)
        self.fault, self.steps = '' if Path('mended').exists() else fault, 0
        if fault == 'transport':
            self.jam_from_the_second_step()

    def jam_from_the_second_step(self):
        """Before the guard exists, so that it sees an all-reduce that never ends."""
        reduce, receive = dist.ProcessGroup.allreduce, dist.ProcessGroup.recv

        def allreduce(group, *args):
            if self.steps >= 2 and args[0][0].is_cuda:
                gpu.cut_link()
            if self.steps < 2 or args[0][0].is_cuda:
                return reduce(group, *args)
            return receive(group, [torch.ones(1)], 1 - dist.get_rank(), 99)

        dist.ProcessGroup.allreduce = allreduce

    def go_wrong(self, truths):
        self.steps += 1
        boxes = next(self.parameters()).new_full((), sum(map(len, truths)))
        if boxes or self.fault != 'mismatch':
            boxes = reduce_mean(boxes)
        if not sum(map(len, truths)) and self.fault == 'crash':
            raise IndexError('no box to pick')
        if not sum(map(len, truths)) and self.fault == 'stall':
            time.sleep(10**6)
        if not sum(map(len, truths)) and self.fault == 'killed':
            boxes.item()  # so that it dies between two collectives, and not inside one
            die()
        if not sum(map(len, truths)) and self.fault == 'killed in backward':
            next(self.parameters()).register_hook(die)


@MODELS.register_module()
class FaultyHead(Faulty, ATSSHead):
    def get_targets(self, anchors, flags, truths, *args, **kwargs):
        self.go_wrong(truths)
        return super().get_targets(anchors, flags, truths, *args, **kwargs)


if 'mmrotate0' in stack.TOOLBOXES:
    from mmrotate.models import RotatedFCOSHead

    @MODELS.register_module()
    class FaultyRotatedHead(Faulty, RotatedFCOSHead):
        def get_targets(self, points, truths, labels):
            self.go_wrong(truths)
            return super().get_targets(points, truths, labels)
