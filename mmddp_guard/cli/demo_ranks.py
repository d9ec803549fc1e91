"""Runs the demo's two ranks, and ends them when they fail or stop making progress."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from mmddp_guard import cpu_mode
from mmddp_guard.children import Child, Start
from mmddp_guard.comm.rendezvous import loopback_interface, reserve_port

RANKS = 2
STOCK_ERROR = 'Expected to have finished reduction in the prior iteration'
_IMPORT_SECONDS = 180.0  # from a network disk
_QUIET_SECONDS = 60.0  # the first step loads cuDNN, and may compile kernels
_STOCK_HANG_SECONDS = 15.0  # by then, a step takes milliseconds
_LAST_WORDS_SECONDS = 5.0
_BACKGROUND = 'a background image'  # as hosts/demo/train.py names the stage


class Run(NamedTuple):
    """Holds how a run ended. ``problem`` is empty if both ranks finished."""

    problem: str
    hung_on_background: bool
    outputs: list[str]
    weights: list[str]

    def last_lines(self) -> str:
        lines = []
        for rank, output in enumerate(self.outputs):
            who = f'rank {rank}' if len(self.outputs) == RANKS else 'the job'
            lines += [f'--- the last lines of {who}', *output.splitlines()[-30:]]
        return '\n'.join(lines)


def train(mode: str, on_gpus: bool) -> Run:
    """Train in one of the modes of ``hosts.demo.train``. No rank outlives the call."""
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix='mmddp-demo-'))
        # The monitor of a killed rank may still be writing there.
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        port = stack.enter_context(reserve_port()).getsockname()[1]
        ranks = []
        if mode == 'killed':
            ranks.append(_start_torchrun(folder, port, on_gpus))
            stack.callback(ranks[-1].kill)
        else:
            target, arguments = 'hosts.demo.train:main', {'mode': mode, 'work_dir': str(folder)}
            for rank in range(RANKS):
                stem, variables = folder / f'output{rank}', _environment(rank, port, on_gpus)
                ranks.append(Child(target, stem, variables, Start.FULL, **arguments))
                stack.callback(ranks[-1].kill)
        problem, hung_on_background = _watch(ranks, folder, mode == 'stock')
        weights = [path.read_text() for path in folder.glob('weights*')]
        return Run(problem, hung_on_background, [child.output() for child in ranks], weights)


def _start_torchrun(folder: Path, port: int, on_gpus: bool) -> Child:
    """Start the ranks as a user would, under ``mmddp-guard run --max-restarts 1``."""
    script = Path(cpu_mode.__file__).parent.parent / 'hosts' / 'demo' / 'train.py'
    torchrun = ['-m', 'torch.distributed.run', f'--nproc_per_node={RANKS}', f'--master_port={port}']
    flags = ['--max-restarts', '1', '--work-dir', str(folder)]
    words = [*flags, '--', sys.executable, *torchrun, str(script), 'killed', str(folder)]
    return Child('cli.guarded:run', folder / 'output', _variables(on_gpus), words=words)


def _watch(ranks: list[Child], folder: Path, is_stock: bool) -> tuple[str, bool]:
    """Wait for the run's end. Return its problem, and whether that is the stock run's hang."""
    stages: list[list[str]] = [[] for _ in ranks]
    changed = time.monotonic()
    while True:
        statuses = [child.wait(0.05) for child in ranks]
        # On NCCL a rank that has raised may never exit, as it waits for its peer.
        if is_stock and any(STOCK_ERROR in child.output() for child in ranks):
            return 'raised', False
        if all(status == 0 for status in statuses):
            return '', False
        latest = [_stages(folder, rank) for rank in range(RANKS)]
        if latest != stages:
            stages, changed = latest, time.monotonic()
        for rank, status in enumerate(statuses):
            if status:
                for child in ranks:  # give the other a moment to say why
                    child.wait(_LAST_WORDS_SECONDS)
                how = f'signal {-status}' if status < 0 else f'status {status}'
                who = f'rank {rank}' if len(ranks) == RANKS else 'torchrun'
                return f'{who} ended with {how} in {_place([stages[rank]])}', False

        has_diverged = is_stock and any(_BACKGROUND in line for lines in stages for line in lines)
        may_restart = len(ranks) < RANKS
        limit = _QUIET_SECONDS if all(stages) and not may_restart else _IMPORT_SECONDS
        if has_diverged:
            limit = _STOCK_HANG_SECONDS
        if time.monotonic() > changed + limit:
            # A rank that has raised some other error, and cannot exit, only looks like that hang.
            is_silent = not any('Traceback (most' in child.output() for child in ranks)
            return f'hung for {limit:.0f} s in {_place(stages)}', has_diverged and is_silent


def _stages(folder: Path, rank: int) -> list[str]:
    try:
        return (folder / f'stages{rank}').read_text().splitlines()
    except FileNotFoundError:
        return []


def _place(stages: list[list[str]]) -> str:
    """Return the stage of the rank that is furthest behind."""
    behind = min(stages, key=len)
    return behind[-1] if behind else 'the import of torch and MMEngine'


def _variables(on_gpus: bool) -> dict[str, str]:
    return {
        **loopback_interface(),
        cpu_mode.VARIABLE: '0' if on_gpus else '1',
        'OMP_NUM_THREADS': '1',
    }


def _environment(rank: int, port: int, on_gpus: bool) -> dict[str, str]:
    return {
        **_variables(on_gpus),
        'MASTER_ADDR': '127.0.0.1',
        'MASTER_PORT': str(port),
        'WORLD_SIZE': str(RANKS),
        'RANK': str(rank),
        'LOCAL_RANK': str(rank),
    }
