"""The ways in which people start real jobs, and ``status`` beside one. All of it is slow."""

import contextlib
import copy
import os
import re
import shutil
import sys

import pytest

from tests.support import launch, processes, stack
from tests.support.launchers import Command
from tests.toolboxes import data, running
from tests.toolboxes.models import MODELS, TOOLBOXES
from tests.toolboxes.running import MIDDLE, tools_of
from tests.views.asking import await_status, status

pytestmark = [pytest.mark.gloo_only('it follows the steps for the CPU'), pytest.mark.slow]
on_mmengine = pytest.mark.skipif('mmdet3' not in TOOLBOXES, reason='needs mmdet 3')
DIVERGING = [name for name in ('mmdet3 FoveaBox', 'mmdet2 YOLOX') if name in MODELS]
WORK = '我的 work'
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ['PATH']])


def prepare(folder, name, **more):
    data.write(folder / 'data', [MIDDLE])
    running.write_config(folder, MODELS[name], **more)
    return tools_of(MODELS[name])


def torchrun(script, *arguments):
    ranks = ['--nproc_per_node=2', f'--master_port={launch.free_port()}']
    launcher = [sys.executable, '-m', 'torch.distributed.run', *ranks]
    return [*launcher, script, *arguments, '--launcher', 'pytorch']


@on_mmengine
@pytest.mark.parametrize('is_even', [True, False])
def test_status_beside_a_real_job(is_even, tmp_path):
    model = copy.deepcopy(MODELS['mmdet3 ATSS'])._replace(imports=('tests.toolboxes.pacing',))
    model.overrides['train_dataloader']['dataset']['pipeline'].insert(0, dict(type='SlowDisk'))
    model.overrides['train_cfg'] = dict(_delete_=True, by_epoch=False, max_iters=999, val_begin=20)
    model.overrides['train_cfg']['val_interval'] = 20
    data.write(tmp_path / 'data', [])
    running.write_config(tmp_path, model, val_evaluator=dict(_delete_=True, type='SlowMetric'))
    for name in ['slow metric', *['slow disk'] * (not is_even)]:
        (tmp_path / name).touch()
    command = ['bash', tools_of(model) / 'dist_train.sh', 'config.py', '2', '--work-dir', 'work']
    with Command(command, tmp_path, PORT=str(launch.free_port()), PATH=PATH) as job:
        await_status(tmp_path / 'work', '^(training|waiting for rank 1, which is loading data)')
        text = await_status(tmp_path / 'work', '^waiting for rank 0, which is evaluating\n')
        assert bool(re.search('rank 1 keeps .* in data loading', text)) != is_even
        assert ('straggler' in text) != is_even
        job.kill_all()
        processes.assert_nothing_is_left(tmp_path)
    assert status(tmp_path / 'work').startswith('dead: ended from outside after step 20')


@on_mmengine
def test_torchrun_by_iterations_then_resume_then_test(tmp_path):
    model = MODELS['mmdet3 FoveaBox']
    tools = prepare(
        tmp_path,
        'mmdet3 FoveaBox',
        train_cfg=dict(_delete_=True, by_epoch=False, max_iters=2, val_interval=99),
        default_hooks=dict(checkpoint=dict(by_epoch=False, interval=2)),
        test_dataloader=model.overrides['val_dataloader'],
        test_evaluator=model.overrides['val_evaluator'],
        test_cfg={},
    )
    longer = ['--resume', '--cfg-options', 'train_cfg.max_iters=4', 'ddp_guard.lockstep=True']
    for more, text in (([], 'repaired 1 of 2 steps'), (longer, 'resumed epoch: 0, iter: 2')):
        command = torchrun(tools / 'train.py', 'config.py', '--work-dir', WORK, *more)
        code, output = running.run(tmp_path, command)
        assert (code, text in output) == (0, True), output[-4000:]
    assert status(tmp_path / WORK).startswith('finished after 4 steps')
    shutil.copy(tmp_path / WORK / 'iter_4.pth', tmp_path)
    command = ['bash', tools / 'dist_test.sh', 'config.py', 'iter_4.pth', '2']
    code, output = running.run(tmp_path, command)
    assert (code, 'bbox_mAP' in output) == (0, True), output[-4000:]
    assert re.findall('mmddp_guard: (.*)', output) == ['watching 2 ranks for hangs and crashes.']


@pytest.mark.parametrize('name', DIVERGING)
def test_ranks_started_as_slurm_does(name, tmp_path):
    tools = prepare(tmp_path, name)
    (tmp_path / 'scontrol').write_text('#!/bin/sh\necho 127.0.0.1\n')
    (tmp_path / 'scontrol').chmod(0o755)
    # MMEngine takes the local rank from Slurm, and MMCV 1.x from the number of GPUs.
    common = dict(SLURM_NTASKS='2', SLURM_NODELIST='here', MASTER_PORT=str(launch.free_port()))
    command = [sys.executable, tools / 'train.py', 'config.py', '--launcher=slurm']
    with contextlib.ExitStack() as ranks:
        jobs = [
            ranks.enter_context(
                Command(
                    [*command, f'--work-dir={WORK}'],
                    tmp_path,
                    f'output{rank}',
                    PATH=f'{tmp_path}:{PATH}',
                    **dict(common, SLURM_PROCID=rank, SLURM_LOCALID=rank),
                )
            )
            for rank in '01'
        ]
        assert [job.wait() for job in jobs] == [0, 0]
    assert 'repaired 1 of 4 steps' in jobs[0].output


@on_mmengine
@pytest.mark.skipif(not stack.has('mim'), reason='needs openmim')
def test_mim_train(tmp_path):
    prepare(tmp_path, 'mmdet3 FoveaBox')
    ranks = ['--launcher', 'pytorch', '--gpus', '2', '--port', launch.free_port()]
    command = [sys.executable, '-m', 'mim', 'train', 'mmdet', 'config.py', *ranks]
    code, output = running.run(tmp_path, [*command, '--work-dir', 'work'])
    assert (code, 'repaired 1 of 4 steps' in output) == (0, True), output[-4000:]
