"""An independent reference for a real model: record a run's batches, replay them in one process.

A config imports this module for its hook. Run as a script, it replays with the toolbox's stock
model and optimizer, and without the guard.
"""

import copy
import random
import sys

import numpy as np
import torch

from tests.support import stack

if stack.HAS_MMCV1:
    from mmcv import Config
    from mmcv.parallel import scatter
    from mmcv.runner import HOOKS, Hook, build_optimizer
    from mmdet.models import build_detector
else:
    from mmdet.registry import MODELS
    from mmengine import Config, init_default_scope
    from mmengine.hooks import Hook
    from mmengine.optim import build_optim_wrapper
    from mmengine.registry import HOOKS

FULL_LOAD = {} if stack.HAS_MMCV1 else {'weights_only': False}


def _weights(model):
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


@HOOKS.register_module()
class RecordingHook(Hook):
    def before_run(self, runner):
        self.steps = []

    def before_train_iter(self, runner, batch_idx=None, data_batch=None):
        batch = runner.data_batch if data_batch is None else data_batch
        seeds = random.getstate(), np.random.get_state(), torch.get_rng_state()
        if not self.steps:
            self.first_weights = _weights(runner.model.module)
        self.steps.append((copy.deepcopy(batch), seeds))

    def after_run(self, runner):
        record = self.first_weights, self.steps, _weights(runner.model.module)
        torch.save(record, f'record{runner.rank}.pth')


@HOOKS.register_module()
class Float32LossesHook(Hook):
    """Lets stock mmdet 2 finish with fp16, where it would all-reduce a float16 zero and hang."""

    def before_run(self, runner):
        model = runner.model.module
        parse = model._parse_losses
        model._parse_losses = lambda losses: parse({k: v.float() for k, v in losses.items()})


def _build(config):
    if stack.HAS_MMCV1:
        model = build_detector(config.model)
        optimizer = build_optimizer(model, config.optimizer)
        return model, optimizer, lambda batch: model(**scatter(batch, [-1])[0])
    init_default_scope('mmdet')
    model = MODELS.build(config.model)
    optimizer = build_optim_wrapper(model, config.optim_wrapper).optimizer
    return (
        model,
        optimizer,
        lambda batch: model(**model.data_preprocessor(batch, True), mode='loss'),
    )


def replay(config_file):
    records = [torch.load(f'record{rank}.pth', **FULL_LOAD) for rank in range(2)]
    model, optimizer, losses_of = _build(Config.fromfile(config_file, import_custom_modules=False))
    model.load_state_dict(records[0][0])
    model.train()
    for step in zip(*(steps for _, steps, _ in records)):
        optimizer.zero_grad()
        for batch, (python_seed, numpy_seed, torch_seed) in step:
            random.setstate(python_seed)
            np.random.set_state(numpy_seed)
            torch.set_rng_state(torch_seed)
            losses = [value for key, value in losses_of(batch).items() if 'loss' in key]
            parts = [part for loss in losses for part in (loss if type(loss) is list else [loss])]
            (sum(part.mean() for part in parts) / len(step)).backward()
        optimizer.step()
    assert 'mmddp_guard' not in sys.modules
    torch.save((records[0][0], _weights(model), [last for *_, last in records]), 'compared.pth')


if __name__ == '__main__':
    replay(sys.argv[1])
