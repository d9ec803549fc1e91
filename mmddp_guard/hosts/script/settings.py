"""How the flags of ``mmddp-guard run`` reach the ranks: through the environment."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Mapping

from mmddp_guard.options import RUN_VARIABLE

WORK_DIR = 'work_dirs'
_SITE_VARIABLE = 'MMDDP_GUARD_SITE'  # for mmddp_guard.pth, which outlasts a change of PYTHONPATH
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), 'site')


def environment(
    work_dir: str | None, options: Mapping[str, object], max_restarts: int = 0
) -> dict[str, str]:
    """Return the environment variables that put a command under the guard.

    Paths are absolute, since a rank may change its folder.
    """
    paths = os.environ['PYTHONPATH'].split(os.pathsep) if os.environ.get('PYTHONPATH') else []
    folder = os.path.abspath(work_dir or WORK_DIR)
    settings = {'work_dir': folder, 'options': options, 'overrules_work_dir': bool(work_dir)}
    settings['python'] = sys.executable  # under pipx, the job's own Python lacks the package
    for_torchrun = {}
    if max_restarts:
        settings['max_restarts'] = max_restarts
        # In older torch, the agent looks at its ranks only every 5 seconds.
        interval = os.environ.get('PET_MONITOR_INTERVAL', '0.1')
        for_torchrun = {'PET_MAX_RESTARTS': str(max_restarts), 'PET_MONITOR_INTERVAL': interval}
        # Restarted ranks must not find the dead ones' addresses in the agent's store.
        for_torchrun['TORCH_DISABLE_SHARE_RDZV_TCP_STORE'] = '1'
    return {
        **for_torchrun,
        'PYTHONPATH': os.pathsep.join([_SITE, *(path for path in paths if path != _SITE)]),
        _SITE_VARIABLE: _SITE,
        RUN_VARIABLE: json.dumps(settings),
    }


def given() -> dict[str, Any]:
    """Return the settings of the ``run`` that has started this process. Without one, none."""
    return dict(json.loads(os.environ.get(RUN_VARIABLE, '{}')))


def prefix() -> list[str]:
    """Return the words that put a command under the guard again, if this process is."""
    settings = given()
    if not settings:
        return []
    folder = {'work_dir': settings['work_dir']} if settings['overrules_work_dir'] else {}
    restarts = {'max_restarts': settings['max_restarts']} if 'max_restarts' in settings else {}
    words = [settings['python'], '-m', 'mmddp_guard', 'run']
    for name, value in {**folder, **restarts, **settings['options']}.items():
        words.append(f'--{name.replace("_", "-")}')
        if value is not True:
            words.append(str(value))
    return [*words, '--']
