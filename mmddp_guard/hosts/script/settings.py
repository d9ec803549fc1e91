"""How the flags of ``mmddp-guard run`` reach the ranks: through the environment."""

from __future__ import annotations

import json
import os
import sys
from typing import Mapping

WORK_DIR = 'work_dirs'
VARIABLE = 'MMDDP_GUARD_RUN'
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
        VARIABLE: json.dumps(settings),
    }


def prefix() -> list[str]:
    """Return the words that put a command under the guard again, if this process is."""
    if VARIABLE not in os.environ:
        return []
    settings = json.loads(os.environ[VARIABLE])
    given = {'work_dir': settings['work_dir']} if settings['overrules_work_dir'] else {}
    words = [sys.executable, '-m', 'mmddp_guard', 'run']
    for name, value in {**given, **settings['options']}.items():
        words.append(f'--{name.replace("_", "-")}')
        if value is not True:
            words.append(str(value))
    return [*words, '--']
