"""The emergency checkpoint in MMEngine's format."""

from __future__ import annotations

import inspect
import os

from mmengine.runner import EpochBasedTrainLoop

from mmddp_guard.hosts.runner_checkpoints import RunnerCheckpoints
from mmddp_guard.watch import runs


class MMEngineCheckpoints(RunnerCheckpoints):
    @property
    def _pointer(self) -> str:
        return os.path.join(self.runner.work_dir, 'last_checkpoint')

    def obstacle(self) -> str:
        return 'the model holds the EMA weights for validation' if self.swapped else ''

    def write(self, path: str, step: int) -> None:
        runner = self.runner
        self.await_hooks(step)
        loop = runner.train_loop
        loader = loop.dataloader if isinstance(loop, EpochBasedTrainLoop) else None
        # Past its planned end, a wrapper that accumulates fails an assertion.
        accumulates = getattr(runner.optim_wrapper, '_accumulative_counts', 1) > 1
        meta = self.position(step, loader, may_overrun=not accumulates)
        save = inspect.unwrap(type(runner).save_checkpoint)  # else only rank 0 may
        save(runner, *os.path.split(path), meta=meta)

    def latest(self) -> str:
        if not os.path.exists(self._pointer):
            return ''
        with open(self._pointer) as file:
            return file.read().strip()

    def make_latest(self, path: str) -> None:
        runs.write_whole(self._pointer, path)

    def resume_command(self, path: str) -> str:
        return self.command.for_mmengine(path)
