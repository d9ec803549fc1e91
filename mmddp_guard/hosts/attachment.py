"""The one guard that a model's hook and wrapper share."""

from __future__ import annotations

import contextlib
import inspect
import logging
import sys
import threading
import traceback
from typing import Any, Callable, Iterable, Mapping, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.failsafe import failsafe
from mmddp_guard.guard import Guard
from mmddp_guard.hosts.batches import images_of
from mmddp_guard.hosts.open_step import OpenStep
from mmddp_guard.hosts.parser import LossParser
from mmddp_guard.hosts.runner_checkpoints import RunnerCheckpoints
from mmddp_guard.options import OPTION_NAMES, Options, merge_options, refuse_unknown
from mmddp_guard.patching import Patches

_Self = TypeVar('_Self', bound='Attachment')

# Not an attribute of the model, which must stay free to be copied and pickled.
_attachments: list[Attachment] = []


class Attachment:
    """A guard and its parser on one model, with steps that separate calls open and close."""

    parser_type: type[LossParser]
    checkpoints_type: type[RunnerCheckpoints]
    timeout_setting: str

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        work_dir: str | None,
        logger: logging.Logger,
        options: Mapping[str, Any],
    ) -> None:
        self.model = model
        self.guard = Guard(model, optimizer, work_dir, logger=logger, **options)
        if self.guard.oversight.watch is not None:
            self.guard.oversight.watch.set_timeout_setting(self.timeout_setting)
        self.parser = self.parser_type(self.guard)
        self.patches = Patches()
        self.open_step = OpenStep(self.guard)
        self.has_hook = False
        self._entry: tuple[int, int] | None = None
        self.checkpoints: RunnerCheckpoints | None = None
        self.bad_steps = self.guard.protection.bad_steps
        compiled = torch_compat.is_compiled(vars(model).get('train_step'))
        self.parser.install(_unwrapped(model), self.patches, compiled)
        _attachments.append(self)

    @classmethod
    def of(cls: type[_Self], model: Any) -> _Self | None:
        return next((a for a in _attachments if a.model is model and isinstance(a, cls)), None)

    @property
    def has_failed(self) -> bool:
        """Whether an error has ended its runner's training, of which no hook is told."""
        if self._entry is None:
            return False
        runner, thread = self._entry
        frames = traceback.walk_stack(sys._current_frames().get(thread) or sys._getframe())
        runs = (frame for frame, _ in frames if frame.f_code.co_name in ('train', 'run'))
        return not any(id(frame.f_locals.get('self')) == runner for frame in runs)

    def begin_step(self, detail: str = '', batch: Any = None, last: bool = False) -> None:
        self.open_step.begin(detail)
        self._note_images(batch, last)

    @failsafe("a verdict may lack the batch's images")
    def _note_images(self, batch: Any, last: bool) -> None:
        self.guard.note_images(*images_of(batch), last=last)

    def note_position(self, epoch: int | None, index: int, last: bool) -> None:
        checkpoints, steps = self.checkpoints, self.guard.steps
        if checkpoints is not None:
            follows_update = self.guard.protection.progress.updated_at == steps - 1
            checkpoints.note_step(follows_update, index == 0, self.bad_steps.skips)
            if last and epoch is not None:
                checkpoints.epoch_end = steps, epoch

    def attempt(self, part: Callable[[], Any], instead: Callable[[], Any]) -> Any:
        return self.open_step.attempt(part, instead)

    def join(self, runner: Any) -> None:
        """Learn what only the runner knows."""
        self.has_hook = True
        self._entry = id(runner), threading.get_ident()
        self.guard.steps = runner.iter
        self.checkpoints = self.checkpoints_type(runner, self.patches)
        self.guard.protection.rescue.host = self.checkpoints
        for hook in runner.hooks if self.bad_steps.skips else ():
            if any(word in type(hook).__name__ for word in ('EMA', 'MeanTeacher')):
                self.patches.wrap(hook, 'after_train_iter', self.unless_dropped)

    def unless_dropped(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if self.guard.dropped else run(*args, **kwargs)

    def follow(self, optimizers: Iterable[Any], scalers: Iterable[Any]) -> None:
        for optimizer in optimizers:
            self.guard.protection.updates.follow(optimizer)
        for scaler in filter(None, scalers):
            self.bad_steps.has_scaler |= getattr(scaler, 'is_enabled', lambda: True)()

    def compare_before_saving(self, hooks: Iterable[Any], stock: type) -> None:
        """Only for hooks that every rank is known to run. Else a rank would wait in vain."""
        calls = ('after_train_iter', 'after_train_epoch', 'after_val_epoch')
        usual = [
            hook
            for hook in hooks
            if isinstance(hook, stock)
            and all(getattr(type(hook), name) is getattr(stock, name) for name in calls)
        ]
        plans = [[getattr(hook, key, None) for key in ('interval', 'by_epoch')] for hook in usual]
        if not (self.guard.protection.checkups.are_equal('savers', repr(plans)) and usual):
            return
        for hook in usual:
            self.patches.wrap(hook, '_save_checkpoint', self._after_comparing)
            if getattr(hook, 'save_best', None):
                self.patches.wrap(hook, '_save_best_checkpoint', self._after_comparing)
        if self.checkpoints is not None:
            self.checkpoints.is_compared = True

    def _after_comparing(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.guard.check_weights()
        if self.checkpoints is not None:
            self.checkpoints.is_spoilt = not self.guard.protection.checkups.has_finite_buffers
        return run(*args, **kwargs)

    def end_step(self) -> None:
        self.open_step.end()

    def discard(self) -> None:
        """Checks nothing: what is wrong with its model must not stop the next run."""
        _attachments.remove(self)
        self.patches.undo()
        self.guard.release()

    def close(self) -> None:
        if self not in _attachments:
            return
        _attachments.remove(self)
        with contextlib.closing(self.guard):
            self.patches.undo()
            self.end_step()


class GuardHook:
    """What the hooks of both generations share. Of several in one runner, only the first acts."""

    attachment_type: type[Attachment]

    def __init__(self, **options: Any) -> None:
        Options.checked(options)
        self.options = options
        self._attachment: Attachment | None = None

    def attach(self, runner: Any, optimizer: Any, configured: Mapping[str, Any]) -> None:
        hooks = [hook for hook in runner.hooks if isinstance(hook, GuardHook)]
        if hooks[0] is not self:
            return
        options = merge_options(configured, vars(runner.model).get('guard_options', {}))
        for hook in hooks:
            options = merge_options(hook.options, options)
        for earlier in list(_attachments):
            if earlier.has_failed:
                earlier.discard()
            elif earlier.model is runner.model:
                earlier.close()
        self._attachment = self.attachment_type(
            runner.model, optimizer, runner.work_dir, runner.logger, options
        )
        self._attachment.join(runner)

    def begin_step(
        self, epoch: int | None, index: int, batch: Any = None, loader: Any = None
    ) -> None:
        """``epoch`` is None in a run by iterations. Both count from 0, and the logs from 1."""
        if self._attachment is not None:
            detail = '' if epoch is None else f'epoch {epoch + 1}, iteration {index + 1}'
            last = epoch is not None and index + 1 == _length(loader)
            self._attachment.begin_step(detail, batch, last)
            self._attachment.note_position(epoch, index, last)

    def end_step(self) -> None:
        if self._attachment is not None:
            self._attachment.end_step()

    def scalars(self) -> dict[str, float]:
        return {} if self._attachment is None else self._attachment.guard.scalars()

    def detach(self) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.close()


def split_wrapper_arguments(
    arguments: Mapping[str, Any], *extra_names: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A wrapper's keyword arguments as the guard's options, checked, and DDP's own."""
    ddp_names = list(inspect.signature(DistributedDataParallel.__init__).parameters)[1:]
    refuse_unknown(arguments, [*OPTION_NAMES, *ddp_names, *extra_names])
    options = {name: value for name, value in arguments.items() if name in OPTION_NAMES}
    Options.checked(options)
    return options, {name: value for name, value in arguments.items() if name not in options}


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _unwrapped(model: Any) -> nn.Module:
    """The model that has the parser. DeepSpeed's wrapper keeps its engine under ``model``."""
    if not isinstance(model, nn.Module):
        model = model.model
    while isinstance(model._modules.get('module'), nn.Module) and not any(
        hasattr(type(model), name) for name in ('parse_losses', '_parse_losses')
    ):
        model = model.module
    return model  # type: ignore[no-any-return]
