"""Stock models with the two config lines, through ``dist_train.sh``, on CUDA and NCCL."""

import copy
import re

import pytest
import torch

from tests.support import verdicts
from tests.toolboxes import running
from tests.toolboxes.models import MODELS
from tests.toolboxes.running import LAST, MIDDLE, dist_train, log_file, with_faulty_head

pytestmark = pytest.mark.nccl_only


def train(folder, name, flags, **more):
    """The first weights, and each rank's last."""
    recipe = MODELS[name]
    imports = (*recipe.imports, 'tests.toolboxes.reference')
    recipe = recipe._replace(imports=imports, hooks=(*recipe.hooks, dict(type='RecordingHook')))
    folder.mkdir()
    status, output = dist_train(folder, recipe, [MIDDLE, LAST], flags=flags, **more)
    assert status == 0, output[-6000:]
    assert 'Distributed launcher: pytorch' in output and 'CUDA available: True' in output
    records = [torch.load(folder / f'record{rank}.pth', weights_only=False) for rank in range(2)]
    return records[0][0], [last for *_, last in records]


@pytest.mark.parametrize('flags', [[], ['--amp']], ids=['fp32', 'amp'])
@pytest.mark.parametrize('name', ['mmdet3 FoveaBox', 'mmseg1 FCN, acc sometimes'])
def test_weights_equal_the_reference(name, flags, tmp_path):
    """It is stock, with ``find_unused_parameters`` where stock needs that to finish."""
    first, guarded = train(tmp_path / 'guarded', name, flags)
    assert 'mmddp_guard: repaired 2 of 4 steps' in log_file(tmp_path / 'guarded')
    unused = dict(find_unused_parameters=bool(MODELS[name].stock_fails_with))
    _, stock = train(tmp_path / 'stock', name, flags, guarded=False, **unused)
    torch.testing.assert_close(guarded, stock, rtol=0, atol=0)
    heads = [key for key in first if re.search('conv_(reg|seg).weight', key)]
    assert heads and not any(torch.equal(first[key], guarded[0][key]) for key in heads)


def with_a_stuck_loader(recipe):
    overrides = copy.deepcopy(recipe.overrides)
    overrides['train_dataloader']['dataset']['pipeline'].insert(0, dict(type='ReadsADeadMount'))
    overrides['train_dataloader']['num_workers'] = 1
    return recipe._replace(overrides=overrides, imports=('tests.toolboxes.stuck_loader',))


@pytest.mark.parametrize(
    ('fault', 'kind', 'words'),
    [
        ('mismatch', 'mismatch', 'boxes = reduce_mean(boxes)'),
        ('loader', 'stall', 'the data loader gave no batch'),
        ('killed', 'crash', 'rank 1 was killed by SIGKILL'),
    ],
)
def test_verdict_and_a_checkpoint_that_resumes(fault, kind, words, tmp_path):
    recipe = MODELS['mmdet3 ATSS']
    recipe = with_a_stuck_loader(recipe) if fault == 'loader' else with_faulty_head(recipe, fault)
    hooks = [dict(type='DDPGuardHook', **(dict(stall_timeout=8) if fault == 'loader' else {}))]
    status, output = dist_train(tmp_path, recipe, [MIDDLE], custom_hooks=hooks)
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert (bool(status), verdict['kind'], verdict['culprits']) == (True, kind, [1]), output[-6000:]
    assert words in verdict['text']
    checkpoint = verdict['checkpoint']
    assert (checkpoint['saved'], checkpoint['step']) == (True, 1), checkpoint['text']

    (tmp_path / 'mended').touch()
    status, output = running.run(tmp_path, ['bash', '-c', checkpoint['resume']])
    assert status == 0, output[-6000:]
    assert 'resumed epoch: 0, iter: 1' in output
    assert 'bbox_mAP' in output
