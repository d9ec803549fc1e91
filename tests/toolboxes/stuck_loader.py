"""A transform for MMEngine that blocks on an image without ground truth."""

import time
from pathlib import Path

from mmengine.registry import TRANSFORMS


@TRANSFORMS.register_module()
class ReadsADeadMount:
    def __call__(self, results):
        if not results['instances'] and not Path('mended').exists():
            time.sleep(10**6)
        return results
