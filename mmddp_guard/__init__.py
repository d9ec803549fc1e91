"""Exact gradients and logs for DDP jobs whose ranks diverge.

Importing this package loads neither torch nor OpenMMLab. It registers with OpenMMLab as soon
as both have been imported, in either order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mmddp_guard import hosts as _hosts
from mmddp_guard.errors import GuardError

if TYPE_CHECKING:
    from mmddp_guard.guard import Guard

# The hook and the wrapper are left out: `import *` must work without OpenMMLab.
__all__ = ['Guard', 'GuardError']


def __getattr__(name: str) -> Any:
    if name == 'Guard':
        from mmddp_guard.guard import Guard

        return Guard
    if name in _hosts.REGISTERED_NAMES:
        return _hosts.registered_class(name)
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


_hosts.activate()
