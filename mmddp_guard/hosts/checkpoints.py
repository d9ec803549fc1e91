"""What the frameworks' emergency checkpoints share, and the command to resume."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import shlex
import sys
import time
from typing import Any, Callable, Iterator, Sequence

from mmddp_guard import backend
from mmddp_guard.host import CheckpointFormat
from mmddp_guard.hosts.resume.base import Entry, ExactResume
from mmddp_guard.hosts.script.settings import prefix
from mmddp_guard.monitor import proc

Runner = Any  # of either generation; neither is typed
_HOOKS_SECONDS, _EMA_SECONDS = 1.0, 10.0
_LAUNCHER = re.compile(r'torch\.distributed\.(launch|run)$|(^|/)torchrun$')
_SCRIPT = re.compile(r'train\w*\.sh$')
_TAKES_A_PATH = re.compile(r"""['"]--resume['"],\s*nargs""")
_RESUME_FLAGS = ('--resume', '--resume-from', '--auto-resume')
# What dist_train.sh reads from the environment.
_VARIABLES = ('CUDA_VISIBLE_DEVICES', 'MMDDP_GUARD_CPU', 'NNODES', 'NODE_RANK', 'PORT')
# From torch 2.6, OpenMMLab loads none of its own checkpoints without this.
_FULL_LOAD = 'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1'


class RunnerCheckpoints(CheckpointFormat):
    """Saves through the runner, so that the stock tools resume from the file.

    Attributes:
        epoch_end: the latest step that was its epoch's last, and that epoch's index.
        is_compared: the ranks compare their weights before the runner saves.
        has_nonfinite_buffers: the buffers were not finite when it last saved.
    """

    unit = 'iter'
    keeps_rank_state = True

    def __init__(self, runner: Runner, resume: ExactResume) -> None:
        self.runner, self.resume, self.command = runner, resume, JobCommand()
        self.follows_swaps = any(hasattr(hook, '_swap_ema_parameters') for hook in runner.hooks)
        self.import_path = tuple(map(os.path.abspath, ['', *sys.path]))  # for a replay
        self.epoch_end = (-1, 0)
        self.is_compared = self.has_nonfinite_buffers = False

    @contextlib.contextmanager
    def at_rest(self, step: int) -> Iterator[Entry]:
        """Keep the EMAs still, once the step's hooks have run. Yield the entry for its resume."""
        await_hooks(lambda: self.runner.iter >= step)
        lock = self.resume.hooks.lock
        if not lock.acquire(timeout=_EMA_SECONDS):
            raise TimeoutError('an EMA hook has not finished its update')
        try:
            yield self.resume.entry_for(step, self.states_of_ranks(step))
        finally:
            lock.release()

    def latest(self) -> str:
        """Return where the host's automatic resume would start."""
        raise NotImplementedError

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        is_good = (self.is_compared or not has_drifted) and not self.has_nonfinite_buffers
        path = self.latest() if is_good else ''
        return (path, self.resume_command(path)) if os.path.isfile(path) else ('', '')

    def note_step(self, follows_update: bool, starts_epoch: bool, may_drop: bool) -> None:
        """Note that a step begins. A host whose schedules have a state remembers it here."""

    def position(self, step: int, loader: Any, may_overrun: bool) -> dict[str, int]:
        """Return the epoch and the iteration to store, for a resume that is not exact.

        A run by epochs then resumes at its epoch's start, and so runs longer than was planned.
        Where that would break a schedule, the count of iterations goes back as well.
        """
        epoch = self.runner.epoch
        if loader is None:
            return {'epoch': epoch, 'iter': step}
        if step == self.epoch_end[0]:
            return {'epoch': self.epoch_end[1] + 1, 'iter': step}
        return {'epoch': epoch, 'iter': step if may_overrun else epoch * len(loader)}


def await_hooks(have_run: Callable[[], bool]) -> bool:
    """Wait briefly until ``have_run()``, and return whether it holds.

    A framework's schedulers, its EMA and its count follow the update a moment later.
    """
    deadline = time.monotonic() + _HOOKS_SECONDS
    while not have_run() and time.monotonic() < deadline:
        time.sleep(0.01)
    return have_run()


class JobCommand:
    """Builds the command that resumes the job.

    The job's command is read at the start, since the launcher may be gone by the time of a verdict.
    """

    def __init__(self) -> None:
        self._folder, self._words = os.getcwd(), _outermost_command()
        names = (*_VARIABLES, 'MASTER_ADDR') if 'NNODES' in os.environ else _VARIABLES
        self._variables = [f'{n}={shlex.quote(os.environ[n])}' for n in names if n in os.environ]
        if backend.loads_weights_only():
            self._variables.append(_FULL_LOAD)
        try:
            with open(sys.argv[0], encoding='utf-8') as file:
                self._script = file.read()
        except (OSError, IndexError, ValueError):
            self._script = ''

    def _lacks(self, flag: str) -> bool:
        """Return whether the script is known not to take this flag of the toolboxes' train.py."""
        is_launched_by_toolbox = any(map(_SCRIPT.search, self._words[:2]))
        return bool(self._script) and flag not in self._script and not is_launched_by_toolbox

    def for_mmcv1(self, path: str, settings: Sequence[str]) -> str:
        if self._lacks('--resume-from'):
            return f'runner.resume({path!r}) in your script, before runner.run()'
        words = _with_settings(without_resuming(self._words), settings)
        return self._line([*words, '--resume-from', path])

    def for_mmengine(self, path: str) -> str:
        """Return the command that resumes an MMEngine job.

        mmdet's ``--resume`` takes a path. That of mmseg and mmrotate takes none.
        """
        words = without_resuming(self._words)
        if _TAKES_A_PATH.search(self._script):
            return self._line([*words, '--resume', path])
        if self._lacks('--cfg-options'):
            return f"resume=True, load_from={path!r} in the Runner's arguments or its config"
        return self._line([*_with_settings(words, [f'load_from={path}']), '--resume'])

    def for_detectron2(self) -> str:
        """Return the command that resumes a detectron2 job.

        Its flags must come before the config's overrides, so right after the script.
        """
        words = [word for word in self._words if word != '--resume']
        at = next((at + 1 for at, word in enumerate(words) if word.endswith('.py')), len(words))
        return self._line([*words[:at], '--resume', *words[at:]])

    def _line(self, words: Sequence[str]) -> str:
        command = ' '.join([*self._variables, *map(shlex.quote, [*prefix(), *words])])
        return f'cd {shlex.quote(self._folder)} && {command}'


def _with_settings(words: list[str], settings: Sequence[str]) -> list[str]:
    """Add settings to the command's ``--cfg-options``, since a second would replace the first."""
    keys = tuple(setting.partition('=')[0] + '=' for setting in settings)
    words = [word for word in words if not word.startswith(keys)]
    if not settings:
        return words
    if '--cfg-options' not in words:
        words.append('--cfg-options')
    at = words.index('--cfg-options') + 1
    return [*words[:at], *settings, *words[at:]]


def without_resuming(words: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for previous, word in zip(['', *words], words):
        is_value = previous in _RESUME_FLAGS[:2] and not word.startswith('-')
        is_value = is_value and not word.endswith('.py')  # a bare --resume before the config
        if not (is_value or word.partition('=')[0] in _RESUME_FLAGS):
            kept.append(word)
    return kept


def _outermost_command() -> list[str]:
    launcher = proc.arguments(os.getppid())
    if multiprocessing.current_process().name != 'MainProcess':  # the program starts its ranks
        return launcher
    if not any(map(_LAUNCHER.search, launcher[:4])):
        return proc.arguments(os.getpid()) or [sys.executable, *sys.argv]
    shell = proc.arguments(proc.parent(os.getppid()))
    return shell if any(map(_SCRIPT.search, shell[:2])) else launcher
