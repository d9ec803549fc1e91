"""Starts one of our modules in a new interpreter, past the package's ``__init__``."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

# Without the current folder's modules. prctl(1, 9) has Linux kill the child when its parent dies.
_BOOT = """import sys
sys.path[:] = [path for path in sys.path if path]
import importlib, json, types
if sys.platform == 'linux' and not sys.flags.isolated:
    import ctypes
    ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
package = sys.modules['mmddp_guard'] = types.ModuleType('mmddp_guard')
package.__path__ = [sys.argv[1]]
importlib.import_module('mmddp_guard.' + sys.argv[2]).main(**json.loads(sys.argv[3]))"""
_PACKAGE = os.path.dirname(os.path.abspath(__file__))


def helper(module: str, **arguments: Any) -> list[str]:
    """The command for ``main(**arguments)``. A killed job must leave no helper on the GPUs."""
    return [sys.executable, '-c', _BOOT, _PACKAGE, module, json.dumps(arguments)]


def survivor(module: str, **arguments: Any) -> list[str]:
    """The same for a process that outlives its parent, and has the standard library only."""
    return [sys.executable, '-I', '-S', *helper(module, **arguments)[1:]]
