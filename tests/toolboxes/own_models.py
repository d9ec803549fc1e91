"""A user's detector for either generation, with one fault that its config chooses."""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn

from tests.support import stack

if stack.HAS_MMCV1:
    from mmcv.runner import BaseModule as Base
    from mmdet.core import reduce_mean
    from mmdet.models import DETECTORS as MODELS
else:
    from mmdet.registry import MODELS
    from mmdet.utils import reduce_mean
    from mmengine.model import BaseModel as Base


@MODELS.register_module()
class OwnDetector(Base):
    def __init__(self, fault='', **_):
        super().__init__()
        self.fault, self.calls = fault.replace('_', ' '), 0
        self.stem, self.box = nn.Conv2d(3, 2, 8, 8), nn.Linear(2, 1)
        self.norm = nn.SyncBatchNorm(2)

    def forward(self, **batch):
        if stack.HAS_MMCV1:
            return self.losses(batch['img'], sum(map(len, batch['gt_bboxes'])))
        count = sum(len(sample.gt_instances) for sample in batch['data_samples'])
        return self.losses(torch.stack(batch['inputs']).float(), count)

    def losses(self, images, count):
        print('a model may print')
        fault, features = self.fault, self.stem(images)
        self.calls += 1
        if self.calls == 1:
            dist.broadcast(torch.ones(2), 0)
        if count or fault != 'skipped SyncBN':
            features = self.norm(features)
        features = features.mean([2, 3])
        total = torch.tensor(float(count))
        if count or fault != 'skipped':
            total = reduce_mean(total)  # <reduce>
        if total > 0:  # the same on all ranks, and so correct
            dist.barrier()
        losses = {'loss_cls': features.square().mean(), 'loss_box': self.box(features).mean()}
        if fault == 'always raises' or (fault == 'raises' and not count):
            raise ValueError('no boxes \x1b[31m')
        if fault == 'CUDA op':
            raise RuntimeError('my_op_impl: implementation for device cpu not found.')
        if fault == 'segfault' and not count:
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == 'stuck' and not count:
            signal.alarm(1)  # sooner than check's own
            signal.pause()
        if fault.startswith('always NaN'):
            losses['loss_cls'] = losses['loss_cls'] * float('nan')
        if fault == 'divides':
            losses['loss_box'] = losses['loss_box'] / count
        if fault.endswith('None') and not count:
            losses['loss_box'] = None
        if fault == 'no graph' and not count:
            losses = {key: torch.zeros(()) for key in losses}
        return losses


@MODELS.register_module()
class OwnParser(OwnDetector):
    """Its parser, or on MMCV 1.x its ``train_step``, needs a key that some batches lack."""

    def losses(self, images, count):
        losses = super().losses(images, count)
        return losses if count or not self.fault else {'loss_cls': losses['loss_cls']}

    def parse_losses(self, losses):
        return losses['loss_cls'] + 2 * losses['loss_box'], losses

    if stack.HAS_MMCV1:

        def train_step(self, data, optimizer):
            return dict(loss=self.parse_losses(self(**data))[0])


@MODELS.register_module()
class OwnNormaliser(OwnDetector):
    """Its loss is a sum over the objects, divided by their number on this rank or on all."""

    def forward(self, **batch):
        if stack.HAS_MMCV1:
            images, counts = batch['img'], list(map(len, batch['gt_bboxes']))
        else:
            images = torch.stack(batch['inputs']).float()
            counts = [len(sample.gt_instances) for sample in batch['data_samples']]
        counts = torch.tensor(counts).float()
        errors = self.box(self.norm(self.stem(images)).mean([2, 3])).square().flatten()
        total = counts.sum() if self.fault == 'local' else reduce_mean(counts.sum())
        return {'loss_box': (errors * counts).sum() / total.clamp(min=1)}
