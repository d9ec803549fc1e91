"""One rank of the demo: ``python -m mmddp_guard.hosts.demo.train MODE WORK_DIR``.

The mode is ``stock``, ``guarded``, or ``killed`` for a run in which one rank is killed once.
"""

from __future__ import annotations

import hashlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmddp_guard import children
from mmddp_guard.hosts.demo import detector

_KILLED_AT = 33


class _StageHook(Hook):  # type: ignore[misc]
    """Notes each step, from its batch alone, so that it never waits for the GPU."""

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        note = '' if data_batch['objects'].any() else ' (a background image)'
        _enter(f'step {runner.iter + 1}{note}', runner.work_dir)


class _KillHook(Hook):  # type: ignore[misc]
    """Kills rank 1 in the middle of an epoch of the job's first start."""

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        is_first_start = os.environ.get('TORCHELASTIC_RESTART_COUNT') == '0'
        if is_first_start and runner.rank == 1 and runner.iter + 1 == _KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)


def _enter(stage: str, work_dir: str) -> None:
    """Note how far this rank has come, so that the demo can tell a hang from a slow machine."""
    with Path(work_dir, f'stages{os.environ["RANK"]}').open('a') as file:
        file.write(f'{stage}\n')


def config(guarded: bool, work_dir: str) -> dict[str, object]:
    return {
        'model': {'type': detector.DemoDetector.__name__},
        'train_dataloader': {
            'dataset': {'type': detector.DemoSquares.__name__},
            'sampler': {'type': 'DefaultSampler', 'shuffle': False},
            'collate_fn': {'type': 'default_collate'},
            'batch_size': 1,
        },
        'optim_wrapper': {'optimizer': {'type': 'Adam', 'lr': 0.005}},
        'train_cfg': {'by_epoch': True, 'max_epochs': 4},
        'default_hooks': {'logger': {'type': 'LoggerHook', 'interval': 20}, 'checkpoint': None},
        'custom_hooks': [{'type': 'DDPGuardHook'}] if guarded else [],
        'randomness': {'seed': 0},
        'launcher': 'pytorch',
        'work_dir': work_dir,
    }


def main(mode: str, work_dir: str) -> None:
    Path(work_dir).mkdir(parents=True, exist_ok=True)
    _enter('start-up', work_dir)
    runner = Runner.from_cfg(Config(config(mode == 'guarded', work_dir)))
    runner.register_hook(_StageHook())
    if mode == 'killed':
        children.die_with(os.getppid())  # torchrun starts each rank in a session of its own
        runner.register_hook(_KillHook())
    _enter('the preparation for training', work_dir)
    model = runner.train()
    _enter('the shutdown', work_dir)
    weights = repr([parameter.tolist() for parameter in model.parameters()])
    Path(work_dir, f'weights{dist.get_rank()}').write_text(
        hashlib.sha256(weights.encode()).hexdigest()
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == '__main__':
    main(*sys.argv[1:])
