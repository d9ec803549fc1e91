"""What both generations of OpenMMLab share in saving and restoring the place of a run.

The saved place is the end of the last update's iteration. A resumed run restores it, and then does
again whatever followed: a due checkpoint, a due validation, or the hooks at the end of the epoch.
"""

from __future__ import annotations

import base64
import contextlib
import functools
from typing import Any, Iterator, Mapping

from torch import Tensor, nn

from mmddp_guard.backend import loader_passes
from mmddp_guard.errors import failsafe
from mmddp_guard.host import (
    Host,
    RankState,
    RankStateKeeper,
    decode_rank_state,
    earlier_label,
    restore_buffers,
)
from mmddp_guard.hosts.resume import loading
from mmddp_guard.hosts.resume.hooks import StatefulHooks, is_averaging
from mmddp_guard.hosts.script import settings
from mmddp_guard.patching import Original
from mmddp_guard.wording import counted, name_ranks, printable

Entry = Any  # what a checkpoint holds under ``loading.KEY``. docs/resuming.md lists its keys.
_MOST_GATHERED_RANKS = 64  # their states must fit into one message
_DIFFERS = (
    'mmddp_guard: this run is resumed as {framework} does it, and not exactly, because {reason}. '
    '{effect}, and the random state is not restored. The final weights will differ from those of '
    'an uninterrupted run.'
)


class ExactResume:
    """Follows a runner's hooks, to describe its place for a checkpoint and to restore it.

    Attributes:
        entry: The one that this run resumes from exactly, until its first step begins.
        reason: Why the resume is not exact, until that has been logged.
        batches_skipped: How many batches of this epoch came before the resume.
        regular_entry: The entry for the checkpoint that a hook is saving.
    """

    framework = ''

    def __init__(self, runner: Any, by_epoch: bool) -> None:
        self.runner, self.by_epoch = runner, by_epoch
        self.hooks = StatefulHooks(runner)
        self.entry: Entry = None
        self.batches_skipped = 0
        self.reason, self.is_restored = '', False
        self.regular_entry: Entry = None
        self._source: tuple[int, int] | None = None

    # What each generation overrides.

    def obstacle(self) -> str:
        """Return why this runner's loop cannot be continued in its middle, if so."""
        raise NotImplementedError

    def place(self, index: int) -> tuple[Any, int, int]:
        """Return the open step's ``DataLoader``, the number of its pass, and the batches so far."""
        raise NotImplementedError

    def set_counters(self, epoch: int, iteration: int) -> None:
        raise NotImplementedError

    def start(self) -> None:
        """Run when the guard has been made, and the runner may have resumed."""
        raise NotImplementedError

    def call_hook(self, original: Original, *args: Any, **kwargs: Any) -> object:
        """Stand in for the runner's ``call_hook``."""
        raise NotImplementedError

    def ema_buffers(self, hook: Any) -> Mapping[str, Tensor]:
        """Return an EMA's tensors, by the names of the model's tensors that they average."""
        raise NotImplementedError

    def ema_tensors(self, hook: Any) -> list[Tensor]:
        """Return all tensors that an update of the EMA changes."""
        raise NotImplementedError

    def update_ema_again(self, hook: Any) -> None:
        """Make the EMA's update of the saved iteration, although it has been made."""
        raise NotImplementedError

    def repeat_after_iteration(self, hook: Any) -> None:
        """Run this hook for the saved iteration, if it is one that saves, validates or averages."""
        raise NotImplementedError

    def schedule(self, step: int) -> object:
        """Return the schedulers' state after ``step``, if they have gone on since."""
        return None

    def best_so_far(self) -> object:
        """Return the best score and its file, in built-in types, if only this rank knows them."""
        return None

    # Following the run.

    def follow(self, host: Host, keeper: RankStateKeeper, model: nn.Module) -> None:
        self.host, self.keeper, self.model = host, keeper, model
        self.hooks.follow(host, lambda: self.has_updated)
        self._obstacle = self.obstacle()
        if not self._obstacle:
            host.patches.wrap(self.runner, 'call_hook', self.call_hook)
            for number, hook in enumerate(self.hooks.hooks):
                if is_averaging(hook):
                    keep = functools.partial(self._keep_ema_buffers, number)
                    host.patches.wrap(hook, 'after_train_iter', keep)

    @property
    def has_updated(self) -> bool:
        """Whether the latest step has made an update."""
        return bool(self.keeper.latest['step'] == self.host.guard.steps)

    @failsafe('a resumed run may repeat a part of its epoch')
    def note_step(self, index: int) -> None:
        self.entry = self.keeper.position = None
        if self._obstacle:
            return
        loader, epoch, batches_done = self.place(index)
        start = None if loader_passes.obstacle(loader) else loader_passes.start_of(loader)
        if start is not None:
            self.keeper.position = {
                'epoch': epoch,
                'batches_done': batches_done,
                'batches': length_of(loader),
                'start': start,
                'best': self.best_so_far(),
            }

    def _keep_ema_buffers(self, number: int, run: Original, *args: Any, **kwargs: Any) -> None:
        run(*args, **kwargs)
        if self.keeper.buffer_names and self.has_updated:
            averages = self.ema_buffers(self.hooks.hooks[number])
            names = [name for name in self.keeper.buffer_names if name in averages]
            self.keeper.add_buffers(f'hook{number}', {name: averages[name] for name in names})

    # Saving.

    def entry_for(self, step: int, states: Mapping[int, RankState]) -> Entry:
        """Return what a checkpoint of this step needs, beside the runner's own content."""
        return {
            'format': loading.RESUME_FORMAT,
            'step': step,
            'world_size': self.keeper.size,
            'by_epoch': self.by_epoch,
            'saved_by_rank': self.keeper.rank,
            'saved_by_hook': None,
            'hooks_ran_until': self.hooks.ran_until(),
            'swapped': [],
            'buffers': {},
            'schedule': self.schedule(step),
            'ranks': dict(states),
        }

    @contextlib.contextmanager
    def regular_save(self, hook: object) -> Iterator[None]:
        """Surround a checkpoint hook's save on all ranks, so that a restart from it is exact too.

        A restart needs such a file when all ranks were killed at once.
        """
        is_wanted = settings.given().get('max_restarts') and not self._obstacle
        if is_wanted and self.keeper.size <= _MOST_GATHERED_RANKS:
            self.regular_entry = self._gather_entry(hook)
        try:
            yield
        finally:
            self.regular_entry = None

    def _gather_entry(self, hook: object) -> Entry:
        text = base64.b64encode(self.keeper.encoded()).decode()
        texts = self.host.gather('rank states', text, 'to save a checkpoint')
        if self.keeper.latest['position'] is None:
            return None
        states = {rank: decode_rank_state(base64.b64decode(text)) for rank, text in texts.items()}
        entry = self.entry_for(self.keeper.latest['step'], states)
        entry['saved_by_hook'] = self._identify_save(hook)
        if not self.has_updated:  # inside an accumulation window, which a resumed run repeats
            entry['buffers'] = self.keeper.buffers_at_update()
        entry['swapped'] = [self.runner.hooks.index(ema) for ema in self.hooks.swapped]
        return entry

    def would_overwrite_source(self, hook: object) -> bool:
        """Return whether this hook is about to write the file that the run has resumed from."""
        return self._source == self._identify_save(hook)

    def _identify_save(self, hook: object) -> tuple[int, int]:
        return self.runner.hooks.index(hook), self.host.guard.steps

    # Resuming.

    def begin(self, batches: int | None) -> None:
        """Set the counters, if the run has resumed from a file that it can continue exactly.

        Args:
            batches: The length of the loader, if that is known yet.
        """
        loaded, self.entry = loading.loaded_by(self.runner), None
        if loaded is None or not (loaded.entry or loaded.is_emergency):
            return
        self.reason = self.why_not_exact(loaded.entry, batches)
        if self.reason:
            return
        self.entry = loaded.entry
        entry = self.entry
        self.set_counters(self.position['epoch'], entry['step'])
        self.host.guard.steps = entry['step']
        for hook in self.runner.hooks:
            if hasattr(hook, 'start_iter'):  # from which the ETA is computed
                hook.start_iter = entry['step']
        self.hooks.start_from(
            [
                ran_until if is_averaging(hook) else min(ran_until, entry['step'])
                for hook, ran_until in zip(self.hooks.hooks, entry['hooks_ran_until'])
            ]
        )
        self.batches_skipped = self.position['batches_done'] if self.by_epoch else 0

    def why_not_exact(self, entry: Entry, batches: int | None) -> str:
        if entry is None:
            return 'the checkpoint is from an earlier release of mmddp_guard'
        if entry['format'] > loading.RESUME_FORMAT:
            return 'the checkpoint is from a later release of mmddp_guard'
        if entry['world_size'] != self.keeper.size:
            ranks = counted(self.keeper.size, 'rank')
            return f'it has {ranks}, and was saved with {entry["world_size"]}'
        position = entry['ranks'].get(entry['saved_by_rank'], {}).get('position')
        if self._obstacle or position is None:
            return self._obstacle or "its data loader's position could not be recorded"
        if entry['by_epoch'] != self.by_epoch:
            return 'it has another kind of training loop than the saved run'
        if batches not in (None, position['batches']):
            return f'its data loader has {batches} batches, and had {position["batches"]}'
        if len(entry['hooks_ran_until']) != len(self.hooks.hooks):
            return 'it has other EMA or scheduler hooks than the saved run'
        return ''

    @property
    def position(self) -> Mapping[str, Any]:
        ranks = self.entry['ranks']
        state = ranks.get(self.keeper.rank) or ranks[self.entry['saved_by_rank']]
        return state['position']  # type: ignore[no-any-return]

    def continue_loader(self, loader: Any) -> None:
        position = self.position
        loader_passes.continue_next_pass(loader, position['start'], position['batches_done'])

    def restore(self, loader: Any) -> None:
        """Restore this rank's own state, and run the saved iteration's hooks that are still due."""
        entry, step = self.entry, self.entry['step']
        state = entry['ranks'].get(self.keeper.rank) or self.keeper.new_state(step, self.position)
        self.is_restored, self._source = True, entry['saved_by_hook']
        self.runner.logger.info('%s', self._summary(loader))
        buffers = dict(self.model.named_buffers())
        for name in set(entry['buffers']) & set(buffers):
            buffers[name].data.copy_(entry['buffers'][name])
        restore_buffers(state, 'model', buffers)
        self.set_counters(self.position['epoch'], step - 1)
        for number, hook in enumerate(self.hooks.hooks):
            if is_averaging(hook):
                self._restore_ema_buffers(state, number)
        self.keeper.resume_from(state)
        if self.keeper.size > 1:
            self.keeper.find_buffers()  # so that the EMA's are kept for the next step's record
        for hook in self.runner.hooks:
            self.repeat_after_iteration(hook)
        self.set_counters(self.position['epoch'], step)

    def _restore_ema_buffers(self, state: RankState, number: int) -> None:
        """Restore this rank's own statistics in an EMA, which the saving rank has too."""
        hook, label = self.hooks.hooks[number], f'hook{number}'
        has_run = self.entry['hooks_ran_until'][number] == self.entry['step']
        if has_run and restore_buffers(state, label, self.ema_buffers(hook)):
            return
        restored = restore_buffers(state, earlier_label(label), self.ema_buffers(hook))
        if has_run and restored:
            # This rank died before its hook ran, and the saving rank did not. So run the hook
            # again, and keep only its effect on these statistics.
            addresses = {tensor.data_ptr() for tensor in restored}
            others = [t for t in self.ema_tensors(hook) if t.data_ptr() not in addresses]
            values = [tensor.to('cpu', copy=True) for tensor in others]
            self.update_ema_again(hook)
            for tensor, value in zip(others, values):
                tensor.data.copy_(value)

    def end_loading(self) -> None:
        """Say what differs if the resume is not exact, and free what was loaded."""
        loading.forget(self.runner)
        reason, self.reason = self.reason, ''
        if reason:
            effect = (
                'The interrupted epoch starts again'
                if self.by_epoch
                else 'The samples may come in another order'
            )
            text = _DIFFERS.format(framework=self.framework, reason=reason, effect=effect)
            if self.keeper.rank == 0:
                self.runner.logger.warning('%s', printable(text))

    def _summary(self, loader: Any) -> str:
        entry = self.entry
        text = (
            f'mmddp_guard: resumed after step {entry["step"]}. The run goes on with the next batch,'
            " and with each rank's random state."
        )
        missing = sorted(set(range(entry['world_size'])) - set(entry['ranks']))
        if missing:
            text += f' That of {name_ranks(missing)} was lost, and is replaced by a new one.'
        if loader.num_workers:
            text += (
                " Random augmentation in the data loader's workers cannot be restored, so it"
                ' starts from new seeds.'
            )
        return text


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
