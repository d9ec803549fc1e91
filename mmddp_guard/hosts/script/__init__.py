"""Guards a job that knows nothing of the guard, in every Python process that it starts.

Ranks may come from a launcher, from ``multiprocessing`` or from ``subprocess``. All of those
inherit the environment, so the guard comes in through a ``sitecustomize`` on ``PYTHONPATH``.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Mapping

from mmddp_guard.patching import when_imported

WORK_DIR = 'work_dirs'
_SETTINGS = 'MMDDP_GUARD_RUN'
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), 'site')


def environment(work_dir: str | None, options: Mapping[str, object]) -> dict[str, str]:
    """Return the environment variables that put a command under the guard.

    Paths are absolute, since a rank may change its folder.
    """
    paths = os.environ['PYTHONPATH'].split(os.pathsep) if os.environ.get('PYTHONPATH') else []
    folder = os.path.abspath(work_dir or WORK_DIR)
    settings = {'work_dir': folder, 'options': options, 'overrules_work_dir': bool(work_dir)}
    return {
        'PYTHONPATH': os.pathsep.join([_SITE, *(path for path in paths if path != _SITE)]),
        _SETTINGS: json.dumps(settings),
    }


def prefix() -> list[str]:
    """Return the words that put a command under the guard again, if this process is."""
    if _SETTINGS not in os.environ:
        return []
    settings = json.loads(os.environ[_SETTINGS])
    given = {'work_dir': settings['work_dir']} if settings['overrules_work_dir'] else {}
    words = [sys.executable, '-m', 'mmddp_guard', 'run']
    for name, value in {**given, **settings['options']}.items():
        words.append(f'--{name.replace("_", "-")}')
        if value is not True:
            words.append(str(value))
    return [*words, '--']


def activate() -> None:
    """Install the guard once torch is imported.

    That import is left to the script, which may set variables for it first.
    """
    if _SETTINGS in os.environ:
        settings = json.loads(os.environ[_SETTINGS])
        when_imported('torch', lambda torch: _install(torch, settings))


def _install(torch: Any, settings: Mapping[str, Any]) -> None:
    if torch.distributed.is_available():
        from mmddp_guard.hosts.script.models import Models

        Models(**settings).install()
