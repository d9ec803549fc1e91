"""The hook, the wrapper, the parser and the checkpoint for MMCV 1.x. Importing registers them."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
import traceback
from collections import OrderedDict
from typing import Any, Iterable, Mapping

import mmcv
import torch
from mmcv import Config
from mmcv.cnn import MODELS
from mmcv.parallel import MODULE_WRAPPERS, MMDistributedDataParallel, is_module_wrapper
from mmcv.runner import (
    HOOKS,
    BaseRunner,
    CheckpointHook,
    EpochBasedRunner,
    Hook,
    IterBasedRunner,
    LogBuffer,
    OptimizerHook,
    TextLoggerHook,
)
from mmcv.runner.checkpoint import get_state_dict, weights_to_cpu
from mmcv.utils import get_logger
from torch import Tensor, nn

from mmddp_guard.backend import loader_passes
from mmddp_guard.errors import failsafe
from mmddp_guard.guard import Guard
from mmddp_guard.host import WAIT_TIME
from mmddp_guard.hosts import configs, portable
from mmddp_guard.hosts.checkpoints import RunnerCheckpoints
from mmddp_guard.hosts.evaluation import WatchedTest
from mmddp_guard.hosts.links import put_link
from mmddp_guard.hosts.parser import LossParser
from mmddp_guard.hosts.resume import loading
from mmddp_guard.hosts.resume.mmcv1 import MMCV1Resume
from mmddp_guard.hosts.runner import GuardHook, RunnerHost, split_wrapper_arguments
from mmddp_guard.hosts.script import fallback
from mmddp_guard.patching import Original, Patches
from mmddp_guard.records.captures import Recipe


class MMCV1Checkpoints(RunnerCheckpoints):
    def __init__(self, runner: BaseRunner) -> None:
        super().__init__(runner, MMCV1Resume(runner))
        self._config = configs.of_caller(Config)

    @property
    def _pointer(self) -> str:
        return os.path.join(self.runner.work_dir, 'latest.pth')

    def write(self, path: str, step: int, scaler: object) -> None:
        runner = self.runner
        model = runner.model.module if is_module_wrapper(runner.model) else runner.model
        with self.at_rest(step) as entry:
            state = weights_to_cpu(get_state_dict(model))
            for hook in self.resume.hooks.hooks:
                self._store_ema(hook, state)
            optimizer = runner.optimizer
            if isinstance(optimizer, dict):
                optimizer_state = {name: part.state_dict() for name, part in optimizer.items()}
            else:
                optimizer_state = optimizer.state_dict()
            content = {'meta': self._meta(model, step), 'state_dict': state}
            torch.save({**content, 'optimizer': optimizer_state, loading.KEY: entry}, path)

    def _store_ema(self, hook: Any, state: dict[str, Tensor]) -> None:
        """Store an EMA as it is now, although the other buffers are those of the last update.

        These hooks swap at each epoch's start and end, and a checkpoint has the outer order.
        """
        is_swapped = hook in self.resume.hooks.swapped
        for name, averaged in getattr(hook, 'param_ema_buffer', {}).items():
            state[averaged] = hook.model_buffers[averaged].cpu()
            if is_swapped:
                state[name], state[averaged] = state[averaged], state[name]
            elif self.resume.by_epoch:
                state[name] = hook.model_parameters[name].detach().cpu()

    def _meta(self, model: nn.Module, step: int) -> dict[str, object]:
        runner = self.runner
        meta = {**(runner.meta or {}), 'mmcv_version': mmcv.__version__, 'time': time.asctime()}
        for hook in runner.hooks:  # the toolboxes pass their version and classes this way
            if hasattr(hook, '_save_checkpoint'):
                meta.update(getattr(hook, 'args', {}).get('meta') or {})
        if getattr(model, 'CLASSES', None) is not None:
            meta['CLASSES'] = model.CLASSES
        loader = (
            getattr(runner, 'data_loader', None) if isinstance(runner, EpochBasedRunner) else None
        )
        # Past its planned end, a policy by iterations gives a negative or complex rate.
        may_overrun = not any(map(_ends_with_the_run, runner.hooks))
        return {**meta, **self.position(step, loader, may_overrun)}

    def recipe(self) -> Recipe | None:
        text = (self.runner.meta or {}).get('config') or getattr(self._config, 'pretty_text', None)
        return Recipe('mmcv', text, self.import_path) if isinstance(text, str) else None

    def latest(self) -> str:
        return os.path.realpath(self._pointer)

    def make_latest(self, path: str) -> None:
        if os.path.islink(self._pointer) or not os.path.exists(self._pointer):
            put_link(self._pointer, path)

    def resume_command(self, path: str) -> str:
        return self.command.for_mmcv1(path, [f'{key}={path}' for key in self._ema_keys()])

    def _ema_keys(self) -> list[str]:
        """Return the config keys that tell each EMA hook where to resume from.

        An EMA hook makes its buffers after the runner has resumed, so it loads them itself.
        """
        text = (self.runner.meta or {}).get('config')
        if not (isinstance(text, str) and 'EMAHook' in text):
            return []
        hooks = (self._config or mmcv.Config.fromstring(text, '.py')).get('custom_hooks') or ()
        found = (n for n, hook in enumerate(hooks) if str(hook.get('type')).endswith('EMAHook'))
        return [f'custom_hooks.{number}.resume_from' for number in found]


def _ends_with_the_run(hook: Hook) -> bool:
    name = type(hook).__name__
    is_schedule = name.endswith('UpdaterHook') and not name.startswith(('Fixed', 'Step'))
    return (is_schedule and not hook.by_epoch) or getattr(hook, 'cumulative_iters', 1) > 1


@MODELS.register_module(force=True)
class GuardedLossParser(LossParser):
    """Takes the place of ``_parse_losses``. Like that, it returns floats averaged over ranks."""

    method_name = '_parse_losses'

    def __call__(self, losses: Mapping[str, object] | None) -> tuple[Tensor, dict[str, object]]:
        if self.guard is None:
            loss, local = self.parse_locally(losses)
            return loss, OrderedDict((key, value.item()) for key, value in local.items())
        loss, log_vars = self.guard.parse_losses(losses)
        return loss, OrderedDict(log_vars.items())

    def _logs_of_override(self, guard: Guard, log_vars: dict[str, object]) -> dict[str, object]:
        return self.average(guard, log_vars)


class MMCV1Host(RunnerHost):
    parser_type = GuardedLossParser
    checkpoints_type = MMCV1Checkpoints
    timeout_setting = 'dist_params.timeout (a timedelta) in the config'
    works_after_backward = True  # rank 0 may evaluate or save in a later hook of the same step

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        runner = self.runner
        if runner is None:
            return
        loader_passes.follow(self.patches)
        given = runner.optimizer
        steppers = list(filter(_is_optimizer_hook, runner.hooks))
        scalers = (getattr(hook, 'loss_scaler', None) for hook in steppers)
        self.follow(given.values() if isinstance(given, dict) else [given], scalers)
        self.compare_before_saving(runner.hooks, CheckpointHook)
        if isinstance(runner, EpochBasedRunner) and runner.iter:
            for hook in runner.hooks:
                if isinstance(hook, TextLoggerHook):
                    self.patches.wrap(hook, '_log_info', _log_with_right_eta)
        if self.can_drop:
            self.patches.wrap(type(self.model), 'train_step', self._forward)
            for hook in steppers:
                self.patches.wrap(hook, 'after_train_iter', functools.partial(self._update, hook))

    @classmethod
    def missing_names(cls, runner: BaseRunner) -> list[str]:
        missing = fallback.missing_names(runner, 'iter inner_iter max_iters log_buffer')
        missing += fallback.missing_names(CheckpointHook(), '_save_checkpoint')
        return missing + fallback.missing_names(TextLoggerHook(), '_log_info')

    def note_position(self, epoch: int | None, index: int, last: bool) -> None:
        super().note_position(epoch, index, last)
        if self.checkpoints is not None:
            self.checkpoints.resume.keeper.may_update = _ends_window(self.runner)

    def _forward(
        self, original: Original, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        run, runner = functools.partial(original, model, *args, **kwargs), self.runner
        if model is not self.model or not self.guard.in_step or runner is None:
            return run()
        self.set_updates(_ends_window(runner))
        return self.attempt(run, self._no_outputs)

    def _no_outputs(self) -> dict[str, Any]:
        loss = torch.zeros((), device=self.guard.device)
        return {'loss': loss, 'log_vars': {}, 'num_samples': 0}

    def _update(self, hook: Hook, original: Original, runner: BaseRunner) -> None:
        def backward_and_update() -> None:
            original(runner)
            self.decide()  # ahead of the loggers, also in a step without an update

        if self.guard.in_step:
            self.attempt(backward_and_update, lambda: None)
        elif not self.guard.dropped:
            original(runner)
        elif not getattr(hook, 'initialized', True):
            hook._init(runner)  # it plans its windows from the first iteration that it sees
        if self.guard.dropped:
            _take_back(runner.log_buffer, runner.outputs.get('log_vars', ()))
            runner.outputs = self._no_outputs()


def _ends_window(runner: BaseRunner) -> bool:
    size = max(getattr(hook, 'cumulative_iters', 1) for hook in runner.hooks)
    count = runner.iter + 1
    return bool(count % size == 0 or count == runner.max_iters)


def _log_with_right_eta(log: Original, log_dict: object, runner: BaseRunner) -> None:
    """Log with a corrected ETA.

    A resume that is not exact repeats that epoch, so ``iter`` will pass ``max_iters``.
    """
    planned = runner._max_iters
    if runner.mode == 'train':
        left = (runner.max_epochs - runner.epoch) * len(runner.data_loader) - runner.inner_iter
        runner._max_iters = runner.iter + left
    try:
        log(log_dict, runner)
    finally:
        runner._max_iters = planned


def _take_back(log_buffer: LogBuffer, keys: Iterable[str]) -> None:
    """Remove a dropped step's losses, which the runner logs before its backward."""
    for key in keys:
        for history in (log_buffer.val_history, log_buffer.n_history):
            del history.get(key, [])[-1:]
            if not history.get(key):
                history.pop(key, None)


@MODULE_WRAPPERS.register_module(force=True)
class GuardedDistributedDataParallel(MMDistributedDataParallel):  # type: ignore[misc]
    """Wraps a model in ``MMDistributedDataParallel`` with the guard on.

    It is for scripts that wrap the model themselves.

    Args:
        module: The model to wrap.
        **kwargs: The guard's options, and the arguments of ``DistributedDataParallel``.
    """

    def __init__(self, module: nn.Module, *args: object, **kwargs: object) -> None:
        options, arguments = split_wrapper_arguments(kwargs)
        super().__init__(module, *args, **arguments)
        self.guard_options = options

    def train_step(self, *inputs: object, **kwargs: object) -> object:
        host = self._attach(inputs[1] if len(inputs) > 1 else kwargs.get('optimizer'))
        if host.runner is None:
            # Backward comes after we return, so the next call ends the step.
            host.begin_step(batch=next(iter(inputs), None))
        return super().train_step(*inputs, **kwargs)

    def val_step(self, *inputs: object, **kwargs: object) -> object:
        self._attach(None).end_step()
        return super().val_step(*inputs, **kwargs)

    def _attach(self, optimizer: object) -> MMCV1Host:
        return MMCV1Host.of(self) or MMCV1Host(
            self, _single(optimizer), None, get_logger('mmcv'), self.guard_options
        )


@HOOKS.register_module(force=True)
class DDPGuardHook(GuardHook, Hook):  # type: ignore[misc]
    """Guards the runner's model, whichever wrapper it has. Its priority does not matter.

    Args:
        **options: See :class:`mmddp_guard.options.Options`.
    """

    host_type = MMCV1Host

    def before_run(self, runner: BaseRunner) -> None:
        self.attach(runner, _single(runner.optimizer), {})

    def before_train_iter(self, runner: BaseRunner) -> None:
        by_epoch = isinstance(runner, EpochBasedRunner)
        epoch, batch = runner.epoch if by_epoch else None, getattr(runner, 'data_batch', None)
        self.begin_step(epoch, runner.inner_iter, batch, getattr(runner, 'data_loader', None))

    def after_train_iter(self, runner: BaseRunner) -> None:
        # Backward runs in the optimizer's hook. If that is still to come, a later call ends it.
        later_hooks = runner.hooks[runner.hooks.index(self) + 1 :]
        if not any(_is_optimizer_hook(hook) for hook in later_hooks):
            self.end_step()
        self._log(runner)

    @failsafe("the guard's scalars are not logged")
    def _log(self, runner: BaseRunner) -> None:
        scalars, buffer = self.scalars(), runner.log_buffer
        for name in set(scalars) - {WAIT_TIME}:  # else a logger would average the counts
            buffer.val_history.pop(name, None)
            buffer.n_history.pop(name, None)
        buffer.update(scalars)

    def after_train_epoch(self, runner: BaseRunner) -> None:
        self.end_step()

    def before_val_iter(self, runner: BaseRunner) -> None:
        self.end_step()

    def after_run(self, runner: BaseRunner) -> None:
        self.detach()


def _is_optimizer_hook(hook: Hook) -> bool:
    return isinstance(hook, OptimizerHook) or 'Optimizer' in type(hook).__name__


def _single(optimizer: object) -> Any:
    """Return the optimizer if it is a single one, else None.

    A runner may have a dict of optimizers, or none.
    """
    return optimizer if hasattr(optimizer, 'step') else None


def _register_with_hook(
    register: Original, runner: BaseRunner, *args: object, **kwargs: object
) -> None:
    config = configs.of_caller(Config)
    configs.refuse_lost_hooks(config)
    register(runner, *args, **kwargs)
    options = configs.wanted_options(config)
    if options is not None:
        runner.register_hook(DDPGuardHook.for_config(options))


def _resume(resume: Original, runner: BaseRunner, *args: object, **kwargs: object) -> None:
    loading.resume_and_keep(resume, runner, *args, **kwargs)
    host = MMCV1Host.of(runner.model)
    if host is not None and host.checkpoints is not None:  # an EMA hook resumes in before_run
        host.guard.steps = runner.iter
        host.checkpoints.resume.start()


_tests: list[WatchedTest] = []


def _watch_from_eval(original: Original, model: nn.Module) -> object:
    """Watch a test from the call of ``model.eval()`` with which it begins, until the job ends.

    test.py has imported ``multi_gpu_test`` before it loads the config, so that cannot be wrapped.
    """
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    if not _tests and 'multi_gpu_test' in callers:
        config = configs.of_caller(Config)
        about = model, config, (), None, get_logger('mmcv')
        watched = WatchedTest.start(*about, MMCV1Host.timeout_setting)
        if watched is not None:
            _tests.append(watched)
            atexit.register(watched.close, at_exit=True)
    return original(model)


Patches().wrap(MMDistributedDataParallel, 'eval', _watch_from_eval)
Patches().wrap(BaseRunner, 'register_training_hooks', _register_with_hook)
for _runner_type in (BaseRunner, IterBasedRunner):
    Patches().wrap(_runner_type, 'resume', _resume)
configs.follow_loading(Config)
portable.follow_dumping(Config)
