"""What an emergency checkpoint needs to know of its host, and the format for a plain loop."""

from __future__ import annotations

import os
from typing import Any, Callable, Sequence

import torch
from torch import nn

CHECKPOINT_FORMAT = 1


class Checkpoints:
    """A host overrides these. Only ``snapshot`` and ``note_*`` run in the training thread.

    Attributes:
        unit: the host's word for a step, as in its file names.
        extension: empty if ``write`` makes a folder.
        follows_swaps: the host knows when an EMA's weights are in the model.
    """

    unit, extension = 'step', '.pth'
    follows_swaps = False

    def __init__(self, module: nn.Module, optimizers: Sequence[Any]) -> None:
        self._module, self._optimizers = module, optimizers
        self.scaler: Any = None
        self._latest = self._compared = ''

    def obstacle(self) -> str:
        """Why the model does not hold the training state just now, if so."""
        return ''

    def snapshot(self) -> Callable[[], None]:
        """Before an update on a GPU. The result restores the host's counters and schedules."""
        return lambda: None

    def write(self, path: str, step: int) -> None:
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        content = {
            'format': CHECKPOINT_FORMAT,
            'step': step,
            'model': self._module.state_dict(),
            'optimizer': states[0] if len(states) == 1 else states,
        }
        if self.scaler is not None:
            content['scaler'] = self.scaler.state_dict()
        torch.save(content, path)

    def make_latest(self, path: str) -> None:
        """Point the host's automatic resume at this file."""

    def resume_command(self, path: str) -> str:
        optimizers = "optimizer.load_state_dict(state['optimizer'])"
        if len(self._optimizers) > 1:
            optimizers = "[o.load_state_dict(s) for o, s in zip(optimizers, state['optimizer'])]"
        return (
            f"state = torch.load({path!r}, map_location='cpu'); "
            f"getattr(model, 'module', model).load_state_dict(state['model']); {optimizers}"
        ) + "; scaler.load_state_dict(state['scaler'])" * (self.scaler is not None)

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        """The path and its resume command. What a user's own file holds is not known."""
        path = self._compared if has_drifted else self._latest
        return path * os.path.isfile(path), ''

    def note_saved(self, path: str, was_compared: bool) -> None:
        if was_compared or path == self._compared:
            self._compared = path * was_compared
        self._latest = path

    def note_spoilt(self, path: str) -> None:
        """This file's buffers are not finite."""
        self._latest *= path != self._latest
        self._compared *= path != self._compared

    def note_equal(self) -> None:
        """The ranks' weights are equal, so they were at the last save too."""
        self._compared = self._latest
