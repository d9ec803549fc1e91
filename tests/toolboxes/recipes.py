"""Config keys that put a stock model on the tiny data: one epoch, unshuffled, one validation.

The backend stays at the stock config's ``nccl``, which ``MMDDP_GUARD_CPU`` must overrule.
"""

from tests.toolboxes.data import COCO_CLASSES, SEG_CLASSES, SIZE, TRAIN_IMAGES

STEPS = TRAIN_IMAGES // 2
SCALE = (SIZE, SIZE)
LOAD = dict(type='LoadImageFromFile')


def _mmengine(dataset, **more):
    def loader(split):
        sampler = dict(type='DefaultSampler', shuffle=False)
        return dict(_delete_=True, batch_size=1, sampler=sampler, dataset=dataset(split))

    return dict(
        train_dataloader=loader('train'),
        val_dataloader=loader('val'),
        test_dataloader=None,
        test_evaluator=None,
        test_cfg=None,
        train_cfg=dict(_delete_=True, by_epoch=True, max_epochs=1, val_interval=1),
        param_scheduler=[],
        default_hooks=dict(logger=dict(interval=1), checkpoint=None),
        randomness=dict(seed=0),
        **more,
    )


def mmdet3(masks=False):
    def dataset(split):
        return dict(
            type='CocoDataset',
            ann_file=f'data/{split}/coco.json',
            data_prefix=dict(img=f'data/{split}/images'),
            metainfo=dict(classes=COCO_CLASSES),
            test_mode=split == 'val',
            pipeline=[
                LOAD,
                dict(type='LoadAnnotations', with_mask=masks),
                dict(type='Resize', scale=SCALE),
                dict(type='PackDetInputs'),
            ],
        )

    return _mmengine(dataset, val_evaluator=dict(ann_file='data/val/coco.json'))


def mmrotate1():
    def dataset(split):
        return dict(
            type='DOTADataset',
            ann_file=f'data/{split}/dota',
            data_prefix=dict(img_path=f'data/{split}/dota_images'),
            img_shape=SCALE,
            test_mode=split == 'val',
            pipeline=[
                dict(type='mmdet.LoadImageFromFile'),
                dict(type='mmdet.LoadAnnotations', box_type='qbox'),
                dict(type='ConvertBoxType', box_type_mapping=dict(gt_bboxes='rbox')),
                dict(type='mmdet.Resize', scale=SCALE),
                dict(type='mmdet.RandomFlip', prob=0.0),
                dict(type='mmdet.PackDetInputs'),
            ],
        )

    return _mmengine(dataset)


def mmseg1():
    def dataset(split):
        return dict(
            type='BaseSegDataset',
            data_prefix=dict(img_path=f'data/{split}/images', seg_map_path=f'data/{split}/labels'),
            img_suffix='.png',
            metainfo=dict(classes=SEG_CLASSES),
            pipeline=[LOAD, dict(type='LoadAnnotations'), dict(type='PackSegInputs')],
        )

    by_iterations = dict(max_iters=STEPS, val_interval=STEPS)
    return {**_mmengine(dataset), 'train_cfg': by_iterations}


def _mmcv1(dataset, targets, resize, flip, annotations, **more):
    def packed(*keys):
        return [
            flip,
            dict(type='Normalize', mean=[110] * 3, std=[60] * 3),
            dict(type='Pad', size_divisor=32),
            dict(type='DefaultFormatBundle'),
            dict(type='Collect', keys=['img', *keys]),
        ]

    train = [LOAD, annotations, dict(type=resize, img_scale=SCALE), *packed(*targets)]
    transforms = [dict(type=resize), *packed()]
    val = [LOAD, dict(type='MultiScaleFlipAug', img_scale=SCALE, transforms=transforms)]
    loader = dict(persistent_workers=False, shuffle=False)
    return dict(
        data=dict(
            _delete_=True,
            samples_per_gpu=1,
            workers_per_gpu=0,
            train=dict(dataset('train'), pipeline=train),
            val=dict(dataset('val'), pipeline=val),
            test=dict(dataset('val'), pipeline=val),
            train_dataloader=loader,
            val_dataloader=dict(loader, workers_per_gpu=0),
        ),
        lr_config=dict(_delete_=True, policy='fixed'),
        log_config=dict(interval=1),
        checkpoint_config=dict(interval=1000, save_last=False),
        **more,
    )


def _mmcv1_detection(dataset, resize, flip, **evaluation):
    return _mmcv1(
        lambda split: dict(dataset(split), filter_empty_gt=False),
        ['gt_bboxes', 'gt_labels'],
        resize,
        dict(flip, flip_ratio=0.0),
        dict(type='LoadAnnotations'),
        runner=dict(max_epochs=1),
        evaluation=dict(interval=1, **evaluation),
    )


def mmdet2():
    def dataset(split):
        return dict(
            type='CocoDataset',
            ann_file=f'data/{split}/coco.json',
            img_prefix=f'data/{split}/images',
            classes=COCO_CLASSES,
        )

    return _mmcv1_detection(dataset, 'Resize', dict(type='RandomFlip'), save_best=None)


def mmrotate0():
    def dataset(split):
        return dict(
            type='DOTADataset',
            ann_file=f'data/{split}/dota',
            img_prefix=f'data/{split}/dota_images',
            version='le90',
        )

    return _mmcv1_detection(dataset, 'RResize', dict(type='RRandomFlip', version='le90'), nproc=1)


def mmseg0():
    def dataset(split):
        return dict(
            type='CustomDataset',
            img_dir=f'data/{split}/images',
            ann_dir=f'data/{split}/labels',
            img_suffix='.png',
            classes=SEG_CLASSES,
        )

    return _mmcv1(
        dataset,
        ['gt_semantic_seg'],
        'Resize',
        dict(type='RandomFlip', prob=0.0),
        dict(type='LoadAnnotations'),
        runner=dict(max_iters=STEPS),
        evaluation=dict(interval=STEPS),
    )
