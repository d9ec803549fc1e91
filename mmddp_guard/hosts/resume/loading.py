"""Takes our entry from the checkpoint that a runner resumes from, before any guard exists."""

from __future__ import annotations

import collections
import os
import weakref
import zipfile
from typing import Any, NamedTuple

from torch import Tensor

from mmddp_guard.patching import Original, Patches

KEY = 'mmddp_guard_resume'
RESUME_FORMAT = 1

_loaded: weakref.WeakKeyDictionary[Any, Loaded] = weakref.WeakKeyDictionary()


class Loaded(NamedTuple):
    """What a checkpoint holds beyond what its runner restores.

    Attributes:
        entry: What is stored under ``KEY``, if anything.
        ema_buffers: MMCV 1.x's EMA, whose buffers its hook makes only after the runner has resumed.
    """

    path: str
    entry: dict[str, Any] | None
    meta: dict[str, Any]
    ema_buffers: dict[str, Tensor]

    @property
    def is_emergency(self) -> bool:
        return os.path.basename(os.path.realpath(self.path)).startswith('emergency')


def resume_and_keep(resume: Original, runner: Any, *args: object, **kwargs: object) -> object:
    """Stand in for a runner's ``resume``."""

    def load(original: Original, filename: object, *args: object, **kwargs: object) -> object:
        checkpoint: Any = original(filename, *args, **kwargs)
        entry = checkpoint.get(KEY)
        state = checkpoint.get('state_dict', {}) if entry else {}
        ema = {name: value for name, value in state.items() if name.startswith('ema_')}
        _loaded[runner] = Loaded(str(filename), entry, checkpoint.get('meta', {}), ema)
        if entry is None and _loaded[runner].is_emergency:
            _drop_milestones(checkpoint.get('param_schedulers') or [])
        return checkpoint

    patches = Patches()
    patches.wrap(runner, 'load_checkpoint', load)
    try:
        return resume(runner, *args, **kwargs)
    finally:
        patches.undo()


def _drop_milestones(states: Any) -> None:
    """Keep the config's milestones, since earlier releases have saved each of them twice."""
    for listed in states.values() if isinstance(states, dict) else [states]:
        for state in listed:
            if isinstance(state.get('milestones'), collections.Counter):
                del state['milestones']


def loaded_by(runner: object) -> Loaded | None:
    return _loaded.get(runner)


def forget(runner: object) -> None:
    _loaded.pop(runner, None)


def has_entry(path: object) -> bool:
    """Return whether this file has our entry, without loading its tensors."""
    if not (isinstance(path, (str, os.PathLike)) and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as file:
        pickles = (name for name in file.namelist() if name.endswith('/data.pkl'))
        return any(KEY.encode() in file.read(name) for name in pickles)
