"""mmyolo and mmpose, with the two config lines and their own ``dist_train.sh``."""

import json

import pytest
import torch

from tests.frameworks import running
from tests.support import stack, verdicts
from tests.support.checks import assert_identical

pytestmark = running.needs('mmyolo')
BASES = {
    'mmyolo': 'yolov5/yolov5_n-v61_syncbn_fast_8xb16-300e_coco.py',
    'mmpose': 'body_2d_keypoint/topdown_heatmap/coco/td-hm_res50_8xb64-210e_coco-256x192.py',
}


def recipe_of(toolbox, case):
    from tests.toolboxes import models, recipes

    keys = recipes.mmdet3()
    loader = keys['train_dataloader']
    if toolbox == 'mmyolo':
        for dataset in (loader['dataset'], keys['val_dataloader']['dataset']):
            dataset['pipeline'].insert(3, dict(type='RandomFlip', prob=0.0))
            for part in (dataset, *dataset['pipeline'][1:]):
                part['type'] = f'mmdet.{part["type"]}'
        keys = {key: own for key, own in keys.items() if own is not None}  # its train.py reads them
        loader['collate_fn'] = dict(type='yolov5_collate')
    else:
        keys.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
        codec = dict(type='MSRAHeatmap', input_size=(64, 64), heatmap_size=(16, 16), sigma=2)
        loader['dataset'].update(metainfo=None, ann_file='data/train/keypoints.json')
        loader['dataset']['pipeline'] = [
            dict(type='LoadImage'),
            dict(type='GetBBoxCenterScale'),
            dict(type='TopdownAffine', input_size=(64, 64)),
            dict(type='GenerateTarget', encoder=codec),
            dict(type='PackPoseInputs'),
        ]
        backbone = dict(depth=18, stem_channels=8, base_channels=8, init_cfg=None)
        keys['model'] = dict(backbone=backbone, head=dict(in_channels=64, decoder=codec))
    hooks, imports = (dict(type='CaseHook', case=case),), ('tests.frameworks.openmmlab_hook',)
    return models.Model(toolbox + '0', BASES[toolbox], keys, hooks=hooks, imports=imports)


def train(folder, toolbox, case, guarded=True):
    from tests.toolboxes import data
    from tests.toolboxes import running as toolboxes

    folder.mkdir(exist_ok=True)
    data.write(folder / 'data', [toolboxes.MIDDLE] * (toolbox == 'mmyolo' and case != 'healthy'))
    coco = json.loads((folder / 'data/train/coco.json').read_text())
    people = [own for own in coco['annotations'] if not own['category_id']]
    coco['annotations'] = [
        {**own, 'keypoints': [40, 45, 2] * 17, 'num_keypoints': 17} for own in people
    ]
    (folder / 'data/train/keypoints.json').write_text(json.dumps(coco))
    toolboxes.write_config(folder, recipe_of(toolbox, case), guarded)
    script = stack.folder(toolbox) / '.mim/tools/dist_train.sh'
    return toolboxes.run(folder, ['bash', script, 'config.py', '2', '--work-dir', 'work'])


@pytest.mark.slow
@pytest.mark.parametrize('case', ['healthy', 'background'])
@pytest.mark.parametrize('toolbox', BASES)
def test_bit_identical(toolbox, case, tmp_path):
    weights = []
    for guarded in (False, True):
        status, output = train(tmp_path / str(guarded), toolbox, case, guarded)
        assert status == 0, output[-6000:]
        weights.append(torch.load(tmp_path / str(guarded) / 'result.pt'))
    assert_identical(*weights)
    running.assert_says_nothing_else(output)


@pytest.mark.parametrize('toolbox', BASES)
def test_a_skipped_collective(toolbox, tmp_path):
    status, output = train(tmp_path, toolbox, 'collective')
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    found = [bool(status), verdict['kind'], verdict['culprits'], verdict['checkpoint']['step']]
    assert found == [True, 'mismatch', [1], 1], output[-6000:]
    assert 'dist.all_reduce(torch.ones(1))' in verdict['text']
