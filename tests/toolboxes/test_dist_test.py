"""A real detector through its toolbox's unmodified ``dist_test.sh``."""

import re
import sys

import pytest
import torch

from tests.support import stack, verdicts
from tests.support.marks import slow, slow_on_mmcv1, slow_on_mmengine
from tests.toolboxes import data
from tests.toolboxes.models import MODELS
from tests.toolboxes.running import run, tools_of, write_config

DETECTORS = [name for name in MODELS if re.match(r'mmdet\d ATSS', name)]
RUN = [sys.executable, '-m', 'mmddp_guard', 'run', '--stall-timeout=5', '--']


def dist_test(folder, model, prefix=(), **more):
    data.write(folder / 'data', [])
    if stack.HAS_MMCV1:
        more['data'] = {**model.overrides['data'], 'test': model.overrides['data']['val']}
    else:
        more.update({f'test_{n}': model.overrides[f'val_{n}'] for n in ('dataloader', 'evaluator')})
        more['test_cfg'] = {}
    write_config(folder, model, guarded=not prefix, **more)
    torch.save({'state_dict': {}, 'meta': {}}, folder / 'weights.pth')
    flags = ['--work-dir', 'work', *(['--eval', 'bbox'] if stack.HAS_MMCV1 else [])]
    script = tools_of(model) / 'dist_test.sh'
    return run(folder, [*prefix, 'bash', script, 'config.py', 'weights.pth', '2', *flags])


@pytest.mark.parametrize('prefix', [(), slow(RUN)], ids=['config', 'run'])
@pytest.mark.parametrize('name', DETECTORS)
@slow_on_mmcv1
def test_a_stuck_rank_is_named(name, prefix, tmp_path):
    model = MODELS[name]._replace(imports=('tests.toolboxes.stuck_model',))
    options = {} if prefix else {'ddp_guard': dict(stall_timeout=5)}
    status, output = dist_test(tmp_path, model, prefix, **options)
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert status != 0
    assert (verdict['kind'], verdict['culprits']) == ('stall', [1]), output[-6000:]
    assert 'in read_a_dead_mount' in verdict['text']


@pytest.mark.parametrize('prefix', [(), slow(RUN)], ids=['config', 'run'])
@pytest.mark.parametrize('name', DETECTORS)
@slow_on_mmengine
def test_a_healthy_test_finishes(name, prefix, tmp_path):
    status, output = dist_test(tmp_path, MODELS[name], prefix)
    assert status == 0, output[-6000:]
    assert re.findall('mmddp_guard: (.*)', output) == ['watching 2 ranks for hangs and crashes.']
