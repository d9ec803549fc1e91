"""Stock models, made thin enough for a CPU, and what a background image does to each."""

from typing import NamedTuple

from tests.support import stack
from tests.toolboxes import recipes

UNFINISHED = 'Expected to have finished reduction'
KEY_COUNT = 'loss log variables are different across GPUs'


class Model(NamedTuple):
    toolbox: str
    base: str  # among the toolbox's own configs
    overrides: dict
    stock_fails_with: str = ''  # empty if stock trains through a background image
    repaired: str = ''  # what the guard's message must name
    hooks: tuple = ()
    imports: tuple = ()


def _thin_resnet(**parts):
    backbone = dict(depth=18, stem_channels=8, base_channels=8, init_cfg=None)
    return dict(backbone=backbone, neck=dict(in_channels=[8, 16, 32, 64]), **parts)


def _one_stage(**head):
    return _thin_resnet(
        bbox_head=dict(stacked_convs=1, **head),
        test_cfg=dict(score_thr=0.0, nms_pre=10, max_per_img=5),
    )


def _two_stage(**roi_head):
    proposals = dict(nms_pre=60, max_per_img=20)
    return _thin_resnet(
        roi_head=roi_head,
        train_cfg=dict(rpn_proposal=proposals, rcnn=dict(sampler=dict(num=16))),
        test_cfg=dict(rpn=proposals, rcnn=dict(score_thr=0.0, max_per_img=5)),
    )


def _fcn(head='FCNHead', **parts):
    return dict(
        pretrained=None,
        backbone=dict(stem_channels=8, base_channels=8, with_cp=head != 'FCNHead'),
        decode_head=dict(type=head, in_channels=64, channels=16, num_classes=3),
        auxiliary_head=dict(in_channels=32, channels=16, num_classes=3),
        **parts,
    )


# Untrained boxes of no size make a KLD loss NaN on every batch, stock or guarded.
BOXES_WITH_A_SIZE = dict(
    type='Normal',
    layer='Conv2d',
    std=0.01,
    override=dict(type='Normal', name='conv_reg', std=0.001, bias=2.0),
)
_ROTATED_FCOS = _one_stage(init_cfg=BOXES_WITH_A_SIZE)
_SEG_INPUT = dict(data_preprocessor=dict(size=recipes.SCALE))
_EXAMPLE_HEAD = ('mmddp_guard.hosts.demo.mmseg_head',)
_FCN0 = 'fcn/fcn_r18-d8_512x1024_80k_cityscapes.py'
_FCN1 = 'fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py'

_ALL = {
    'mmdet3 ATSS': Model(
        'mmdet3',
        'atss/atss_r50_fpn_1x_coco.py',
        dict(recipes.mmdet3(), model=_one_stage(num_classes=2)),
    ),
    'mmdet3 FoveaBox': Model(
        'mmdet3',
        'foveabox/fovea_r50_fpn_4xb4-1x_coco.py',
        dict(recipes.mmdet3(), model=_one_stage(num_classes=2)),
        UNFINISHED,
        'bbox_head.conv_reg: weight, bias',
        hooks=(dict(type='CheckInvalidLossHook', interval=1),),
    ),
    'mmdet3 RTMDet-Ins': Model(
        'mmdet3',
        'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py',
        dict(
            recipes.mmdet3(masks=True),
            model=dict(
                backbone=dict(init_cfg=None),
                bbox_head=dict(num_classes=2),
                test_cfg=dict(score_thr=0.0, nms_pre=10, max_per_img=3),
            ),
        ),
        'EnforceNotMet',
        'rank 1 ran a synchronised layer',
        hooks=(dict(type='EMAHook', ema_type='ExpMomentumEMA', update_buffers=True, priority=49),),
    ),
    'mmseg1 FCN': Model('mmseg1', _FCN1, dict(recipes.mmseg1(), model=_fcn(**_SEG_INPUT))),
    'mmseg1 FCN, acc sometimes': Model(
        'mmseg1',
        _FCN1,
        dict(recipes.mmseg1(), model=_fcn('SometimesAccuracyFCNHead', **_SEG_INPUT)),
        repaired='rank 1 had no value for decode.acc_seg',
        imports=_EXAMPLE_HEAD,
    ),
    'mmrotate1 FCOS': Model(
        'mmrotate1',
        'rotated_fcos/rotated-fcos-le90_r50_fpn_kld_1x_dota.py',
        dict(recipes.mmrotate1(), model=_ROTATED_FCOS),
        UNFINISHED,
        'bbox_head.scale_angle: scale',
    ),
    'mmdet2 ATSS': Model(
        'mmdet2',
        'atss/atss_r50_fpn_1x_coco.py',
        dict(recipes.mmdet2(), model=_one_stage(num_classes=2)),
    ),
    'mmdet2 Grid R-CNN': Model(
        'mmdet2',
        'grid_rcnn/grid_rcnn_r50_fpn_gn-head_2x_coco.py',
        dict(
            recipes.mmdet2(),
            model=_two_stage(
                bbox_head=dict(num_classes=2, fc_out_channels=32),
                grid_head=dict(num_convs=1, point_feat_channels=8),
            ),
            optimizer=dict(lr=0.001),
        ),
        KEY_COUNT,
        'rank 1 had no value for loss_grid',
    ),
    'mmdet2 YOLOX': Model(
        'mmdet2',
        'yolox/yolox_tiny_8x8_300e_coco.py',
        dict(
            recipes.mmdet2(),
            model=dict(
                input_size=recipes.SCALE,
                random_size_range=(3, 4),
                random_size_interval=2,
                bbox_head=dict(num_classes=2),
                test_cfg=dict(score_thr=0.0),
            ),
            optimizer=dict(lr=1e-4),
        ),
        UNFINISHED + '|EnforceNotMet',
        'bbox_head.multi_level_conv_reg.0: weight, bias',
        hooks=(
            dict(type='SyncNormHook', priority=48),
            dict(type='ExpMomentumEMAHook', priority=49),
        ),
    ),
    'mmseg0 FCN': Model('mmseg0', _FCN0, dict(recipes.mmseg0(), model=_fcn())),
    'mmseg0 FCN, acc sometimes': Model(
        'mmseg0',
        _FCN0,
        dict(recipes.mmseg0(), model=_fcn('SometimesAccuracyFCNHead')),
        KEY_COUNT,
        'rank 1 had no value for decode.acc_seg',
        imports=_EXAMPLE_HEAD,
    ),
    'mmrotate0 Faster R-CNN': Model(
        'mmrotate0',
        'rotated_faster_rcnn/rotated_faster_rcnn_r50_fpn_1x_dota_le90.py',
        dict(
            recipes.mmrotate0(),
            model=_two_stage(bbox_head=dict(fc_out_channels=32)),
            optimizer=dict(lr=0.001),
        ),
    ),
    'mmrotate0 FCOS': Model(
        'mmrotate0',
        'rotated_fcos/rotated_fcos_kld_r50_fpn_1x_dota_le90.py',
        dict(recipes.mmrotate0(), model=_ROTATED_FCOS),
        UNFINISHED,
        'bbox_head.scale_angle: scale',
    ),
}

# It passes an integer to reduce_mean on a background image, and so raises.
CENTERNET = Model(
    'mmdet3',
    'centernet/centernet-update_r50-caffe_fpn_ms-1x_coco.py',
    dict(recipes.mmdet3(), model=_one_stage(num_classes=2)),
)

# Unlike Grid R-CNN, it needs no compiled op that the software GPU lacks.
FOVEABOX_2 = Model(
    'mmdet2',
    'foveabox/fovea_r50_fpn_4x4_1x_coco.py',
    dict(recipes.mmdet2(), model=_one_stage(num_classes=2)),
    UNFINISHED,
)

# mmrotate 1.x brings an older mmdet along, whose models the main MMEngine stack covers.
TOOLBOXES = ['mmrotate1'] if 'mmrotate1' in stack.TOOLBOXES else stack.TOOLBOXES
MODELS = {name: model for name, model in _ALL.items() if model.toolbox in TOOLBOXES}
