"""The hook, the wrapper and the parser for MMCV 1.x. Importing this module registers them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from typing import Any, Iterable, Mapping

import torch
from mmcv import Config
from mmcv.cnn import MODELS
from mmcv.parallel import MODULE_WRAPPERS, MMDistributedDataParallel
from mmcv.runner import HOOKS, BaseRunner, CheckpointHook, EpochBasedRunner, Hook, OptimizerHook
from mmcv.utils import get_logger
from torch import Tensor, nn

from mmddp_guard.diagnosis.records import Phase
from mmddp_guard.guard import Guard
from mmddp_guard.hosts import config_files
from mmddp_guard.hosts.attachment import Attachment, GuardHook, split_wrapper_arguments
from mmddp_guard.hosts.mmcv1_checkpoints import MMCV1Checkpoints
from mmddp_guard.hosts.parser import LossParser
from mmddp_guard.patching import Patches
from mmddp_guard.protection.meter import WAIT_TIME


@MODELS.register_module(force=True)
class GuardedLossParser(LossParser):
    """Takes the place of ``_parse_losses``. Like that, it returns floats averaged over ranks."""

    method_name = '_parse_losses'

    def __call__(self, losses: Mapping[str, Any] | None) -> tuple[Tensor, dict[str, Any]]:
        if self.guard is None:
            loss, local = self.parse_locally(losses)
            return loss, OrderedDict((key, value.item()) for key, value in local.items())
        loss, log_vars = self.guard.parse_losses(losses)
        return loss, OrderedDict(log_vars.items())

    def _logs_of_override(self, guard: Guard, log_vars: dict[str, Any]) -> dict[str, Any]:
        return self.average(guard, log_vars)


class _Attachment(Attachment):
    parser_type = GuardedLossParser
    checkpoints_type = MMCV1Checkpoints
    timeout_setting = 'dist_params.timeout (a timedelta) in the config'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The step stays open through other hooks, in which rank 0 may evaluate or save for long.
        if self.guard.oversight.watch is not None:
            self.guard.oversight.watch.backwards.after = Phase.BETWEEN

    def join(self, runner: Any) -> None:
        super().join(runner)
        given = runner.optimizer
        steppers = list(filter(_is_optimizer_hook, runner.hooks))
        scalers = (getattr(hook, 'loss_scaler', None) for hook in steppers)
        self.follow(given.values() if isinstance(given, dict) else [given], scalers)
        self.compare_before_saving(runner.hooks, CheckpointHook)
        if self.bad_steps.skips:
            self.patches.wrap(type(self.model), 'train_step', self._forward)
            for hook in steppers:
                self.patches.wrap(hook, 'after_train_iter', functools.partial(self._update, hook))

    def _forward(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, model, *args, **kwargs)
        if model is not self.model or not self.guard.in_step or self.checkpoints is None:
            return run()
        runner = self.checkpoints.runner
        size = max(getattr(hook, 'cumulative_iters', 1) for hook in runner.hooks)
        count = runner.iter + 1
        self.bad_steps.ends_window = count % size == 0 or count == runner.max_iters
        return self.attempt(run, self._no_outputs)

    def _no_outputs(self) -> dict[str, Any]:
        loss = torch.zeros((), device=self.guard.device)
        return {'loss': loss, 'log_vars': {}, 'num_samples': 0}

    def _update(self, hook: Any, original: Any, runner: Any) -> None:
        def backward_and_update() -> None:
            original(runner)
            self.bad_steps.settle()  # ahead of the loggers, also in a step without an update

        if self.guard.in_step:
            self.attempt(backward_and_update, lambda: None)
        elif not self.guard.dropped:
            original(runner)
        elif not getattr(hook, 'initialized', True):
            hook._init(runner)  # it plans its windows from the first iteration that it sees
        if self.guard.dropped:
            _take_back(runner.log_buffer, runner.outputs.get('log_vars', ()))
            runner.outputs = self._no_outputs()


def _take_back(log_buffer: Any, keys: Iterable[str]) -> None:
    """The runner logs a step's losses before its backward."""
    for key in keys:
        for history in (log_buffer.val_history, log_buffer.n_history):
            del history.get(key, [])[-1:]
            if not history.get(key):
                history.pop(key, None)


@MODULE_WRAPPERS.register_module(force=True)
class GuardedDistributedDataParallel(MMDistributedDataParallel):  # type: ignore[misc]
    """``MMDistributedDataParallel`` with the guard on, for scripts that wrap the model themselves.

    Args:
        module: The model to wrap.
        **kwargs: The guard's options, and the arguments of ``DistributedDataParallel``.
    """

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        options, arguments = split_wrapper_arguments(kwargs)
        super().__init__(module, *args, **arguments)
        self.guard_options = options

    def train_step(self, *inputs: Any, **kwargs: Any) -> Any:
        attachment = self._attach(inputs[1] if len(inputs) > 1 else kwargs.get('optimizer'))
        if not attachment.has_hook:
            # Backward comes after we return, so the next call ends the step.
            attachment.begin_step(batch=next(iter(inputs), None))
        return super().train_step(*inputs, **kwargs)

    def val_step(self, *inputs: Any, **kwargs: Any) -> Any:
        self._attach(None).end_step()
        return super().val_step(*inputs, **kwargs)

    def _attach(self, optimizer: Any) -> _Attachment:
        return _Attachment.of(self) or _Attachment(
            self, _single(optimizer), None, get_logger('mmcv'), self.guard_options
        )


@HOOKS.register_module(force=True)
class DDPGuardHook(GuardHook, Hook):  # type: ignore[misc]
    """Guards the runner's model, whichever wrapper it has. Its priority does not matter.

    Args:
        **options: See :class:`mmddp_guard.options.Options`.
    """

    attachment_type = _Attachment

    def before_run(self, runner: Any) -> None:
        self.attach(runner, _single(runner.optimizer), {})

    def before_train_iter(self, runner: Any) -> None:
        by_epoch = isinstance(runner, EpochBasedRunner)
        epoch, batch = runner.epoch if by_epoch else None, getattr(runner, 'data_batch', None)
        self.begin_step(epoch, runner.inner_iter, batch, getattr(runner, 'data_loader', None))

    def after_train_iter(self, runner: Any) -> None:
        # Backward runs in the optimizer's hook. If that is still to come, a later call ends it.
        later_hooks = runner.hooks[runner.hooks.index(self) + 1 :]
        if not any(_is_optimizer_hook(hook) for hook in later_hooks):
            self.end_step()
        scalars, buffer = self.scalars(), runner.log_buffer
        for name in set(scalars) - {WAIT_TIME}:  # else a logger would average the counts
            buffer.val_history.pop(name, None)
            buffer.n_history.pop(name, None)
        buffer.update(scalars)

    def after_train_epoch(self, runner: Any) -> None:
        self.end_step()

    def before_val_iter(self, runner: Any) -> None:
        self.end_step()

    def after_run(self, runner: Any) -> None:
        self.detach()


def _is_optimizer_hook(hook: Any) -> bool:
    return isinstance(hook, OptimizerHook) or 'Optimizer' in type(hook).__name__


def _single(optimizer: Any) -> Any:
    """A runner may have a dict of optimizers, or none."""
    return optimizer if hasattr(optimizer, 'step') else None


def _register_with_hook(register: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    config = config_files.of_caller(Config)
    config_files.refuse_lost_hooks(config)
    register(runner, *args, **kwargs)
    options = config_files.wanted_options(config)
    if options is not None:
        runner.register_hook(DDPGuardHook(**options))


Patches().wrap(BaseRunner, 'register_training_hooks', _register_with_hook)
config_files.follow_loading(Config)
