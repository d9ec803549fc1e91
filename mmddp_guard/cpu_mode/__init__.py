"""``MMDDP_GUARD_CPU=1``: runs the ranks on the CPU, over gloo.

Only device placement changes. DDP's reducer and every collective in the models stay as they are,
so a job diverges here as it would on GPUs.
"""

from __future__ import annotations

import functools
import os

from mmddp_guard.cpu_mode import openmmlab
from mmddp_guard.patching import Patches, when_imported

VARIABLE = 'MMDDP_GUARD_CPU'


def is_requested() -> bool:
    value = os.environ.get(VARIABLE, '').strip().lower()
    if value in ('', '0', 'false', 'no', 'off'):
        return False
    if value in ('1', 'true', 'yes', 'on'):
        return True
    raise ValueError(f'mmddp_guard: {VARIABLE} must be 1 or 0, not {os.environ[VARIABLE]!r}.')


def enable() -> None:
    """Hide the GPUs and move torch and OpenMMLab to the CPU, for as long as the process lasts."""
    os.environ['CUDA_VISIBLE_DEVICES'] = ''
    _move()


@functools.lru_cache(maxsize=None)
def _move() -> None:
    patches = Patches()
    when_imported('torch', lambda _: _move_torch(patches))
    openmmlab.move_to_cpu(patches)


def _move_torch(patches: Patches) -> None:
    from mmddp_guard.cpu_mode import pytorch

    pytorch.move_to_cpu(patches)
