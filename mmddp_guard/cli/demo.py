"""``mmddp-guard demo``: the stock run fails, and the guarded run finishes, even after a kill."""

from __future__ import annotations

import importlib.util
import re
import signal
import sys

from mmddp_guard.cli import demo_machine, demo_ranks
from mmddp_guard.cli.demo_ranks import RANKS, STOCK_ERROR, Run
from mmddp_guard.doctor import report, trials
from mmddp_guard.doctor.facts import Facts
from mmddp_guard.wording import printable, show

_LOG_PREFIX = re.compile(r'^\d\d/\d\d [\d:]+ - mmengine - \S+ - ')
_RESTART_NEWS = re.compile(r'^mmddp_guard: .*(was killed|saved step|resum)')


class _Failure(Exception):
    """Says what went wrong. ``output`` has the ranks' last lines, if there are any."""

    def __init__(self, what: str, result: Run | None = None) -> None:
        super().__init__(what)
        self.output = result.last_lines() if result else ''


def run() -> int:
    missing = [name for name in ('torch', 'mmengine') if importlib.util.find_spec(name) is None]
    if missing:
        _complain(
            f"mmddp-guard demo needs {' and '.join(missing)}. In the project's folder, run: "
            'pip install ".[demo]"'
        )
        return 2

    demo = _Demo()
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so its files go too
    try:
        status = demo.run()
    except KeyboardInterrupt:
        demo.fail('interrupted')
        status = 130
    except BrokenPipeError:  # nobody reads any more
        raise
    except OSError as error:  # such as a full disk
        demo.fail(f'could not run: {error}')
        status = 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    _say('', 'For a bug report:', '')
    for label, text in [*demo_machine.describe(demo.facts), *demo.results.items()]:
        _say(f'   {label:<14}{text}')
    return status


class _Demo:
    """Tells the story, and keeps the result of each part for the bug report."""

    def __init__(self) -> None:
        self.facts = Facts()
        self.results: dict[str, str] = {}
        self._part = 'GPUs'

    def run(self) -> int:
        _say('A small detector on MMEngine, on two ranks. Every seventh image is background.')
        _say('Looking for GPUs.')
        self.facts = demo_machine.examine()
        obstacle = demo_machine.why_not_gpus(self.facts)
        if obstacle:
            self.results['GPUs'] = f'not used: {obstacle}'
            _say(f'Using two CPU ranks and gloo: {obstacle}.')
            return 0 if self._passes(on_gpus=False) else 1

        self.results['GPUs'] = f'GPUs 0 and 1 of the {self.facts.torch.gpus} that torch sees'
        _say(f'Using NCCL, on {self.results["GPUs"]}.')
        if self._passes(on_gpus=True):
            return 0
        _say('', 'The demo failed on the GPUs. Using two CPU ranks and gloo instead.')
        self._passes(on_gpus=False)
        return 1

    def fail(self, what: str) -> None:
        """Record and print that the current part has gone wrong."""
        self.results[self._part] = f'FAILED: {what}'
        _complain('', f'mmddp-guard demo: {self._part}: {what}.')

    def _passes(self, on_gpus: bool) -> bool:
        device = 'GPU' if on_gpus else 'CPU'
        try:
            if on_gpus:
                self._part = 'NCCL'
                self.results[self._part] = _probe()
            self._part = f'{device} stock'
            self.results[self._part] = _show_stock(on_gpus)
            self._part = f'{device} guarded'
            weights = _show_guarded(on_gpus)
            self.results[self._part] = 'passed: it finished, with identical weights'
            self._part = f'{device} restart'
            self.results[self._part] = _show_restart(on_gpus, weights)
        except _Failure as failure:
            if failure.output:
                _complain(*failure.output.splitlines())
            self.fail(str(failure))
            if on_gpus:
                _complain(*demo_machine.advice(self.facts, f'{failure}\n{failure.output}'))
            return False
        return True


def _probe() -> str:
    """Test NCCL by itself, so that a node's hang is not taken for the stock run's."""
    _say(f'Testing NCCL first. A hang is given up after {trials.SECONDS["nccl"]:.0f} s.')
    (trial,) = trials.run('nccl', [range(RANKS)], {})
    if trial.outcome == trials.CRASHED:
        raise _Failure(trial.detail.rstrip('.'))
    if not trial.passed:
        raise _Failure(report.describe(trial))
    return report.describe(trial)


def _show_stock(on_gpus: bool) -> str:
    _say('', '1. Stock', '')
    stock = demo_ranks.train('stock', on_gpus)
    culprits = [rank for rank, output in enumerate(stock.outputs) if STOCK_ERROR in output]
    if culprits:
        _say(f'   rank {culprits[0]}: RuntimeError: {STOCK_ERROR} ...')
    elif stock.hung_on_background:
        _say(f'   After the background image the ranks {stock.problem}, with no error.')
    else:
        raise _Failure(stock.problem or 'did not fail on the background image', stock)
    _say('   The stock run failed.')
    return f'passed: it {"raised" if culprits else "hung"} after the background image, as expected'


def _show_guarded(on_gpus: bool) -> str:
    """Return the hash of the final weights."""
    _say('', '2. With one more line in the config', '')
    _say("   custom_imports = dict(imports=['mmddp_guard.auto'], allow_failed_imports=False)", '')
    guarded = demo_ranks.train('guarded', on_gpus)
    if guarded.problem:
        raise _Failure(guarded.problem, guarded)
    if len(set(guarded.weights)) != 1:
        raise _Failure("the ranks' weights differ", guarded)
    _say(*(f'   {line}' for line in _highlights(guarded.outputs[0])))
    _say('', '   The guarded run finished, with identical weights on both ranks.')
    return guarded.weights[0]


def _show_restart(on_gpus: bool, weights: str) -> str:
    _say('', '3. Unattended, while rank 1 gets killed in the second epoch', '')
    _say('   mmddp-guard run --max-restarts 1 -- torchrun --nproc_per_node 2 train.py', '')
    killed = demo_ranks.train('killed', on_gpus)
    if killed.problem:
        raise _Failure(killed.problem, killed)
    lines = [line for line in _highlights(killed.outputs[0]) if _RESTART_NEWS.search(line)]
    _say(*(f'   {line}' for line in lines), '')
    if not any('resumed after step' in line for line in lines):
        raise _Failure('it did not resume from its checkpoint', killed)
    if set(killed.weights) == {weights}:
        _say('   The job finished by itself, on exactly the weights of the uninterrupted run.')
        return 'passed: it finished by itself, on the same weights'
    if not on_gpus:
        raise _Failure('its weights differ from those of the uninterrupted run', killed)
    _say('   The job finished by itself. Its weights differ from those of the uninterrupted run,')
    _say('   which may be due to GPU kernels that are not deterministic.')
    return 'passed: it finished by itself, on other weights'


def _highlights(output: str) -> list[str]:
    """Return the guard's messages, with their indented lines, and the training logs."""
    lines, keep = [], False
    for line in output.splitlines():
        if not line.startswith(' '):
            line = _LOG_PREFIX.sub('', line)
            keep = line.startswith(('mmddp_guard:', 'Epoch(train)'))
        if keep:
            lines.append(re.sub(r'\b(lr|eta|time|data_time|memory): \S+ +', '', line))
    return lines


def _say(*lines: str) -> None:
    show('\n'.join(map(printable, lines)), sys.stdout)
    sys.stdout.flush()  # a long wait may follow, or a line on stderr


def _complain(*lines: str) -> None:
    show('\n'.join(map(printable, lines)), sys.stderr)
