"""One rank of the demo: ``python -m mmddp_guard.hosts.demo.train stock|guarded WORK_DIR``."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path

import torch.distributed as dist
from mmengine.config import Config
from mmengine.runner import Runner

from mmddp_guard.hosts.demo import detector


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
    model = Runner.from_cfg(Config(config(mode == 'guarded', work_dir))).train()
    weights = repr([parameter.tolist() for parameter in model.parameters()])
    Path(work_dir, f'weights{dist.get_rank()}').write_text(
        hashlib.sha256(weights.encode()).hexdigest()
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == '__main__':
    main(*sys.argv[1:])
