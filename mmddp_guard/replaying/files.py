"""Reads a capture's batches and weights, and puts the weights into a model."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import nn

from mmddp_guard import backend
from mmddp_guard.backend import archive
from mmddp_guard.checkpoint.capture import is_setting
from mmddp_guard.records import captures
from mmddp_guard.records.captures import CannotReplay

_WRAPPER_NAMES = re.compile(r'(^|(?<=\.))(_orig_mod|module)(\.|$)')


def read(path: Path, what: str) -> Any:
    problem = captures.read_header(path).problem
    if problem:
        raise CannotReplay(f'the run could not store {what}: {problem}.')
    try:
        with zipfile.ZipFile(path) as file:
            return archive.load(file)
    except captures.DAMAGE as error:
        raise captures.damaged(path, error) from None


def _unwrapped(by_name: Mapping[str, object]) -> dict[str, Any]:
    return {_WRAPPER_NAMES.sub('', name).rstrip('.'): value for name, value in by_name.items()}


class StoredWeights:
    """Holds the weights of the captured step.

    Each run of the step begins from these, since it changes buffers and counters.
    """

    def __init__(self, folder: Path, header: captures.Header, model: nn.Module) -> None:
        path = folder / captures.weights_name(header.step)
        self.are_the_runs = path.exists()
        if self.are_the_runs:
            content = read(path, 'the weights')
        elif header.broke_device:  # a bad index seldom depends on the weights
            state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            content = {'state': state, 'settings': {}, 'frozen': []}
        else:
            raise CannotReplay(
                f'{path} is missing. If the nodes share no disk, copy it from the node that has it.'
            )
        self._state, self._settings = _unwrapped(content['state']), _unwrapped(content['settings'])
        self._frozen = set(_unwrapped(dict.fromkeys(content['frozen'])))

    def load_into(self, model: nn.Module) -> None:
        """Copy the stored weights and settings into ``model``.

        It avoids ``load_state_dict``, in which old models rename keys by a version that we lack.
        """
        for name, tensor in _unwrapped(model.state_dict(keep_vars=True)).items():
            stored = self._state.get(name)
            if not backend.has_own_data(tensor):
                continue
            if stored is None or (
                isinstance(tensor, nn.Parameter) and stored.shape != tensor.shape
            ):
                found = 'no such weight' if stored is None else f'one of {list(stored.shape)}'
                raise CannotReplay(
                    'this is another model than the run had. '
                    f'It has {name} of {list(tensor.shape)}, and the capture has {found}.'
                )
            tensor.data = stored.to(tensor.device, copy=True)
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                tensor.grad, tensor.requires_grad = None, name not in self._frozen
        is_on_device = any(map(backend.is_on_device, model.parameters()))
        for name, part in _unwrapped(dict(model.named_modules())).items():
            for key, value in self._settings.get(name, {}).items():
                current = vars(part).get(key, '')
                if (current is None or is_setting(current)) and (
                    is_on_device or key != 'fp16_enabled'
                ):
                    vars(part)[key] = value


def moved(value: object, device: torch.device, depth: int = 8) -> object:
    """Return ``value`` with its tensors on ``device``.

    Dicts and objects are changed in place. Tensors, lists and tuples are not.
    """
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if depth and isinstance(value, (list, tuple)):
        parts = [moved(part, device, depth - 1) for part in value]
        return tuple.__new__(type(value), parts) if isinstance(value, tuple) else parts
    table = value if isinstance(value, dict) else getattr(value, '__dict__', {})
    for key in list(table) if depth else ():
        table[key] = moved(table[key], device, depth - 1)
    return value
