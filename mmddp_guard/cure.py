"""Importing this module probes the node, and sets the variables that it is proven to need.

Name it in ``custom_imports``. It acts only under a launcher, and before the process group exists.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from typing import Any, Callable, Mapping

import torch

from mmddp_guard import hosts, torch_compat
from mmddp_guard.diagnosis.wording import printable
from mmddp_guard.doctor import memory, report, system, trials
from mmddp_guard.doctor.examination import Examiner
from mmddp_guard.doctor.survey import survey
from mmddp_guard.hosts import cpu
from mmddp_guard.patching import Patches

_DONE = 'MMDDP_GUARD_CURED'  # for the processes that a rank starts


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, '') for name in names)
    return next((int(value) for value in values if value.isdigit()), None)


def _say(text: str) -> None:
    """The host's logger does not exist yet."""
    if not _number('LOCAL_RANK', 'SLURM_LOCALID', 'OMPI_COMM_WORLD_LOCAL_RANK'):
        print(printable(f'mmddp_guard: {text}'), file=sys.stderr, flush=True)


def _probe(backend: str, size: int | None, one_node: bool) -> dict[str, Any]:
    facts = survey()
    gpus = facts.torch.gpus or 0
    if backend == 'nccl' and not gpus:
        return _answer(False, {}, f'this node was not probed: {facts.torch.error}.')
    size = (size or 2) if backend == 'gloo' else min(size or gpus, gpus)
    run = functools.partial(trials.run, backend)
    found = Examiner(facts, backend, size, run).examine_for_a_job(one_node)
    if found.first.passed:
        return _answer(True, {}, f'this node needs no setting: it {report.describe(found.first)}.')
    fault = f'the probe {report.describe(found.first)}'
    if found.cure is None:
        advice = 'No added setting helped, and yours are never overridden. Run mmddp-guard doctor.'
        return _answer(False, {}, f'{fault}. {advice}')
    changes = found.cure.changes
    text = f'Without that {fault}, and with it {report.describe(found.cure)}.'
    return _answer(True, changes, f'set {_listed(changes)} for this job. {text}')


def _answer(proven: bool, settings: Mapping[str, Any], text: str) -> dict[str, Any]:
    return {'proven': proven, 'settings': dict(settings), 'text': text}


def _listed(settings: Mapping[str, Any]) -> str:
    return ' '.join(f'{name}={value}' for name, value in settings.items())


def _add(settings: Mapping[str, str]) -> dict[str, str]:
    own = system.settings(os.environ)
    added = {name: value for name, value in settings.items() if name not in own}
    os.environ.update(added)
    return added


def _share_between_nodes(settings: Mapping[str, str]) -> None:
    """Through the store, just before the first group is made."""
    patches = Patches()

    def create(run: Callable[[], Any], store: Any, rank: int, size: int, is_default: bool) -> Any:
        if is_default:
            patches.undo()
            store.set(f'mmddp_guard/cure/{rank}', json.dumps(settings))
            for other in range(size):
                added = _add(json.loads(store.get(f'mmddp_guard/cure/{other}')))
                if added:
                    _say(f"set {_listed(added)} for this job, as rank {other}'s node needs it.")
        return run()

    torch_compat.intercept_group_creation(patches, create)


def _apply() -> None:
    if not hosts.is_launched() or _DONE in os.environ:
        return
    if torch_compat.default_group() is not None:
        _say('mmddp_guard.cure does nothing, as it was imported after init_process_group.')
        return
    os.environ[_DONE] = '1'
    backend = 'gloo' if cpu.is_requested() else 'nccl'
    size = _number('LOCAL_WORLD_SIZE', 'SLURM_NTASKS_PER_NODE', 'OMPI_COMM_WORLD_LOCAL_SIZE')
    one_node = size == _number('WORLD_SIZE', 'SLURM_NTASKS', 'OMPI_COMM_WORLD_SIZE')
    settings: Mapping[str, str] = {}
    try:
        key = memory.key_of(survey(with_torch=False), torch.__version__, backend, size, one_node)
        job = f'{os.getppid()} {os.environ.get("MASTER_PORT")}'
        answer = memory.recall(key, job, functools.partial(_probe, backend, size, one_node))
        settings = _add(answer['settings'])
        _say(answer['text'])
    except OSError as error:
        _say(f'this node was not probed: {error}.')
    if not one_node:
        _share_between_nodes(settings)


_apply()
