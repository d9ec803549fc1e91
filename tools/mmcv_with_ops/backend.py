"""A build backend that lets one ``pip install -r requirements.txt`` give mmcv its ops.

mmcv compiles its ops only if torch can be imported while it builds, but does not ask for
torch, and pip builds everything before it installs anything. mmdet then fails on import.
"""

import subprocess
import sys
from pathlib import Path


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    options = ['--no-deps', '--no-build-isolation', '--no-cache-dir', '-w', wheel_directory]
    subprocess.run([sys.executable, '-m', 'pip', 'wheel', *options, 'mmcv==2.1.0'], check=True)
    return next(Path(wheel_directory).glob('mmcv-*.whl')).name
