"""Exact resume for MMEngine's two training loops."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterator, Mapping, NamedTuple

from mmengine.hooks import CheckpointHook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner, checkpoint, loops
from torch import Tensor
from torch.utils.data import DataLoader

from mmddp_guard.backend import loader_passes
from mmddp_guard.hosts.resume import loading
from mmddp_guard.hosts.resume.base import Entry, ExactResume, length_of
from mmddp_guard.patching import Original, Patches

_ITERATION_HOOKS = ('before_train_iter', 'after_train_iter')


class Schedule(NamedTuple):
    """Holds the schedulers, and the settings that they write, after some iteration."""

    iteration: int
    schedulers: list[tuple[Any, object]]
    groups: list[tuple[dict[str, object], dict[str, object]]]

    @classmethod
    def of(cls, runner: Runner) -> Schedule:
        given = runner.param_schedulers or []
        lists = given.values() if isinstance(given, dict) else [given]
        schedulers = [scheduler for listed in lists for scheduler in listed]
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

    def stored(self) -> dict[str, list[Any]]:
        groups = [{k: v for k, v in kept.items() if k != 'params'} for _, kept in self.groups]
        return {'schedulers': [state for _, state in self.schedulers], 'groups': groups}

    def with_stored(self, stored: Mapping[str, list[Any]]) -> Schedule:
        return self._replace(
            schedulers=list(zip((it for it, _ in self.schedulers), stored['schedulers'])),
            groups=list(zip((it for it, _ in self.groups), stored['groups'])),
        )


def optim_wrappers(optim_wrapper: Any) -> list[Any]:
    return list(getattr(optim_wrapper, 'optim_wrappers', {0: optim_wrapper}).values())


@contextlib.contextmanager
def following_loaders(runner: Runner) -> Iterator[None]:
    """Surround ``runner.train()``, in which a loop by iterations starts its loader early."""

    def defer(_: Original, iterator: Any, dataloader: object) -> None:
        iterator._dataloader, iterator._iterator, iterator._epoch = dataloader, None, 0

    def build_loop(original: Original, *args: object, **kwargs: object) -> None:
        meanwhile = Patches()
        if _will_resume_exactly(runner):  # else its workers would read batches that are done
            meanwhile.wrap(loops._InfiniteDataloaderIterator, '__init__', defer)
        try:
            original(*args, **kwargs)
        finally:
            meanwhile.undo()

    patches = Patches()
    loader_passes.follow(patches)
    if isinstance(runner, Runner):
        patches.wrap(IterBasedTrainLoop, '__init__', build_loop)
    try:
        yield
    finally:
        patches.undo()


def _will_resume_exactly(runner: Runner) -> bool:
    if not runner._resume:
        return False
    return loading.has_entry(
        runner._load_from or checkpoint.find_latest_checkpoint(runner.work_dir)
    )


class MMEngineResume(ExactResume):
    """It changes no loop's code: it only adjusts what the loop reads between its hooks."""

    framework = 'MMEngine'

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, isinstance(runner.train_loop, EpochBasedTrainLoop))
        self._loop = runner.train_loop
        self._after_update = Schedule(-1, [], [])

    @property
    def accumulates(self) -> bool:
        parts = optim_wrappers(self.runner.optim_wrapper)
        return any(getattr(part, '_accumulative_counts', 1) > 1 for part in parts)

    def obstacle(self) -> str:
        stock = EpochBasedTrainLoop if self.by_epoch else IterBasedTrainLoop
        kind, names = type(self._loop), ('run', 'run_epoch')
        if any(getattr(kind, name, None) is not getattr(stock, name, None) for name in names):
            return f'its training loop is a {kind.__name__}'
        loaders = (DataLoader, loops._InfiniteDataloaderIterator)
        usual = ('dataloader', 'dataloader_iterator')
        if any(isinstance(v, loaders) for k, v in vars(self._loop).items() if k not in usual):
            return 'its training loop has a second data loader'
        return loader_passes.obstacle(self._loop.dataloader)

    def place(self, index: int) -> tuple[Any, int, int]:
        loop = self._loop
        if self.by_epoch:
            return loop.dataloader, loop.epoch, index + 1
        passes = loop.dataloader_iterator
        return loop.dataloader, passes._epoch, loader_passes.batches_given(passes._iterator)

    def set_counters(self, epoch: int, iteration: int) -> None:
        self._loop._iter = iteration
        if self.by_epoch:
            self._loop._epoch = epoch
        for part in optim_wrappers(self.runner.optim_wrapper):
            if hasattr(part, '_inner_count'):
                part._inner_count = iteration

    def ema_buffers(self, hook: Any) -> Mapping[str, Tensor]:
        return dict(hook.ema_model.module.named_buffers()) if hasattr(hook, 'ema_model') else {}

    def ema_tensors(self, hook: Any) -> list[Tensor]:
        return list(hook.ema_model.state_dict().values())

    def update_ema_again(self, hook: Any) -> None:
        hook.ema_model.steps.sub_(1).clamp_(min=0)
        index = self.position['batches_done'] - 1
        type(hook).after_train_iter(hook, self.runner, batch_idx=index)

    def repeat_after_iteration(self, hook: Any) -> None:
        if isinstance(hook, CheckpointHook) or hook in self.hooks.hooks:
            hook.after_train_iter(self.runner, batch_idx=self.position['batches_done'] - 1)

    def schedule(self, step: int) -> object:
        schedule = self._after_update
        return (schedule if schedule.iteration == step else Schedule.of(self.runner)).stored()

    def why_not_exact(self, entry: Entry, batches: int | None) -> str:
        passes = getattr(self._loop, 'dataloader_iterator', None)
        reason = super().why_not_exact(entry, batches)
        if not reason and passes and passes._iterator and self._loop.dataloader.num_workers:
            return 'its data loader had been started before the checkpoint was read'
        return reason

    def start(self) -> None:
        """Run as training starts, when the runner has resumed."""
        self.begin(length_of(self._loop.dataloader))
        self.end_loading()
        passes = getattr(self._loop, 'dataloader_iterator', None)
        if self.entry is None and getattr(passes, '_iterator', True) is None:
            passes._iterator = iter(self._loop.dataloader)  # type: ignore[union-attr]

    def call_hook(self, original: Original, *args: Any, **kwargs: Any) -> object:
        name = args[0] if args else kwargs.get('fn_name')
        if name in _ITERATION_HOOKS and 'batch_idx' in kwargs:
            kwargs['batch_idx'] += self.batches_skipped
        if name != 'before_save_checkpoint':
            self._keep_schedule(name)
        result = original(*args, **kwargs)
        if name == 'before_train_epoch':
            self._after_epoch_hooks()
        elif name == 'after_train_epoch':
            self.batches_skipped = 0
        elif name == 'before_save_checkpoint':
            self._add_entry(kwargs['checkpoint'])
        return result

    def _add_entry(self, content: dict[str, object]) -> None:
        # The file of a best score has no optimizer, and nothing resumes from it.
        if self.regular_entry is not None and 'optimizer' in content:
            content[loading.KEY] = self.regular_entry

    def _keep_schedule(self, name: object) -> None:
        """Copy the schedulers' state, if they may go on before the next update."""
        if name == 'after_train_iter' or not self.has_updated:
            return
        if name == 'before_train_iter' and not (self.accumulates or self.host.can_drop):
            return
        if self._after_update.iteration != self.runner.iter:
            self._after_update = Schedule.of(self.runner)

    def _after_epoch_hooks(self) -> None:
        loop = self._loop
        if self.entry is None:
            if not self.by_epoch:
                loader_passes.note_late_start(loop.dataloader, loop.dataloader_iterator._iterator)
            return
        if self.is_restored:
            return
        Schedule.of(self.runner).with_stored(self.entry['schedule']).restore()
        self.restore(loop.dataloader)
        if self.by_epoch:
            self.continue_loader(loop.dataloader)
        else:
            self._validate_if_due()
            self._continue_by_iterations()

    def _validate_if_due(self) -> None:
        loop, validation = self._loop, self.runner.val_loop
        loop._decide_current_val_interval()
        is_due = loop.iter % loop.val_interval == 0 or loop.iter == loop.max_iters
        if validation is not None and loop.iter >= loop.val_begin and is_due:
            validation.run()

    def _continue_by_iterations(self) -> None:
        """Keep the loop from reading all earlier batches, which it does if its count is not 0."""
        loop, step = self._loop, self._loop.iter
        passes = loop.dataloader_iterator
        if step >= loop.max_iters:
            loop.dataloader_iterator = itertools.repeat(None)
            return
        self.continue_loader(loop.dataloader)
        passes._iterator, passes._epoch = iter(loop.dataloader), self.position['epoch']

        def first_batch() -> Iterator[object]:
            loop._iter, loop.dataloader_iterator = step, passes
            yield next(passes)

        loop._iter, loop.dataloader_iterator = 0, first_batch()
