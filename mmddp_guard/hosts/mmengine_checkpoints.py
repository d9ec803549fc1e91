"""The emergency checkpoint in MMEngine's format."""

from __future__ import annotations

import inspect
import os
from typing import Any, Callable, NamedTuple

from mmengine.runner import EpochBasedTrainLoop

from mmddp_guard.hosts.runner_checkpoints import RunnerCheckpoints
from mmddp_guard.watch import runs


class _Schedule(NamedTuple):
    """The schedulers, and the settings that they write, as an iteration began."""

    iteration: int
    schedulers: list[tuple[Any, Any]]
    groups: list[tuple[dict[str, Any], dict[str, Any]]]

    @classmethod
    def of(cls, runner: Any) -> _Schedule:
        given = runner.param_schedulers or []
        lists = given.values() if isinstance(given, dict) else [given]
        schedulers = [scheduler for own in lists for scheduler in own]
        groups = {id(g): g for scheduler in schedulers for g in scheduler.optimizer.param_groups}
        return cls(
            runner.iter,
            [(scheduler, scheduler.state_dict()) for scheduler in schedulers],
            [(group, dict(group)) for group in groups.values()],
        )

    def restore(self) -> None:
        for scheduler, state in self.schedulers:
            scheduler.load_state_dict(state)
        for group, settings in self.groups:
            group.update(settings)


class MMEngineCheckpoints(RunnerCheckpoints):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._after_update = self._at_epoch_start = _Schedule(-1, [], [])

    @property
    def _accumulates(self) -> bool:
        return bool(getattr(self.runner.optim_wrapper, '_accumulative_counts', 1) > 1)

    def note_step(self, follows_update: bool, starts_epoch: bool, may_drop: bool) -> None:
        """The schedulers run ahead of the last update through a window, or a dropped step."""
        if (follows_update or starts_epoch) and (self._accumulates or may_drop):
            schedule = _Schedule.of(self.runner)
            self._after_update = schedule if follows_update else self._after_update
            self._at_epoch_start = schedule if starts_epoch else self._at_epoch_start

    def snapshot(self) -> Callable[[], None]:
        restore_position, is_kept = super().snapshot(), self._after_update.iteration >= 0
        # Without accumulation or drops, the schedulers are where the last update left them.
        latest = self._after_update if is_kept else _Schedule.of(self.runner)
        earlier = latest, self._at_epoch_start

        def restore() -> None:
            restore_position()
            self._after_update, self._at_epoch_start = earlier

        return restore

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
        meta = self.position(step, loader, may_overrun=not self._accumulates)
        for schedule in (self._after_update, self._at_epoch_start):
            if schedule.iteration == meta['iter']:
                schedule.restore()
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
