"""A real detector of each generation meets a truncated image, through ``dist_train.sh``."""

import copy

import cv2
import pytest

from mmddp_guard.records import history
from tests.support import verdicts
from tests.support.marks import slow, slow_on_mmcv1
from tests.toolboxes import data, running
from tests.toolboxes.models import MODELS
from tests.toolboxes.recipes import SCALE

pytestmark = pytest.mark.parametrize('name', [name for name in MODELS if name.endswith('ATSS')])
SKIP = dict(on_bad_step='skip')


def with_loader(recipe, workers, mosaic=False):
    overrides = copy.deepcopy(recipe.overrides)
    if recipe.toolbox == 'mmdet3':
        overrides['train_dataloader'].update(num_workers=workers)
        owner, key = overrides['train_dataloader'], 'dataset'
    else:
        overrides['data'].update(workers_per_gpu=workers)
        owner, key = overrides['data'], 'train'
    if mosaic:
        pipeline = owner[key]['pipeline']
        owner[key] = dict(
            type='MultiImageMixDataset',
            dataset=dict(owner[key], pipeline=pipeline[:2]),
            pipeline=[dict(type='Mosaic', img_scale=SCALE), *pipeline[2:]],
        )
    return recipe._replace(overrides=overrides)


def train(folder, recipe, image, encoding='.png', **config):
    data.write(folder / 'data', ())
    whole = cv2.imencode(encoding, cv2.imread(str(folder / image)))[1].tobytes()
    # Older versions of OpenCV decode a JPEG that is cut within its pixels, and fill the rest in.
    (folder / image).write_bytes(whole[: len(whole) // 2 if encoding == '.png' else 300])
    running.write_config(folder, recipe, **config)
    script = running.tools_of(recipe) / 'dist_train.sh'
    return running.run(folder, ['bash', script, 'config.py', '2', '--work-dir', 'work'])


@pytest.mark.parametrize(('workers', 'encoding'), [slow(1, '.png'), slow(0, '.jpg')])
def test_the_verdict_names_the_image(name, workers, encoding, tmp_path):
    image = 'data/train/images/3.png'
    status, output = train(tmp_path, with_loader(MODELS[name], workers), image, encoding)
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert (bool(status), verdict['kind'], verdict['culprits']) == (True, 'crash', [1]), output
    assert f'could not load {image} (sample 3 of CocoDataset)' in verdict['summary']
    assert "ddp_guard = dict(on_bad_step='skip')" in verdict['fix']


@pytest.mark.parametrize('mosaic', [False, slow(True)])
@slow_on_mmcv1
def test_the_job_finishes_when_told_to_skip(name, mosaic, tmp_path):
    image = 'data/train/images/1.png'  # in rank 1's very first batch
    status, output = train(tmp_path, with_loader(MODELS[name], 1, mosaic), image, ddp_guard=SKIP)
    assert status == 0, output[-6000:]
    log = running.log_file(tmp_path)
    assert (log.count('skipped a sample'), 'bbox_mAP' in log) == (1, True)
    events = history.read(next(tmp_path.glob('work/**/history0.jsonl')).parent)
    assert [event.path for event in events if event.kind == history.DAMAGED] == [image]


@pytest.mark.slow
def test_a_validation_image_stops_the_job_even_with_skip(name, tmp_path):
    status, output = train(tmp_path, MODELS[name], 'data/val/images/1.png', ddp_guard=SKIP)
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert status, output[-6000:]
    assert 'could not load data/val/images/1.png' in verdict['summary']
    assert 'would falsify a metric' in verdict['text']
