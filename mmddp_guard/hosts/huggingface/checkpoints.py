"""The emergency checkpoint as a folder from which the ``Trainer`` resumes."""

from __future__ import annotations

import copy
import os
import time
from typing import Any, Callable

import torch

from mmddp_guard.protection.checkpoints import Checkpoints
from mmddp_guard.protection.progress import Progress

_CALLBACKS_SECONDS = 1.0


class TrainerCheckpoints(Checkpoints):
    extension = ''

    def __init__(self, trainer: Any, optimizer: Any, progress: Progress) -> None:
        super().__init__(trainer.model, [optimizer])
        self._trainer, self._progress = trainer, progress
        self._earlier_state: Any = None

    def snapshot(self) -> Callable[[], None]:
        trainer = self._trainer
        state, schedule = copy.copy(trainer.state), trainer.lr_scheduler.state_dict()

        def restore() -> None:
            self._earlier_state = state
            trainer.lr_scheduler.load_state_dict(schedule)

        return restore

    def write(self, path: str, step: int) -> None:
        trainer, deadline = self._trainer, time.monotonic() + _CALLBACKS_SECONDS
        # The scheduler and the Trainer's count follow the update a moment later.
        while self._progress.in_step and self._progress.steps == step:
            if time.monotonic() > deadline:
                raise TimeoutError('the Trainer has not finished its step')
            time.sleep(0.01)
        os.makedirs(path)
        # Not save_pretrained(), which writes on rank 0 alone.
        torch.save(trainer.model.state_dict(), os.path.join(path, 'pytorch_model.bin'))
        config = getattr(trainer.model, 'config', None)
        if config is not None and hasattr(config, 'to_json_file'):
            config.to_json_file(os.path.join(path, 'config.json'))
        parts = dict(optimizer=self._optimizers[0], scheduler=trainer.lr_scheduler)
        for name, part in {**parts, 'scaler': self.scaler}.items():
            if part is not None:
                torch.save(part.state_dict(), os.path.join(path, f'{name}.pt'))
        (self._earlier_state or trainer.state).save_to_json(
            os.path.join(path, 'trainer_state.json')
        )

    def resume_command(self, path: str) -> str:
        return f'trainer.train(resume_from_checkpoint={path!r})'

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        path = self._compared if has_drifted else self._latest
        return (path, self.resume_command(path)) if os.path.isdir(path) else ('', '')

    def note_checkpoint(self, was_compared: bool) -> None:
        args, state = self._trainer.args, self._trainer.state
        folder = os.path.join(args.output_dir, f'checkpoint-{state.global_step}')
        super().note_saved(os.path.abspath(folder), was_compared)

    def note_saved(self, path: str, was_compared: bool) -> None:
        """A file that the script saves itself is none that the Trainer resumes from."""
