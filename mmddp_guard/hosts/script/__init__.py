"""Guards a script that knows nothing of the guard, in every Python process that it starts.

Ranks may come from a launcher, from ``multiprocessing`` or from ``subprocess``. All of those
inherit the environment, so the guard comes in through a ``sitecustomize`` on ``PYTHONPATH``.
"""

from __future__ import annotations

import json
import os
from typing import Any, Mapping

from mmddp_guard.patching import when_imported

WORK_DIR = 'work_dirs'
_SETTINGS = 'MMDDP_GUARD_RUN'
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), 'site')


def environment(work_dir: str, options: Mapping[str, object]) -> dict[str, str]:
    paths = os.environ['PYTHONPATH'].split(os.pathsep) if os.environ.get('PYTHONPATH') else []
    return {
        'PYTHONPATH': os.pathsep.join([_SITE, *(path for path in paths if path != _SITE)]),
        _SETTINGS: json.dumps({'work_dir': os.path.abspath(work_dir), 'options': options}),
    }


def activate() -> None:
    """Leaves importing torch to the script, which may set variables for it first."""
    if _SETTINGS in os.environ:
        settings = json.loads(os.environ[_SETTINGS])
        when_imported('torch', lambda torch: _install(torch, settings))


def _install(torch: Any, settings: Mapping[str, Any]) -> None:
    if torch.distributed.is_available():
        from mmddp_guard.hosts.script.steps import Models

        Models(settings['work_dir'], settings['options']).install()
