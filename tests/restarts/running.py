"""Runs a script under ``--max-restarts``, and plants its faults.

A schedule has one word for each start, such as ``kill@3``: rank 1 meets that fault in step 3.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mmddp_guard.records import history
from tests.support import launch, launchers, processes

SIGTERM_HAS_COME = 'sigterm has come'  # a file, for which the fault ``sigterm`` waits


def start_number():
    """Count from 0. The tests requeue a job only once, after its last planned fault."""
    if os.environ.get('SLURM_RESTART_COUNT', '0') != '0':
        return len(os.environ['FAULTS'].split())
    return int(os.environ.get('TORCHELASTIC_RESTART_COUNT', 0))


def meet_fault(step):
    """Call it in each step, before backward. Rank 0 notes the step."""
    if dist.get_rank() == 0:
        with open(f'steps{start_number()}', 'a') as file:
            file.write(f'{step} ')
    faults = os.environ.get('FAULTS', '').split()[start_number() :]
    kind, _, at = faults[0].partition('@') if faults else ('', '', '')
    if kind == 'sigterm' and step >= int(at):  # slow steps, so that the job does not end first
        processes.wait_until(Path(SIGTERM_HAS_COME).exists, 'the test interrupted the job')
        time.sleep(2)
    if kind == 'sigterm' or dist.get_rank() != 1 or at != str(step):
        return
    if kind == 'raise':
        raise ValueError('a bad batch')
    if kind == 'kill_all':  # as a power cut does: no monitor is left to save anything
        processes.wait_until(lambda: step in steps_of(Path(), start_number()), 'rank 0 was there')
        doomed = set(processes.processes_in(Path.cwd())) - {os.getppid(), os.getpid()}
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in doomed:
                os.kill(pid, number)
    os.kill(os.getpid(), signal.SIGSTOP if kind == 'stop' else signal.SIGKILL)
    time.sleep(processes.DEADLINE)


def steps_of(folder, start):
    path = folder / f'steps{start}'
    return list(map(int, path.read_text().split())) if path.exists() else []


def steps_by_start(folder):
    return [steps_of(folder, start) for start in range(len(list(folder.glob('steps*'))))]


def command(*words, flags=('--max-restarts', '3')):
    """The launcher is that of ``dist_train.sh``, and is told nothing of restarts."""
    run = [sys.executable, '-m', 'mmddp_guard', 'run', *flags, '--']
    return [*run, *launchers.launcher('--use_env', size=2), *words]


def run(folder, words, faults='', **environment):
    folder.mkdir(exist_ok=True)
    with launchers.Command(words, folder, FAULTS=faults, **environment) as job:
        status = job.process.wait(6 * launch.DEADLINE)
        processes.assert_nothing_is_left(folder)
    return status, job.output


def finish(folder, *args, **kwargs):
    """Return what rank 0 has saved, and the output."""
    status, output = run(folder, *args, **kwargs)
    assert status == 0, output[-8000:]
    return torch.load(folder / 'result.pt', map_location='cpu'), output


def events(work_dir, kind):
    """Return the events of this kind for each start of the one job in the folder."""
    (job,) = history.jobs_under(work_dir)
    return [[event for event in history.read(run) if event.kind == kind] for run in job]
