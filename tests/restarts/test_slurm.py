"""The batch scripts of docs/unattended.md, under Slurm itself. Only the GPUs are made up."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.restarts import plain_script, running
from tests.support import launchers, processes, slurm, stack
from tests.support.checks import assert_close
from tests.support.marks import needs_agent

pytestmark = [pytest.mark.slow, needs_agent, pytest.mark.gloo_only('GPUs are made up')]

PAGE = (stack.ROOT / 'docs/unattended.md').read_text(encoding='utf-8')
BATCH_SCRIPTS = dict(zip(('one node', 'two nodes'), re.findall(r'```bash\n(#!.*?)```', PAGE, re.S)))


def write_project(folder, batch_script):
    """The job has two ranks, which run the plain script in place of a toolbox's."""
    launcher = ' '.join(launchers.launcher('--use_env', size=2))
    files = {
        'batch.sh': batch_script,
        'tools/dist_train.sh': f'{launcher} tools/train.py\n',
        'tools/train.py': 'from tests.restarts import plain_script\nplain_script.main()\n',
        'tools/mmddp-guard': f'#!/bin/sh\nexec {sys.executable} -m mmddp_guard "$@"\n',
    }
    (folder / 'tools').mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o700)


def come_near_the_time_limit(cluster):
    cluster.run('scontrol', 'update', 'JobId=2', 'TimeLimit=3')


def preempt(cluster):
    cluster.run('sbatch', '--partition=urgent', '--nodes=2', '--exclusive', '--wrap=true')


@pytest.fixture
def cluster(nodes, tmp_path):
    with slurm.cluster(tmp_path / 'slurm', nodes[0]) as running_cluster:
        yield running_cluster


@pytest.mark.parametrize('interrupt', [come_near_the_time_limit, preempt])
@pytest.mark.parametrize('size', ['one node', 'two nodes'])
def test_a_job_is_restarted_and_requeued_without_losing_a_step(size, interrupt, cluster, tmp_path):
    folder = tmp_path / 'project'
    write_project(folder, BATCH_SCRIPTS[size])
    path = f'{folder}/tools:{Path(sys.executable).parent}:{os.environ["PATH"]}'
    submit = ['sbatch', '--quiet', '--gres=gpu:1', '--output=log', 'batch.sh']
    with cluster.start(submit, folder, 'log', PATH=path, FAULTS='kill@2 sigterm@3') as job:
        assert job.wait() == 0
        processes.wait_until(lambda: 3 in running.steps_of(folder, 1), 'the restart had come')
        interrupt(cluster)
        job.wait_for('death signal')  # torchrun's words
        (folder / running.SIGTERM_HAS_COME).touch()
        assert cluster.wait_for_end(2) == 'COMPLETED'
        processes.assert_nothing_is_left(folder)
        assert cluster.field(2, 'RestartCnt') == '1'
        first, restarted, requeued = running.steps_by_start(folder)
        assert (first, restarted + requeued) == ([1, 2], [2, 3, 4, 5, 6, 7, 8])
        assert f'start 3 of this job resumes after step {restarted[-1]}' in job.output
        assert f'emergency_step_{restarted[-1]}.pth' in job.output
    assert_close(torch.load(folder / 'result.pt', 'cpu'), plain_script.uninterrupted())
