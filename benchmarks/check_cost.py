"""The time and memory of ``mmddp-guard check`` on ResNet-50 detectors, against their targets."""

import os
import subprocess
import sys
import time

from benchmarks import zoo

SECONDS, BYTES = 30, 4 * 2**30

if __name__ == '__main__':
    toolbox = next((name for name in zoo.TOOLBOXES if name.startswith('mmdet')), None)
    if toolbox is None:
        sys.exit('mmdet is not installed.')
    for family in ('retinanet', 'foveabox', 'mask_rcnn', 'cascade_rcnn', 'detr'):
        configs = zoo.families(toolbox)[family]
        config = min(configs[0].parent.glob('*r50*.py'), key=lambda path: (len(path.name), path))
        started = time.monotonic()
        command = [sys.executable, '-m', 'mmddp_guard', 'check', config]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds, memory = time.monotonic() - started, usage.ru_maxrss * 1024
        print(
            f'{config.stem}: status {os.WEXITSTATUS(status)}, {seconds:.1f} s '
            f'({seconds / SECONDS:.2f} of the target), '
            f'{memory / 2**30:.2f} GiB ({memory / BYTES:.2f})'
        )
