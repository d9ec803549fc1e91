"""``mmddp-guard demo``: the stock run fails, and the guarded run finishes."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from mmddp_guard.children import Child, Start
from mmddp_guard.comm.rendezvous import loopback_interface, reserve_port

_RANKS = 2
_DEADLINE_SECONDS = 300
_STOCK_ERROR = 'Expected to have finished reduction in the prior iteration'
_LOG_PREFIX = re.compile(r'^\d\d/\d\d [\d:]+ - mmengine - \S+ - ')


class _Run(NamedTuple):
    finished: bool
    outputs: list[str]
    weights: list[str]


def run() -> int:
    missing = [name for name in ('torch', 'mmengine') if importlib.util.find_spec(name) is None]
    if missing:
        print(
            f"mmddp-guard demo needs {' and '.join(missing)}. In the project's folder, run: "
            'pip install ".[demo]"',
            file=sys.stderr,
        )
        return 2

    print('A small detector on MMEngine, two CPU ranks. Every seventh image is background.')
    print('\n1. Stock\n', flush=True)
    stock = _train('stock')
    culprits = [rank for rank, output in enumerate(stock.outputs) if _STOCK_ERROR in output]
    if stock.finished or not culprits:
        return _report_failure('the stock run did not fail on the background image', stock)
    print(f'   rank {culprits[0]}: RuntimeError: {_STOCK_ERROR} ...')
    print('   The stock run failed.')

    print('\n2. With one more line in the config\n')
    print("   custom_imports = dict(imports=['mmddp_guard.auto'], allow_failed_imports=False)")
    print(flush=True)
    guarded = _train('guarded')
    if not guarded.finished:
        return _report_failure('the guarded run did not finish', guarded)
    if len(set(guarded.weights)) != 1:
        return _report_failure("the ranks' weights differ", guarded)
    for line in _highlights(guarded.outputs[0]):
        print(f'   {line}')
    print('\n   The guarded run finished, with identical weights on both ranks.')
    return 0


def _train(mode: str) -> _Run:
    with tempfile.TemporaryDirectory(prefix='mmddp-demo-') as folder:
        with contextlib.ExitStack() as stack:
            port = stack.enter_context(reserve_port()).getsockname()[1]
            ranks = []
            for rank in range(_RANKS):
                stem, variables = Path(folder, f'output{rank}'), _environment(rank, port)
                target, arguments = 'hosts.demo.train:main', {'mode': mode, 'work_dir': folder}
                ranks.append(Child(target, stem, variables, Start.FULL, **arguments))
                stack.callback(ranks[-1].kill)
            finished = _all_succeed(ranks)
        outputs = [child.output() for child in ranks]
        return _Run(finished, outputs, [p.read_text() for p in Path(folder).glob('weights*')])


def _all_succeed(ranks: list[Child]) -> bool:
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while time.monotonic() < deadline:
        statuses = [child.wait(0.05) for child in ranks]
        if None not in statuses:
            return not any(statuses)
        if any(statuses):  # give the others a moment to say why
            deadline = min(deadline, time.monotonic() + 5)
    return False


def _environment(rank: int, port: int) -> dict[str, str]:
    return {
        **loopback_interface(),
        'MMDDP_GUARD_CPU': '1',
        'MASTER_ADDR': '127.0.0.1',
        'MASTER_PORT': str(port),
        'WORLD_SIZE': str(_RANKS),
        'RANK': str(rank),
        'LOCAL_RANK': str(rank),
        'OMP_NUM_THREADS': '1',
    }


def _highlights(output: str) -> list[str]:
    """Return the guard's messages, with their indented lines, and the training logs."""
    lines, keep = [], False
    for line in output.splitlines():
        if not line.startswith(' '):
            line = _LOG_PREFIX.sub('', line)
            keep = line.startswith(('mmddp_guard:', 'Epoch(train)'))
        if keep:
            lines.append(re.sub(r'\b(lr|eta|time|data_time): \S+ +', '', line))
    return lines


def _report_failure(what: str, result: _Run) -> int:
    for rank, output in enumerate(result.outputs):
        print(f'--- rank {rank}', *output.splitlines()[-30:], sep='\n', file=sys.stderr)
    print(f"mmddp-guard demo: {what}. The ranks' last lines are above.", file=sys.stderr)
    return 1
