"""The hook, the wrapper, the parser and the checkpoint for MMEngine. Importing registers them."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from collections import OrderedDict
from typing import Any, Callable, Dict, Mapping

import mmengine.runner
import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.logging import MMLogger
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, MODEL_WRAPPERS, MODELS
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch import Tensor, nn

from mmddp_guard.errors import failsafe
from mmddp_guard.host import WAIT_TIME
from mmddp_guard.hosts import configs, portable
from mmddp_guard.hosts.checkpoints import RunnerCheckpoints
from mmddp_guard.hosts.evaluation import WatchedTest
from mmddp_guard.hosts.parser import LossParser
from mmddp_guard.hosts.resume import loading
from mmddp_guard.hosts.resume.mmengine import (
    MMEngineResume,
    Schedule,
    following_loaders,
    optim_wrappers,
)
from mmddp_guard.hosts.runner import GuardHook, RunnerHost, split_wrapper_arguments
from mmddp_guard.hosts.script import fallback
from mmddp_guard.loss_values import TOTAL, is_number
from mmddp_guard.patching import Original, Patches, unpatched
from mmddp_guard.records import store
from mmddp_guard.records.captures import Recipe


class MMEngineCheckpoints(RunnerCheckpoints):
    resume: MMEngineResume

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, MMEngineResume(runner))
        self._after_update = self._at_epoch_start = Schedule(-1, [], [])

    def note_step(self, follows_update: bool, starts_epoch: bool, may_drop: bool) -> None:
        """Remember the schedulers' state as a step begins.

        They run ahead of the last update through a window, or a dropped step.
        """
        if (follows_update or starts_epoch) and (self.resume.accumulates or may_drop):
            schedule = Schedule.of(self.runner)
            self._after_update = schedule if follows_update else self._after_update
            self._at_epoch_start = schedule if starts_epoch else self._at_epoch_start

    @property
    def _pointer(self) -> str:
        return os.path.join(self.runner.work_dir, 'last_checkpoint')

    def recipe(self) -> Recipe | None:
        runner = self.runner
        if not isinstance(runner.cfg.get('model'), Mapping):
            return None
        counters = {
            name: getattr(runner, name) for name in 'iter epoch max_iters max_epochs'.split()
        }
        return Recipe('mmengine', runner.cfg.pretty_text, self.import_path, counters)

    def write(self, path: str, step: int, scaler: object) -> None:
        runner, patches, thread = self.runner, Patches(), threading.get_ident()
        loader = runner.train_loop.dataloader if self.resume.by_epoch else None

        def call_hook(original: Original, name: str, **kwargs: Any) -> None:
            original(name, **kwargs)
            if name == 'before_save_checkpoint' and threading.get_ident() == thread:
                kwargs['checkpoint'][loading.KEY] = entry
                for hook in self.resume.hooks.swapped:  # the model is validating its EMA
                    hook._swap_ema_state_dict(kwargs['checkpoint'])

        with self.at_rest(step) as entry, contextlib.ExitStack() as stack:
            # Past its planned end, a wrapper that accumulates fails an assertion.
            meta = self.position(step, loader, may_overrun=not self.resume.accumulates)
            stack.callback(Schedule.of(runner).restore)  # after a SIGTERM, the job may go on
            for schedule in (self._after_update, self._at_epoch_start):
                if schedule.iteration == meta['iter']:
                    schedule.restore()
            stack.callback(patches.undo)
            patches.wrap(runner, 'call_hook', call_hook)
            save = inspect.unwrap(type(runner).save_checkpoint)  # else only rank 0 may
            save(runner, *os.path.split(path), meta=meta)

    def obstacle(self) -> str:
        if all(hasattr(hook, '_swap_ema_state_dict') for hook in self.resume.hooks.swapped):
            return ''
        return 'the model holds the EMA weights for validation'

    def latest(self) -> str:
        if not os.path.exists(self._pointer):
            return ''
        with open(self._pointer) as file:
            return file.read().strip()

    def make_latest(self, path: str) -> None:
        store.write_whole(self._pointer, path)

    def resume_command(self, path: str) -> str:
        return self.command.for_mmengine(path)


@MODELS.register_module(force=True)
class GuardedLossParser(LossParser):
    """Takes the place of ``BaseModel.parse_losses``.

    The stock parser does not communicate, and its ``log_vars`` keep their graph. Users' code may
    rely on both, so it gets local values too. Those are averaged when ``train_step`` returns them.
    """

    method_name = 'parse_losses'
    stock_call_is_next = False  # set when the stock train_step has come back from forward
    in_train_step = _sent = False

    def __call__(self, losses: Mapping[str, object] | None) -> tuple[Tensor, dict[str, Any]]:
        if self.guard is None or not self.stock_call_is_next or self._in_override:
            return self.parse_locally(losses)
        self.stock_call_is_next, self._sent = False, True
        return self.guard.parse_losses(losses)

    def run_train_step(self, train_step: Callable[[], object]) -> object:
        """Run the step, and return logs that are the same on every rank."""
        self.in_train_step = True
        self._sent = self._lacked_graph = False
        try:
            outputs = train_step()
        finally:
            self.in_train_step = self.stock_call_is_next = False
        if self.guard is None:
            return outputs
        local_logs = outputs if isinstance(outputs, Mapping) else {}
        means = local_logs if self._sent else self.average(self.guard, local_logs)
        if not isinstance(outputs, Mapping):
            return outputs
        # Tensors with the total first, as in stock: mmdet's CheckInvalidLossHook needs that.
        log_vars: dict[str, object] = OrderedDict()
        for key in sorted(means, key=lambda key: key != TOTAL):
            as_tensor = is_number(means[key]) and (self._sent or not is_number(local_logs.get(key)))
            log_vars[key] = _logged_tensor(means[key]) if as_tensor else means[key]
        return log_vars

    def _is_synchronising(self) -> bool:
        return self.in_train_step


def _logged_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device='cpu')


class _NoLogs(Dict[str, Tensor]):
    """Stands for a dropped step's logs.

    Loggers find no key, and a hook that asks for the loss finds a zero.
    """

    def __missing__(self, key: str) -> Tensor:
        return _logged_tensor(0)


class MMEngineHost(RunnerHost):
    checkpoints_type = MMEngineCheckpoints
    parser_type = GuardedLossParser
    parser: GuardedLossParser
    timeout_setting = 'env_cfg.dist_cfg.timeout (seconds) in the config'

    def __init__(self, model: Any, *args: Any) -> None:
        super().__init__(model, *args)
        stock_classes = (BaseModel, MMDistributedDataParallel, GuardedDistributedDataParallel)
        stock_steps = [unpatched(kind.train_step) for kind in stock_classes]
        if 'train_step' in vars(model):
            self.patches.wrap(model, 'train_step', self.train_step)
        elif hasattr(type(model), 'train_step'):
            if unpatched(type(model).train_step) in stock_steps:
                self.patches.wrap(type(model), '_run_forward', self._run_forward_of_class)
            self.patches.wrap(type(model), 'train_step', self._train_step_of_class)
        if self.runner is not None:
            parts = optim_wrappers(self.runner.optim_wrapper)
            self.follow(
                map(_optimizer_of, parts), (vars(part).get('loss_scaler') for part in parts)
            )
            self.compare_before_saving(self.runner.hooks, CheckpointHook)

    @classmethod
    def missing_names(cls, runner: Runner) -> list[str]:
        missing = fallback.missing_names(runner, 'iter epoch optim_wrapper train_loop message_hub')
        missing += fallback.missing_names(
            CheckpointHook(), '_save_checkpoint _save_best_checkpoint'
        )
        if type(runner.model) is MMDistributedDataParallel:
            missing += fallback.missing_names(runner.model, '_run_forward')
        return missing

    def train_step(self, original: Original, *args: object, **kwargs: object) -> object:
        if self.parser.in_train_step:
            return original(*args, **kwargs)
        if not self.guard.in_step:
            self.begin_step(batch=next((arg for arg in args if isinstance(arg, Mapping)), None))
        given = (value for value in (*args, *kwargs.values()) if hasattr(value, 'update_params'))
        counters = [
            part for part in optim_wrappers(next(given, None)) if hasattr(part, '_inner_count')
        ]
        counts = [part._inner_count + 1 for part in counters]
        if len(counters) == 1:
            size, total = counters[0]._accumulative_counts, counters[0]._max_counts
            self.set_updates(counts[0] % size == 0 or counts[0] == total)

        def whole_step() -> object:
            logs = self.parser.run_train_step(lambda: original(*args, **kwargs))
            self.end_step()
            return logs

        logs = self.attempt(whole_step, _NoLogs)
        if not self.guard.dropped:
            return logs
        for part, count in zip(counters, counts):
            part._inner_count = count  # the windows stay where they were planned
        return _NoLogs()

    def _run_forward_of_class(
        self, original: Original, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        self.note_autocast()
        # A model may parse some losses inside its forward, and go on computing with them.
        losses = original(model, *args, **kwargs)
        self.parser.stock_call_is_next = model is self.model and self.parser.in_train_step
        return losses

    def _train_step_of_class(
        self, original: Original, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        if model is not self.model:
            return original(model, *args, **kwargs)
        return self.train_step(original, model, *args, **kwargs)


@MODEL_WRAPPERS.register_module(force=True)
class GuardedDistributedDataParallel(MMDistributedDataParallel):  # type: ignore[misc]
    """Wraps a model in ``MMDistributedDataParallel`` with the guard on.

    Args:
        module: The model to wrap.
        **kwargs: The guard's options, and the arguments of ``MMDistributedDataParallel``.
            ``broadcast_buffers`` defaults to False, as when the config names no wrapper.
    """

    def __init__(self, module: nn.Module, **kwargs: object) -> None:
        options, arguments = split_wrapper_arguments(kwargs, 'detect_anomalous_params')
        if 'forward_sync_buffers' not in arguments:  # its name in recent versions of torch
            arguments.setdefault('broadcast_buffers', False)
        super().__init__(module, **arguments)
        self.guard_options = options

    def train_step(self, data: object, optim_wrapper: OptimWrapper) -> object:
        host = MMEngineHost.of(self)
        if host is None:  # no Runner has added the hook
            logger = MMLogger.get_current_instance()
            log_file = getattr(logger, 'log_file', None)
            work_dir = os.path.dirname(log_file) if log_file else None
            optimizer = _optimizer_of(optim_wrapper)
            host = MMEngineHost(self, optimizer, work_dir, logger, self.guard_options)
        return host.train_step(super().train_step, data, optim_wrapper)


@HOOKS.register_module(force=True)
class DDPGuardHook(GuardHook, Hook):  # type: ignore[misc]
    """Guards the runner's model, whichever wrapper it has. Its priority does not matter.

    Args:
        **options: See :class:`mmddp_guard.options.Options`.
    """

    host_type = MMEngineHost

    def before_train(self, runner: Runner) -> None:
        # Later than before_run: by now the model is resumed, compiled, and copied for EMA.
        configured = _configured_wrapper_options(runner) or {}
        self.attach(runner, _optimizer_of(runner.optim_wrapper), configured)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        by_epoch = isinstance(runner.train_loop, EpochBasedTrainLoop)
        epoch = runner.epoch if by_epoch else None
        self.begin_step(
            epoch, batch_idx, data_batch, getattr(runner.train_loop, 'dataloader', None)
        )

    def after_train_iter(self, runner: Runner, batch_idx: int, *_: object, **__: object) -> None:
        self.end_step()  # still open only if the loop bypasses train_step
        self._log(runner, batch_idx)

    @failsafe("the guard's scalars are not logged")
    def _log(self, runner: Runner, batch_idx: int) -> None:
        for name, value in self.scalars().items():
            hub, key = runner.message_hub, f'train/{name}'
            earlier = hub.log_scalars.get(key)
            if name == WAIT_TIME or earlier is None or earlier.current() != value:
                hub.update_scalar(key, value, resumed=False)
                hub.log_scalars[key].max_length = 1000  # each append copies the whole history
                hub._resumed_keys.pop(key, None)  # else checkpoints name it, and a resume warns
        self._correct_eta(runner, batch_idx)

    def _correct_eta(self, runner: Runner, batch_idx: int) -> None:
        """Correct the logged ETA.

        A resume that is not exact repeats that epoch, so ``iter`` will pass ``max_iters``.
        """
        loop, hub = runner.train_loop, runner.message_hub
        if type(loop) is EpochBasedTrainLoop and 'train/time' in hub.log_scalars:
            size = len(loop.dataloader)
            if runner.iter != runner.epoch * size + batch_idx:
                left = (runner.max_epochs - runner.epoch) * size - batch_idx - 1
                hub.update_info('eta', left * hub.get_scalar('train/time').mean(50))

    def before_val_iter(self, runner: Runner, batch_idx: int, *_: object, **__: object) -> None:
        if self._host is not None and not batch_idx:  # by now, other hooks have synced or swapped
            self._host.begin_validation()

    def after_train(self, runner: Runner) -> None:
        self.detach()


def _optimizer_of(optim_wrapper: OptimWrapper) -> Any:
    return vars(optim_wrapper).get('optimizer')


def _configured_wrapper_options(runner: Runner) -> dict[str, object] | None:
    """Return the options in ``model_wrapper_cfg``, or None if it does not name our wrapper."""
    config = dict(runner.cfg.get('model_wrapper_cfg') or {})
    kind = config.pop('type', None)
    name = getattr(kind, '__name__', str(kind)).rpartition('.')[2]
    if name != GuardedDistributedDataParallel.__name__:
        return None
    return split_wrapper_arguments(config, 'detect_anomalous_params')[0]


def _train_with_hook(train: Original, runner: Runner, *args: object, **kwargs: object) -> object:
    """Add the hook where the config asks for the guard in another way, such as by the wrapper.

    A wrapper never learns that training has ended, and in one process it is not even built.
    """
    wanted = isinstance(runner.model, GuardedDistributedDataParallel)
    wanted = wanted or _configured_wrapper_options(runner) is not None
    options = configs.wanted_options(runner.cfg)
    configs.refuse_lost_hooks(runner.cfg)
    has_hook = any(isinstance(hook, DDPGuardHook) for hook in runner.hooks)
    if options or ((wanted or options is not None) and not has_hook):
        runner.register_hook(DDPGuardHook.for_config(options or {}))
    if not any(isinstance(hook, DDPGuardHook) for hook in runner.hooks):
        return train(runner, *args, **kwargs)
    with following_loaders(runner):
        return train(runner, *args, **kwargs)


def _evaluate_watched(
    evaluate: Original, runner: Runner, *args: object, **kwargs: object
) -> object:
    about = runner.model, runner.cfg, runner.hooks, runner.work_dir, runner.logger
    watched = WatchedTest.start(*about, MMEngineHost.timeout_setting)
    try:
        return evaluate(runner, *args, **kwargs)
    finally:
        if watched is not None:
            watched.close()


for _method in ('val', 'test'):
    Patches().wrap(Runner, _method, _evaluate_watched)
for _name in {'Runner', 'FlexibleRunner'}.intersection(vars(mmengine.runner)):
    Patches().wrap(getattr(mmengine.runner, _name), 'train', _train_with_hook)
Patches().wrap(Runner, 'resume', loading.resume_and_keep)
configs.follow_loading(mmengine.Config)
portable.follow_dumping(mmengine.Config)
