"""``mmddp-guard run --max-restarts`` with a plain script and real launchers."""

import sys

import pytest
import torch

from mmddp_guard.records import history
from tests.restarts import plain_script, running
from tests.support import launch, launchers
from tests.support.checks import assert_close
from tests.support.launchers import Command
from tests.support.marks import needs_agent

SCRIPT = ['-m', 'tests.restarts.plain_script']


@needs_agent
def test_a_script_ends_on_the_weights_of_an_uninterrupted_run(tmp_path):
    (tmp_path / 'work_dirs').mkdir()
    (tmp_path / 'work_dirs/emergency_step_7.pth').write_text('of an earlier job')
    words = running.command(*SCRIPT, 'asks_twice')  # before the DDP wrap and after it
    weights, output = running.finish(tmp_path, words, 'kill@3 kill_all@7')
    assert_close(weights, plain_script.uninterrupted())
    assert running.steps_by_start(tmp_path) == [[1, 2, 3], [3, 4, 5, 6, 7], [5, 6, 7, 8]]
    assert f'start 3 of this job resumes after step 4, from {tmp_path}/last.pth' in output
    first_steps = running.events(tmp_path / 'work_dirs', history.FIRST_STEP)
    assert [event.step for (event,) in first_steps] == [1, 3, 5]
    assert 'cannot restart' not in output and 'has not called' not in output


@needs_agent
def test_the_same_fault_twice_ends_the_job(tmp_path):
    status, output = running.run(tmp_path, running.command(*SCRIPT), 'raise@3 ' * 4)
    assert status and running.steps_by_start(tmp_path) == [[1, 2, 3], [3]]
    assert 'the same fault has stopped this job twice at step 3, so it is not restarted' in output
    assert f'The latest checkpoint is {tmp_path}/work_dirs/emergency_step_2.pth' in output
    told = 'The job is not restarted again, because the same fault has stopped it twice'
    assert told in running.run(tmp_path, [sys.executable, '-m', 'mmddp_guard', 'status', '.'])[1]


@needs_agent
@pytest.mark.slow
def test_different_faults_at_one_step_go_on(tmp_path):
    flags = ['--max-restarts', '3', '--stall-timeout', '20']
    words = running.command(*SCRIPT, flags=flags)
    weights, _ = running.finish(tmp_path, words, 'raise@3 kill@3 stop@3')
    assert_close(weights, plain_script.uninterrupted())
    assert running.steps_by_start(tmp_path)[1:] == [[3], [3], [3, 4, 5, 6, 7, 8]]


@needs_agent
@pytest.mark.slow
def test_a_stopped_worker_of_the_earlier_start_is_killed(tmp_path):
    running.finish(tmp_path, running.command(*SCRIPT, 'worker'), 'kill@3')
    assert len(running.steps_by_start(tmp_path)) == 2


@needs_agent
@pytest.mark.slow
def test_a_script_that_does_not_resume_is_told_so(tmp_path):
    _, output = running.finish(tmp_path, running.command(*SCRIPT, 'forgetful'), 'raise@3')
    assert output.count('has not called mmddp_guard.restart_checkpoint()') == 1


@pytest.mark.slow
def test_a_job_without_torchrun_resumes_when_slurm_requeues_it(tmp_path):
    """The ranks are started as ``srun`` starts them."""

    def submit(requeues):
        words = [sys.executable, '-m', 'mmddp_guard', 'run', '--max-restarts=1', '--']
        words += [sys.executable, *SCRIPT]
        variables = dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(launch.free_port()))
        variables.update(WORLD_SIZE='2', SLURM_JOB_ID='7', SLURM_RESTART_COUNT=requeues)
        first, second = (
            Command(
                words, tmp_path, rank, RANK=rank, LOCAL_RANK=rank, FAULTS='raise@3', **variables
            )
            for rank in '01'
        )
        with first, second:
            return first.wait(), second.wait(), first.output

    *statuses, output = submit('0')
    assert all(statuses) and 'It resumes only when Slurm requeues it' in output
    assert submit('1')[:2] == (0, 0)
    assert running.steps_by_start(tmp_path) == [[1, 2, 3], [3, 4, 5, 6, 7, 8]]
    assert_close(torch.load(tmp_path / 'result.pt', 'cpu'), plain_script.uninterrupted())


@needs_agent
@pytest.mark.slow
@pytest.mark.gloo_only('each node would need GPUs of its own')
@pytest.mark.parametrize('rendezvous', ['static', 'c10d'])
def test_two_nodes(rendezvous, tmp_path):
    """Each has a ``run`` and an agent of its own. ``dist_train.sh`` uses the static rendezvous."""
    port = launch.free_port()

    def node(number):
        words = [sys.executable, '-m', 'mmddp_guard', 'run', '--max-restarts=3', '--']
        words += [sys.executable, '-m', 'torch.distributed.run', '--nnodes=2']
        if rendezvous == 'static':
            words += [f'--node_rank={number}', '--master_addr=127.0.0.1', f'--master_port={port}']
        else:
            words += ['--rdzv_backend=c10d', '--rdzv_id=job', f'--rdzv_endpoint=127.0.0.1:{port}']
        return Command([*words, *SCRIPT], tmp_path, f'node{number}', FAULTS='raise@3 kill@6')

    with node(0) as first, node(1) as second:
        assert (first.wait(), second.wait()) == (0, 0)
        assert 'start 2 of this job resumes after step 2' in first.output + second.output
    assert_close(torch.load(tmp_path / 'result.pt', 'cpu'), plain_script.uninterrupted())


@needs_agent
@pytest.mark.slow
def test_a_script_with_its_own_guard_under_torchrun_alone(tmp_path):
    words = [*launchers.launcher('--use_env', '--max_restarts=1', size=2), *SCRIPT, 'guard']
    weights, _ = running.finish(tmp_path, words, 'raise@3')
    assert_close(weights, plain_script.uninterrupted())
    first_steps = running.events(tmp_path / 'work_dirs', history.FIRST_STEP)
    assert [event.step for (event,) in first_steps] == [1, 3]
