"""For MMEngine: a slow disk on rank 1, and a metric that takes as long as a file exists."""

import time
from pathlib import Path

from mmengine.dist import get_rank
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS, TRANSFORMS


@TRANSFORMS.register_module()
class SlowDisk:
    def __call__(self, sample):
        time.sleep(get_rank() * Path('slow disk').exists())
        return sample


@METRICS.register_module()
class SlowMetric(BaseMetric):
    default_prefix = 'slow'

    def process(self, *_, **__):
        self.results.append(0)

    def compute_metrics(self, _):
        while Path('slow metric').exists():
            sum(range(10**5))
        return {}
