"""Exact resume for the two runners of MMCV 1.x."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import torch
from mmcv.runner import (
    BaseRunner,
    CheckpointHook,
    EpochBasedRunner,
    EvalHook,
    IterBasedRunner,
    IterLoader,
    LoggerHook,
)
from torch import Tensor

from mmddp_guard.backend import loader_passes
from mmddp_guard.hosts.resume import loading
from mmddp_guard.hosts.resume.base import ExactResume, length_of
from mmddp_guard.patching import Original, Patches


class MMCV1Resume(ExactResume):
    """It changes no runner's code: it only adjusts what the runner reads between its hooks."""

    framework = 'MMCV'
    _passes: Any = None  # the ``IterLoader`` that a resumed run by iterations continues

    def __init__(self, runner: BaseRunner) -> None:
        super().__init__(runner, isinstance(runner, EpochBasedRunner))
        self._has_loaded = False

    def obstacle(self) -> str:
        stock = EpochBasedRunner if self.by_epoch else IterBasedRunner
        kind = type(self.runner)
        if any(getattr(kind, name) is not getattr(stock, name) for name in ('run', 'train')):
            return f'its runner is a {kind.__name__}'
        return ''

    def place(self, index: int) -> tuple[Any, int, int]:
        given = self.runner.data_loader
        if self.by_epoch:
            return given, self.runner.epoch, index + 1
        if loader_passes.obstacle(given._dataloader):
            return given._dataloader, 0, 0
        return given._dataloader, given.epoch, loader_passes.batches_given(given.iter_loader)

    def set_counters(self, epoch: int, iteration: int) -> None:
        self.runner._epoch, self.runner._iter = epoch, iteration

    def ema_buffers(self, hook: Any) -> Mapping[str, Tensor]:
        names = getattr(hook, 'param_ema_buffer', {})
        return {name: hook.model_buffers[averaged] for name, averaged in names.items()}

    def ema_tensors(self, hook: Any) -> list[Tensor]:
        return list(self.ema_buffers(hook).values())

    def update_ema_again(self, hook: Any) -> None:
        type(hook).after_train_iter(hook, self.runner)

    def repeat_after_iteration(self, hook: Any) -> None:
        runner = self.runner
        if isinstance(hook, CheckpointHook) or hook in self.hooks.hooks:
            hook.after_train_iter(runner)
        elif isinstance(hook, EvalHook) and not hook.by_epoch and hook._should_evaluate(runner):
            hook.after_train_iter(runner)
            for logger in runner.hooks:  # they print the metrics
                if isinstance(logger, LoggerHook):
                    logger.after_train_iter(runner)

    def best_so_far(self) -> object:
        notes = (self.runner.meta or {}).get('hook_msgs', {})
        if 'best_score' not in notes:
            return None
        return {'best_score': float(notes['best_score']), 'best_ckpt': str(notes.get('best_ckpt'))}

    def start(self) -> None:
        """Run as the hooks' ``before_run`` are called, and again if one of them resumes."""
        runner = self.runner
        self.begin(runner.max_iters // runner.max_epochs if self.by_epoch else None)
        if self.entry is None or self.by_epoch:
            return
        self.host.patches.wrap(IterLoader, '__init__', self._start_loader)

    def _start_loader(self, original: Original, passes: Any, dataloader: Any) -> None:
        if self.entry is None or self._passes is not None:
            original(passes, dataloader)
            return
        self.reason = self.why_not_exact(self.entry, length_of(dataloader))
        if self.reason:
            self.entry = None
            original(passes, dataloader)
            return
        self.continue_loader(dataloader)
        original(passes, dataloader)
        self._passes, passes._epoch = passes, self.position['epoch']

    def call_hook(self, original: Original, *args: Any, **kwargs: Any) -> object:
        name, runner = args[0] if args else kwargs.get('fn_name'), self.runner
        if not self._has_loaded:
            self._has_loaded = True
            self._finish_loading()
        if name == 'before_train_iter':
            runner._inner_iter += self.batches_skipped
        if name == 'before_train_epoch' and self.entry is not None and not self.is_restored:
            self._repeat_yolox_switch()
        result = original(*args, **kwargs)
        if name == 'after_train_epoch':
            self.batches_skipped = 0
        elif self.entry is None or self.is_restored:
            pass
        elif name == 'before_train_epoch':
            runner._inner_iter = self.position['batches_done'] - 1
            self.restore(runner.data_loader)
            self.continue_loader(runner.data_loader)
        elif name == 'before_epoch' and self._passes is not None:
            runner.mode, runner.data_loader = 'train', self._passes
            self.restore(self._passes._dataloader)
        return result

    def _repeat_yolox_switch(self) -> None:
        """Turn Mosaic off again, which mmdet 2's hook does only in the very epoch of the switch."""
        runner, epoch = self.runner, self.runner.epoch
        for hook in runner.hooks:
            if type(hook).__name__.endswith('ModeSwitchHook') and hasattr(hook, 'num_last_epochs'):
                switch_epoch = runner.max_epochs - hook.num_last_epochs - 1
                if 0 <= switch_epoch < epoch:
                    runner._epoch = switch_epoch
                    hook.before_train_epoch(runner)
                    runner._epoch = epoch

    def _finish_loading(self) -> None:
        """Restore what the hooks have made in their ``before_run``."""
        runner, loaded = self.runner, loading.loaded_by(self.runner)
        if self.entry is not None and loaded is not None:
            buffers = dict(self.model.named_buffers())
            for name in set(loaded.ema_buffers) & set(buffers):
                buffers[name].copy_(loaded.ema_buffers[name])
            for number in self.entry['swapped']:  # the epoch's first hooks swap them again
                runner.hooks[number]._swap_ema_parameters()
            self.hooks.swapped = []
            self._restore_hooks(loaded.meta)
        self.end_loading()

    def _restore_hooks(self, meta: Mapping[str, Any]) -> None:
        runner, step = self.runner, self.entry['step']
        # IterBasedRunner.resume leaves out the loss scale and the best score.
        if runner.meta is not None:
            runner.meta.update({key: meta[key] for key in ('fp16', 'hook_msgs') if key in meta})
        first_rank = self.entry['ranks'].get(0, {}).get('position') or {}
        if runner.meta is not None and self.entry['saved_by_rank'] and first_rank.get('best'):
            runner.meta.setdefault('hook_msgs', {}).update(first_rank['best'])
        for hook in runner.hooks:
            if isinstance(hook, EvalHook):
                hook.initial_flag = False  # else it evaluates first, and leaves eval mode on
                hook.best_ckpt_path = (runner.meta or {}).get('hook_msgs', {}).get('best_ckpt')
            if 'fp16' in meta and hasattr(hook, 'loss_scaler'):
                hook.loss_scaler.load_state_dict(meta['fp16']['loss_scaler'])
            if hasattr(hook, 'cumulative_iters'):
                runner._iter = 0  # else it plans its last, shorter window for the wrong iterations
                hook._init(runner)
                runner._iter = step

    @contextlib.contextmanager
    def regular_save(self, hook: object) -> Iterator[None]:
        def save(original: Original, content: Any, *args: object, **kwargs: object) -> object:
            if isinstance(content, dict) and 'state_dict' in content:
                content = {loading.KEY: self.regular_entry, **content}
            return original(content, *args, **kwargs)

        with super().regular_save(hook), contextlib.ExitStack() as stack:
            if self.regular_entry is not None:
                patches = Patches()
                stack.callback(patches.undo)
                patches.wrap(torch, 'save', save)  # no hook sees the checkpoint before that
            yield
