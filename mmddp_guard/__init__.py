"""Exact gradients and logs for DDP jobs whose ranks diverge.

Importing this package loads neither torch nor OpenMMLab. It registers with OpenMMLab as soon
as both have been imported, in either order.
"""

from __future__ import annotations

import importlib as _importlib
from typing import TYPE_CHECKING, Any

from mmddp_guard import hosts as _hosts
from mmddp_guard.errors import GuardError

if TYPE_CHECKING:
    from mmddp_guard.dict_reduction import reduce_dict
    from mmddp_guard.guard import Guard
    from mmddp_guard.hosts.data_parallel import SampleDataParallel, split_by_sample
    from mmddp_guard.hosts.script.resuming import restart_checkpoint
    from mmddp_guard.replaying.answer import replay

# The hook, the wrapper and the callback are left out: `import *` must work without their hosts.
__all__ = [
    'Guard',
    'GuardError',
    'SampleDataParallel',
    'reduce_dict',
    'replay',
    'restart_checkpoint',
    'split_by_sample',
]
_HOMES = {
    'Guard': 'guard',
    'reduce_dict': 'dict_reduction',
    'replay': 'replaying.answer',
    'restart_checkpoint': 'hosts.script.resuming',
    'SampleDataParallel': 'hosts.data_parallel',
    'split_by_sample': 'hosts.data_parallel',
    'DDPGuardCallback': 'hosts.huggingface',
}


def __getattr__(name: str) -> Any:
    if name in _HOMES or name in _hosts.REGISTERED_NAMES:
        _importlib.import_module('torch')  # first, as under mmddp_guard.run that imports the guard
    if name in _HOMES:
        return getattr(_importlib.import_module(f'{__name__}.{_HOMES[name]}'), name)
    if name in _hosts.REGISTERED_NAMES:
        return _hosts.registered_class(name)
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


_hosts.activate()
