"""Finds the samples in a batch of any shape: their names, images, boxes and labels."""

from __future__ import annotations

import collections
import contextlib
import copy
import pathlib
import re
import sys
import zlib
from typing import Any, Iterator, Mapping, Optional, Sequence, Tuple

from torch import Tensor, nn

from mmddp_guard import backend
from mmddp_guard.backend import archive

Image = Tuple[str, Optional[bool]]  # a name, and whether it has ground truth

_NAME_KEYS = 'img_path file_name filename im_file image_path file_path path paths files'.split()
_TRUTH_KEYS = ('instances', 'gt_instances', 'boxes', 'bboxes', 'class_labels', 'annotations')
_FILE = re.compile(r'\.[A-Za-z][A-Za-z0-9]{1,4}$')
_WRAPPER_KEYS = ('tensor', 'data', 'fields')
_DEEPEST, _WIDEST = 4, 16


# The functions that read a healthy step's batch run no code of the user's: a lazy field may draw
# random numbers, and even ``isinstance`` wakes a proxy.


def is_a(value: object, *kinds: type) -> bool:
    return issubclass(type(value), kinds)


def attributes_of(value: object) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, '__dict__')
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def fields_of(value: Any) -> dict[Any, Any]:
    """Return what a dict or a ``UserDict`` holds already, and nothing for any other object."""
    if type(value) is dict:
        return value
    if is_a(value, collections.UserDict):
        value = attributes_of(value).get('data')
    return dict(dict.items(value)) if is_a(value, dict) else {}


def items_of(value: Any) -> Sequence[Any]:
    """Return what a list or a tuple holds already, and nothing for any other object."""
    if type(value) in (list, tuple):
        return value  # type: ignore[no-any-return]
    if is_a(value, list):
        return list.copy(value)
    return list(tuple.__iter__(value)) if is_a(value, tuple) else ()


def is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get('numpy'), 'ndarray', None)


def is_name(value: object) -> bool:
    return is_a(value, str, pathlib.PurePath)


def images_in(batch: object, depth: int = _DEEPEST) -> list[Image]:
    """Return the names of a batch's images, and whether each has ground truth.

    The list is empty if nothing in the batch looks like a name. This does not wait for a GPU.
    """
    fields, items = fields_of(batch), items_of(batch)
    if fields:
        return _images_of_dict(fields) or _first_images(list(fields.values()), depth)
    if not (items and depth):
        return []
    if all(map(is_file, items)):
        return [(str(path), None) for path in items]
    if all(map(fields_of, items)):
        return [image for sample in items for image in images_in(sample, depth - 1)]
    return _first_images(items, depth)


def _first_images(parts: Sequence[object], depth: int) -> list[Image]:
    nested = (part for part in parts[:_WIDEST] if depth and not is_a(part, Tensor))
    return next(filter(None, (images_in(part, depth - 1) for part in nested)), [])


def is_file(value: object) -> bool:
    if is_a(value, str):
        return len(str(value)) < 1024 and bool(_FILE.search(str(value)[-6:]))
    return is_name(value)


def name_field(fields: Mapping[str, Any]) -> object:
    return next((fields[key] for key in _NAME_KEYS if key in fields), None)


def _host_values(value: Any) -> list[Any] | None:
    """Return the values of a plain tensor on the host, or of an array."""
    is_readable = type(value) is Tensor and not backend.is_on_device(value)
    return value.flatten().tolist() if is_readable or is_array(value) else None


def _images_of_dict(fields: Mapping[str, Any]) -> list[Image]:
    name = name_field(fields)
    paths = items_of(name)
    if paths and all(map(is_name, paths)):
        owners = _host_values(fields.get('batch_idx'))  # one for each box, as in Ultralytics
        return [(str(p), None if owners is None else at in owners) for at, p in enumerate(paths)]
    if name is None and 'image_id' in fields:
        given = fields['image_id']
        ids = [i for i in _host_values(given) or items_of(given) or [given] if is_a(i, int, str)]
        if len(ids) != 1:
            return [(f'image_id {image_id}', None) for image_id in ids]
        name = f'image_id {ids[0]}'
    if not is_name(name):
        return []
    counts = (count_of(fields[key]) for key in _TRUTH_KEYS if key in fields)
    count = next((count for count in counts if count is not None), None)
    return [(str(name), None if count is None else count > 0)]


def count_of(value: Any) -> int | None:
    """Return the number of rows or of boxes, if that can be asked without any effect."""
    if is_a(value, list, tuple):
        return len(items_of(value))
    if is_a(value, Tensor) or is_array(value):
        return len(value) if value.ndim else None
    if archive.is_framework_data(type(value)):
        with contextlib.suppress(NotImplementedError, TypeError):  # it has no fields
            return len(value)
    return None


def tensors_by_key(value: Any, key: str = '', depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in ``value``, with the innermost key or attribute that says what it is."""
    if is_a(value, Tensor):
        yield key, value
    elif depth and is_a(value, list, tuple):
        items = items_of(value)
        is_numbers = len(items) > _WIDEST and is_a(items[0], int, float, str)
        for part in () if is_numbers else items:
            yield from tensors_by_key(part, key, depth - 1)
    elif depth and not (is_a(value, nn.Module) or callable(value)):
        for name, part in list((fields_of(value) or attributes_of(value)).items()):
            field = str(name).lstrip('_')
            yield from tensors_by_key(part, key if field in _WRAPPER_KEYS else field, depth - 1)


def checksum_of(batch: object, images: Sequence[Image]) -> int:
    """Return a checksum of the names, or else of the first tensor, or 0 if neither tells."""
    if images:
        return zlib.crc32(ascii(images).encode())
    first = next((tensor for _, tensor in tensors_by_key(batch, depth=3)), None)
    if first is None or not backend.has_own_data(first) or backend.is_on_device(first):
        return 0
    has_distinct_rows = first.dim() > 1 and len(set(map(backend.checksum, first[:2]))) > 1
    return backend.checksum(first) if has_distinct_rows else 0


# The rest is for a captured batch.


def count_in(batch: object) -> int:
    """Return the number of samples in a batch, where no names tell it."""
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    if isinstance(parts, (list, tuple)) and parts and _are_samples(parts):
        return len(parts)
    for part in parts if isinstance(parts, (list, tuple)) else [parts]:
        if isinstance(part, (list, tuple)) or (isinstance(part, Tensor) and part.dim()):
            return len(part)
    return 0


def _are_samples(parts: Sequence[object]) -> bool:
    """Return whether ``parts`` are samples, not a batch's fields such as ``(images, targets)``."""
    return all(isinstance(part, Mapping) for part in parts)


def select(value: Any, indices: Sequence[int], count: int, is_top: bool = True) -> object:
    """Return a batch with only those of its ``count`` samples that are at ``indices``.

    Parts that have no row for each sample stay whole.
    """

    def inner(part: object) -> object:
        return select(part, indices, count, False)

    if isinstance(value, Tensor):
        return value[list(indices)] if value.dim() and len(value) == count else value
    if isinstance(value, Mapping):
        return {key: inner(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        has_one_each = len(value) == count and (not is_top or _are_samples(value))
        parts = [value[at] for at in indices] if has_one_each else list(map(inner, value))
        return tuple.__new__(type(value), parts) if isinstance(value, tuple) else parts
    if type(value).__name__ == 'DataContainer':  # MMCV 1.x's, with one part for each GPU
        value = copy.copy(value)
        value._data = list(map(inner, value._data))
    return value


def picture_of(sample: object) -> Tensor | None:
    """Return a sample's image, channels first, or None if it has none."""
    for _, tensor in tensors_by_key(sample):
        if tensor.dim() >= 3 and tensor.size(-3) in (1, 3, 4) and min(tensor.shape[-2:]) >= 8:
            return tensor.reshape(-1, *tensor.shape[-3:])[0]
    return None


def boxes_of(sample: object) -> list[list[float]] | None:
    """Return a sample's boxes, or None if it has no such field.

    They are rows of 4 (corners), 5 (centre, size, angle) or 8 values.
    """
    for key, tensor in tensors_by_key(sample):
        if (
            'box' in key
            and 'ignore' not in key
            and tensor.dim() >= 2
            and tensor.size(-1) in (4, 5, 8)
        ):
            rows = tensor.reshape(tensor.numel() // tensor.size(-1), tensor.size(-1)).tolist()
            picture = picture_of(sample)
            is_relative = tensor.size(-1) == 4 and all(0 <= v <= 1 for row in rows for v in row)
            if is_relative and picture is not None and any(map(any, rows)):  # centre and size
                height, width = picture.shape[1:]
                return [[x * width, y * height, w * width, h * height, 0] for x, y, w, h in rows]
            return list(rows)
    return None
