"""Stores tensors in nested containers without pickle, so that loading runs no stored code.

An archive is a zip file: ``content.json``, and one member with the bytes of each tensor.
"""

from __future__ import annotations

import ctypes
import dataclasses
import json
import os
import re
import sys
import types
import zipfile
from typing import Any, Mapping

import torch
from torch import Tensor

from mmddp_guard.backend.tensors import has_own_data

_CONTENT = 'content.json'
_DEEPEST = 32
# Where the frameworks keep the classes that only hold a sample's data.
_DATA_CLASSES = re.compile(r'\.(structures|data_container|tokenization_utils_base)\b')


class TooLarge(Exception):
    pass


def dump(content: object, archive: zipfile.ZipFile, most_bytes: float = float('inf')) -> None:
    """Write ``content`` to the archive, without launching a kernel.

    What cannot be stored, such as a function, becomes None.
    """
    tensors: dict[int, tuple[int, Tensor]] = {}
    tree = _encoded(content, tensors, _DEEPEST)
    size = sum(tensor.numel() * tensor.element_size() for _, tensor in tensors.values())
    if size > most_bytes:
        raise TooLarge(f'{size / 2**30:.1f} GiB, and the limit is {most_bytes / 2**30:g} GiB')
    archive.writestr(_CONTENT, json.dumps(tree))
    for number, tensor in tensors.values():
        host = tensor.detach().cpu().contiguous()
        with archive.open(f'{number}.bin', 'w', force_zip64=True) as member:
            member.write(_memory_of(host))


def _memory_of(tensor: Tensor) -> memoryview:
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_ubyte * size).from_address(tensor.data_ptr())).cast('B')


def _encoded(value: object, tensors: dict[int, tuple[int, Tensor]], depth: int) -> object:
    def encoded(part: object) -> object:
        return _encoded(part, tensors, depth - 1)

    numpy, kind = sys.modules.get('numpy'), type(value)
    if numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic)):
        if not value.ndim or value.dtype.kind not in 'biuf':
            return encoded(value.tolist())
        flat = numpy.ascontiguousarray(value).reshape(-1).view('uint8')
        return ['array', value.dtype.str, value.shape, encoded(torch.from_numpy(flat.copy()))]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Tensor):
        if value.is_sparse:
            value = value.detach().cpu().to_dense()
        if not has_own_data(value if kind is Tensor else value.as_subclass(Tensor)):
            return None
        number, _ = tensors.setdefault(id(value), (len(tensors), value))
        return ['tensor', number, str(value.dtype).rpartition('.')[2], list(value.shape)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not depth or callable(value) or isinstance(value, types.ModuleType):
        return None
    name = kind.__module__, kind.__qualname__
    if isinstance(value, tuple) and hasattr(kind, '_fields'):
        return ['object', *name, encoded(dict(zip(kind._fields, value)))]
    if isinstance(value, dict) or (isinstance(value, Mapping) and not _holds_data(kind)):
        return ['dict', *([encoded(key), encoded(part)] for key, part in value.items())]
    for sequence in (list, tuple, set):
        if isinstance(value, sequence):
            return [sequence.__name__, *map(encoded, value)]
    return ['object', *name, encoded(vars(value))] if hasattr(value, '__dict__') else None


def is_framework_data(kind: type) -> bool:
    """Return whether this is a framework's class that only holds a sample's data."""
    return any(_DATA_CLASSES.search(base.__module__) for base in kind.__mro__)


def _holds_data(kind: type) -> bool:
    is_data = is_framework_data(kind) or dataclasses.is_dataclass(kind)
    return is_data and not hasattr(kind, '__del__')


def load(archive: zipfile.ZipFile) -> Any:
    """Read an archive's content onto the CPU.

    Damage raises ``zipfile.BadZipFile``, or one of ``codec.MALFORMED``.
    """
    return _decoded(json.loads(archive.read(_CONTENT)), archive)


def _decoded(tree: object, archive: zipfile.ZipFile) -> Any:
    if not isinstance(tree, list):
        return tree
    tag, *parts = tree
    if tag == 'tensor':
        return _tensor(archive, *parts)
    if tag == 'array':
        import numpy

        return _decoded(parts[2], archive).numpy().view(numpy.dtype(parts[0])).reshape(parts[1])
    if tag == 'dict':
        return {_decoded(key, archive): _decoded(part, archive) for key, part in parts}
    if tag == 'object':
        return _object(parts[0], parts[1], _decoded(parts[2], archive))
    return {'list': list, 'tuple': tuple, 'set': set}[tag](
        _decoded(part, archive) for part in parts
    )


def _tensor(archive: zipfile.ZipFile, number: int, dtype: str, shape: list[int]) -> Tensor:
    data, like = archive.read(f'{number}.bin'), torch.empty(0, dtype=vars(torch)[dtype])
    if min(shape, default=0) < 0 or len(data) != torch.Size(shape).numel() * like.element_size():
        raise ValueError(f'tensor {number} has the wrong size')
    tensor = like.new_empty(shape)
    _memory_of(tensor)[:] = data
    return tensor


def _object(module: str, name: str, attributes: dict[str, object]) -> object:
    """Rebuild a named tuple or a data object, without an import or a call of its constructor.

    Any other class becomes a plain namespace.
    """
    kind: Any = sys.modules.get(module)
    for part in name.split('.'):
        kind = getattr(kind, '__dict__', {}).get(part)
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, '_fields'):
        return tuple.__new__(kind, attributes.values())
    is_data = isinstance(kind, type) and _holds_data(kind)
    made = object.__new__(kind) if is_data else types.SimpleNamespace()
    vars(made).update(attributes)
    return made
