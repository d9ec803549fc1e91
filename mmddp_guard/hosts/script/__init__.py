"""Guards a job that knows nothing of the guard, in every Python process that it starts.

Ranks may come from a launcher, from ``multiprocessing`` or from ``subprocess``. All of those
inherit the environment, so the guard comes in through a ``sitecustomize`` on ``PYTHONPATH``. If the
job changes that variable, the installed ``mmddp_guard.pth`` puts it back on the path.
"""

from __future__ import annotations

import os
from typing import Any, Mapping

from mmddp_guard.hosts.script.settings import WORK_DIR, given
from mmddp_guard.patching import when_imported


def activate() -> None:
    """Install the guard once torch is imported.

    That import is left to the script, which may set variables for it first.
    """
    settings = given()
    if settings:
        del settings['python']
        if settings.pop('max_restarts', 0):
            from mmddp_guard.hosts.script import restarts

            restarts.prepare(settings['work_dir'])
        when_imported('torch', lambda torch: _install(torch, settings))


def activate_with_defaults() -> None:
    """Install the guard as ``mmddp-guard run`` does, unless that has started the job."""
    if not given():
        settings = {'work_dir': os.path.abspath(WORK_DIR), 'options': {}}
        when_imported('torch', lambda torch: _install(torch, settings))


def _install(torch: Any, settings: Mapping[str, Any]) -> None:
    if torch.distributed.is_available():
        from mmddp_guard.hosts.script.models import Models

        Models(**settings).install()
