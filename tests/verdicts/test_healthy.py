"""A guard that stops a healthy job is worse than none."""

import os
import signal
import threading
import time

import pytest

from mmddp_guard.cli.main import main
from tests.support import faults, healthy, launch, verdicts


@pytest.mark.parametrize('name', healthy.SLOW)
def test_slow_rank_is_named_and_left_alone(name, tmp_path):
    output = verdicts.finish(
        tmp_path, 3, healthy.train, name, tmp_path, warn_after=0.6, stall_timeout=1.5
    )
    assert f' for rank {int("resuming" in name)} ' in output
    assert 'healthy.py:' in output


@pytest.mark.gloo_only
@pytest.mark.parametrize(('name', 'lockstep'), healthy.ODD_JOBS)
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
    healthy.train('suspended', folder, stall_timeout=2)


@pytest.mark.parametrize('with_monitors', [False, True])
def test_whole_job_is_suspended_and_resumed(with_monitors, tmp_path):
    def suspend():
        verdicts.wait_until((tmp_path / 'ready').exists, 'the job was running')
        time.sleep(0.6)
        left_running = [] if with_monitors else verdicts.monitors_in(tmp_path)
        pids = set(verdicts.processes_in(tmp_path)).difference(left_running)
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
