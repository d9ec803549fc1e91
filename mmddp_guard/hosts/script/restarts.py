"""What ``--max-restarts`` does in each process before torch is imported."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import Sequence

from mmddp_guard.monitor import proc
from mmddp_guard.records import jobs, repeats, resumable
from mmddp_guard.records.jobs import Training
from mmddp_guard.wording import indented

_DYING_SECONDS = 10
_WORKER = re.compile(r'multiprocessing\.(spawn|forkserver)')


def prepare(work_dir: str) -> None:
    """Clear up after the earlier start, and exit if another start would be in vain."""
    process = jobs.this_process
    process.should_resume, process.index_dir = True, work_dir
    restarts, requeues = map(jobs.count_in, (jobs.RESTARTS, jobs.REQUEUES))
    if restarts:
        _end_leftovers()
    if restarts + requeues < 2:
        return
    text = why_give_up(_earlier_trainings(work_dir, restarts, requeues))
    if text:
        if not (jobs.count_in('LOCAL_RANK') or jobs.count_in('SLURM_PROCID')):
            print(text, file=sys.stderr, flush=True)
        from mmddp_guard.monitor.output import write_error_file

        write_error_file(text)
        os._exit(1)  # SystemExit from a sitecustomize is a fatal error of the interpreter


def _earlier_trainings(work_dir: str, restarts: int, requeues: int) -> list[Training]:
    """Return what this launcher and this Slurm job have trained before this start, oldest first."""
    launch, slurm_job = jobs.launcher(), os.environ.get(jobs.SLURM_JOB, '')
    return [
        each
        for each in jobs.trainings_under(jobs.this_process.work_dirs([work_dir]))
        if (launch and each.start.launch == launch and each.start.restarts < restarts)
        or (each.start.slurm_job == slurm_job and each.start.requeues < requeues)
    ]


def why_give_up(trainings: Sequence[Training]) -> str:
    """Return the message that ends the job, if its last two starts have met the same fault."""
    if not trainings:
        return ''
    ordered = jobs.starts_by_job(trainings)[trainings[-1].start.job]
    last = repeats.repeated_verdict([each.folder for each in ordered])
    if last is None:
        return ''
    lines = [
        f'mmddp_guard: the same fault has stopped this job twice at step {last["step"]}, so '
        'it is not restarted again.',
        f'The fault: {last["summary"]}.',
    ]
    if last.get('fix'):
        lines.append(f'Fix: {last["fix"]}')
    saved = (event.path for event in resumable.checkpoints_of(ordered, with_scripts_files=True))
    latest = next(filter(resumable.is_whole, saved), None)
    if latest:
        lines.append(f'The latest checkpoint is {latest}')
    return indented([*lines, f'Full record: {ordered[-1].folder}'])


def _end_leftovers() -> None:
    """Kill the loader workers that this rank's predecessors have left, as they may hold the GPU.

    torchrun waits for the ranks alone. A monitor kills the workers that it knows of, but it may
    have been killed too. Other programs that a rank has started are left alone.
    """
    births = {pid: proc.birth(pid) for pid in _leftovers()}
    for pid in births:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline and any(
        born and born == proc.birth(pid) for pid, born in births.items()
    ):
        time.sleep(0.01)


def _leftovers() -> list[int]:
    ours, found = dict(os.environ), []
    agent = jobs.agent_folder(ours)
    for path in Path('/proc').glob('[0-9]*') if agent else ():
        with contextlib.suppress(OSError, ValueError, KeyError):
            pairs = os.fsdecode((path / 'environ').read_bytes()).split('\0')
            theirs = {name: value for name, _, value in (pair.partition('=') for pair in pairs)}
            if (
                jobs.agent_folder(theirs) == agent
                and int(theirs[jobs.RESTARTS]) < int(ours[jobs.RESTARTS])
                and _is_rank_or_worker(int(path.name))
            ):
                found.append(int(path.name))
    return found


def _is_rank_or_worker(pid: int) -> bool:
    theirs, ours = (jobs.LOCAL_RANK_FLAG.sub('', proc.command(each)) for each in (pid, os.getpid()))
    return theirs == ours or bool(_WORKER.search(theirs))


def why_no_restart() -> str:
    """Return why nothing would restart this rank after a fault, if so."""
    if jobs.RESTARTS in os.environ:
        if os.environ.get(jobs.MAX_RESTARTS) != '0':
            return ''
        return 'its launcher has set torchrun to 0 restarts. Give the launcher --max_restarts too.'
    if jobs.SLURM_JOB in os.environ:
        return (
            'torchrun has not started its ranks. It resumes only when Slurm requeues it: see '
            'docs/unattended.md.'
        )
    return (
        'torchrun has not started its ranks. Use torchrun, or torch.distributed.launch from '
        'torch 1.9.'
    )
