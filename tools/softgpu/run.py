"""Runs a command on software GPUs:  python tools/softgpu/run.py COMMAND...

The Python that runs this needs a CUDA 13 build of torch. See docs/contributing.md.
"""

import fcntl
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
SITE = Path(sysconfig.get_path('purelib'))
HEADERS = [SITE / 'nvidia/cu13/include', Path('/usr/local/cuda/include')]
OTHER_HEADERS = (
    "more of CUDA's headers: pip install 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'"
)


def missing():
    """What this environment lacks for the build, or an empty string."""
    if not (SITE / 'torch/lib/libc10_cuda.so').exists() or not HEADERS[0].exists():
        return 'a CUDA 13 build of torch, from pip'
    if not all(any((folder / part).exists() for folder in HEADERS) for part in ('crt', 'nv')):
        return OTHER_HEADERS
    return '' if shutil.which('g++') else 'g++ 12 or later'


def environment():
    """Builds what is out of date, and returns the variables that turn the software GPU on."""
    built = Path(sys.prefix, f'softgpu-torch-{importlib.metadata.version("torch")}')
    built.mkdir(exist_ok=True)
    torch = SITE / 'torch'
    with open(built / 'lock', 'w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        nccl = [f'-I{SITE}/nvidia/nccl/include', '-O2', '-pthread', '-lrt']
        _compile(built / 'libcuda.so.1', ['runtime.cpp', 'nccl.inc', 'devices.h'], nccl)
        _compile(built / 'libnvidia-ml.so.1', ['nvml.cpp', 'devices.h'], [])
        aten = [f'-I{torch}/include', f'-L{torch}/lib', f'-Wl,-rpath,{torch}/lib']
        aten += ['-lc10', '-lc10_cuda', '-ltorch_cpu', '-Wno-interference-size']
        _compile(built / 'kernels.so', ['kernels.cpp'], aten)
        # Launchers start their own interpreters. Without SOFTGPU, this does nothing in them.
        _install(SITE / 'softgpu.py', (SOURCE / 'softgpu.py').read_text())
        _install(
            SITE / 'softgpu.pth', "import os; 'SOFTGPU' in os.environ and __import__('softgpu')\n"
        )
    return {'SOFTGPU': str(built), 'LD_PRELOAD': f'{built}/libcuda.so.1:{built}/libnvidia-ml.so.1'}


def _compile(target, names, flags):
    sources = [SOURCE / name for name in names]
    if not target.exists() or any(s.stat().st_mtime > target.stat().st_mtime for s in sources):
        shared = ['-std=c++20', '-shared', '-fPIC', f'-Wl,-soname,{target.name}']
        shared += [f'-I{folder}' for folder in HEADERS]
        subprocess.run(['g++', sources[0], *shared, *flags, '-o', target], check=True)


def _install(path, text):
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


if __name__ == '__main__':
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if missing():
        sys.exit(f'The software GPU needs {missing()}.')
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ['PATH']])
    os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **environment(), 'PATH': path})
