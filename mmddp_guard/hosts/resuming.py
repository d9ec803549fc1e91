"""The command that started this job, changed so that it resumes from a checkpoint."""

from __future__ import annotations

import os
import re
import shlex
import sys
from typing import Sequence

from mmddp_guard import torch_compat
from mmddp_guard.watch.monitor import proc

_LAUNCHER = re.compile(r'torch\.distributed\.(launch|run)$|(^|/)torchrun$')
_SCRIPT = re.compile(r'train\w*\.sh$')
_TAKES_A_PATH = re.compile(r"""['"]--resume['"],\s*nargs""")
_RESUME_FLAGS = ('--resume', '--resume-from', '--auto-resume')
# What dist_train.sh reads from the environment.
_VARIABLES = ('CUDA_VISIBLE_DEVICES', 'MMDDP_GUARD_CPU', 'NNODES', 'NODE_RANK', 'PORT')
# From torch 2.6, OpenMMLab loads none of its own checkpoints without this.
_FULL_LOAD = 'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1'


class JobCommand:
    """Read at the start, since the launcher may be gone by the time of a verdict."""

    def __init__(self) -> None:
        self._folder, self._words = os.getcwd(), _outermost_command()
        names = (*_VARIABLES, 'MASTER_ADDR') if 'NNODES' in os.environ else _VARIABLES
        self._variables = [f'{n}={shlex.quote(os.environ[n])}' for n in names if n in os.environ]
        self._variables += [_FULL_LOAD] * torch_compat.loads_weights_only()
        try:
            with open(sys.argv[0], encoding='utf-8') as script:
                self._resume_takes_a_path = bool(_TAKES_A_PATH.search(script.read()))
        except (OSError, IndexError, ValueError):
            self._resume_takes_a_path = False

    def for_mmcv1(self, path: str, settings: Sequence[str]) -> str:
        words = _with_settings(without_resuming(self._words), settings)
        return self._line([*words, '--resume-from', path])

    def for_mmengine(self, path: str) -> str:
        """mmdet's ``--resume`` takes a path. That of mmseg and mmrotate takes none."""
        words = without_resuming(self._words)
        if self._resume_takes_a_path:
            return self._line([*words, '--resume', path])
        return self._line([*_with_settings(words, [f'load_from={path}']), '--resume'])

    def _line(self, words: Sequence[str]) -> str:
        command = ' '.join([*self._variables, *map(shlex.quote, words)])
        return f'cd {shlex.quote(self._folder)} && {command}'


def _with_settings(words: list[str], settings: Sequence[str]) -> list[str]:
    """A second ``--cfg-options`` would replace the first."""
    keys = tuple(setting.partition('=')[0] + '=' for setting in settings)
    words = [word for word in words if not word.startswith(keys)]
    if not settings:
        return words
    words += ['--cfg-options'] * ('--cfg-options' not in words)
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
    if not any(map(_LAUNCHER.search, launcher[:4])):
        return proc.arguments(os.getpid()) or [sys.executable, *sys.argv]
    shell = proc.arguments(proc.parent(os.getppid()))
    return shell if any(map(_SCRIPT.search, shell[:2])) else launcher
