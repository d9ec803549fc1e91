"""Finds a batch's image paths, and whether each image has ground truth, in both generations."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor

_IGNORED_PIXEL = 255


def images_of(batch: Any) -> tuple[list[str], list[bool | None]]:
    """Empty for a batch of a shape that is not known. Never raises, and never touches a GPU."""
    try:
        found = _of_samples(batch['data_samples']) if 'data_samples' in batch else _of_metas(batch)
    except Exception:
        return [], []
    return [str(path) for path, _ in found], [truth for _, truth in found]


def _of_samples(samples: Any) -> list[tuple[Any, bool | None]]:
    if isinstance(samples, Mapping):  # the branches of a semi-supervised batch
        samples = [sample for branch in samples.values() for sample in branch if sample is not None]
    found = []
    for sample in samples:
        truth = None
        if 'gt_instances' in sample:
            truth = len(sample.gt_instances) > 0
        elif 'gt_sem_seg' in sample:
            pixels = sample.gt_sem_seg
            truth = _has_labels(pixels.data if 'data' in pixels else pixels.sem_seg)
        found.append((sample.get('img_path') or f'image {sample.get("img_id", "?")}', truth))
    return found


def _of_metas(batch: Mapping[str, Any]) -> list[tuple[Any, bool | None]]:
    paths = [meta.get('filename') or 'image ?' for meta in _unpacked(batch['img_metas'])]
    truths: Sequence[bool | None] = [None] * len(paths)
    if 'gt_bboxes' in batch:
        truths = [len(boxes) > 0 for boxes in _unpacked(batch['gt_bboxes'])]
    elif 'gt_semantic_seg' in batch:
        truths = [_has_labels(pixels) for pixels in _unpacked(batch['gt_semantic_seg'])]
    return list(zip(paths, truths))


def _unpacked(value: Any) -> Sequence[Any]:
    """A ``DataContainer`` holds one part for each GPU of the process."""
    if type(value).__name__ == 'DataContainer':
        return [item for part in value.data for item in part]
    return list(value)


def _has_labels(pixels: Tensor) -> bool | None:
    if pixels.is_cuda:
        return None
    # A coarse grid nearly always settles it, at a fraction of the cost.
    return any(bool((part != _IGNORED_PIXEL).any()) for part in (pixels[..., ::32, ::32], pixels))
