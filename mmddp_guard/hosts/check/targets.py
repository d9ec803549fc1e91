"""Which kind of ground truth a config's pipeline and heads ask for."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from mmddp_guard.check import configs
from mmddp_guard.check.configs import Config

_ROTATED = re.compile(r'Rotated|Oriented|DOTA|HRSC|RResize|RRandomFlip')


class Targets(NamedTuple):
    """All fields are plain, so that they can stand in a config.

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


def of(config: Config) -> Targets:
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
    # Without a pipeline, the heads tell.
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


def _box_type(parts: list[Any], toolbox: str) -> str:
    kind = 'rbox' if toolbox == 'mmrotate' else 'hbox'
    for part in parts:
        kind = part.get('box_type') or (part.get('box_type_mapping') or {}).get('gt_bboxes') or kind
    return kind
