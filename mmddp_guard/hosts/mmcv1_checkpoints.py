"""The emergency checkpoint in MMCV 1.x's format."""

from __future__ import annotations

import os
import time
from typing import Any

import mmcv
import torch
from mmcv.parallel import is_module_wrapper
from mmcv.runner import EpochBasedRunner
from mmcv.runner.checkpoint import get_state_dict, weights_to_cpu

from mmddp_guard.hosts.runner_checkpoints import RunnerCheckpoints, lenient


class MMCV1Checkpoints(RunnerCheckpoints):
    @property
    def _pointer(self) -> str:
        return os.path.join(self.runner.work_dir, 'latest.pth')

    def write(self, path: str, step: int) -> None:
        runner = self.runner
        self.await_hooks(step)
        model = runner.model.module if is_module_wrapper(runner.model) else runner.model
        state = weights_to_cpu(get_state_dict(model))
        # These hooks swap at each epoch's start and end, and a checkpoint has the outer order.
        for hook in self.swapped:
            for name, averaged in hook.param_ema_buffer.items():
                state[name], state[averaged] = state[averaged], state[name]
        optimizer = runner.optimizer
        if isinstance(optimizer, dict):
            optimizer_state = {name: own.state_dict() for name, own in optimizer.items()}
        else:
            optimizer_state = optimizer.state_dict()
        meta = self._meta(model, step)
        torch.save({'meta': meta, 'state_dict': state, 'optimizer': optimizer_state}, path)

    def _meta(self, model: Any, step: int) -> dict[str, Any]:
        runner = self.runner
        meta = {**(runner.meta or {}), 'mmcv_version': mmcv.__version__, 'time': time.asctime()}
        for hook in runner.hooks:  # the toolboxes pass their version and classes this way
            if hasattr(hook, '_save_checkpoint'):
                meta.update(getattr(hook, 'args', {}).get('meta') or {})
        if getattr(model, 'CLASSES', None) is not None:
            meta['CLASSES'] = model.CLASSES
        if isinstance(meta.get('config'), str):
            meta['config'] = lenient(meta['config'])
        loader = (
            getattr(runner, 'data_loader', None) if isinstance(runner, EpochBasedRunner) else None
        )
        # Past its planned end, a policy by iterations gives a negative or complex rate.
        may_overrun = not any(map(_ends_with_the_run, runner.hooks))
        return {**meta, **self.position(step, loader, may_overrun)}

    def latest(self) -> str:
        return os.path.realpath(self._pointer)

    def make_latest(self, path: str) -> None:
        if os.path.islink(self._pointer) or not os.path.exists(self._pointer):
            unfinished = f'{self._pointer}.{os.urandom(4).hex()}'
            os.symlink(os.path.basename(path), unfinished)
            os.replace(unfinished, self._pointer)

    def resume_command(self, path: str) -> str:
        return self.command.for_mmcv1(path, [f'{key}={path}' for key in self._ema_keys()])

    def _ema_keys(self) -> list[str]:
        """An EMA hook makes its buffers after the runner has resumed, so it loads them itself."""
        text = (self.runner.meta or {}).get('config')
        if not (isinstance(text, str) and 'EMAHook' in text):
            return []
        hooks = mmcv.Config.fromstring(text, '.py').get('custom_hooks') or ()
        found = (n for n, hook in enumerate(hooks) if str(hook.get('type')).endswith('EMAHook'))
        return [f'custom_hooks.{number}.resume_from' for number in found]


def _ends_with_the_run(hook: Any) -> bool:
    name = type(hook).__name__
    is_schedule = name.endswith('UpdaterHook') and not name.startswith(('Fixed', 'Step'))
    return (is_schedule and not hook.by_epoch) or getattr(hook, 'cumulative_iters', 1) > 1
