"""Stock models with the two config lines, through ``dist_train.sh``, on CUDA and NCCL."""

import copy
import re

import pytest
import torch

from tests.support import stack, toy, verdicts
from tests.support.marks import slow
from tests.toolboxes import running
from tests.toolboxes.models import FOVEABOX_2, MODELS
from tests.toolboxes.running import LAST, MIDDLE, dist_train, log_file, with_faulty_head

pytestmark = pytest.mark.nccl_only

RECIPES = {**MODELS, **({'mmdet2 FoveaBox': FOVEABOX_2} if stack.HAS_MMCV1 else {})}
REPAIRED = ['mmdet3 FoveaBox', 'mmseg1 FCN, acc sometimes', 'mmdet2 FoveaBox', 'mmrotate0 FCOS']
FAULTY = [name for name in ('mmdet3 ATSS', 'mmdet2 ATSS', 'mmrotate0 FCOS') if name in RECIPES]
# CI runs one repair and one verdict on each stack. Old torch makes it harder to save after a kill.
IS_OLD = toy.TORCH < (2, 7)
REPAIRED_IN_CI = ['mmdet3 FoveaBox', 'mmdet2 FoveaBox'] if IS_OLD else ['mmseg1 FCN, acc sometimes']
FAULTY_IN_CI = FAULTY[-1:]
MISMATCH = ('mismatch', 'mismatch', 'boxes = reduce_mean(boxes)')
KILL = ('killed in backward', 'crash', 'rank 1 was killed by SIGKILL')
LOCKED = 'the driver lets no other thread read from it'


def settings(name, fp16=False):
    """Return the flags and config keys. Rotated NMS has no stand-in, so mmrotate only trains."""
    flags = ['--no-validate'] if name.startswith('mmrotate') else []
    if fp16 and stack.HAS_MMCV1:
        return dict(flags=flags, fp16=dict(loss_scale=dict(init_scale=4.0)))
    return dict(flags=[*flags, '--amp'] if fp16 else flags)


def train(folder, name, backgrounds, fp16, hooks=(), **more):
    """Return the first weights, and each rank's last."""
    recipe = RECIPES[name]
    imports = (*recipe.imports, 'tests.toolboxes.reference')
    recipe = recipe._replace(
        imports=imports, hooks=(*recipe.hooks, *hooks, dict(type='RecordingHook'))
    )
    folder.mkdir()
    status, output = dist_train(folder, recipe, backgrounds, **settings(name, fp16), **more)
    assert status == 0, output[-6000:]
    assert re.search('Distributed training: True', output) and 'CUDA available: True' in output
    assert bool(re.search('Fp16OptimizerHook|AmpOptimWrapper', output)) == fp16
    records = [torch.load(folder / f'record{rank}.pth', weights_only=False) for rank in range(2)]
    return records[0][0], [last for *_, last in records]


def reference_cases():
    """CI has fp16 on background batches, which passes through the most of the guard."""
    for name in filter(RECIPES.get, REPAIRED):
        for fp16 in (True, False):
            for backgrounds in ([MIDDLE, LAST], []):
                marks = () if fp16 and backgrounds and name in REPAIRED_IN_CI else pytest.mark.slow
                label = f'{name}, {"fp16" if fp16 else "fp32"}, {len(backgrounds)} backgrounds'
                yield pytest.param(name, fp16, backgrounds, marks=marks, id=label)


@pytest.mark.parametrize(('name', 'fp16', 'backgrounds'), list(reference_cases()))
def test_weights_equal_the_reference(name, fp16, backgrounds, tmp_path):
    """It is stock, with ``find_unused_parameters`` where stock needs that to finish."""
    first, guarded = train(tmp_path / 'guarded', name, backgrounds, fp16)
    assert f'mmddp_guard: repaired {len(backgrounds)} of 4 steps' in log_file(tmp_path / 'guarded')
    unused = dict(find_unused_parameters=bool(backgrounds and RECIPES[name].stock_fails_with))
    hooks = [dict(type='Float32LossesHook')] if name == 'mmdet2 FoveaBox' and backgrounds else []
    _, stock = train(tmp_path / 'stock', name, backgrounds, fp16, hooks, guarded=False, **unused)
    torch.testing.assert_close(guarded, stock, rtol=0, atol=0)
    heads = [key for key in first if re.search('conv_(reg|seg).weight', key)]
    assert heads and not any(torch.equal(first[key], guarded[0][key]) for key in heads)


def stop(folder, name, recipe, fp16=False, **options):
    hooks = [dict(type='DDPGuardHook', **options)]
    more = settings(name, fp16)
    status, output = dist_train(folder, recipe, [MIDDLE], custom_hooks=hooks, **more)
    (verdict,) = verdicts.stored_verdicts(folder)
    assert (bool(status), verdict['culprits']) == (True, [1]), output[-6000:]
    return verdict


def assert_resumes(folder, checkpoint):
    assert (checkpoint['saved'], checkpoint['step']) == (True, 1), checkpoint['text']
    (folder / 'mended').touch()
    status, output = running.run(folder, ['bash', '-c', checkpoint['resume']])
    assert status == 0, output[-6000:]
    assert re.search('resumed epoch:? 0, iter:? 1', output)
    assert 'mmddp_guard: repaired' in output


@pytest.mark.parametrize('fp16', [False, slow(True)], ids=['fp32', 'fp16'])
@pytest.mark.parametrize('name', [name if name in FAULTY_IN_CI else slow(name) for name in FAULTY])
@pytest.mark.parametrize(
    ('fault', 'kind', 'words'),
    [slow(*MISMATCH), KILL] if IS_OLD else [MISMATCH, slow(*KILL)],
)
def test_verdict_and_a_checkpoint_that_resumes(fault, kind, words, name, fp16, tmp_path):
    verdict = stop(tmp_path, name, with_faulty_head(RECIPES[name], fault), fp16)
    assert verdict['kind'] == kind and words in verdict['text'], verdict['text']
    assert_resumes(tmp_path, verdict['checkpoint'])


@pytest.mark.slow
@pytest.mark.softgpu_only
@pytest.mark.parametrize('lockstep', [False, True])
def test_peer_is_killed_in_forward(lockstep, tmp_path):
    """ATSS reads the result of ``reduce_mean``, which in old torch holds the driver's lock."""
    name = FAULTY[0]
    verdict = stop(tmp_path, name, with_faulty_head(RECIPES[name], 'killed'), lockstep=lockstep)
    assert verdict['kind'] == 'crash'
    if lockstep or not IS_OLD:
        assert_resumes(tmp_path, verdict['checkpoint'])
    else:
        assert LOCKED in verdict['checkpoint']['text']
        assert not list(tmp_path.glob('work/*.pth'))


@pytest.mark.slow
@pytest.mark.parametrize('name', sorted({'mmdet3 ATSS'}.intersection(RECIPES)))
def test_stuck_loader(name, tmp_path):
    overrides = copy.deepcopy(RECIPES[name].overrides)
    overrides['train_dataloader']['dataset']['pipeline'].insert(0, dict(type='ReadsADeadMount'))
    overrides['train_dataloader']['num_workers'] = 1
    recipe = RECIPES[name]._replace(overrides=overrides, imports=('tests.toolboxes.stuck_loader',))
    verdict = stop(tmp_path, name, recipe, stall_timeout=8)
    assert verdict['kind'] == 'stall' and 'stuck_loader.py' in verdict['text']
    assert_resumes(tmp_path, verdict['checkpoint'])
