"""Faults that one training image sets off in a stock detector of either generation."""

import numpy as np
from mmdet.models import ResNet

from tests.replay.job import Gain

try:
    from mmdet.registry import MODELS, TRANSFORMS
except ImportError:
    from mmdet.datasets import PIPELINES as TRANSFORMS
    from mmdet.models import BACKBONES as MODELS


@MODELS.register_module()
class PlantedResNet(ResNet):
    def __init__(self, *args, fault, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = Gain(fault)

    def forward(self, x):
        return super().forward(self.gain(x))


@TRANSFORMS.register_module()
class Spoil:
    def __init__(self, fault, name):
        self.fault, self.name = fault, name

    def __call__(self, results):
        if not results.get('img_path', results.get('filename')).endswith(self.name):
            return results
        if self.fault == 'box':
            boxes = getattr(results['gt_bboxes'], 'tensor', results['gt_bboxes'])
            boxes[0, 2] = boxes[0, 0]
        elif self.fault == 'label':
            results.get('gt_bboxes_labels', results.get('gt_labels'))[:] = 9
        elif self.fault == 'input':
            results['img'] = results['img'].astype(np.float32)
            results['img'][5, 5] = np.nan
        else:
            results['img'][:] = 100
        return results
