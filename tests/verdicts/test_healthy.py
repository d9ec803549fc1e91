"""A guard that stops a healthy job is worse than none."""

import atexit
import os
import signal
import sys
import threading
import time

import pytest
import torch.distributed as dist

from mmddp_guard.cli.main import main
from tests.support import clock, faults, healthy, launch, loop, processes, verdicts
from tests.support.marks import slow_on_new_torch
from tests.support.toy import HEALTHY, Setup


@pytest.mark.parametrize('name', healthy.SLOW)
@slow_on_new_torch
def test_slow_rank_is_named_and_left_alone(name, tmp_path):
    output = verdicts.finish(tmp_path, 3, healthy.train, name, tmp_path, **clock.QUICK)
    assert f' for rank {int("resuming" in name)} ' in output
    assert 'healthy.py:' in output


def odd_job(name, lockstep):
    reason = healthy.NOT_ON_NCCL.get(name)
    return pytest.param(name, lockstep, marks=[pytest.mark.gloo_only(reason)] if reason else [])


@pytest.mark.on_old_torch('the collectives take other arguments')
@pytest.mark.parametrize(('name', 'lockstep'), [odd_job(*job) for job in healthy.ODD_JOBS])
def test_odd_job_raises_no_alarm(name, lockstep, tmp_path, capsys):
    output = verdicts.finish(tmp_path, 3, healthy.train, name, tmp_path, lockstep=lockstep)
    assert 'The job goes on' not in output
    assert main(['explain', str(tmp_path)]) == 0
    assert 'ended normally after 4 steps' in capsys.readouterr().out


def train_until_resumed(folder):
    def wait_for_the_signal():
        (folder / 'ready').touch()
        while not (folder / 'resumed').exists():
            pass

    healthy.ODD['suspended'] = healthy.alone(wait_for_the_signal)
    healthy.train('suspended', folder, stall_timeout=clock.QUICK['stall_timeout'])


@pytest.mark.parametrize('with_monitors', [False, True])
@slow_on_new_torch
def test_whole_job_is_suspended_and_resumed(with_monitors, tmp_path):
    def suspend():
        processes.wait_until((tmp_path / 'ready').exists, 'the job was running')
        time.sleep(0.6)
        left_running = [] if with_monitors else processes.monitors_in(tmp_path)
        pids = set(processes.processes_in(tmp_path)).difference(left_running)
        for number, seconds in ((signal.SIGSTOP, 4), (signal.SIGCONT, 0.5)):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)
        (tmp_path / 'resumed').touch()

    thread = threading.Thread(target=suspend)
    thread.start()
    output = verdicts.finish(tmp_path, 3, train_until_resumed, tmp_path)
    thread.join()
    assert 'The job goes on' not in output


def test_lockstep_changes_no_weight(tmp_path):
    sums = [
        launch.run(3, faults.train, '', tmp_path, **options)
        for options in ({'guarded': False}, {}, {'lockstep': True})
    ]
    assert sums[0] == sums[1] == sums[2]


def end_with_a_status(how, folder):
    def save_and_exit(*_):
        if dist.get_rank() == 0:
            healthy.write_slowly()
        sys.exit(143)

    signal.signal(signal.SIGTERM, save_and_exit)
    atexit.register((folder / f'handler{dist.get_rank()}').touch)
    job = loop.ToyJob(Setup()).run([[HEALTHY] * 3] * 2)
    if how == 'requeue':
        save_and_exit()
    with job.guard.step():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(launch.DEADLINE)


@pytest.mark.parametrize('how', ['pre-empted', 'requeue'])
@slow_on_new_torch
def test_exit_that_all_ranks_mean_keeps_its_status(how, tmp_path):
    outcomes = verdicts.run(tmp_path, 3, end_with_a_status, how, tmp_path)
    assert [outcome.status for outcome in outcomes] == [143] * 3, launch.report(outcomes)
    assert (tmp_path / 'checkpoint').read_bytes() == b'weights' * 5 * healthy.LONG
    assert len(list(tmp_path.glob('handler*'))) == 3
    assert verdicts.stored_verdicts(tmp_path) == []
