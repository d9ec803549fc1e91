"""Hangs in which no rank waits in a collective, or in which the late rank looks busy."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from tests.support import clock, faults, launch, launchers, processes, verdicts
from tests.support.job import Job
from tests.support.marks import slow


class Images(data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            self.wait_for_two_steps()
            clock.strike()
            getattr(self, self.fault)()
        return torch.ones(2, 4)

    def wait_for_two_steps(self):
        processes.wait_until(Path('step2').exists, 'the ranks had trained')

    def block(self):
        time.sleep(faults.FOREVER)  # the file server

    def reject(self):
        while True:
            pass

    def read_slowly(self):
        for _ in range(10 * (clock.STALL_SECONDS + 3)):
            Path(__file__).read_bytes()
            time.sleep(0.1)


def train(batches=None, after=lambda step: None):
    job = Job(net=torch.nn.Linear(4, 1), work_dir='out', **clock.QUICK)
    for step, x in enumerate(batches or [torch.ones(2, 4)] * 4, 1):
        job.train(lambda model, _, x=x: model(x.to(launch.device())).sum(), 1, parses=False)
        Path(f'step{step}').touch()
        after(step)


def load(fault, start):
    how = dict(num_workers=1, multiprocessing_context=start) if start else {}
    train(data.DataLoader(Images(fault), None, **how))


@pytest.mark.parametrize(
    ('fault', 'start', 'words'),
    [
        ('block', 'fork', '# the file server'),
        ('reject', 'fork', 'may reject them all'),
        ('reject', None, 'may reject them all'),
        slow('block', 'spawn', '# the file server'),
    ],
)
def test_all_ranks_wait_for_data(fault, start, words, tmp_path):
    stop = verdicts.stop(tmp_path, 2, load, fault, start)
    assert (stop.verdict['kind'], stop.verdict['checkpoint']['step']) == ('stall', 2), stop.output
    assert 'every rank has waited for one batch' in stop.verdict['summary']
    assert words in stop.text
    assert f' in {fault}' in stop.text
    assert ("the loader's worker is" in stop.text) == bool(start)
    assert 'The job goes on waiting.' in stop.output


def test_a_slow_disk_is_only_warned_about(tmp_path):
    output = verdicts.finish(tmp_path, 2, load, 'read_slowly', 'fork')
    assert 'in which no data was read' in output
    assert ' in read_slowly' in output


def spin_on(ranks):
    def retry(step):
        if step == 2 and dist.get_rank() in ranks:
            clock.strike()
            while True:
                pass

    train(after=retry)


@pytest.mark.parametrize('ranks', [[1], slow([0, 1])], ids=str)
def test_a_rank_that_spins(ranks, tmp_path):
    stop = verdicts.stop(tmp_path, 2, spin_on, ranks)
    assert stop.verdict['kind'] == 'stall'
    assert ' in retry' in stop.text
    assert 'a loop that never ends' in stop.verdict['fix']
    assert 'without I/O, GPU work or a new line' in stop.output  # in the warnings before it


def poll_at_the_end():
    train()
    said = Path(os.readlink('/proc/self/fd/1')).with_name('output0')
    while dist.get_rank() == 1 and 'rank 1 has been idle' not in said.read_text():
        time.sleep(1)


def test_the_last_rank_polls_after_its_peers_have_left(tmp_path):
    output = verdicts.finish(tmp_path, 2, poll_at_the_end)
    assert 'rank 0 has left the job' in output
    assert ' in poll_at_the_end' in output


def stop_beside_a_dead_monitor():
    def strike(step):
        if step == 2:
            if dist.get_rank() == 0:
                os.kill(*processes.own_monitors(), signal.SIGKILL)
            dist.barrier()
            clock.strike()
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGSTOP)

    train(after=strike)


@pytest.mark.gloo_only('on NCCL, the launcher ends the rank that has no monitor')
def test_a_stopped_rank_after_the_coordinator_has_died(tmp_path):
    stop = verdicts.stop(tmp_path, 2, stop_beside_a_dead_monitor)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('stall', [1]), stop.output
    assert 'The job goes on waiting.' in stop.output


AS_PID_1 = """
import ctypes, os, time, torch, torch.distributed as dist
from mmddp_guard import Guard
dist.init_process_group('gloo')
guard = Guard(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)))
with guard.step():
    if os.getpid() == 1:
        open('blocked', 'w').close()
        while True:
            ctypes.PyDLL(None).sleep(1000)  # with the GIL, so that only a signal can end it
    while not os.path.exists('blocked'):
        time.sleep(0.1)
    raise ValueError('a bad batch')
"""
UNSHARE = ['unshare', '--pid', '--fork', '--mount-proc']


@pytest.mark.gloo_only('it does not depend on the backend')
def test_a_rank_that_is_pid_1_ends(tmp_path):
    if not shutil.which('unshare') or subprocess.run([*UNSHARE, 'true']).returncode:
        pytest.skip('needs the right to make a PID namespace')
    job = dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(launch.free_port()), WORLD_SIZE='2')
    command = [sys.executable, '-c', AS_PID_1]
    first = launchers.Command([*UNSHARE, *command], tmp_path, 'first', RANK='0', **job)
    with first, launchers.Command(command, tmp_path, 'second', RANK='1', **job) as second:
        assert first.wait() != 0 != second.wait()
        assert 'rank 1 raised ValueError' in first.output + second.output
