"""How a job ends under a real launcher, and what it leaves behind."""

import glob
import json
import os
import signal

import pytest

from mmddp_guard.cli.main import main
from tests.support import processes, toy, verdicts
from tests.support.faults import line_of
from tests.support.launchers import Command, fault_script, launcher
from tests.support.marks import slow_on_new_torch

IS_ELASTIC = toy.TORCH >= (1, 9)


def launched(folder, fault, *flags, **options):
    return Command([*launcher(*flags), *fault_script(fault, **options)], folder)


@pytest.fixture
def assert_ends_cleanly():
    # An earlier process may have had a rank's pid, and left a file under that name.
    earlier = set(glob.glob('/dev/shm/*'))

    def check(job, patterns):
        status = job.wait()
        processes.assert_nothing_is_left(job.folder)
        left = {path for pattern in patterns for path in glob.glob(f'/dev/shm/{pattern}')}
        assert left - earlier == set()
        return status

    return check


def shared_memory_at_the_fault(folder):
    """OpenMP's own file is asked for the ranks only: a forked worker always leaves it."""
    processes.wait_until((folder / 'struck').exists, 'the fault')
    ranks = [f'*_{path.read_text()}_*' for path in folder.glob('pid*')]
    return [*ranks, *(f'torch_{pid}_*' for pid in processes.processes_in(folder))]


@pytest.mark.on_old_torch('the launcher is not torchrun yet')
@pytest.mark.parametrize(('fault', 'culprit'), [('skipped', 2), ('SIGKILL', 1)])
def test_verdict_ends_ranks_and_workers(fault, culprit, tmp_path, assert_ends_cleanly):
    logs = ['--log_dir=logs'] * IS_ELASTIC
    with launched(tmp_path, fault, *logs, culprits=[culprit], workers=2) as job:
        assert assert_ends_cleanly(job, shared_memory_at_the_fault(tmp_path)) != 0
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert verdict['culprits'] == [culprit]
    assert job.output.count(verdict['text']) == 1
    if IS_ELASTIC:
        (path,) = tmp_path.glob(f'logs/**/{culprit}/error.json')
        assert json.loads(path.read_text())['message']['message'].startswith(verdict['text'])
        assert f'rank {culprit}' in job.output.partition('Root Cause')[2]


@slow_on_new_torch
def test_normal_end(tmp_path, assert_ends_cleanly):
    with launched(tmp_path, 'pause', workers=1) as job:
        patterns = shared_memory_at_the_fault(tmp_path)
        (tmp_path / 'go on').touch()
        assert assert_ends_cleanly(job, patterns) == 0
    assert 'mmddp_guard:' not in job.output


@slow_on_new_torch
def test_ctrl_c(tmp_path, assert_ends_cleanly):
    with launched(tmp_path, 'sleep', workers=1) as job:
        patterns = shared_memory_at_the_fault(tmp_path)
        os.killpg(job.process.pid, signal.SIGINT)
        assert assert_ends_cleanly(job, patterns) != 0
    assert verdicts.stored_verdicts(tmp_path) == []


@slow_on_new_torch
def test_explain_after_a_kill_from_outside(tmp_path, capsys):
    def explained():
        main(['explain', str(tmp_path)])
        return capsys.readouterr().out

    with launched(tmp_path, 'sleep') as job:
        processes.wait_until(lambda: line_of('sleep') in explained(), 'the journals had the hang')
        job.kill_all()
    assert verdicts.stored_verdicts(tmp_path) == []
    assert main(['explain', str(tmp_path), '--json']) == 0
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict['kind'], verdict['culprits']) == ('stall', [2])
    assert line_of('sleep') in verdict['text']


@pytest.mark.skipif(not IS_ELASTIC, reason='this launcher does not restart')
@pytest.mark.slow
def test_restart_has_records_of_its_own(tmp_path, capsys):
    with launched(tmp_path, 'exception', '--max_restarts=1') as job:
        assert job.wait() == 0
    assert len(list(tmp_path.glob('mmddp_guard/*'))) == 2
    assert main(['explain', str(tmp_path)]) == 0
    told = capsys.readouterr().out
    assert 'ended normally after 6 steps' in told
    assert 'An earlier run has one' in told
