"""Synthetic samples, in the form in which each toolbox's pipeline returns them."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import numpy as np
import torch

from mmddp_guard.check import data
from mmddp_guard.check.data import Targets


class Picture:
    """Holds one synthetic image with every kind of ground truth."""

    def __init__(self, targets: Targets, image_kind: str, side: int, number: int) -> None:
        self.targets, self.side = targets, side
        self.name = f'{image_kind}{number}.png'
        self.rboxes = np.array(data.objects(image_kind, side, number), np.float32).reshape(-1, 5)
        centres, sizes = self.rboxes[:, :2], self.rboxes[:, 2:4]
        self.hboxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
        self.labels = np.array([1, 0, -1, 2])[: len(centres)] % targets.classes
        self.pixels = np.random.RandomState(number).randint(60, 140, (3, side, side), np.uint8)
        self.masks = np.zeros((len(centres), side, side), np.uint8)
        ground = targets.stuff if len(centres) else targets.ignored
        self.semantic = np.full((1, side, side), ground, np.int64)
        for mask, label, box in zip(self.masks, self.labels, self.hboxes.round().astype(int)):
            inside = np.s_[..., box[1] : box[3], box[0] : box[2]]
            mask[inside], self.semantic[inside] = 1, label
            self.pixels[inside] += np.uint8(25)
        self.semantic = self.semantic[:, :: targets.stride, :: targets.stride].copy()

    def boxes(self) -> torch.Tensor:
        if self.targets.boxes != 'qbox':
            return torch.from_numpy(self.rboxes if self.targets.boxes == 'rbox' else self.hboxes)
        x, y, width, height, angle = self.rboxes.T[:, :, None]
        across, down = (
            np.array([[-1, 1, 1, -1]]) * width / 2,
            np.array([[-1, -1, 1, 1]]) * height / 2,
        )
        cos, sin = np.cos(angle), np.sin(angle)
        corners = np.stack([x + across * cos - down * sin, y + across * sin + down * cos], 2)
        return torch.from_numpy(corners.reshape(-1, 8)).float()

    def instance_masks(self, module: ModuleType) -> object:
        if self.targets.masks == 'bitmap':
            return module.BitmapMasks(self.masks, self.side, self.side)
        outlines = [[box[[0, 1, 2, 1, 2, 3, 0, 3]]] for box in self.hboxes]
        return module.PolygonMasks(outlines, self.side, self.side)

    def proposals(self) -> torch.Tensor:
        anywhere = np.array([[0.1, 0.3, 0.4, 0.9], [0.5, 0.5, 0.9, 0.7]], np.float32) * self.side
        return torch.from_numpy(np.vstack([self.hboxes + 1, anywhere]))


def for_mmcv1(picture: Picture) -> dict[str, object]:
    from mmcv.parallel import DataContainer

    targets, shape = picture.targets, (picture.side, picture.side, 3)
    meta = {
        **dict.fromkeys(['filename', 'ori_filename'], picture.name),
        **dict.fromkeys(['ori_shape', 'img_shape', 'pad_shape'], shape),
        'scale_factor': np.ones(4, np.float32),
        'flip': False,
        'flip_direction': None,
    }
    item = {'img': DataContainer((torch.from_numpy(picture.pixels) - 110.0) / 60, stack=True)}
    if targets.boxes:
        item['gt_bboxes'] = DataContainer(picture.boxes())
        item['gt_labels'] = DataContainer(torch.from_numpy(picture.labels))
    if 'gt_bboxes_ignore' in targets.keys:
        item['gt_bboxes_ignore'] = DataContainer(picture.boxes()[:0])
    if targets.masks:
        masks = picture.instance_masks(importlib.import_module('mmdet.core'))
        item['gt_masks'] = DataContainer(masks, cpu_only=True)
    if targets.proposals:
        item['proposals'] = DataContainer(picture.proposals())
    if targets.semantic:
        item['gt_semantic_seg'] = DataContainer(torch.from_numpy(picture.semantic), stack=True)
    wanted = {key: value for key, value in item.items() if key in (targets.keys or item)}
    return {**wanted, 'img_metas': DataContainer(meta, cpu_only=True)}


def for_mmengine(picture: Picture) -> dict[str, object]:
    targets, image = picture.targets, torch.from_numpy(picture.pixels)
    if targets.video:
        video = importlib.import_module('mmdet.structures').TrackDataSample()
        video.video_data_samples = [_sample(picture), _sample(picture)]
        video.set_metainfo({'key_frames_inds': [0], 'ref_frames_inds': [1]})
        return {'inputs': torch.stack([image, image]), 'data_samples': video}
    if targets.branches:
        samples = {branch: _sample(picture) for branch in targets.branches}
        return {'inputs': dict.fromkeys(targets.branches, image), 'data_samples': samples}
    return {'inputs': image, 'data_samples': _sample(picture)}


def _sample(picture: Picture) -> object:
    from mmengine.structures import PixelData

    targets, shape = picture.targets, (picture.side, picture.side)
    if targets.boxes:
        sample = _with_instances(picture)
    else:
        sample = importlib.import_module('mmseg.structures').SegDataSample()
    if targets.semantic:
        field = 'sem_seg' if targets.boxes else 'data'
        sample.gt_sem_seg = PixelData(**{field: torch.from_numpy(picture.semantic)})
    if targets.edges:
        edges = picture.semantic != np.roll(picture.semantic, 2, axis=2)
        sample.gt_edge_map = PixelData(data=torch.from_numpy(edges.astype(np.int64)))
    sample.set_metainfo(
        {
            **dict.fromkeys(['ori_shape', 'img_shape'], shape),
            'img_id': 0,
            'img_path': picture.name,
            'scale_factor': (1.0, 1.0),
            'flip': False,
            'flip_direction': None,
            'homography_matrix': np.eye(3, dtype=np.float32),
        }
    )
    return sample


def _with_instances(picture: Picture) -> Any:
    from mmdet import structures
    from mmengine.structures import InstanceData

    targets = picture.targets
    # The pipelines for video return plain tensors.
    box_type = torch.as_tensor if targets.video else structures.bbox.get_box_type(targets.boxes)[1]
    found = InstanceData(bboxes=box_type(picture.boxes()), labels=torch.from_numpy(picture.labels))
    if targets.masks:
        found.masks = picture.instance_masks(structures.mask)
    if targets.video:
        found.instances_ids = torch.arange(len(picture.labels))
    sample = structures.DetDataSample(gt_instances=found)
    nothing = {'bboxes': box_type(picture.boxes()[:0]), 'labels': found.labels[:0]}
    sample.ignored_instances = InstanceData(**nothing)
    if targets.proposals:
        boxes = picture.proposals()
        sample.proposals = InstanceData(bboxes=boxes, scores=torch.ones(len(boxes)))
    return sample
