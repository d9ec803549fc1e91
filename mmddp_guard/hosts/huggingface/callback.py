"""The guard as a callback of the ``Trainer``."""

from __future__ import annotations

import contextlib
import logging
import sys
import traceback
from typing import Any, Mapping

import torch

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.records import TOTAL, Phase
from mmddp_guard.errors import GuardError
from mmddp_guard.guard import Guard
from mmddp_guard.hosts.huggingface.checkpoints import TrainerCheckpoints
from mmddp_guard.hosts.huggingface.images import Images
from mmddp_guard.hosts.huggingface.parallel import split_by_sample
from mmddp_guard.hosts.open_step import OpenStep
from mmddp_guard.options import Options
from mmddp_guard.patching import Patches

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError(
        f'mmddp_guard: DDPGuardCallback needs {error.name}. '
        'Run: pip install transformers accelerate'
    ) from error

_unfinished: set[_Training] = set()


class DDPGuardCallback(TrainerCallback):  # type: ignore[misc]
    """``Trainer(..., callbacks=[DDPGuardCallback()])`` guards training, however it is launched.

    Args:
        **options: See :class:`mmddp_guard.options.Options`.
    """

    def __init__(self, **options: Any) -> None:
        Options.checked(options)
        self.options = options
        self._training: _Training | None = None

    def on_init_end(self, *_: Any, **__: Any) -> None:
        split_by_sample(_calling_trainers()[0])

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer, *outer = _calling_trainers()
        for training in list(_unfinished):  # a train() that raised told no callback
            if not any(training.trainer is own for own in outer):
                training.close()
        self._training = None
        callbacks = trainer.callback_handler.callbacks
        if next(own for own in callbacks if isinstance(own, DDPGuardCallback)) is self:
            if type(trainer.model_wrapped) is torch.nn.DataParallel:  # added by add_callback()
                split_by_sample(trainer)._wrap_model(trainer.model_wrapped)
            self._training = _Training(trainer, self.options)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self._training is not None:
            self._training.step.end()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.on_substep_end()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._training is not None:
            self._training.step.end()
            self._training.guard.check_weights()  # the script is about to save them
        self._close()

    def _close(self) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.close()


def _calling_trainers() -> list[Any]:
    """Innermost first. A callback is told neither the trainer nor the DDP wrapper."""
    found = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ('self',):
            caller = frame.f_locals.get('self')
            if hasattr(caller, 'callback_handler') and hasattr(caller, 'training_step'):
                found[id(caller)] = caller
    if not found:
        raise GuardError('DDPGuardCallback must be called by a transformers Trainer.')
    return list(found.values())


class _Training:
    """One call of ``train()``. A step is a micro-batch."""

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self.trainer, self._patches = trainer, Patches()
        optimizer = trainer.optimizer
        if type(optimizer).__module__.startswith('accelerate'):
            optimizer = optimizer.optimizer  # the one that the scaler is given
        # Below transformers' own logger, so that it has the Trainer's level and handlers.
        logger = logging.getLogger('transformers.mmddp_guard')
        group, default = torch_compat.default_group(), type(trainer.args).ddp_timeout
        if group is not None and trainer.args.ddp_timeout == default:
            torch_compat.note_framework_default(group, default)
        self.guard = guard = Guard(
            trainer.model_wrapped, optimizer, trainer.args.output_dir, logger=logger, **options
        )
        guard.steps = trainer.state.global_step * trainer.args.gradient_accumulation_steps
        self.step = OpenStep(guard)
        self._is_in_batch = False
        guard.protection.rescue.host = self._checkpoints = TrainerCheckpoints(
            trainer, optimizer, guard.protection.progress
        )
        if guard.oversight.watch is not None:
            guard.oversight.watch.set_timeout_setting('ddp_timeout in TrainingArguments')
            guard.oversight.watch.backwards.after = Phase.BETWEEN  # other callbacks may take long
        _unfinished.add(self)
        self._images = Images(self._patches)
        self._patches.wrap(trainer, 'training_step', self._training_step)
        self._patches.wrap(trainer, 'compute_loss', self._compute_loss)
        self._patches.wrap(trainer, '_save_checkpoint', self._save_checkpoint)
        self._patches.wrap(trainer, 'log', self._log)

    def _training_step(self, original: Any, model: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
        guard, state = self.guard, self.trainer.state
        self.step.begin(f'update {state.global_step + 1} of {state.max_steps}')
        guard.note_images(*self._images.of(inputs))
        guard.protection.bad_steps.ends_window = bool(self.trainer.accelerator.sync_gradients)

        def forward_and_backward() -> Any:
            loss = original(model, inputs, *args, **kw)
            guard.protection.bad_steps.settle()
            return loss

        self._is_in_batch = True
        try:
            loss = self.step.attempt(forward_and_backward, lambda: None)
        finally:
            self._is_in_batch = False
        if not guard.dropped:
            return loss
        guard.protection.updates.mute()
        # The Trainer logs its running mean in place of a NaN.
        filler = float('nan') if self.trainer.args.logging_nan_inf_filter else 0.0
        return torch.full((), filler, device=self.trainer.args.device)

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass may ask for the outputs too, and build the step's loss from several calls.
        loss = original(*args, **kwargs)
        if not self._is_in_batch or isinstance(loss, tuple):
            return loss
        total, _ = self.guard.parse_losses({TOTAL: loss})
        return loss if getattr(loss, 'requires_grad', False) and loss.dim() else total

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.step.end()
        is_compared = self._is_save_planned()
        if is_compared:
            self.guard.check_weights()
        result = original(*args, **kwargs)
        self._checkpoints.note_checkpoint(is_compared)
        return result

    def _is_save_planned(self) -> bool:
        """Another callback might ask for a save on one rank alone."""
        state, args = self.trainer.state, self.trainer.args
        if args.save_strategy == 'steps':
            return bool(state.global_step % (state.save_steps or 1) == 0)
        return bool(args.save_strategy == 'epoch' and float(state.epoch or 0).is_integer())

    def _log(self, original: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if TOTAL in logs:
            logs.update(self.guard.scalars())
        return original(logs, *args, **kwargs)

    def close(self) -> None:
        _unfinished.discard(self)
        with contextlib.closing(self.guard):
            self._patches.undo()
            self.step.end()
