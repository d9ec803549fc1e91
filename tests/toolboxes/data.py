"""Draws one tiny data set in the formats of COCO, DOTA and semantic segmentation."""

import glob
import json
import random
from pathlib import Path

import cv2
import numpy as np

SIZE, TRAIN_IMAGES, VAL_IMAGES = 96, 8, 2
COCO_CLASSES = ('person', 'bicycle')
SEG_CLASSES = ('ground', 'first', 'second')
_DOTA_CLASSES = ('plane', 'ship')


def write(root, backgrounds):
    """``backgrounds`` are positions in the unshuffled training set."""
    _write_split(root / 'train', TRAIN_IMAGES, backgrounds)
    _write_split(root / 'val', VAL_IMAGES, ())


def _write_split(folder, count, backgrounds):
    for name in ('images', 'labels', 'dota', 'dota_images'):
        (folder / name).mkdir(parents=True)
    # mmrotate takes its files in the file system's order, so make them first and then ask.
    for index in range(count):
        (folder / 'dota' / f'{index}.txt').touch()
    dota_files = [Path(path) for path in glob.glob(f'{glob.escape(str(folder))}/dota/*.txt')]

    images, annotations = [], []
    for index, dota_file in enumerate(dota_files):
        shapes = [] if index in backgrounds else _shapes(random.Random(index))
        image = np.random.RandomState(index).randint(60, 120, (SIZE, SIZE, 3)).astype(np.uint8)
        labels = np.full((SIZE, SIZE), 0 if shapes else 255, np.uint8)
        lines = []
        for label, corners in shapes:
            cv2.fillConvexPoly(image, corners, (250 * label, 200, 250 - 250 * label))
            cv2.fillConvexPoly(labels, corners, label + 1)
            points, box = corners.ravel().tolist(), cv2.boundingRect(corners)
            lines.append(' '.join([*map(str, points), _DOTA_CLASSES[label], '0\n']))
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=index,
                    category_id=label,
                    bbox=list(box),
                    area=box[2] * box[3],
                    segmentation=[points],
                    iscrowd=0,
                )
            )
        cv2.imwrite(str(folder / 'images' / f'{index}.png'), image)
        cv2.imwrite(str(folder / 'labels' / f'{index}.png'), labels)
        cv2.imwrite(str(folder / 'dota_images' / f'{dota_file.stem}.png'), image)
        dota_file.write_text(''.join(lines))
        images.append(dict(id=index, file_name=f'{index}.png', width=SIZE, height=SIZE))
    categories = [dict(id=label, name=name) for label, name in enumerate(COCO_CLASSES)]
    coco = dict(info={}, images=images, annotations=annotations, categories=categories)
    (folder / 'coco.json').write_text(json.dumps(coco))


def _shapes(rng):
    """One tilted rectangle of each class."""
    shapes = []
    for label in range(2):
        centre = (rng.uniform(34, 62), rng.uniform(34, 62))
        rectangle = (centre, (rng.uniform(30, 46), rng.uniform(20, 30)), rng.uniform(-40, 40))
        shapes.append((label, cv2.boxPoints(rectangle).astype(np.int32)))
    return shapes
