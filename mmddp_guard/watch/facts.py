"""What a report says of a rank's node. Only what is known already: nothing here starts CUDA."""

from __future__ import annotations

import contextlib
import os
import platform
import sys

import torch
import torch.distributed as dist

from mmddp_guard import torch_compat

_PACKAGES = ('torch', 'mmcv', 'mmengine', 'mmdet', 'mmseg', 'mmrotate', 'transformers')
_SETTINGS = ('NCCL_', 'TORCH_NCCL_', 'GLOO_', 'CUDA_VISIBLE_DEVICES', 'OMP_NUM_THREADS')


def of_this_rank() -> dict[str, str]:
    facts = {'Python': platform.python_version(), 'kernel': platform.release()}
    facts['CPU cores'] = str(os.cpu_count())
    for name in filter(sys.modules.get, _PACKAGES):
        facts[name] = str(getattr(sys.modules[name], '__version__', ''))
    with contextlib.suppress(Exception):
        facts['backend'] = str(dist.get_backend())
        if torch.cuda.is_initialized():
            facts.update(GPU=torch.cuda.get_device_name(), CUDA=str(torch.version.cuda))
            facts['NCCL'] = '.'.join(map(str, torch_compat.nccl_version()))
            with open('/proc/driver/nvidia/version') as file:
                facts['driver'] = ' '.join(file.readline().split())
    settings = sorted(name for name in os.environ if name.startswith(_SETTINGS))
    return {**facts, **{name: os.environ[name][:200] for name in settings[:50]}}
