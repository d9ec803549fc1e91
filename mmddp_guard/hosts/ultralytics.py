"""Ultralytics' numbers for a step, and an emergency checkpoint in the form of its ``last.pt``."""

from __future__ import annotations

import copy
import os
import shlex
import sys
import weakref
from typing import Any

import torch

from mmddp_guard import backend
from mmddp_guard.host import CheckpointFormat
from mmddp_guard.hosts.script.steps import CountsSteps


class UltralyticsCheckpoints(CheckpointFormat, CountsSteps):
    """Numbers Ultralytics' steps, and writes a checkpoint in the form of its ``last.pt``.

    Its loop has no function for one step, so the steps are found as in any script.
    """

    extension = '.pt'

    def __init__(self, trainer: object) -> None:
        self._trainer = weakref.proxy(trainer)
        self._epoch, self._index = -1, 0
        self._means: list[Any] = []  # the epoch's mean losses, before each of the latest batches

    def next_step(self) -> tuple[int, str] | None:
        trainer = self._trainer
        if not hasattr(trainer, 'epoch'):
            return None
        self._index = self._index + 1 if trainer.epoch == self._epoch else 1
        self._means = [*(self._means if self._index > 1 else ()), getattr(trainer, 'tloss', None)]
        del self._means[: -getattr(trainer, 'accumulate', 1) - 1]
        self._epoch, batches = trainer.epoch, len(trainer.train_loader)
        return (
            self._epoch * batches + self._index,
            f'epoch {self._epoch + 1}, iteration {self._index}',
        )

    def after_drop(self) -> None:
        """Go back to the latest finite means, if the epoch has had any."""
        for means in [self._trainer.tloss, *reversed(self._means)]:
            if means is not None and backend.are_finite(t for _, t in backend.tensors_in(means)):
                self._trainer.tloss = means
                return

    def write(self, path: str, step: int, scaler: object) -> None:
        trainer = self._trainer
        # It resumes after a finished epoch, and refuses to resume before the first.
        finished = max(step // len(trainer.train_loader), 1)
        # Up to 8.3, only rank 0 has an EMA. Another rank's file starts one from the weights.
        ema = trainer.ema
        model = _without_criterion(ema.ema if ema else trainer.model.module)
        content = {
            'epoch': finished - 1,
            'best_fitness': trainer.best_fitness,
            'model': model,  # 8.0 reads the architecture from it
            'ema': model,
            'updates': ema.updates if ema else 0,
            'optimizer': trainer.optimizer.state_dict(),
            'scaler': trainer.scaler.state_dict(),
            'train_args': vars(trainer.args),
            'version': sys.modules['ultralytics'].__version__,
        }
        torch.save(content, path)

    def resume_command(self, path: str) -> str:
        return f'yolo train resume model={shlex.quote(path)}'

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        path = os.path.abspath(self._trainer.last)
        return (path, self.resume_command(path)) if os.path.isfile(path) else ('', '')


def _without_criterion(model: Any) -> object:
    model = copy.copy(model)
    vars(model)['criterion'] = None
    model._modules = {name: child for name, child in model._modules.items() if name != 'criterion'}
    return model
