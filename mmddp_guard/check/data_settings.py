"""Whether a config's own data can make each of the odd batches. Pure logic."""

from __future__ import annotations

from typing import Any, NamedTuple

from mmddp_guard.check import configs
from mmddp_guard.check.configs import Config
from mmddp_guard.check.scenes import EMPTY, MIXED, TINY, TINY_PIXELS

_DATA_SET_KEYS = frozenset(['ann_file', 'data_prefix', 'filter_cfg'])
_MAY_LOSE_ALL_BOXES = ('Mosaic', 'CachedMosaic', 'RMosaic', 'RandomAffine', 'CopyPaste')


class Chance(NamedTuple):
    possible: bool
    reason: str


def chances(config: Config, is_mmcv1: bool, is_segmentation: bool) -> dict[str, Chance]:
    data = configs.training_data(config)
    parts = list(configs.dicts_in(data))
    size = configs.first([data, config.get('data')], 'batch_size', 'samples_per_gpu') or 1
    image = _unlabelled(parts) if is_segmentation else _background(parts, is_mmcv1)
    whole = f'{image.reason}. At a batch size of {size}, ' + (
        'one is enough' if size == 1 else f'all {size} images of a rank must be such'
    )
    return {
        EMPTY: Chance(True, whole) if image.possible else image,
        MIXED: image if size > 1 else Chance(False, 'the batch size is 1'),
        TINY: _tiny(parts),
    }


def _background(parts: list[Any], is_mmcv1: bool) -> Chance:
    if not parts:
        return Chance(True, 'the config names no training data')
    marks = _DATA_SET_KEYS | {'filter_empty_gt'} if is_mmcv1 else _DATA_SET_KEYS
    datasets = [part for part in parts if not marks.isdisjoint(part)]
    if not datasets:
        return Chance(True, 'nothing shows that this data set leaves out images without objects')
    for dataset in datasets:
        settings = dataset if is_mmcv1 else dataset.get('filter_cfg') or {}
        if not settings.get('filter_empty_gt', is_mmcv1):
            return Chance(True, 'filter_empty_gt is off, so images without objects are kept')
    cause = ''
    for part in parts:
        name = configs.type_of(part)
        if part.get('allow_negative_crop', name == 'RRandomCrop') or part.get('allow_negative'):
            cause = f'{name} may cut all objects away'
        elif name in _MAY_LOSE_ALL_BOXES or part.get('filter_lost_elements'):
            cause = cause if part.get('skip_img_without_anno') else f'{name} may lose all objects'
        elif name == 'FilterAnnotations':  # keep_empty=True has such an image drawn again
            cause = '' if part.get('keep_empty', True) else cause or f'{name} may drop all objects'
    if cause:
        return Chance(True, f'filter_empty_gt is on, but {cause}')
    return Chance(False, 'filter_empty_gt is on, and no known transform leaves an image empty')


def _unlabelled(parts: list[Any]) -> Chance:
    crop = next((part for part in parts if configs.type_of(part) == 'RandomCrop'), None)
    if crop is None:
        return Chance(True, 'nothing filters out an image whose pixels are all ignored')
    retries = ', though cat_max_ratio makes that rare' * (crop.get('cat_max_ratio', 1) < 1)
    return Chance(True, f'RandomCrop may land on ignored pixels alone{retries}')


def _tiny(parts: list[Any]) -> Chance:
    for part in parts:
        if max(part.get('min_gt_bbox_wh') or [0]) >= TINY_PIXELS:
            return Chance(False, f'{configs.type_of(part)} drops objects of {TINY_PIXELS} pixels')
    return Chance(True, f'nothing filters out objects of {TINY_PIXELS} pixels')
