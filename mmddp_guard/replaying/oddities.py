"""What is odd about one sample."""

from __future__ import annotations

import math
import re
from typing import Iterator, Sequence

from torch import nn

from mmddp_guard import backend, samples

_LABELS = re.compile(r'^$|label|classes|^cls$|target|sem_seg|semantic_seg')
_IGNORED = (255, -100)


def class_count(model: nn.Module) -> int | None:
    """Return the model's largest number of classes, since a proposal network has one class."""
    counts = (vars(part).get(name) for part in model.modules() for name in ('num_classes', 'nc'))
    return max((count for count in counts if type(count) is int), default=None)


def describe(sample: object, classes: int | None) -> list[str]:
    found, boxes = [], samples.boxes_of(sample)
    if boxes is not None:
        found += list(_of_boxes(boxes)) if boxes else ['no ground truth']
    for key, tensor in samples.tensors_by_key(sample):
        if tensor.is_floating_point() and 'box' not in key and not backend.are_finite([tensor]):
            found.append(f'values that are not finite in {key or "its input"}')
        is_labels = (
            not tensor.is_floating_point() and tensor.element_size() > 1 and _LABELS.search(key)
        )
        if is_labels and tensor.numel():
            labels = [label for label in tensor.unique().tolist() if label not in _IGNORED]
            if not labels:
                found.append('no ground truth: every label is ignored')
            wrong = [
                label for label in labels if label < 0 or (classes is not None and label >= classes)
            ]
            limit = '' if classes is None else f', for {classes} classes'
            found += [f'a label out of range: {label}{limit}' for label in wrong[:1]]
    return list(dict.fromkeys(found))[:6]


def _of_boxes(boxes: Sequence[Sequence[float]]) -> Iterator[str]:
    for box in boxes:
        shown = f'[{", ".join(f"{value:g}" for value in box)}]'
        if not all(map(math.isfinite, box)):
            yield f'a box that is not finite: {shown}'
        elif min(_extent(box)) <= 0:
            yield f'a box without area: {shown}'


def _extent(box: Sequence[float]) -> Sequence[float]:
    if len(box) == 4:
        return box[2] - box[0], box[3] - box[1]
    if len(box) == 5:
        return box[2:4]
    xs, ys = box[0::2], box[1::2]
    return [abs(sum(xs[at - 1] * ys[at] - xs[at] * ys[at - 1] for at in range(len(xs))))]
