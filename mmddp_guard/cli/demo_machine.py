"""What the demo says about the machine: whether its GPUs can be used, and what it has."""

from __future__ import annotations

import collections
import os
import platform
import re
import sys
from pathlib import Path

from mmddp_guard import cpu_mode
from mmddp_guard.doctor.facts import Facts
from mmddp_guard.wording import counted

_VISIBLE = 'CUDA_VISIBLE_DEVICES'
_NO_MEMORY = re.compile(r'out of memory|OutOfMemory|ALLOC_FAILED')


def examine() -> Facts:
    """Ask the driver and torch about the GPUs, in children that have a deadline."""
    from mmddp_guard.doctor.survey import survey  # it needs Unix, and every command imports this

    return survey(with_torch=not cpu_mode.is_requested())


def why_not_gpus(facts: Facts) -> str:
    """Return why the ranks must run on the CPU, or an empty string if there are two GPUs."""
    build = facts.torch
    if cpu_mode.is_requested():
        return f'{cpu_mode.VARIABLE} is set'
    if build.gpus is None:
        return f'the query of the GPUs failed ({build.error}). Run mmddp-guard doctor'
    if build.gpus >= 2:
        return ''
    reason = (
        build.error.rstrip('.') or f'torch sees {counted(build.gpus, "GPU")}, and two are needed'
    )
    return f'{reason} ({_VISIBLE}={os.environ[_VISIBLE]!r})' if _VISIBLE in os.environ else reason


def advice(facts: Facts, evidence: str) -> list[str]:
    """Return what to try after a failure on the GPUs, whose messages are in ``evidence``."""
    if _NO_MEMORY.search(evidence):
        return [
            'A GPU is out of memory. nvidia-smi shows what uses it. To choose two others:',
            f'   {_VISIBLE}=2,3 mmddp-guard demo',
        ]
    lines = ['To test this node, and find a setting that makes it work:', '   mmddp-guard doctor']
    if facts.setting('NCCL_P2P_DISABLE') != '1':
        lines += [
            'If NCCL hangs, the driver may wrongly offer peer-to-peer, as on some 4090s. Try:',
            '   NCCL_P2P_DISABLE=1 mmddp-guard demo',
        ]
    return lines


def describe(facts: Facts) -> list[tuple[str, str]]:
    """Return the versions, the cards and the settings, as labelled rows."""
    build = facts.torch
    versions = {
        'mmddp_guard': _installed('mmddp_guard'),
        'Python': platform.python_version(),
        'torch': build.version or _installed('torch'),
        'MMEngine': _installed('mmengine') or _installed('mmengine_lite'),
    }
    gpu_versions = {
        'driver': facts.driver or ('unknown' if facts.cards else ''),
        'CUDA': build.cuda,
        'NCCL': '.'.join(map(str, build.nccl or ())),
    }
    system = [f'{platform.system()} {platform.release()} {platform.machine()}']
    system += [f'{name} {version}' for name, version in gpu_versions.items() if version]
    settings = [f'{name}={setting.value}' for name, setting in facts.settings.items()]
    if _VISIBLE in os.environ and not cpu_mode.is_requested():  # which has overwritten it
        settings.append(f'{_VISIBLE}={os.environ[_VISIBLE]}')
    return [
        ('versions', ', '.join(f'{name} {found or "unknown"}' for name, found in versions.items())),
        ('system', ', '.join(system)),
        ('cards', _cards(facts)),
        ('settings', ', '.join(settings) or 'none'),
    ]


def _cards(facts: Facts) -> str:
    if facts.cards is None:
        return f'unknown ({facts.driver_error or "not asked"})'
    names = collections.Counter(card.name or 'unknown' for card in facts.cards)
    listed = ', '.join(f'{count} x {name}' for name, count in names.items()) or 'none visible'
    has_p2p = any(link.claims_p2p for link in facts.links)
    return f'{listed}; the driver offers peer-to-peer' if has_p2p else listed


def _installed(name: str) -> str:
    """Return a package's version without importing it. Python 3.7 has no importlib.metadata."""
    for folder in filter(None, sys.path):
        for path in Path(folder).glob(f'{name}-*-info'):
            return path.stem.split('-')[1]
    return ''
