"""detectron2's ``SimpleTrainer`` and ``AMPTrainer``, also inside a ``DefaultTrainer``."""

from __future__ import annotations

import logging
import math
import os
from typing import Any, Mapping

import torch
from torch import Tensor

from mmddp_guard.host import CheckpointFormat, Host
from mmddp_guard.hosts.checkpoints import JobCommand, await_hooks
from mmddp_guard.hosts.script import fallback
from mmddp_guard.patching import Original
from mmddp_guard.records import store
from mmddp_guard.records.schema import TOTAL

_MODEL_LOSS_KEY = "the model's 'loss'"  # which here is one part of the total


def _stepper(trainer: object) -> Any:
    return vars(trainer).get('_trainer', trainer)


def has_stock_step(trainer: Any) -> bool:
    """Return whether the trainer runs detectron2's stock step.

    Another ``run_step`` may weigh the losses, or run several forwards.
    """
    steps = (type(owner).run_step for owner in (trainer, _stepper(trainer)))
    is_stock = all(step.__module__.startswith('detectron2.engine') for step in steps)
    return is_stock and not getattr(_stepper(trainer), 'async_write_metrics', False)


def missing_names(trainer: object) -> list[str]:
    missing = fallback.missing_names(_stepper(trainer), 'model optimizer _write_metrics')
    return missing + fallback.missing_names(trainer, 'iter _hooks')


class Detectron2Host(Host):
    """Guards one call of ``train()``."""

    timeout_setting = 'timeout in detectron2.engine.launch'

    def __init__(
        self, trainer: Any, work_dir: str, logger: logging.Logger, options: Mapping[str, object]
    ) -> None:
        self._trainer, stepper = trainer, _stepper(trainer)
        model, checkpoints = stepper.model, Detectron2Checkpoints(trainer)
        super().__init__(model, stepper.optimizer, work_dir, logger, options, checkpoints)
        self._log_vars: dict[str, float] = {}
        self._has_batch = False
        self.patches.wrap(stepper, 'run_step', self._run_step)
        self.patches.wrap(stepper, '_write_metrics', self._write_metrics)
        self.patches.on_undo(model.register_forward_pre_hook(self._before_forward).remove)
        self.patches.on_undo(model.register_forward_hook(self._after_forward).remove)

    def _run_step(self, original: Original) -> None:
        """Run the trainer's step.

        The guard's step begins at the forward, so that an error of the loader is none to drop.
        """
        self._has_batch = True
        try:
            self.attempt(original, lambda: None)
        finally:
            self._has_batch = False
        self.end_step()

    def _before_forward(self, _: object, inputs: tuple[object, ...]) -> None:
        if self._has_batch and not self.guard.in_step:
            self.guard.steps = self._trainer.iter
            self.begin_step(f'iteration {self._trainer.iter}', inputs[0], may_drop=True)

    def _after_forward(self, _: object, __: object, losses: Any) -> object:
        if not (self._has_batch and self.guard.in_step):
            return None
        parts = {'total_loss': losses} if isinstance(losses, Tensor) else dict(losses or {})
        named = {_MODEL_LOSS_KEY if key == TOTAL else key: loss for key, loss in parts.items()}
        total, self._log_vars = self.take_loss(sum(parts.values()), named)
        return total  # which the stock step takes as it does a model's single loss

    def _write_metrics(self, original: Original, _: object, *args: object, **kw: object) -> None:
        """Write the losses' means over the ranks, if they are finite.

        Stock needs the same keys on all ranks, and would blame rank 0 for any rank's NaN.
        """
        self.decide()
        means = {key: value for key, value in self._log_vars.items() if key != TOTAL}
        means = {TOTAL if key == _MODEL_LOSS_KEY else key: value for key, value in means.items()}
        total = self._log_vars[TOTAL]
        if all(map(math.isfinite, [total, *means.values()])):
            means = means or {'total_loss': total}
            original(
                {key: torch.tensor(value, dtype=torch.float64) for key, value in means.items()},
                *args,
                **kw,
            )


class Detectron2Checkpoints(CheckpointFormat):
    unit = 'iter'

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._command = trainer, JobCommand()
        holders = (vars(owner) for owner in (trainer, *trainer._hooks))
        self._checkpointer = next(
            filter(None, (attributes.get('checkpointer') for attributes in holders)), None
        )

    def write(self, path: str, step: int, scaler: object) -> None:
        trainer = self._trainer
        await_hooks(lambda: trainer.iter >= step)
        model = _stepper(trainer).model
        content = {
            'model': getattr(model, 'module', model).state_dict(),
            'trainer': {**trainer.state_dict(), 'iteration': step - 1},
            'iteration': step - 1,
        }
        torch.save(content, path)

    def make_latest(self, path: str) -> None:
        if self._checkpointer is not None and self._checkpointer.save_dir:
            store.write_whole(os.path.join(self._checkpointer.save_dir, 'last_checkpoint'), path)

    def resume_command(self, path: str) -> str:
        return self._command.for_detectron2()
