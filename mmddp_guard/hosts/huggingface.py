"""The guard as a callback of the Hugging Face ``Trainer``, and its emergency checkpoint."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
import weakref
from typing import Any, Mapping

import torch

from mmddp_guard import backend, samples
from mmddp_guard.errors import GuardError, failsafe
from mmddp_guard.host import CheckpointFormat, Host
from mmddp_guard.hosts.checkpoints import await_hooks
from mmddp_guard.hosts.data_parallel import SampleDataParallel, split_by_sample
from mmddp_guard.hosts.links import put_link
from mmddp_guard.hosts.script import fallback
from mmddp_guard.options import Options
from mmddp_guard.patching import Original, Patches
from mmddp_guard.records.schema import TOTAL

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError(
        f'mmddp_guard: DDPGuardCallback needs {error.name}. '
        'Run: pip install transformers accelerate'
    ) from error

_NEEDED = (
    'accelerator.sync_gradients training_step compute_loss log _save_checkpoint _total_loss_scalar '
    'args.ddp_timeout args.save_strategy state.global_step state.max_steps'
)
_unfinished: dict[TrainerHost | fallback.PlainScript, Trainer] = {}


class DDPGuardCallback(TrainerCallback):  # type: ignore[misc]
    """``Trainer(..., callbacks=[DDPGuardCallback()])`` guards training, however it is launched.

    Args:
        **options: See :class:`mmddp_guard.options.Options`.
    """

    def __init__(self, **options: object) -> None:
        Options.checked(options)
        self.options = options
        # Below transformers' own logger, so that it has the Trainer's level and handlers.
        self.logger = logging.getLogger('transformers.mmddp_guard')
        self._host: TrainerHost | fallback.PlainScript | None = None

    def on_init_end(self, *_: object, **__: object) -> None:
        trainer = _calling_trainers()[0]
        if hasattr(trainer, '_wrap_model'):
            split_by_sample(trainer)

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer, *outer = _calling_trainers()
        for host, earlier in list(_unfinished.items()):  # a train() that raised told no callback
            if not any(earlier is caller for caller in outer):
                _close(host)
        self._host = None
        callbacks = trainer.callback_handler.callbacks
        if next(each for each in callbacks if isinstance(each, DDPGuardCallback)) is self:
            self._host = self._make_host(trainer)
            _unfinished[self._host] = trainer

    def _make_host(self, trainer: Trainer) -> TrainerHost | fallback.PlainScript:
        model, missing = trainer.model_wrapped, fallback.missing_names(trainer, _NEEDED)
        if type(model) is torch.nn.DataParallel:  # added by add_callback()
            model.__class__ = SampleDataParallel
            self.on_init_end()  # for an evaluation, which wraps the model anew
        if not missing:
            return TrainerHost(trainer, self.logger, self.options)
        fallback.announce(self.logger, 'transformers', missing)
        settings = trainer.args.output_dir, self.logger, self.options
        return fallback.PlainScript(model, [_optimizer_of(trainer)], *settings)

    def on_substep_end(self, *_: object, **__: object) -> None:
        if isinstance(self._host, TrainerHost):
            self._host.end_step()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.on_substep_end()

    def on_train_end(self, *_: object, **__: object) -> None:
        if isinstance(self._host, TrainerHost):
            self._host.end_step()
            self._host.guard.check_weights()  # the script is about to save them
        host, self._host = self._host, None
        if host in _unfinished:
            _close(host)


def _close(host: TrainerHost | fallback.PlainScript) -> None:
    del _unfinished[host]
    host.close()


def _optimizer_of(trainer: Trainer) -> Any:
    """Return the optimizer that the scaler is given, without accelerate's wrapper."""
    optimizer = trainer.optimizer
    return optimizer.optimizer if type(optimizer).__module__.startswith('accelerate') else optimizer


def _calling_trainers() -> list[Any]:
    """Return the Trainers on the call stack, innermost first.

    A callback is told neither the trainer nor the DDP wrapper.
    """
    found = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ('self',):
            caller = frame.f_locals.get('self')
            if hasattr(caller, 'callback_handler') and hasattr(caller, 'training_step'):
                found[id(caller)] = caller
    if not found:
        raise GuardError('DDPGuardCallback must be called by a transformers Trainer.')
    return list(found.values())


class TrainerHost(Host):
    """Guards one call of ``train()``. A step is a micro-batch."""

    timeout_setting = 'ddp_timeout in TrainingArguments'
    front_end = 'DDPGuardCallback'
    works_after_backward = True  # other callbacks may take long

    def __init__(
        self, trainer: Trainer, logger: logging.Logger, options: Mapping[str, object]
    ) -> None:
        self.trainer, args, optimizer = trainer, trainer.args, _optimizer_of(trainer)
        group, default = backend.default_group(), type(args).ddp_timeout
        if group is not None and args.ddp_timeout == default:
            backend.note_framework_default(group, default)
        self._checkpoints = TrainerCheckpoints(self, optimizer)
        model = trainer.model_wrapped
        super().__init__(model, optimizer, args.output_dir, logger, options, self._checkpoints)
        self.guard.steps = trainer.state.global_step * args.gradient_accumulation_steps
        self._is_in_batch = False
        self._means = LossMeans(trainer)
        self._images = Images(self.patches)
        self.patches.wrap(trainer, 'training_step', self._training_step)
        self.patches.wrap(trainer, 'compute_loss', self._compute_loss)
        self.patches.wrap(trainer, '_save_checkpoint', self._save_checkpoint)
        self.patches.wrap(trainer, 'log', self._log)

    def samples_of(self, batch: object) -> tuple[list[str], list[bool]]:
        return self._images.of(batch)

    def _training_step(
        self,
        original: Original,
        model: object,
        inputs: object,
        *args: object,
        **kw: object,
    ) -> object:
        trainer, state = self.trainer, self.trainer.state
        self.begin_step(f'update {state.global_step + 1} of {state.max_steps}', inputs)
        self.set_updates(bool(trainer.accelerator.sync_gradients))

        def forward_and_backward() -> object:
            loss = original(model, inputs, *args, **kw)
            self.decide()
            return loss

        self._is_in_batch = True
        try:
            loss = self.attempt(forward_and_backward, lambda: None)
        finally:
            self._is_in_batch = False
        if self.guard.dropped:
            loss = torch.zeros((), device=trainer.args.device)
        if self.can_drop:
            self._means.add(None if self.guard.dropped else loss)
        return loss

    def _compute_loss(self, original: Any, *args: object, **kwargs: object) -> object:
        # A subclass may ask for the outputs too, and build the step's loss from several calls.
        loss = original(*args, **kwargs)
        if not self._is_in_batch or isinstance(loss, tuple):
            return loss
        total, _ = self.guard.parse_losses({TOTAL: loss})
        return loss if getattr(loss, 'requires_grad', False) and loss.dim() else total

    def _save_checkpoint(self, original: Original, *args: object, **kwargs: object) -> object:
        self.end_step()
        is_compared = self._is_save_planned()
        if is_compared:
            self.guard.check_weights()
        result = original(*args, **kwargs)
        self._checkpoints.note_checkpoint(is_compared)
        return result

    @failsafe('drift goes unnoticed before a save', lambda _: False)
    def _is_save_planned(self) -> bool:
        """Return whether the Trainer's arguments plan a save now.

        Another callback might ask for a save on one rank alone.
        """
        state, args = self.trainer.state, self.trainer.args
        if args.save_strategy == 'steps':
            return bool(state.global_step % (state.save_steps or 1) == 0)
        return bool(args.save_strategy == 'epoch' and float(state.epoch or 0).is_integer())

    def _log(
        self,
        original: Original,
        logs: dict[str, object],
        *args: object,
        **kwargs: object,
    ) -> object:
        if TOTAL in logs:
            logs.update(self.guard.scalars())
            self._means.correct(logs)
        return original(logs, *args, **kwargs)


class LossMeans:
    """Leaves dropped batches out of the Trainer's mean losses, in which it counts them as zeros."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._sum = self._added = 0.0
        self._kept = self._dropped = self._logged_kept = self._logged_dropped = 0

    def add(self, loss: Any) -> None:
        """Count a batch with its loss, or with None if it was dropped."""
        if loss is None:
            self._dropped += 1
        else:
            self._kept, self._sum = self._kept + 1, self._sum + float(loss)
        # In the sum for the whole run, each dropped batch counts as a mean one.
        earlier, self._added = self._added, self._dropped * self._sum / max(self._kept, 1)
        self._trainer._total_loss_scalar += self._added - earlier

    def correct(self, logs: dict[str, Any]) -> None:
        """Correct the mean since the last log. If all its batches were dropped, there is none."""
        kept, dropped = self._kept - self._logged_kept, self._dropped - self._logged_dropped
        self._logged_kept, self._logged_dropped = self._kept, self._dropped
        if dropped and kept:
            logs[TOTAL] *= (kept + dropped) / kept
        elif dropped:
            del logs[TOTAL]


class TrainerCheckpoints(CheckpointFormat):
    extension, keeps_rank_state = '', True

    def __init__(self, host: TrainerHost, optimizer: object) -> None:
        self._host, self._trainer, self._optimizer = host, host.trainer, optimizer

    def write(self, path: str, step: int, scaler: object) -> None:
        trainer, guard = self._trainer, self._host.guard
        if not await_hooks(lambda: not (guard.in_step and guard.steps == step)):
            raise TimeoutError('the Trainer has not finished its step')
        os.makedirs(path)
        # Not save_pretrained(), which writes on rank 0 alone.
        torch.save(trainer.model.state_dict(), os.path.join(path, 'pytorch_model.bin'))
        config = getattr(trainer.model, 'config', None)
        if config is not None and hasattr(config, 'to_json_file'):
            config.to_json_file(os.path.join(path, 'config.json'))
        parts = dict(optimizer=self._optimizer, scheduler=trainer.lr_scheduler)
        for name, part in {**parts, 'scaler': scaler}.items():
            if part is not None:
                torch.save(part.state_dict(), os.path.join(path, f'{name}.pt'))
        trainer.state.save_to_json(os.path.join(path, 'trainer_state.json'))
        for rank, state in self.random_states(step).items():
            name = f'rng_state_{rank}.pth' if trainer.args.world_size > 1 else 'rng_state.pth'
            torch.save(self._as_the_trainer_saves(state), os.path.join(path, name))

    def _as_the_trainer_saves(self, state: Mapping[str, Any]) -> dict[str, object]:
        saved = {'python': state['python'], 'numpy': state['numpy'], 'cpu': state['torch']}
        if state['device'] is not None:
            # Under DDP it wants a state for each GPU of the node, and a rank draws on its own only.
            is_distributed = self._trainer.args.parallel_mode.name == 'DISTRIBUTED'
            for_all = [state['device']] * torch.cuda.device_count()
            saved['cuda'] = for_all if is_distributed else state['device']
        return saved

    def make_latest(self, path: str) -> None:
        """Add the name that ``get_last_checkpoint`` looks for, unless the Trainer has used it."""
        trainer = self._trainer
        link = os.path.join(trainer.args.output_dir, f'checkpoint-{trainer.state.global_step}')
        if not os.path.exists(link) or os.path.islink(link):
            put_link(link, path)

    def resume_command(self, path: str) -> str:
        return f'trainer.train(resume_from_checkpoint={path!r})'

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        path = self._compared if has_drifted else self._latest
        return (path, self.resume_command(path)) if os.path.isdir(path) else ('', '')

    @failsafe('a verdict may not name the last good checkpoint')
    def note_checkpoint(self, was_compared: bool) -> None:
        args, state = self._trainer.args, self._trainer.state
        folder = os.path.join(args.output_dir, f'checkpoint-{state.global_step}')
        super().note_saved(os.path.abspath(folder), was_compared)

    def note_saved(self, path: str, was_compared: bool) -> None:
        """Ignore a file that the script saves itself, since the Trainer does not resume from it."""


class Images:
    """Names a batch's images by their ids.

    accelerate moves a batch before the Trainer sees it, so the ids are read on that way.
    """

    def __init__(self, patches: Patches) -> None:
        self._ids: dict[int, int] = {}  # by the identity of the moved tensor
        loaders = sys.modules.get('accelerate.data_loader')
        if hasattr(loaders, 'send_to_device'):
            patches.wrap(loaders, 'send_to_device', self._move)

    def _move(self, original: Original, batch: object, *args: object, **kwargs: object) -> object:
        moved = original(batch, *args, **kwargs)
        with contextlib.suppress(Exception):  # a batch of another kind
            for before, after in zip(_image_ids(batch), _image_ids(moved)):
                if backend.is_on_device(after) and not backend.is_on_device(before):
                    self._ids[id(after)] = int(before)
                    weakref.finalize(after, self._ids.pop, id(after), None)
        return moved

    def of(self, batch: Any) -> tuple[list[str], list[bool]]:
        """Return the images' names, and whether each has ground truth."""
        try:
            names = [self._name(place, its) for place, its in enumerate(_image_ids(batch), 1)]
            return names, [len(label['class_labels']) > 0 for label in _labels(batch)]
        except Exception:  # a batch of another kind
            return [], []

    def _name(self, place: int, image_id: Any) -> str:
        if backend.is_on_device(image_id):
            image_id = self._ids.get(id(image_id))
        return f'number {place}' if image_id is None else f'image_id {int(image_id)}'


def _labels(batch: object) -> list[dict[str, Any]]:
    return list(map(samples.fields_of, samples.items_of(samples.fields_of(batch).get('labels'))))


def _image_ids(batch: object) -> list[Any]:
    return [label.get('image_id') for label in _labels(batch)]
