"""The emergency checkpoint of a loop that uses accelerate, for its ``load_state``."""

from __future__ import annotations

import os
import weakref

import torch

from mmddp_guard.host import CheckpointFormat


class AccelerateCheckpoints(CheckpointFormat):
    """Writes a checkpoint for accelerate's ``load_state``.

    It does not use ``save_state``, which waits for all ranks and writes on rank 0 alone.
    """

    extension = ''

    def __init__(self, accelerator: object) -> None:
        self._accelerator = weakref.proxy(accelerator)

    def write(self, path: str, step: int, scaler: object) -> None:
        accelerator = self._accelerator
        parts = {'scaler.pt': accelerator.scaler} if accelerator.scaler is not None else {}
        for stem, objects in (
            ('pytorch_model', accelerator._models),
            ('optimizer', accelerator._optimizers),
            ('scheduler', accelerator._schedulers),
        ):
            for number, part in enumerate(objects):
                parts[f'{stem}_{number}.bin' if number else f'{stem}.bin'] = part
        for number, custom in enumerate(accelerator._custom_objects):
            parts[f'custom_checkpoint_{number}.pkl'] = custom
        os.makedirs(path)
        for name, part in parts.items():
            torch.save(part.state_dict(), os.path.join(path, name))

    def resume_command(self, path: str) -> str:
        return f'accelerator.load_state({path!r})'

    def note_saved(self, path: str, was_compared: bool) -> None:
        """Ignore a file that the script saves itself, since ``load_state`` does not take it."""
