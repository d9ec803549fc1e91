"""Importing this module probes the node, and sets the variables that it is proven to need.

Name it in ``custom_imports``. It acts only under a launcher, and before the process group exists.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import time
from typing import Dict, Mapping, NamedTuple

import torch

from mmddp_guard import backend, cpu_mode, hosts
from mmddp_guard.backend.events import NewGroup, Order, TorchEvents
from mmddp_guard.comm.channel import WaitPolicy
from mmddp_guard.comm.rendezvous import StoreExchange
from mmddp_guard.doctor import memory, report, survey, trials
from mmddp_guard.doctor.trials import CureSearch
from mmddp_guard.monitor import proc
from mmddp_guard.options import Options
from mmddp_guard.patching import Patches
from mmddp_guard.records.codec import Json
from mmddp_guard.wording import printable

_DONE = 'MMDDP_GUARD_CURED'  # for the processes that a rank starts
_STRAGGLER_SECONDS = 10  # by which a rank may import this later than the others
_NODES_SECONDS = 1800  # torch's own patience at start-up


class _Cure(NamedTuple):
    settings: Dict[str, str]


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, '') for name in names)
    return next((int(value) for value in values if value.isdigit()), None)


def _say(text: str) -> None:
    """Print a message to stderr on local rank 0. The framework's logger does not exist yet."""
    if not _number('LOCAL_RANK', 'SLURM_LOCALID', 'OMPI_COMM_WORLD_LOCAL_RANK'):
        print(printable(f'mmddp_guard: {text}'), file=sys.stderr, flush=True)


def _sizes() -> tuple[int | None, int | None]:
    """Return the number of ranks on this node, and in the job.

    Launchers nest, so both come from the innermost.
    """
    if 'RANK' in os.environ:
        flag = re.search(r'--nproc.per.node[= ](\d+)', ' '.join(proc.arguments(os.getppid())))
        local = _number('LOCAL_WORLD_SIZE') or (int(flag.group(1)) if flag else None)  # torch 1.7
        return local, _number('WORLD_SIZE')
    if 'OMPI_COMM_WORLD_RANK' in os.environ:
        return _number('OMPI_COMM_WORLD_LOCAL_SIZE'), _number('OMPI_COMM_WORLD_SIZE')
    return _number('SLURM_NTASKS_PER_NODE'), _number('SLURM_NTASKS')


def _probe(kind: str, size: int | None, one_node: bool) -> Json:
    notice = 'mmddp_guard: probing this node. That takes seconds, or minutes if it needs a cure.'
    print(notice, file=sys.stderr, flush=True)
    facts = survey.survey()
    gpus = facts.torch.gpus or 0
    if kind == 'nccl' and gpus < (size or 1):
        reason = facts.torch.error or f'a rank sees {gpus} of the {size} GPUs'
        return _answer(False, {}, f'this node was not probed: {reason}.')
    size = size or (2 if kind == 'gloo' else gpus)
    run = functools.partial(trials.run, kind)
    found = CureSearch(facts, kind, size, run).examine_for_a_job(one_node)
    if found.first.passed:
        return _answer(True, {}, f'this node needs no setting: it {report.describe(found.first)}.')
    fault = f'the probe {report.describe(found.first)}'
    if found.is_erratic:
        return _answer(False, {}, f'{fault}, and passed when it was repeated. Nothing was set.')
    if found.cure is None:
        advice = 'No added setting helped, and yours are never overridden. Run mmddp-guard doctor.'
        return _answer(False, {}, f'{fault}. {advice}')
    changes = found.cure.changes
    text = f'Without that {fault}, and with it {report.describe(found.cure)}.'
    return _answer(True, changes, f'set {_listed(changes)} for this job. {text}')


def _answer(proven: bool, settings: Mapping[str, object], text: str) -> Json:
    return {'proven': proven, 'settings': dict(settings), 'text': text}


def _listed(settings: Mapping[str, object]) -> str:
    return ' '.join(f'{name}={value}' for name, value in settings.items())


def _add(settings: Mapping[str, str]) -> dict[str, str]:
    already_set = survey.settings(os.environ)
    added = {name: value for name, value in settings.items() if name not in already_set}
    os.environ.update(added)
    return added


def _share_between_nodes(settings: Mapping[str, str]) -> None:
    """Exchange the nodes' settings through the store, just before the first group is made."""
    patches = Patches()

    def share(call: NewGroup) -> None:
        if call.is_default:
            patches.undo()
            policy = WaitPolicy(call.rank, Options().warn_after, _NODES_SECONDS)
            exchange = StoreExchange(call.store, range(call.size), policy)
            for other, theirs in exchange.meet(_Cure(dict(settings))).items():
                added = _add(theirs.settings)
                if added:
                    _say(f"set {_listed(added)} for this job, as rank {other}'s node needs it.")

    TorchEvents.new_group.listen(patches, Order.HOST, share)


def _apply() -> None:
    if not hosts.is_launched() or _DONE in os.environ:
        return
    if backend.default_group() is not None:
        _say('mmddp_guard.cure does nothing, as it was imported after init_process_group.')
        return
    os.environ[_DONE] = '1'
    kind = 'gloo' if cpu_mode.is_requested() else 'nccl'
    (size, world_size), since = _sizes(), time.time() - _STRAGGLER_SECONDS
    one_node = size == world_size
    settings: Mapping[str, str] = {}
    try:
        key = memory.key_of(
            survey.survey(with_torch=False), torch.__version__, kind, size, one_node
        )
        answer = memory.recall(key, since, functools.partial(_probe, kind, size, one_node))
        settings = _add(answer['settings'])
        _say(answer['text'])
    except OSError as error:
        _say(f'this node was not probed: {error}.')
    if not one_node:
        _share_between_nodes(settings)


_apply()
