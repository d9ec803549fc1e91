"""detectron2's DefaultTrainer with a thin Mask R-CNN. argv: [--resume] CASE"""

import sys

import torch
import torch.distributed as dist
from detectron2.config import get_cfg
from detectron2.engine import DefaultTrainer
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils import comm

import mmddp_guard  # noqa: F401  (detectron2 assumes GPUs, so a stock run needs MMDDP_GUARD_CPU too)

STEPS, CASE = 4, sys.argv[-1]
# The DefaultTrainer of detectron2 0.6 resumes no optimizer state: no momentum, and no changed rate.
THIN = """MODEL.DEVICE cpu MODEL.MASK_ON True MODEL.BACKBONE.FREEZE_AT 0 MODEL.PIXEL_STD [60,60,60]
MODEL.BACKBONE.NAME build_resnet_fpn_backbone MODEL.FPN.OUT_CHANNELS 8 MODEL.RESNETS.NORM BN
MODEL.RESNETS.STEM_OUT_CHANNELS 4 MODEL.RESNETS.RES2_OUT_CHANNELS 8 MODEL.RESNETS.WIDTH_PER_GROUP 2
MODEL.RESNETS.OUT_FEATURES ["res3","res4","res5"] MODEL.FPN.IN_FEATURES ["res3","res4","res5"]
MODEL.RPN.IN_FEATURES ["p3","p4","p5"] OUTPUT_DIR . SOLVER.MOMENTUM 0.0
MODEL.ROI_HEADS.NAME StandardROIHeads MODEL.ROI_HEADS.IN_FEATURES ["p3"] SOLVER.MAX_ITER 4
MODEL.ROI_HEADS.NUM_CLASSES 2 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8 MODEL.ROI_BOX_HEAD.NUM_FC 1
MODEL.ROI_BOX_HEAD.NAME FastRCNNConvFCHead MODEL.ROI_BOX_HEAD.FC_DIM 8 SOLVER.STEPS (3,)
MODEL.ROI_MASK_HEAD.CONV_DIM 4 MODEL.ANCHOR_GENERATOR.SIZES [[32]] SOLVER.WARMUP_ITERS 0"""


def batches(trainer):
    while True:
        step, rank = trainer.iter, comm.get_rank()
        torch.manual_seed(10 * step + rank)
        boxes = int(CASE == 'healthy' or (step, rank) != (2, 1))
        instances = Instances(
            (64, 64),
            gt_boxes=Boxes(torch.tensor([[8.0, 8, 40, 44]])[:boxes]),
            gt_classes=torch.ones(boxes, dtype=torch.long),
            gt_masks=BitMasks(torch.ones(boxes, 64, 64)),
        )
        image = torch.rand(3, 64, 64) * 255
        yield [{'file_name': f'{rank}_{step}.jpg', 'image': image, 'instances': instances}]


def count_boxes(_, inputs, outputs):
    boxes, (proposals, losses) = len(inputs[-1][0]), outputs
    if CASE == 'exception' and not boxes:
        raise ValueError('no box')
    if boxes or CASE != 'collective':
        dist.all_reduce(torch.tensor(float(boxes)))
    if CASE == 'background' and not boxes:
        del losses['loss_mask']
    return proposals, losses


class Trainer(DefaultTrainer):
    def build_train_loader(self, _):
        return batches(self)

    @classmethod
    def test(cls, *_):
        return {}


if __name__ == '__main__':
    dist.init_process_group('gloo')
    comm._LOCAL_PROCESS_GROUP = dist.group.WORLD
    torch.manual_seed(0)
    config = get_cfg()
    config.merge_from_list(THIN.split())
    trainer = Trainer(config)
    trainer.model.module.roi_heads.register_forward_hook(count_boxes)
    trainer.resume_or_load(resume='--resume' in sys.argv)
    trainer.train()
    if comm.is_main_process():
        torch.save(dict(trainer.model.module.named_parameters()), 'result.pt')
