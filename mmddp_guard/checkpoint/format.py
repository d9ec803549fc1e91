"""How a host saves and resumes, and how a plain loop does."""

from __future__ import annotations

import os
from typing import Any, Mapping

import torch
from torch import nn

from mmddp_guard.backend import plain
from mmddp_guard.backend.autograd import GradScaler
from mmddp_guard.checkpoint.rank_state import RankState, RankStateKeeper, decode_rank_state
from mmddp_guard.records.captures import Recipe
from mmddp_guard.state import Updates

CHECKPOINT_FORMAT = 1


class CheckpointFormat:
    """How a host saves and resumes. Only the ``note_*`` methods run in the training thread.

    Attributes:
        unit: The host's word for a step, as in its file names.
        extension: It is empty if ``write`` makes a folder.
        follows_swaps: The host knows when an EMA's weights are in the model.
        keeps_rank_state: The host can resume each rank's random state, so the guard records it.
        keeper: What records that on this rank. The guard sets it.
        rank_states: What the ranks have recorded for the step that ``write`` is about to save.
    """

    unit, extension = 'step', '.pth'
    follows_swaps = keeps_rank_state = False
    keeper: RankStateKeeper | None = None
    rank_states: Mapping[int, bytes] = {}
    _latest = _compared = ''

    def write(self, path: str, step: int, scaler: GradScaler | None) -> None:
        raise NotImplementedError

    def resume_command(self, path: str) -> str:
        raise NotImplementedError

    def states_of_ranks(self, step: int) -> dict[int, RankState]:
        """Return the ranks' states after this step. A rank that has left none is left out."""
        states = {rank: decode_rank_state(content) for rank, content in self.rank_states.items()}
        if self.keeper is not None and self.keeper.latest['step'] == step:
            states[self.keeper.rank] = dict(self.keeper.latest)
        return states

    def random_states(self, step: int) -> dict[int, dict[str, Any]]:
        """Return each rank's generators, under 'python', 'numpy', 'torch' and 'device'."""
        states = self.states_of_ranks(step).items()
        return {rank: plain.native_random_state(state['random']) for rank, state in states}

    def recipe(self) -> Recipe | None:
        """Return what ``mmddp-guard replay`` builds the model from."""
        return None

    def obstacle(self) -> str:
        """Return why the model does not hold the training state just now, if so."""
        return ''

    def make_latest(self, path: str) -> None:
        """Point the host's automatic resume at this file."""

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        """Return the last good checkpoint, and its resume command if that is known."""
        path = self._compared if has_drifted else self._latest
        return path if os.path.isfile(path) else '', ''

    def note_saved(self, path: str, was_compared: bool) -> None:
        if was_compared:
            self._compared = path
        elif path == self._compared:
            self._compared = ''
        self._latest = path

    def note_nonfinite(self, path: str) -> None:
        """Note that this file's buffers are not finite."""
        if path == self._latest:
            self._latest = ''
        if path == self._compared:
            self._compared = ''

    def note_equal(self) -> None:
        """Note that the ranks' weights are equal, so that they were at the last save too."""
        self._compared = self._latest


class PlainCheckpoints(CheckpointFormat):
    def __init__(self, module: nn.Module, updates: Updates) -> None:
        self._module, self._updates = module, updates

    def write(self, path: str, step: int, scaler: GradScaler | None) -> None:
        states = [optimizer.state_dict() for optimizer in self._updates.optimizers]
        content = {
            'format': CHECKPOINT_FORMAT,
            'step': step,
            'model': self._module.state_dict(),
            'optimizer': states[0] if len(states) == 1 else states,
        }
        if scaler is not None:
            content['scaler'] = scaler.state_dict()
        torch.save(content, path)

    def resume_command(self, path: str) -> str:
        statements = [
            f"state = torch.load({path!r}, map_location='cpu')",
            "getattr(model, 'module', model).load_state_dict(state['model'])",
        ]
        if len(self._updates.optimizers) > 1:
            statements.append(
                "[o.load_state_dict(s) for o, s in zip(optimizers, state['optimizer'])]"
            )
        else:
            statements.append("optimizer.load_state_dict(state['optimizer'])")
        if self._updates.scaler is not None:
            statements.append("scaler.load_state_dict(state['scaler'])")
        return '; '.join(statements)
