"""The synthetic batches, and whether a config's data pipeline can produce each."""

from __future__ import annotations

import re
from typing import NamedTuple

from mmddp_guard.hosts import configs
from mmddp_guard.hosts.configs import Config

ORDINARY, EMPTY, MIXED, TINY = 'ordinary', 'empty', 'mixed', 'tiny'
SPARSE = 'sparse'  # an image with one object
# Two images each, as batch norm needs after a global pooling.
BATCHES = {
    ORDINARY: (ORDINARY, ORDINARY),
    EMPTY: (EMPTY, EMPTY),
    MIXED: (ORDINARY, EMPTY),
    TINY: (TINY, TINY),
}
DESCRIPTIONS = {
    ORDINARY: 'an ordinary batch',
    EMPTY: 'a batch without ground truth',
    MIXED: 'a batch with one background image',
    TINY: 'a batch with only tiny objects',
}
TINY_PIXELS = 3
# Centre, width and height as parts of the image. From small to large, to reach many FPN levels.
_OBJECTS = (
    (0.5, 0.5, 0.8, 0.7),
    (0.35, 0.65, 0.5, 0.4),
    (0.7, 0.3, 0.34, 0.26),
    (0.2, 0.2, 0.2, 0.16),
)
_DATA_SET_KEYS = frozenset(['ann_file', 'data_prefix', 'filter_cfg'])
_MAY_LOSE_ALL_BOXES = ('Mosaic', 'CachedMosaic', 'RMosaic', 'RandomAffine', 'CopyPaste')
_ROTATED = re.compile(r'Rotated|Oriented|DOTA|HRSC|RResize|RRandomFlip')


class Box(NamedTuple):
    """Describes an object's box, in pixels.

    The angle is valid in each of mmrotate's conventions.
    """

    x: float
    y: float
    width: float
    height: float
    angle: float


def images_of(batch: str) -> list[tuple[str, int]]:
    """Return the kind and the number of each image in the named batch."""
    return [(kind, number) for number, kind in enumerate(BATCHES[batch])]


def objects(image_kind: str, side: int, variant: int) -> list[Box]:
    if image_kind == EMPTY:
        return []
    if image_kind == TINY:  # between the points of the usual grids
        places = (14 + 16 * (variant % 2), 46)
        return [Box(at + 0.5, at + 0.5, TINY_PIXELS, TINY_PIXELS - 0.2, 0.1) for at in places]
    shift = variant % 4
    return [
        Box(x * side + shift, y * side - shift, width * side, height * side, 0.05 + 0.1 * index)
        for index, (x, y, width, height) in enumerate(_OBJECTS)
    ][slice(2, 3) if image_kind == SPARSE else slice(None)]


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


def _background(parts: list[Config], is_mmcv1: bool) -> Chance:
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


def _unlabelled(parts: list[Config]) -> Chance:
    crop = next((part for part in parts if configs.type_of(part) == 'RandomCrop'), None)
    if crop is None:
        return Chance(True, 'nothing filters out an image whose pixels are all ignored')
    retries = ', though cat_max_ratio makes that rare' if crop.get('cat_max_ratio', 1) < 1 else ''
    return Chance(True, f'RandomCrop may land on ignored pixels alone{retries}')


def _tiny(parts: list[Config]) -> Chance:
    for part in parts:
        if max(part.get('min_gt_bbox_wh') or [0]) >= TINY_PIXELS:
            return Chance(False, f'{configs.type_of(part)} drops objects of {TINY_PIXELS} pixels')
    return Chance(True, f'nothing filters out objects of {TINY_PIXELS} pixels')


class Targets(NamedTuple):
    """Describes the ground truth that a model needs.

    All fields are plain, so that they can stand in a config.

    Attributes:
        boxes: 'hbox', 'rbox', 'qbox', or empty for segmentation.
        masks: 'bitmap', 'polygon' or empty.
        stride: by how much the pipeline shrinks a detector's semantic map.
        stuff: the first label that is no object's, in a panoptic map.
        keys: what an MMCV 1.x pipeline collects.
        branches: those of a semi-supervised batch.
    """

    toolbox: str
    classes: int = 1
    boxes: str = ''
    masks: str = ''
    semantic: bool = False
    stride: int = 1
    stuff: int = 0
    ignored: int = 255
    edges: bool = False
    proposals: bool = False
    video: bool = False
    keys: tuple[str, ...] = ()
    branches: tuple[str, ...] = ()


def targets_of(config: Config) -> Targets:
    model, parts = config['model'], list(configs.dicts_in(configs.training_data(config)))
    names = [configs.type_of(part) for part in parts]
    toolbox, classes = (
        _toolbox(config, names),
        configs.first(model, 'num_things_classes', 'num_classes'),
    )
    keys = tuple(next((p['keys'] for p, n in zip(parts, names) if n == 'Collect'), ()))
    common = Targets(toolbox, classes if isinstance(classes, int) and classes else 1, keys=keys)
    if toolbox == 'mmseg':
        ignored = configs.first(model, 'ignore_index')
        return common._replace(
            semantic=True,
            ignored=255 if ignored is None else ignored,
            edges='GenerateEdge' in names,
        )
    is_panoptic = 'LoadPanopticAnnotations' in names
    # Without a pipeline, infer it from the heads.
    has_masks = (
        any(p.get('with_mask') for p in parts) if parts else configs.first(model, 'mask_head')
    )
    has_masks = (has_masks or is_panoptic) and 'ConvertMask2BoxType' not in names
    is_polygon = any(part.get('poly2mask') is False for part in parts)
    scales = (p.get('scale_factor') for p, name in zip(parts, names) if name == 'SegRescale')
    return common._replace(
        boxes=_box_type(parts, toolbox),
        masks=('polygon' if is_polygon else 'bitmap') if has_masks else '',
        semantic=is_panoptic or any(part.get('with_seg') for part in parts),
        stride=max(1, round(1 / (next(scales, 1) or 1))),
        stuff=common.classes if is_panoptic else 0,
        proposals='LoadProposals' in names,
        video='PackTrackInputs' in names,
        branches=tuple(configs.first(parts, 'branch_field') or ()),
    )


def _toolbox(config: Config, data_types: list[str]) -> str:
    scope = config.get('default_scope')
    if scope in ('mmdet', 'mmseg', 'mmrotate'):
        return str(scope)
    if 'decode_head' in config['model'] or 'PackSegInputs' in data_types:
        return 'mmseg'
    types = [*data_types, *map(configs.type_of, configs.dicts_in(config['model']))]
    return 'mmrotate' if any(map(_ROTATED.search, types)) else 'mmdet'


def _box_type(parts: list[Config], toolbox: str) -> str:
    kind = 'rbox' if toolbox == 'mmrotate' else 'hbox'
    for part in parts:
        kind = part.get('box_type') or (part.get('box_type_mapping') or {}).get('gt_bboxes') or kind
    return kind
