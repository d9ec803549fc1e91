"""Starts helper processes, past the package's ``__init__``, and ties them to their parent."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

# Without the current folder's modules.
_BOOT = """import sys
sys.path[:] = [path for path in sys.path if path]
import importlib, json, types
package = sys.modules['mmddp_guard'] = types.ModuleType('mmddp_guard')
package.__path__ = [sys.argv[1]]
if sys.argv[4:]:
    importlib.import_module('mmddp_guard.bare_python').die_with(int(sys.argv[4]))
importlib.import_module('mmddp_guard.' + sys.argv[2]).main(**json.loads(sys.argv[3]))"""
_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


def helper(module: str, **arguments: Any) -> list[str]:
    """The command for ``main(**arguments)``. A killed job must leave no helper on the GPUs."""
    return [sys.executable, *_boot(module, arguments), str(os.getpid())]


def survivor(module: str, **arguments: Any) -> list[str]:
    """The same for a process that outlives its parent, and has the standard library only."""
    return [sys.executable, '-I', '-S', *_boot(module, arguments)]


def _boot(module: str, arguments: dict[str, Any]) -> list[str]:
    return ['-c', _BOOT, _PACKAGE, module, json.dumps(arguments)]


def die_with(parent: int) -> None:
    """Has Linux kill this process when the thread that started it ends."""
    if sys.platform != 'linux':
        return
    with contextlib.suppress(ImportError):  # a Python that was built without libffi
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if _is_orphan_of(parent):  # it died before we asked, so no signal will come
        with contextlib.suppress(OSError):
            os.write(2, b'mmddp_guard: a helper ends, as the process that started it is gone.\n')
        os._exit(1)


def _is_orphan_of(parent: int) -> bool:
    """``sys.executable`` may be a wrapper script, which then stands between the two."""
    ancestor = os.getppid()
    while ancestor not in (parent, 0, 1):
        try:
            with open(f'/proc/{ancestor}/stat', 'rb') as file:
                ancestor = int(file.read().rpartition(b')')[2].split()[1])
        except OSError:  # another user's, so neither our parent nor its wrapper
            break
    return ancestor != parent
