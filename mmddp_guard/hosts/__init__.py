"""Translation between the guard and the frameworks that host it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any

from mmddp_guard import cpu_mode
from mmddp_guard.patching import when_imported

REGISTERED_NAMES = ('DDPGuardHook', 'GuardedDistributedDataParallel', 'GuardedLossParser')
unsupported: list[str] = []  # what the installed OpenMMLab lacks, so that it has no host


def activate() -> None:
    """Register with each generation of OpenMMLab, now or as soon as it is imported."""
    if not is_installed('torch'):
        return
    if cpu_mode.is_requested():
        cpu_mode.enable()
    if is_launched():
        when_imported('torch', _watch_start_up)
    when_imported('mmengine', lambda _: _register('mmengine'))
    when_imported('mmcv', lambda _: _register('mmcv1') if has_mmcv1() else None)


def is_launched() -> bool:
    """Return whether a launcher has made this process one of several ranks."""
    pairs = (
        ('RANK', 'WORLD_SIZE'),
        ('SLURM_PROCID', 'SLURM_NTASKS'),
        ('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE'),
    )
    return any(rank in os.environ and os.environ.get(size, '1') != '1' for rank, size in pairs)


def _watch_start_up(torch: Any) -> None:
    if torch.distributed.is_available():
        from mmddp_guard.tracing import startup

        startup.begin()


def registered_class(name: str) -> object:
    """Return the installed generation's class.

    MMEngine may be installed beside MMCV 1.x, unused.
    """
    if has_mmcv1():
        return getattr(_load('mmcv1'), name)
    if is_installed('mmengine'):
        return getattr(_load('mmengine'), name)
    raise ImportError(
        f'mmddp_guard: {name} needs mmengine or mmcv 1.x, and neither is installed. '
        'In plain PyTorch, use mmddp_guard.Guard.'
    )


def _register(generation: str) -> None:
    try:
        _load(generation)
    except (ImportError, AttributeError) as error:  # which must not fail the framework's import
        unsupported.append(f'name that the guard needs ({str(error).partition(" (")[0]})')


def _load(generation: str) -> object:
    """Import a generation's module, which registers its classes."""
    return importlib.import_module(f'{__name__}.{generation}')


def has_mmcv1() -> bool:
    if not is_installed('mmcv'):
        return False
    return str(getattr(importlib.import_module('mmcv'), '__version__', '')).startswith('1.')


def is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:
        return False
