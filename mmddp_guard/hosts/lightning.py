"""Lightning's ``Trainer.fit``, as ``lightning.pytorch`` or ``pytorch_lightning``."""

from __future__ import annotations

import logging
import os
from typing import Any, Mapping

import torch
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward, Order, TorchEvents
from mmddp_guard.host import CheckpointFormat, Host
from mmddp_guard.hosts.checkpoints import await_hooks
from mmddp_guard.hosts.lightning_logs import SyncedLogs
from mmddp_guard.hosts.links import put_link
from mmddp_guard.hosts.script import fallback
from mmddp_guard.hosts.script.losses import LossFinder
from mmddp_guard.patching import Original
from mmddp_guard.records.schema import TOTAL

_NEEDED = (
    'strategy.training_step strategy.reduce is_last_batch fit_loop._should_accumulate '
    'fit_loop.epoch_loop._results fit_loop.epoch_loop.batch_idx '
    'fit_loop.epoch_loop.batch_progress.total.completed '
    'fit_loop.epoch_loop.automatic_optimization.optim_progress '
    'fit_loop.epoch_loop.manual_optimization'
)


def make_host(
    loop: Any, work_dir: str, logger: logging.Logger, options: Mapping[str, object]
) -> LightningHost | fallback.PlainScript:
    trainer = loop.trainer
    missing = fallback.missing_names(trainer, _NEEDED)
    if not missing:
        return LightningHost(loop, work_dir, logger, options)
    fallback.announce(logger, 'Lightning', missing[:2])
    return fallback.PlainScript(trainer.model, trainer.optimizers, work_dir, logger, options)


class LightningHost(Host):
    """Guards one run of the fit loop.

    A step is a batch, numbered as by ``total_batch_idx``, from 1.
    """

    timeout_setting = 'timeout of the DDPStrategy'

    def __init__(
        self, loop: Any, work_dir: str, logger: logging.Logger, options: Mapping[str, object]
    ) -> None:
        self._trainer = trainer = loop.trainer
        self._epochs, strategy = loop.epoch_loop, trainer.strategy
        if getattr(strategy, '_timeout', None) is torch.distributed.constants.default_pg_timeout:
            backend.note_framework_default(backend.default_group(), strategy._timeout.seconds)
        self._checkpoints = LightningCheckpoints(self, trainer)
        first, *others = trainer.optimizers or [None]
        super().__init__(strategy.model, first, work_dir, logger, options, self._checkpoints)
        self.follow(others)
        self.guard.steps = self._epochs.batch_progress.total.completed
        self._logs = SyncedLogs(self, self._epochs._results, strategy.reduce)
        self._finder = LossFinder()
        log = backend.never_compiled(self._logs.log)
        self.patches.wrap(type(self._epochs._results), 'log', log)
        self.patches.wrap(type(strategy), 'training_step', self._training_step)
        for kind in (self._epochs.automatic_optimization, self._epochs.manual_optimization):
            self.patches.wrap(type(kind), 'run', self._run_batch)
        if not trainer.lightning_module.automatic_optimization:
            TorchEvents.backward.listen(self.patches, Order.HOST, self._on_manual_backward)

    def _run_batch(self, original: Original, loop: Any, *args: Any) -> object:
        trainer, module = self._trainer, self._trainer.lightning_module
        if loop.trainer is not trainer:
            return original(loop, *args)
        detail = f'epoch {trainer.current_epoch}, batch {self._epochs.batch_idx}'
        self.guard.steps = self._epochs.batch_progress.total.completed  # it may skip a batch
        self.begin_step(detail, args[-1].get('batch'), trainer.is_last_batch)
        self._checkpoints.begin_step(self.last_step_updated)
        if module.automatic_optimization:
            self.set_updates(not trainer.fit_loop._should_accumulate())
        forward, restore_logs = vars(module).get('forward'), self._logs.begin_step(self.can_drop)

        def whole_step() -> object:
            outputs = original(loop, *args)
            self.end_step()
            return outputs

        def after_drop() -> dict[str, Tensor]:
            restore_logs()
            vars(module).pop('forward', None)  # Lightning's own, if DDP never got to call it
            vars(module).update({'forward': forward} if forward else {})
            if module.automatic_optimization:  # so that max_steps stays where it was planned
                progress = loop.optim_progress.optimizer.step
                while progress.total.completed < progress.total.ready:
                    progress.increment_completed()
            return {TOTAL: torch.zeros((), device=self.guard.device)}

        return self.attempt(whole_step, after_drop)

    def _training_step(
        self, original: Original, strategy: object, *args: object, **kw: object
    ) -> object:
        output: Any = original(strategy, *args, **kw)
        if strategy is not self._trainer.strategy or not self.guard.in_step:
            return output
        is_dict = isinstance(output, Mapping)
        loss = output.get(TOTAL) if is_dict else output
        parts = self._logs.end_training_step()
        is_usual = loss is None or (isinstance(loss, Tensor) and loss.numel() == 1)
        if not (is_usual and self._trainer.lightning_module.automatic_optimization):
            return output
        parts.update((k, v) for k, v in (output.items() if is_dict else ()) if TOTAL in str(k))
        total, _ = self.take_loss(loss, parts)
        total = total if loss is None else total.view(loss.shape)
        return {**output, TOTAL: total} if is_dict else total

    def _on_manual_backward(self, call: Backward) -> None:
        self.note_backward(call.roots, self._finder.find)


class LightningCheckpoints(CheckpointFormat):
    """Writes a Lightning checkpoint without ``save_checkpoint``, which ends with a barrier."""

    extension = '.ckpt'

    def __init__(self, host: LightningHost, trainer: Any) -> None:
        self._host, self._trainer = host, trainer
        self._position: dict[str, object] = {}

    def _position_now(self) -> dict[str, object]:
        trainer = self._trainer
        loops = trainer._checkpoint_connector._get_loops_state_dict()
        return {
            'after': self._host.guard.steps - 1,
            'epoch': trainer.current_epoch,
            'global_step': trainer.global_step,
            'loops': loops,
        }

    def begin_step(self, follows_update: bool) -> None:
        """Remember the loops' position after an update.

        The count of batches runs ahead of the last update through a window, or a drop.
        """
        if follows_update and (self._trainer.accumulate_grad_batches > 1 or self._host.can_drop):
            self._position = self._position_now()

    def write(self, path: str, step: int, scaler: object) -> None:
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        await_hooks(lambda: progress.total.completed >= step)
        content = self._trainer._checkpoint_connector.dump_checkpoint(False)
        position = dict(self._position)
        if position.pop('after', None) == step:
            content.update(position)
        torch.save(content, path)

    def make_latest(self, path: str) -> None:
        """Add a name among which ``ckpt_path='last'`` picks the newest."""
        saver = self._trainer.checkpoint_callback
        folder = str(getattr(saver, 'dirpath', None) or '')
        if folder and '://' not in folder:
            name = f'{saver.CHECKPOINT_NAME_LAST}-emergency{saver.FILE_EXTENSION}'
            put_link(os.path.join(folder, name), path)

    def resume_command(self, path: str) -> str:
        return f'trainer.fit(model, ckpt_path={path!r})'

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        saver = self._trainer.checkpoint_callback
        path = str(getattr(saver, '_last_checkpoint_saved', ''))
        is_good = os.path.isfile(path) and not has_drifted
        return (path, self.resume_command(path)) if is_good else ('', '')
