"""Ultralytics, which starts its own ranks on GPUs. argv: CASE [CHECKPOINT]"""

import os
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.distributed as dist
from ultralytics import YOLO, settings

MODEL = """nc: 1
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]]]
head: [[[2], 1, Detect, [nc]]]
"""


def write_data(has_backgrounds):
    for number in range(8):
        for name in ('images', 'labels'):
            Path(name).mkdir(exist_ok=True)
        image = np.random.RandomState(number).randint(0, 255, (64, 64, 3), np.uint8)
        cv2.imwrite(f'images/{number}.png', image)
        is_empty = has_backgrounds and number == 5
        Path(f'labels/{number}.txt').write_text('' if is_empty else '0 0.5 0.5 0.5 0.4')
    Path('data.yaml').write_text(f'path: {Path.cwd()}\ntrain: images\nval: images\nnames: [box]')
    Path('thin.yaml').write_text(MODEL)


def count_boxes(trainer):
    def count(_, inputs):
        if isinstance(inputs[0], dict) and len(inputs[0]['cls']):
            dist.all_reduce(torch.ones(1, device=trainer.device))

    trainer.model.module.register_forward_pre_hook(count)


def count_boxes_at_first(trainer):
    if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':
        count_boxes(trainer)


def save(trainer):
    if dist.get_rank() == 0:
        torch.save(dict(trainer.model.module.named_parameters()), 'result.pt')


def main(case, checkpoint=''):
    settings.update(sync=False)
    write_data(case != 'healthy')
    torch.manual_seed(0)
    model = YOLO(checkpoint or 'thin.yaml', task='detect')
    model.add_callback('on_train_epoch_end', save)
    if case == 'collective':
        model.add_callback('on_train_start', count_boxes)
    if case == 'collective, once':
        model.add_callback('on_train_start', count_boxes_at_first)
    quick = dict(imgsz=64, batch=2, nbs=2, epochs=2, workers=0, mosaic=0, plots=False, amp=False)
    model.train(data='data.yaml', device=[0, 1], resume=bool(checkpoint), optimizer='SGD', **quick)


if __name__ == '__main__':
    main(*sys.argv[1:])
