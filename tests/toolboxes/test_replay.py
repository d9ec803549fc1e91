"""``mmddp-guard run`` around ``dist_train.sh``, and ``mmddp-guard replay``, on stock detectors."""

import copy
import json
import sys

import pytest

from tests.support import verdicts
from tests.support.marks import slow, slow_on_mmcv1, slow_on_mmengine
from tests.toolboxes import data, models, recipes, running
from tests.toolboxes.models import MODELS, TOOLBOXES, Model

TOOLBOX = next((name for name in TOOLBOXES if name.startswith('mmdet')), None)
pytestmark = pytest.mark.skipif(TOOLBOX is None, reason='needs mmdet')
COMMAND = [sys.executable, '-m', 'mmddp_guard']
IMAGE = 'data/train/images/5.png'  # the first of rank 1's second batch
TWO_STAGE = models._two_stage(bbox_head=dict(num_classes=2, fc_out_channels=32))
DETECTORS = {  # the config in mmdet 3, and in mmdet 2
    'RetinaNet': ['retinanet/retinanet_r50_fpn_1x_coco.py'] * 2,
    'ATSS': ['atss/atss_r50_fpn_1x_coco.py'] * 2,
    'FoveaBox': ['foveabox/fovea_r50_fpn_4xb4-1x_coco.py', 'foveabox/fovea_r50_fpn_4x4_1x_coco.py'],
    'Faster R-CNN': [f'faster_rcnn/faster{own}rcnn_r50_fpn_1x_coco.py' for own in '-_'],
}
IN_THE_BACKBONE = ('log', 'overflow', 'backward')
PLANTED = [
    *((name, fault, 'backbone.gain', '') for name in DETECTORS for fault in IN_THE_BACKBONE),
    *((name, 'label', 'bbox_head.loss_cls', 'out of range: 9') for name in list(DETECTORS)[:3]),
    ('Faster R-CNN', 'label', 'roi_head.bbox_head.loss_cls', 'out of range: 9'),
    ('RetinaNet', 'box', 'bbox_head', 'without area'),
    ('Faster R-CNN', 'box', 'roi_head.bbox_head', 'without area'),
    ('ATSS', 'input', None, 'not finite'),
    ('FoveaBox', 'input', None, 'not finite'),
]


def planted(name, fault):
    is_old = TOOLBOX == 'mmdet2'
    model = copy.deepcopy(TWO_STAGE if 'R-CNN' in name else models._one_stage(num_classes=2))
    model['backbone'].update(type='PlantedResNet', fault=fault)
    keys, spoil = getattr(recipes, TOOLBOX)(), dict(type='Spoil', fault=fault, name='/5.png')
    if is_old:
        keys['data']['samples_per_gpu'] = 2
        keys['data']['train']['pipeline'].insert(3, spoil)
        keys['optimizer'] = dict(lr=1e-4)
    else:
        keys['train_dataloader']['batch_size'] = 2
        keys['train_dataloader']['dataset']['pipeline'].insert(3, spoil)
        keys['optim_wrapper'] = dict(optimizer=dict(lr=1e-4))
    imports = ('tests.toolboxes.planted',)
    return Model(TOOLBOX, DETECTORS[name][is_old], dict(keys, model=model), imports=imports)


@pytest.mark.parametrize(
    ('name', 'fault', 'module', 'odd'),
    [case if case[:2] == ('RetinaNet', 'box') else slow(*case) for case in PLANTED],
)
@slow_on_mmcv1
def test_the_sample_and_the_module_are_found(name, fault, module, odd, tmp_path):
    status, output = running.dist_train(tmp_path, planted(name, fault), [])
    assert status, output[-6000:]
    assert 'mmddp-guard replay ' in verdicts.stored_verdicts(tmp_path)[0]['checkpoint']['text']
    status, output = running.run(tmp_path, [*COMMAND, 'replay', 'work'])
    assert status == 1, output
    answer = json.loads(next(tmp_path.glob('work/**/replay.json')).read_text())
    assert (answer['module'], answer['samples']) == (module, [IMAGE]), output
    assert odd in ' '.join(answer['oddities'][IMAGE])
    assert answer['text'] in output


@pytest.mark.parametrize('has_the_hook', [False, slow(True)])
@slow_on_mmengine
def test_the_command_guards_a_stock_config_once(has_the_hook, tmp_path):
    recipe = running.with_faulty_head(MODELS[f'{TOOLBOX} ATSS'], 'crash')
    data.write(tmp_path / 'data', [running.MIDDLE])
    hook = dict(type='DDPGuardHook', on_bad_step='stop')
    running.write_config(tmp_path, recipe, False, custom_hooks=[hook] * has_the_hook)
    script = ['bash', running.tools_of(recipe) / 'dist_train.sh', 'config.py', '2']
    flags = ['run', '--on-bad-step', 'skip', '--']
    status, output = running.run(tmp_path, [*COMMAND, *flags, *script, '--work-dir', 'work'])
    assert status == 0, output[-6000:]
    assert output.count('guarding losses and gradients') == 1
    assert 'dropped step 2 (epoch 1, iteration 2)' in running.log_file(tmp_path)
    assert not (tmp_path / 'work_dirs').exists()
