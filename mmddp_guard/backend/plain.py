"""Random states and tensors as built-in types, which can be stored and sent without pickle."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any, Mapping

import torch
from torch import Tensor

from mmddp_guard.backend import data
from mmddp_guard.backend.accelerator import Accelerator


def bytes_of(tensor: Tensor) -> bytes:
    """Return the memory of a contiguous tensor on the CPU."""
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def tensor_of(content: bytes, dtype: torch.dtype = torch.uint8) -> Tensor:
    size = torch.empty(0, dtype=dtype, device='cpu').element_size()
    tensor = torch.empty(len(content) // size, dtype=dtype, device='cpu')
    ctypes.memmove(tensor.data_ptr(), content, tensor.numel() * size)
    return tensor


def random_state(accelerator: Accelerator) -> dict[str, Any]:
    state: dict[str, Any] = data.random_state(accelerator)
    if isinstance(state['numpy'], tuple):
        name, words, *rest = state['numpy']
        state['numpy'] = (name, words.tobytes(), *rest)
    else:  # numpy is not imported, or its global generator has been replaced
        state['numpy'] = None
    for name in ('torch', 'device'):
        if state[name] is not None:
            state[name] = bytes_of(state[name])
    return state


def native_random_state(plain: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state in the types that ``random``, numpy and torch take."""
    state = dict(plain)
    if state['numpy'] is not None:
        name, words, *rest = state['numpy']
        state['numpy'] = (name, importlib.import_module('numpy').frombuffer(words, 'uint32'), *rest)
    for name in ('torch', 'device'):
        if state[name] is not None:
            state[name] = tensor_of(state[name])
    return state


def set_random_state(plain: Mapping[str, Any], accelerator: Accelerator) -> None:
    data.set_random_state(native_random_state(plain), accelerator)
