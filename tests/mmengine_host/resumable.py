"""The job of ``tests.support.resumable`` under MMEngine's Runner. Runs inside a rank."""

import os

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseModel
from mmengine.registry import OPTIMIZERS
from mmengine.runner import IterBasedTrainLoop, Runner, loops

from tests.mmengine_host import job
from tests.support import resumable
from tests.support.resumable import Faults

OPTIMIZERS.register_module('ResumableSGD', force=True, module=resumable.Optimizer)


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = resumable.Net()

    def forward(self, x, mode):
        loss = self.net.loss(x)
        return {'loss': loss} if mode == 'loss' else [{'loss': loss.item()}] * len(x)

    def _run_forward(self, data, mode):
        return self(*data, mode=mode)


class Metric(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        resumable.note('validations', Faults.step)
        return {'loss': results[0]['loss']}


class Counter(Hook):
    priority = 'HIGHEST'

    def before_train_epoch(self, runner):
        Faults.step = runner.iter

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        resumable.begin_step(runner.iter + 1)


class TwoLoaderLoop(IterBasedTrainLoop):
    """It reads unlabelled images too, as in semi-supervised training."""

    def __init__(self, runner, dataloader, **kwargs):
        super().__init__(runner, dataloader, **kwargs)
        self.unlabelled = loops._InfiniteDataloaderIterator(dataloader)

    def run_iter(self, batch):
        super().run_iter([torch.cat([*batch, *next(self.unlabelled)])])


def _in_a_list(samples):
    return [torch.stack(samples)]


def train(recipe, faults=(), start=0, guarded=True, resume=None):
    import mmddp_guard  # noqa: F401

    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
    Faults.planned, by_epoch = faults, recipe.by_epoch
    if recipe.amp:
        job.use_cpu_scaler()
    resumable.seed(start)
    loader, model = resumable.loader(recipe, start), Model()
    loader.collate_fn = _in_a_list
    length = {'max_epochs': resumable.EPOCHS} if by_epoch else {'max_iters': resumable.STEPS}
    interval = 1 if by_epoch else 5
    kind = {'type': TwoLoaderLoop} if recipe.extra == 'two loaders' else {'by_epoch': by_epoch}
    saving = {'type': 'CheckpointHook', 'by_epoch': by_epoch, 'interval': interval}
    if recipe.extra == 'best':
        saving.update(save_best='toy/loss', rule='less')
    ema = EMAHook(momentum=0.2, update_buffers=recipe.accumulate == 1)
    runner = Runner(
        model,
        work_dir='work',
        train_dataloader=loader,
        train_cfg={**kind, 'val_interval': interval, **length},
        val_dataloader=resumable.validation_loader(collate_fn=_in_a_list),
        val_cfg={},
        val_evaluator=[Metric()],
        optim_wrapper={
            'type': 'AmpOptimWrapper' if recipe.amp else 'OptimWrapper',
            'optimizer': {'type': 'ResumableSGD', **resumable.SGD},
            **({'loss_scale': {'init_scale': 4.0, 'growth_interval': 4}} if recipe.amp else {}),
            'accumulative_counts': recipe.accumulate,
        },
        param_scheduler=[
            {'type': 'CosineAnnealingLR', 'by_epoch': False, 'T_max': resumable.STEPS},
            {'type': 'ExponentialLR', 'gamma': 0.7, 'by_epoch': by_epoch},
            {'type': 'MultiStepLR', 'milestones': [2 if by_epoch else 10], 'by_epoch': by_epoch},
        ],
        default_hooks={'checkpoint': saving},
        custom_hooks=[Counter(), ema, *job.HOOK['custom_hooks'] * guarded],
        launcher='pytorch' if dist.is_initialized() else 'none',
        resume=bool(start) if resume is None else resume,
        randomness={'seed': start, 'diff_rank_seed': True},
        log_processor={'by_epoch': by_epoch},
        cfg=Config({'name': 'resumable'}),
    )
    runner.train()
    if runner.rank == 0:
        state = {**model.state_dict(), **ema.ema_model.state_dict()}
        if recipe.amp:
            state['scale'] = torch.tensor(runner.optim_wrapper.loss_scaler.get_scale())
        resumable.store_result(state)
