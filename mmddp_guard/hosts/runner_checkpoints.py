"""What the emergency checkpoints of both generations share."""

from __future__ import annotations

import os
import time
from typing import Any, Callable

from mmddp_guard.hosts.resuming import JobCommand
from mmddp_guard.patching import Patches
from mmddp_guard.protection.checkpoints import Checkpoints

_HOOKS_SECONDS = 1.0


class RunnerCheckpoints(Checkpoints):
    """Saves through the runner, so that the stock tools resume from the file.

    Attributes:
        epoch_end: the latest step that was its epoch's last, and that epoch's index.
        swapped: the EMA hooks that have swapped the weights an odd number of times.
        is_compared: the ranks compare their weights before the runner saves.
        is_spoilt: the buffers were not finite when it last saved.
    """

    unit = 'iter'

    def __init__(self, runner: Any, patches: Patches) -> None:
        self.runner, self.command = runner, JobCommand()
        self.epoch_end = (-1, 0)
        self._earlier_epoch: int | None = None
        self.swapped: list[Any] = []
        self.is_compared = self.is_spoilt = False
        for hook in runner.hooks:
            if hasattr(hook, '_swap_ema_parameters'):
                self.follows_swaps = True
                patches.wrap(hook, '_swap_ema_parameters', lambda run, it=hook: self._swap(run, it))

    def _swap(self, run: Any, hook: Any) -> None:
        run()
        others = [other for other in self.swapped if other is not hook]
        self.swapped = others if len(others) < len(self.swapped) else [*others, hook]

    def latest(self) -> str:
        """Where the host's automatic resume would start."""
        raise NotImplementedError

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        path = self.latest() if (self.is_compared or not has_drifted) and not self.is_spoilt else ''
        return (path, self.resume_command(path)) if os.path.isfile(path) else ('', '')

    def note_saved(self, path: str, was_compared: bool) -> None:
        """The host keeps track itself."""

    def note_spoilt(self, path: str) -> None:
        """See ``is_spoilt``."""

    def note_equal(self) -> None:
        """The host keeps track itself."""

    def note_step(self, follows_update: bool, starts_epoch: bool, may_drop: bool) -> None:
        """A step begins. A host whose schedules have a state remembers it here."""

    def snapshot(self) -> Callable[[], None]:
        earlier = self.runner.epoch, self.epoch_end

        def restore() -> None:
            self._earlier_epoch, self.epoch_end = earlier

        return restore

    def await_hooks(self, step: int) -> None:
        """The schedulers and the EMA follow the update a moment later."""
        deadline = time.monotonic() + _HOOKS_SECONDS
        while self.runner.iter < step and time.monotonic() < deadline:
            time.sleep(0.01)

    def position(self, step: int, loader: Any, may_overrun: bool) -> dict[str, int]:
        """A run by epochs resumes at its epoch's start, and so runs longer than was planned.

        Where that would break a schedule, the count of iterations goes back as well.
        """
        epoch = self.runner.epoch if self._earlier_epoch is None else self._earlier_epoch
        if loader is None:
            return {'epoch': epoch, 'iter': step}
        if step == self.epoch_end[0]:
            return {'epoch': self.epoch_end[1] + 1, 'iter': step}
        return {'epoch': epoch, 'iter': step if may_overrun else epoch * len(loader)}


def lenient(config: str) -> str:
    """The config as stored in a checkpoint. MMCV 1.x runs its imports when it resumes."""
    if 'mmddp_guard' not in config or 'custom_imports' not in config:
        return config
    return f'{config}\ncustom_imports = dict(custom_imports, allow_failed_imports=True)\n'
