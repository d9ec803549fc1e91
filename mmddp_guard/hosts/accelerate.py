"""The emergency checkpoint of a loop that uses accelerate, for its ``load_state``."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

import torch

from mmddp_guard.host import CheckpointFormat
from mmddp_guard.patching import Original, Patches


class AccelerateCheckpoints(CheckpointFormat):
    """Writes a checkpoint for accelerate's ``load_state``.

    It does not use ``save_state``, which waits for all ranks and writes on rank 0 alone.
    """

    extension = ''

    def __init__(self, accelerator: object) -> None:
        self._accelerator = weakref.proxy(accelerator)

    def write(self, path: str, step: int, scaler: object) -> None:
        accelerator = self._accelerator
        os.makedirs(path)
        weights = [model.state_dict() for model in accelerator._models]
        _run_save_hooks(accelerator, weights, path)
        for number, state in enumerate(weights):
            torch.save(state, os.path.join(path, _file_name('pytorch_model', number)))
        parts = {'scaler.pt': accelerator.scaler} if accelerator.scaler is not None else {}
        for stem, objects in (
            ('optimizer', accelerator._optimizers),
            ('scheduler', accelerator._schedulers),
        ):
            for number, part in enumerate(objects):
                parts[_file_name(stem, number)] = part
        for number, custom in enumerate(accelerator._custom_objects):
            parts[f'custom_checkpoint_{number}.pkl'] = custom
        for name, part in parts.items():
            torch.save(part.state_dict(), os.path.join(path, name))

    def resume_command(self, path: str) -> str:
        return f'accelerator.load_state({path!r})'

    def note_saved(self, path: str, was_compared: bool) -> None:
        """Ignore a file that the script saves itself, since ``load_state`` does not take it."""


def _file_name(stem: str, number: int) -> str:
    return f'{stem}_{number}.bin' if number else f'{stem}.bin'


def _run_save_hooks(accelerator: Any, weights: list[object], path: str) -> None:
    """Let the script's hooks write the files that its load hooks read, and take from ``weights``.

    Such hooks write on the main process alone. So this thread counts as that, and never waits.
    """
    kind, saving_thread, patches = accelerator.__class__, threading.get_ident(), Patches()

    def is_saving() -> bool:
        return threading.get_ident() == saving_thread

    def true_while_saving(usual: property) -> property:
        return property(lambda owner: is_saving() or usual.__get__(owner))

    def wait(original: Original, *args: object) -> object:
        return None if is_saving() else original(*args)

    try:
        for name in ('is_main_process', 'is_local_main_process'):
            patches.set(kind, name, true_while_saving(getattr(kind, name)))
        patches.wrap(kind, 'wait_for_everyone', wait)
        for hook in getattr(accelerator, '_save_model_state_pre_hook', {}).values():
            hook(list(accelerator._models), weights, path)
    finally:
        patches.undo()
