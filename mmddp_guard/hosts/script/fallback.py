"""Guards a framework as a plain script, if its version lacks a name that its host needs."""

from __future__ import annotations

import logging
import operator
from typing import Any, Iterable, Mapping

from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.hosts.script.steps import ScriptHost, Steps


def missing_names(owner: object, names: str) -> list[str]:
    """Return those of the dotted ``names`` that ``owner`` lacks, with its class before each."""
    missing = []
    for name in names.split():
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            missing.append(f'{type(owner).__name__}.{name}')
    return missing


def announce(logger: logging.Logger, framework: str, missing: Iterable[str]) -> None:
    if backend.ranks_and_own_rank(backend.default_group())[1] == 0:
        logger.warning(
            'mmddp_guard: this version of %s has no %s, so its DDP model is guarded as in a plain '
            'script. An emergency checkpoint then has the format of a plain loop.',
            framework,
            ' and no '.join(missing),
        )


class PlainScript:
    """Guards a DDP model that a framework has wrapped already, until ``close``."""

    def __init__(
        self,
        model: object,
        optimizers: Iterable[Any],
        work_dir: str,
        logger: logging.Logger,
        options: Mapping[str, object],
    ) -> None:
        self._steps, model = Steps(), backend.uncompiled(model)
        if isinstance(model, DistributedDataParallel) and 'reducer' in vars(model):
            for optimizer in filter(None, optimizers):
                self._steps.note_optimizer(optimizer)
            host = ScriptHost(model, self._steps, work_dir, logger, options, None)
            self._steps.models.append(host)

    def close(self) -> None:
        self._steps.close(lambda _: True)
