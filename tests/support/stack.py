"""What the running environment has installed."""

import importlib.util
import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def has(package):
    return importlib.util.find_spec(package) is not None


def folder(package):
    return Path(importlib.util.find_spec(package).origin).parent


def major(package):
    """Read from the source, as importing a toolbox takes seconds."""
    source = (folder(package) / 'version.py').read_text()
    return int(re.search(r'__version__ = .(\d+)', source).group(1))


def environment(**extra):
    """For a child process that imports the checkout."""
    return {**os.environ, 'PYTHONPATH': str(ROOT), 'OMP_NUM_THREADS': '1', **extra}


HAS_MMCV1 = has('mmcv') and major('mmcv') == 1
TOOLBOXES = [f'{name}{major(name)}' for name in ('mmdet', 'mmseg', 'mmrotate') if has(name)]
