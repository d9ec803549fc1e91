"""A real detector meets two kills, a SIGTERM and a damaged image, and finishes by itself."""

import copy
import random
import re
import signal
import sys

import pytest
import torch

from tests.support import launch, resumable, stack, toy
from tests.support.marks import slow_on_mmcv1
from tests.toolboxes import data, recipes, running
from tests.toolboxes.models import MODELS

EPOCHS = 3
STEPS = EPOCHS * recipes.STEPS
PLACES = ('before forward', 'forward', 'backward', 'after update')
DAMAGED = 'data/train/images/5.png'
# A rank cannot answer if one of its threads keeps the GIL while it waits for the driver's lock.
LOCKED = 'no emergency checkpoint: (a CUDA call waits for the stuck GPU|no rank could answer)'
ATSS = [name for name in MODELS if name.endswith('ATSS')]


def with_all_that_a_resume_restores(recipe):
    """Shuffling, a random flip, batch norm on each rank, a warm-up, a decay and an EMA."""
    config = copy.deepcopy(recipe.overrides)
    config['model']['backbone'].update(norm_eval=False)
    if recipe.toolbox == 'mmdet3':
        config['train_dataloader']['sampler']['shuffle'] = True
        config['train_dataloader']['dataset']['pipeline'].insert(
            3, dict(type='RandomFlip', prob=0.5)
        )
        config['train_cfg']['max_epochs'] = EPOCHS
        config['default_hooks']['checkpoint'] = dict(interval=1)
        config['param_scheduler'] = [
            dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=6),
            dict(type='MultiStepLR', milestones=[1, 2], gamma=0.5),
        ]
        ema = dict(type='EMAHook', momentum=0.1, update_buffers=True)
    else:
        config['data']['train_dataloader'] = dict(persistent_workers=False)
        config['data']['train']['pipeline'][3] = dict(type='RandomFlip', flip_ratio=0.5)
        config['runner']['max_epochs'] = EPOCHS
        config['checkpoint_config'] = dict(interval=1)
        config['lr_config'] = dict(step=[1, 2], gamma=0.5, warmup_iters=6, warmup_ratio=0.1)
        ema = dict(type='ExpMomentumEMAHook', momentum=0.1, total_iter=2, priority=49)
    return recipe._replace(overrides=config, hooks=(ema,))


def draw_faults(seed):
    """Each rank is killed once, and both get SIGTERM once, at three different steps."""
    draw = random.Random(seed)
    steps = draw.sample(range(2, STEPS + 1), 3)
    kinds = [(0, signal.SIGKILL, False), (1, signal.SIGKILL, False), (0, signal.SIGTERM, True)]
    return [
        (rank, step, draw.choice(PLACES), int(number), to_all)
        for step, (rank, number, to_all) in zip(steps, kinds)
    ]


def train(folder, recipe, faults, flags=('--on-bad-step', 'skip'), **config):
    """Return the output and the last checkpoint. Without ``flags``, the guard is off."""
    data.write(folder / 'data', [running.MIDDLE] if 'skip' in flags else [])
    if 'skip' in flags:
        (folder / DAMAGED).write_bytes((folder / DAMAGED).read_bytes()[:100])
    hooks = (*recipe.hooks, dict(type='FaultHook', faults=faults))
    recipe = recipe._replace(hooks=hooks, imports=(*recipe.imports, 'tests.toolboxes.fault_hook'))
    running.write_config(folder, recipe, guarded=False, **config)
    script = running.tools_of(recipe) / 'dist_train.sh'
    command = ['bash', script, 'config.py', '2', '--work-dir', 'work']
    if stack.HAS_MMCV1:
        command += ['--seed', '0']
    guard = [
        sys.executable,
        '-m',
        'mmddp_guard',
        'run',
        '--max-restarts',
        len(faults),
        *flags,
        '--',
    ]
    status, output = running.run(folder, [*guard, *command] if flags else command)
    assert status == 0, output[-8000:]
    last = max(folder.glob('work/[ei][pt]*.pth'), key=lambda path: int(path.stem.split('_')[1]))
    return output, resumable.load(last)


def assert_same_weights(found, expected):
    for part in {'state_dict', 'ema_state_dict'}.intersection(expected):
        values = expected[part].items()
        assert [key for key, value in values if not torch.equal(value, found[part][key])] == []


@pytest.mark.parametrize('seed', [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize('name', ATSS)
@slow_on_mmcv1
def test_finishes_on_the_uninterrupted_weights(name, seed, tmp_path):
    recipe, job = with_all_that_a_resume_restores(MODELS[name]), tmp_path / 'job'
    _, expected = train(tmp_path / 'uninterrupted', recipe, [])
    output, found = train(job, recipe, draw_faults(seed))
    assert len(list(job.glob('fired-*'))) == 3
    assert_same_weights(found, expected)
    steps = resumable.noted(job, 'steps')
    assert sorted(set(steps)) == list(range(1, STEPS + 1))
    # A kill costs one step, and SIGTERM none. Old torch may keep the GPU from being read.
    unread = len(re.findall(LOCKED, output)) if launch.on_gpu() and toy.TORCH < (2, 7) else 0
    assert len(steps) <= STEPS + 2 + unread * (recipes.STEPS - 1), output
    command = [sys.executable, '-m', 'mmddp_guard', 'status', 'work']
    assert DAMAGED in running.run(job, command)[1]


# YOLOX keeps its random input size in a plain attribute, which no checkpoint holds.
@pytest.mark.parametrize('name', [name for name in MODELS if 'YOLOX' not in name])
@pytest.mark.gloo_only('the software GPU lacks the ops of some of these models')
@pytest.mark.slow
def test_each_model_ends_on_stocks_weights_after_two_kills(name, tmp_path):
    saving = {'default_hooks': dict(logger=dict(interval=1))}
    saving = {'checkpoint_config': dict(interval=1)} if stack.HAS_MMCV1 else saving
    faults = [(0, 2, 'backward'), (1, 4, 'forward')]
    _, expected = train(tmp_path / 'stock', MODELS[name], [], flags=(), **saving)
    flags = ('--on-bad-step', 'stop')
    output, found = train(tmp_path / 'job', MODELS[name], faults, flags, **saving)
    assert output.count('mmddp_guard: resumed after step') >= 2, output[-8000:]
    assert_same_weights(found, expected)
