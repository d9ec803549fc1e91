"""Runs a command on software GPUs:  python tools/softgpu/run.py COMMAND...

The Python that runs this needs a CUDA build of torch 1.13 or later, from pip.
See docs/contributing.md.
"""

import fcntl
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
SITE = Path(sysconfig.get_path('purelib'))
_PACKAGES = ('cu13', 'cuda_runtime', 'cuda_nvcc', 'cuda_cccl', 'nccl')
HEADERS = [SITE / f'nvidia/{package}/include' for package in _PACKAGES]
HEADERS.append(Path('/usr/local/cuda/include'))


def missing():
    """Return what this environment lacks for the build, or an empty string."""
    if not (SITE / 'torch/lib/libc10_cuda.so').exists():
        return 'a CUDA build of torch, from pip'
    for header in ('cuda_runtime_api.h', 'crt', 'nccl.h'):
        if not any((folder / header).exists() for folder in HEADERS):
            return f"the CUDA header {header}. noxfile.py names pip's packages for each torch"
    return '' if shutil.which('g++') else 'g++ 12 or later'


def environment():
    """Build what is out of date, and return the variables that turn the software GPU on."""
    version = importlib.metadata.version('torch')
    major, minor = map(int, version.split('.')[:2])
    built, torch = Path(sys.prefix, f'softgpu-torch-{version}'), SITE / 'torch'
    built.mkdir(exist_ok=True)
    with open(built / 'lock', 'w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runtime = ['runtime.cpp', 'graphs.inc', 'nccl.inc', 'devices.h']
        _compile(built / 'libcuda.so.1', runtime, ['-O2', '-pthread', '-lrt'])
        _compile(built / 'libnvidia-ml.so.1', ['nvml.cpp', 'devices.h'], [])
        aten = [f'-I{torch}/include', f'-L{torch}/lib', f'-Wl,-rpath,{torch}/lib', '-w']
        aten += [f'-DTORCH_RELEASE={100 * major + minor}', '-lc10', '-lc10_cuda', '-ltorch_cpu']
        aten.append('-ltorch_cuda_cpp' if major == 1 else '-ltorch_cuda')
        if (major, minor) < (2, 7):
            aten.append('-D_GLIBCXX_USE_CXX11_ABI=0')
        _compile(built / 'kernels.so', ['kernels.cpp', 'old_torch.inc'], aten)
        if major == 1 and not (built / 'linked-in').exists():
            (built / 'linked-in').write_text(''.join(_linked_in_functions(torch / 'lib')))
        # Launchers start their own interpreters. Without SOFTGPU, this does nothing in them.
        _install(SITE / 'softgpu.py', (SOURCE / 'softgpu.py').read_text())
        _install(
            SITE / 'softgpu.pth', "import os; 'SOFTGPU' in os.environ and __import__('softgpu')\n"
        )
    return {'SOFTGPU': str(built), 'LD_PRELOAD': f'{built}/libcuda.so.1:{built}/libnvidia-ml.so.1'}


def _linked_in_functions(folder):
    """Yield a line for each CUDA function of which a library of torch 1.13 has a private copy."""
    for library in (folder / 'libc10_cuda.so', folder / 'libtorch_python.so'):
        symbols = subprocess.run(['nm', library], capture_output=True, text=True, check=True).stdout
        for offset, name in re.findall(r'^(\w+) t (cuda[A-Z]\w+)$', symbols, re.MULTILINE):
            yield f'{name} {offset} {library}\n'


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
