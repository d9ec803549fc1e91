"""Finds the distributed models of a process, and gives each to the host that knows it best."""

from __future__ import annotations

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import re
import sys
import time
import traceback
import weakref
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend, hosts
from mmddp_guard.backend import attribution
from mmddp_guard.backend.events import Backward, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.guard import Guard
from mmddp_guard.host import CheckpointFormat
from mmddp_guard.hosts import accelerate, configs, detectron2, lightning, ultralytics
from mmddp_guard.hosts.script import fallback, restarts
from mmddp_guard.hosts.script.resuming import Resuming
from mmddp_guard.hosts.script.steps import ScriptHost, Steps, parameters_of
from mmddp_guard.options import Options
from mmddp_guard.patching import Original, Patches, when_imported
from mmddp_guard.records import jobs
from mmddp_guard.tracing import startup
from mmddp_guard.tracing.tracer import RankTracer

_RUNNERS = re.compile(r'mmengine\.runner\.runner$|mm\w+\.apis\.train$')
_LIGHTNING = ('lightning.pytorch', 'pytorch_lightning')


class Models:
    """Finds the distributed models of a process, and guards each.

    It lasts as long as the process, and serves those forked from it.

    Args:
        overrules_work_dir: It is not just the default, so a framework's own gives way to it.
    """

    def __init__(
        self, work_dir: str, options: Mapping[str, object], overrules_work_dir: bool = False
    ) -> None:
        self._work_dir, self._options = work_dir, options
        self._overrules_work_dir = overrules_work_dir
        self._steps, self._patches = Steps(), Patches()
        self._copies: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._fsdp_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._replaced_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trainers: set[str] = set()  # the modules whose wrap a host of their own follows
        self._is_attaching = self._has_seen_a_model = False
        self._unguarded: tuple[float, str] | None = None  # since when, and why
        self._has_seen_a_copy = self._has_checked_launcher = False
        # The script's own logging is unknown, and it may have replaced print().
        self._logger = logging.Logger('mmddp_guard', logging.INFO)
        self._logger.addHandler(logging.StreamHandler())

    def install(self) -> None:
        patches = self._patches
        TorchEvents.ddp_init.subscribe(patches, Order.HOST, self._on_wrap)
        TorchEvents.ddp_copy.subscribe(patches, Order.HOST, self._on_copy)
        TorchEvents.optimizer_init.subscribe(patches, Order.HOST, self._on_new_optimizer)
        TorchEvents.backward.listen(patches, Order.HOST, self._on_backward)
        TorchEvents.destroy_group.listen(patches, Order.HOST, self._on_destroy_group)
        patches.wrap(Guard, '__init__', self._make_guard)
        when_imported(f'{backend.FSDP_PACKAGE}._fsdp_state', self._follow_fsdp)
        when_imported('transformers.trainer', self._follow_huggingface)
        when_imported('detectron2.engine.train_loop', self._follow_detectron2)
        for package in _LIGHTNING:
            when_imported(f'{package}.loops.fit_loop', self._follow_lightning)
        # Later, so that a framework has resumed by the time its host is made.
        Resuming(self._work_dir, patches).install()
        attribution.install(patches)
        atexit.register(self._warn_unguarded)
        startup.configure(self._work_dir, Options.checked(self._options))
        startup.begin()

    # Frameworks whose steps are known.

    def _follow_huggingface(self, module: Any) -> None:
        def train(original: Original, trainer: Any, *args: object, **kwargs: object) -> object:
            from mmddp_guard.hosts.huggingface import DDPGuardCallback

            callbacks = trainer.callback_handler.callbacks
            if _size() > 1 and not any(
                isinstance(callback, DDPGuardCallback) for callback in callbacks
            ):
                callback = DDPGuardCallback()
                callback.logger = self._logger
                trainer.add_callback(callback)
            return original(trainer, *args, **kwargs)

        if hasattr(sys.modules.get('transformers.trainer_callback'), 'TrainerCallback'):
            self._trainers.add(module.__name__)
            self._patches.wrap(module.Trainer, 'train', train)

    def _follow_lightning(self, module: Any) -> None:
        def run(original: Original, loop: object) -> object:
            if _size() < 2:
                return original(loop)
            host = lightning.make_host(loop, self._work_dir, self._logger, self._options)
            with contextlib.closing(host):
                return original(loop)

        kind = getattr(module, '_FitLoop', None) or getattr(module, 'FitLoop', None)  # before 2.0
        if hasattr(kind, 'run'):
            self._trainers.add(module.__name__.replace('loops.fit_loop', 'trainer.trainer'))
            self._patches.wrap(kind, 'run', run)

    def _follow_detectron2(self, module: Any) -> None:
        def train(original: Original, trainer: object, *args: object, **kwargs: object) -> object:
            if _size() < 2 or not detectron2.has_stock_step(trainer):
                return original(trainer, *args, **kwargs)
            missing = detectron2.missing_names(trainer)
            if missing:  # its model has been guarded as a script's since the wrap
                fallback.announce(self._logger, 'detectron2', missing)
                return original(trainer, *args, **kwargs)
            host = detectron2.Detectron2Host(trainer, self._work_dir, self._logger, self._options)
            with contextlib.closing(host):
                return original(trainer, *args, **kwargs)

        self._patches.wrap(module.TrainerBase, 'train', train)

    def _make_guard(
        self, original: Original, guard: Guard, *args: object, **kwargs: object
    ) -> None:
        """Let a guard that the script, a hook or an adapter makes take over, with our flags."""
        given = {**dict(zip(('model', 'optimizer', 'work_dir'), args)), **kwargs, **self._options}
        if self._overrules_work_dir:
            given['work_dir'] = self._work_dir
        model = given.get('model')
        if not self._is_attaching and isinstance(model, nn.Module):
            self._has_seen_a_model, parts = True, list(model.modules())
            self._steps.close(lambda host: any(host.wraps(part) for part in parts))
            self._fsdp_roots.update(parts)
            self._copies.difference_update(parts)
        original(guard, *args[3:], **given)
        if jobs.this_process.should_resume and guard.rank == 0 and not self._has_checked_launcher:
            self._has_checked_launcher, reason = True, restarts.why_no_restart()
            if reason:
                self._logger.warning(
                    'mmddp_guard: --max-restarts cannot restart this job, since %s', reason
                )

    # Any other loop.

    def _on_wrap(self, proceed: Proceed, call: TorchCall) -> None:
        proceed(call)
        self._has_seen_a_model, ddp = True, call.args[0]
        callers = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        modules = {str(frame.f_globals.get('__name__')) for frame in callers}
        is_in_runner = any(map(_RUNNERS.match, modules))
        if is_in_runner and hosts.unsupported:
            is_in_runner = False
            fallback.announce(self._logger, 'OpenMMLab', hosts.unsupported)
        if is_in_runner or type(ddp).__module__.startswith(('mmcv.', 'mmengine.')):
            configs.guard_every_runner()
        if not is_in_runner and self._trainers.isdisjoint(modules):
            self._attach(ddp, _checkpoint_format(callers))

    def _attach(self, model: nn.Module, checkpoints: CheckpointFormat | None = None) -> None:
        self._has_seen_a_model = True
        self._claim_this_process()
        self._steps.end()
        self._is_attaching = True
        try:
            settings = self._work_dir, self._logger, self._options
            host = ScriptHost(model, self._steps, *settings, checkpoints)
        finally:
            self._is_attaching = False
        self._steps.models.append(host)
        self._steps.close_abandoned()
        # Exit handlers run newest first, and the open step must end before its guard does.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _on_copy(self, proceed: Proceed, call: TorchCall) -> None:
        """Note a copy of a DDP model.

        One rank alone may make a copy, as for an EMA. So a guard comes only if it is trained.
        """
        proceed(call)
        if not self._has_seen_a_copy:
            self._has_seen_a_copy = True
            TorchEvents.rebuild_buckets.subscribe(self._patches, Order.HOST, self._on_forward)
        self._copies.add(call.args[0])

    def _on_forward(self, proceed: Proceed, call: TorchCall) -> object:
        copy = next((ddp for ddp in self._copies if ddp.reducer is call.args[0]), None)
        if copy is None or not (copy.training and self._is_trained(copy)):
            return proceed(call)
        self._copies.remove(copy)
        self._attach(copy)
        return getattr(call.args[0], call.name)()  # anew, for the new subscribers

    def _is_trained(self, model: nn.Module) -> bool:
        trained = {id(p) for p in model.parameters() if p.requires_grad}
        optimizers = filter(None, (reference() for reference in self._steps.optimizers))
        return torch.is_grad_enabled() and any(
            parameters_of(optimizer) & trained for optimizer in optimizers
        )

    def _follow_fsdp(self, _: object) -> None:
        TorchEvents.fsdp_forward.subscribe(self._patches, Order.HOST, self._on_fsdp_forward)

    def _on_fsdp_forward(self, proceed: Proceed, call: TorchCall) -> object:
        """Guard a sharded model at its first forward.

        Only that shows which sharded module is the whole model.
        """
        root = backend.starting_fsdp_root(call.args[0])
        if root is None or root in self._fsdp_roots or not self._is_trained(root):
            return proceed(call)
        self._fsdp_roots.add(root)
        if not backend.fsdp_units(root):
            return proceed(call)
        # A guard keeps its model in memory. One that trains again after its guard has been closed
        # gets a new one, for good.
        earlier = [host for host in self._steps.models if host.is_sharded and host.has_updated]
        earlier = [host for host in earlier if not any(map(host.wraps, self._replaced_roots))]
        replaced = [one for one in self._fsdp_roots if any(host.wraps(one) for host in earlier)]
        self._attach(root)
        self._steps.close(earlier.__contains__)
        self._fsdp_roots.difference_update(replaced)
        self._replaced_roots.update(replaced)
        return getattr(call.args[0], call.name)(*call.args[1:], **call.kwargs)

    def _claim_this_process(self) -> None:
        if self._steps.owner != os.getpid():
            self._steps.owner, self._steps.models = os.getpid(), []
            if multiprocessing.current_process().name != 'MainProcess':
                # A forked rank runs no exit handler.
                multiprocessing.util.Finalize(None, self._close, exitpriority=100)
                multiprocessing.util.Finalize(None, self._warn_unguarded, exitpriority=100)

    def _on_new_optimizer(self, proceed: Proceed, call: TorchCall) -> None:
        proceed(call)
        if not backend.is_inside_zero_constructor(call.args[0]):
            self._steps.note_optimizer(call.args[0])

    def _on_destroy_group(self, call: TorchCall) -> None:
        if (*call.args, call.kwargs.get('group'))[0] in (None, dist.group.WORLD):
            self._close()

    def _close(self) -> None:
        if self._steps.owner == os.getpid():
            self._steps.close(lambda _: True)
            RankTracer.end_if_unused(at_exit=False)

    def _at_exit(self) -> None:
        if self._steps.owner == os.getpid():
            self._steps.end_at_exit(has_raised=hasattr(sys, 'last_value'))

    def _on_backward(self, _: Backward) -> None:
        """Note training without a guard. A script may well train a reference model first."""
        if self._has_seen_a_model or (_size() > 1 and dist.get_rank()):
            return
        if self._unguarded is None:
            self._claim_this_process()
            self._unguarded = time.monotonic(), _why_not()
        elif time.monotonic() - self._unguarded[0] > startup.OPTIONS.warn_after:
            self._warn_unguarded()

    def _warn_unguarded(self) -> None:
        if self._unguarded and not self._has_seen_a_model and self._steps.owner == os.getpid():
            self._has_seen_a_model = True
            self._logger.warning(
                'mmddp_guard: this training is NOT guarded: %s', self._unguarded[1]
            )


def _size() -> int:
    return 1 if backend.default_group() is None else dist.get_world_size()


def _why_not() -> str:
    if _size() < 2:
        return 'it runs in one process. The guard starts if a launcher makes several ranks.'
    return (
        'so far its model is wrapped neither in DistributedDataParallel nor by fully_shard over '
        'all ranks. For DeepSpeed or FullyShardedDataParallel, make a '
        'mmddp_guard.Guard in the script.'
    )


def _checkpoint_format(callers: list[Any]) -> CheckpointFormat | None:
    """Return the checkpoint format of the framework that has called DDP's constructor."""
    formats: dict[str, Callable[[object], CheckpointFormat]] = {
        'accelerate.accelerator': accelerate.AccelerateCheckpoints,
        'ultralytics.engine.trainer': ultralytics.UltralyticsCheckpoints,
    }
    for frame in callers:
        make = formats.get(str(frame.f_globals.get('__name__')))
        if make is not None and frame.f_code.co_varnames[:1] == ('self',):
            return make(frame.f_locals['self'])
    return None
