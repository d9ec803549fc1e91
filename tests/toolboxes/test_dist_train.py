"""Real models on two CPU ranks, through their toolbox's unmodified ``dist_train.sh``."""

import re
import subprocess
import sys

import pytest
import torch

from tests.support import launch, stack
from tests.support.marks import slow
from tests.toolboxes import recipes
from tests.toolboxes.models import MODELS
from tests.toolboxes.running import LAST, MIDDLE, dist_train, log_file

VALIDATED = r'bbox_mAP|mAP: |mIoU'
FOR_INFERENCE = {
    'mmdet3 FoveaBox': "DetInferencer(weights='work/epoch_1.pth', device='cpu', palette='coco')",
    'mmdet2 Grid R-CNN': "init_detector('work/config.py', 'work/epoch_1.pth', 'cpu')",
}
SAVING = {
    'mmdet3 FoveaBox': {
        'default_hooks': dict(logger=dict(interval=1)),
        **{f'test_{name}': {} for name in ('dataloader', 'evaluator', 'cfg')},  # as in its base
    },
    'mmdet2 Grid R-CNN': {'checkpoint_config': dict(interval=1)},
}


def infer_without_the_guard(folder, call):
    code = f"import sys; sys.modules['mmddp_guard'] = None; from mmdet import apis; apis.{call}"
    variables = stack.environment(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1', MMDDP_GUARD_CPU='0')
    subprocess.run([sys.executable, '-c', code], cwd=folder, env=variables, check=True)


@pytest.mark.parametrize('name', [name if MODELS[name].repaired else slow(name) for name in MODELS])
def test_trains_and_validates_through_background_images(name, tmp_path):
    model = MODELS[name]
    saving = SAVING.get(name, {})
    status, output = dist_train(tmp_path, model, [MIDDLE, LAST], **saving)
    assert status == 0, output[-6000:]
    log = log_file(tmp_path).partition('mmddp_guard: guarding losses and gradients, 2 ranks')[2]
    losses = [float(value) for value in re.findall(r'time: .* loss: ([^\s,]+)', log)]
    assert len(losses) == recipes.STEPS
    assert torch.isfinite(torch.tensor(losses)).all()
    assert re.search(VALIDATED, log)
    assert model.repaired in log
    assert f'mmddp_guard: repaired {2 if model.repaired else 0} of {recipes.STEPS} steps' in log
    if name in FOR_INFERENCE:
        infer_without_the_guard(tmp_path, FOR_INFERENCE[name])


@pytest.mark.parametrize('name', [name for name in MODELS if MODELS[name].stock_fails_with])
@pytest.mark.slow
def test_stock_fails(name, tmp_path):
    status, output = dist_train(tmp_path, MODELS[name], [MIDDLE], guarded=False)
    assert status != 0
    assert re.search(MODELS[name].stock_fails_with, output), output[-6000:]


@pytest.mark.parametrize('name', sorted({'mmdet3 FoveaBox'}.intersection(MODELS)))
@pytest.mark.slow
def test_stock_hangs_in_the_last_batch(name, tmp_path):
    patience = dict(dist_cfg=dict(timeout=10))
    status, output = dist_train(tmp_path, MODELS[name], [LAST], guarded=False, env_cfg=patience)
    assert status != 0
    assert re.search(launch.TIMED_OUT, output), output[-6000:]


@pytest.mark.parametrize('name', sorted({'mmdet3 FoveaBox', 'mmdet2 Grid R-CNN'} & set(MODELS)))
def test_weights_match_an_independent_reference(name, tmp_path):
    model = MODELS[name]._replace(
        imports=('tests.toolboxes.reference',), hooks=(dict(type='RecordingHook'),)
    )
    status, output = dist_train(tmp_path, model, [MIDDLE, LAST])
    assert status == 0, output[-6000:]
    assert 'repaired 2 of' in output
    replay = [sys.executable, '-m', 'tests.toolboxes.reference', 'config.py']
    subprocess.run(replay, cwd=tmp_path, env=stack.environment(), check=True)

    first, expected, ranks = torch.load(tmp_path / 'compared.pth')
    moved = [name for name in first if not torch.equal(first[name], expected[name])]
    assert any('conv_reg' in name or 'grid_head' in name for name in moved)
    for name in first:
        assert torch.equal(ranks[0][name], ranks[1][name]), name
        change = (expected[name] - first[name]).double().abs().max()
        error = (ranks[0][name] - expected[name]).double().abs().max()
        assert error <= 1e-3 * change + 2e-7 * expected[name].abs().max(), name
