"""A one-stage detector that fails the way real ones do, and generated images for it."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from torch import Tensor, nn
from torch.nn import functional

SIZE, STRIDE = 32, 8


@DATASETS.register_module(force=True)
class DemoSquares:
    """Generates images of noise with one bright square.

    Every seventh image is background and has none.
    """

    def __len__(self) -> int:
        return 40

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(index)
        image = 0.2 * torch.rand(3, SIZE, SIZE, generator=generator)
        cells = SIZE // STRIDE
        objects, boxes = torch.zeros(1, cells, cells), torch.zeros(4, cells, cells)
        if index % 7 != 5:
            side = int(torch.randint(6, 13, (), generator=generator))
            left, top = torch.randint(SIZE - side, (2,), generator=generator).tolist()
            image[:, top : top + side, left : left + side] += 0.8
            row, column = (top + side // 2) // STRIDE, (left + side // 2) // STRIDE
            objects[0, row, column] = 1
            box = [left - column * STRIDE, top - row * STRIDE, side, side]
            boxes[:, row, column] = torch.tensor(box) / STRIDE
        return {'images': image, 'objects': objects, 'boxes': boxes}


@MODELS.register_module(force=True)
class DemoDetector(BaseModel):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for channels in (3, 16, 16):
            layers += [nn.Conv2d(channels, 16, 3, stride=2, padding=1), nn.ReLU()]
        self.backbone = nn.Sequential(*layers)
        self.conv_cls = nn.Conv2d(16, 1, 3, padding=1)
        self.conv_reg = nn.Conv2d(16, 4, 3, padding=1)

    def forward(self, images: Tensor, objects: Tensor, boxes: Tensor, mode: str) -> dict[str, Any]:
        features = self.backbone(images)
        scores = self.conv_cls(features)
        losses = {'loss_cls': functional.binary_cross_entropy_with_logits(scores, objects)}
        positive = objects.bool().expand_as(boxes)
        if positive.any():  # the fault: on a background image, conv_reg gets no gradient
            predicted = self.conv_reg(features)
            losses['loss_bbox'] = functional.l1_loss(predicted[positive], boxes[positive])
        return losses
