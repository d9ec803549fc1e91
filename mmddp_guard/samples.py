"""Finds the samples in a batch of any shape: their names, images, boxes and labels."""

from __future__ import annotations

import copy
import os
import re
from typing import Any, Iterator, Mapping, Optional, Sequence, Tuple

from torch import Tensor, nn

from mmddp_guard import backend

Image = Tuple[str, Optional[bool]]  # a name, and whether it has ground truth

_NAME_KEYS = 'img_path file_name filename im_file image_path file_path path paths files'.split()
_TRUTH_KEYS = ('instances', 'gt_instances', 'boxes', 'bboxes', 'class_labels', 'annotations')
_FILE = re.compile(r'\.[A-Za-z][A-Za-z0-9]{1,4}$')
_WRAPPER_KEYS = ('tensor', 'data', 'fields')
_DEEPEST, _WIDEST, _HASHED_VALUES = 4, 16, 12
_PRIME = 2**32 - 5  # before Python 3.8, the low bits alone are equal for most floats


def images_in(batch: object, depth: int = _DEEPEST) -> list[Image]:
    """Return the names of a batch's images, and whether each has ground truth.

    The list is empty if nothing in the batch looks like a name. This does not wait for a GPU.
    """
    if isinstance(batch, Mapping):
        return _images_of_dict(batch) or _first_images(list(batch.values()), depth)
    if not (isinstance(batch, (list, tuple)) and batch and depth):
        return []
    if all(map(_is_file, batch)):
        return [(os.fspath(path), None) for path in batch]
    if all(isinstance(sample, Mapping) for sample in batch):
        return [image for sample in batch for image in images_in(sample, depth - 1)]
    return _first_images(batch, depth)


def _first_images(parts: Sequence[object], depth: int) -> list[Image]:
    nested = (part for part in parts[:_WIDEST] if depth and not isinstance(part, Tensor))
    return next(filter(None, (images_in(part, depth - 1) for part in nested)), [])


def _is_file(value: object) -> bool:
    is_text = isinstance(value, str) and len(value) < 1024
    return isinstance(value, os.PathLike) or (is_text and bool(_FILE.search(str(value)[-6:])))


def _images_of_dict(part: Mapping[str, Any]) -> list[Image]:
    name = next((part[key] for key in _NAME_KEYS if key in part), None)
    if isinstance(name, (list, tuple)):
        owners = part.get('batch_idx')  # one row for each box of the batch, as in Ultralytics
        known = isinstance(owners, Tensor) and not backend.is_on_device(owners)
        with_boxes = set(owners.tolist()) if known else None  # type: ignore[union-attr]
        return [
            (str(path), None if with_boxes is None else at in with_boxes)
            for at, path in enumerate(name)
        ]
    if name is None and 'image_id' in part and not backend.is_on_device(part['image_id']):
        ids = part['image_id']
        ids = ids.flatten().tolist() if isinstance(ids, Tensor) else ids
        if isinstance(ids, (list, tuple)) and len(ids) > 1:
            return [(f'image_id {image_id}', None) for image_id in ids]
        name = f'image_id {ids[0] if isinstance(ids, (list, tuple)) and ids else ids}'
    if not isinstance(name, (str, os.PathLike)):
        return []
    truth = next((part[key] for key in _TRUTH_KEYS if hasattr(part.get(key), '__len__')), None)
    return [(os.fspath(name), None if truth is None else len(truth) > 0)]


def tensors_by_key(value: object, key: str = '', depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in ``value``, with the innermost key or attribute that says what it is."""
    if isinstance(value, Tensor):
        yield key, value
    elif depth and isinstance(value, (list, tuple)):
        is_numbers = len(value) > _WIDEST and isinstance(value[0], (int, float, str))
        for part in () if is_numbers else value:
            yield from tensors_by_key(part, key, depth - 1)
    elif depth and not (isinstance(value, nn.Module) or callable(value)):
        parts = value if isinstance(value, Mapping) else getattr(value, '__dict__', {})
        for name, part in list(parts.items()):
            field = str(name).lstrip('_')
            yield from tensors_by_key(part, key if field in _WRAPPER_KEYS else field, depth - 1)


def content_hashes(batch: object) -> list[int]:
    """Return a hash of each sample, for samples without names.

    It comes from a few values of each row of the first tensor.
    """
    first = next((tensor for _, tensor in tensors_by_key(batch, depth=2)), None)
    if first is None or first.dim() < 2 or not (first.numel() and backend.has_own_data(first)):
        return []
    if backend.is_on_device(first) or not first.is_contiguous():
        return []
    rows = first.detach().view(len(first), -1)
    picked = rows[:, :: max(rows.size(1) // _HASHED_VALUES, 1)].tolist()
    return [hash(tuple(row)) % _PRIME for row in picked]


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
