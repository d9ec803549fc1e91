"""The job of ``tests.support.resumable`` under MMCV 1.x's runners. Runs inside a rank."""

import os
import types

import torch
from mmcv import runner as mmcv_runner
from mmcv.parallel import MMDistributedDataParallel
from mmcv.utils import get_logger

from tests.mmcv1_host import job
from tests.support import launch, resumable, stack, toy
from tests.support.resumable import Faults


class Model(job.OwnParser):
    def __init__(self):
        super().__init__()
        self.net = resumable.Net()
        self.bbox_head = types.SimpleNamespace(use_l1=False)

    def train_step(self, x, optimizer=None):
        weight = 1.5 if self.bbox_head.use_l1 else 1
        loss, log_vars = self._parse_losses({'loss_fit': weight * self.net.loss(x)})
        return {'loss': loss, 'log_vars': log_vars, 'num_samples': len(x)}


class Validation(mmcv_runner.EvalHook):
    def _do_evaluate(self, runner):
        runner.model.eval()
        with torch.no_grad():
            total = sum(runner.model.module.net.loss(x) for x in self.dataloader)
        torch.distributed.all_reduce(total)
        resumable.note('validations', Faults.step)
        runner.log_buffer.output['fit'], runner.log_buffer.ready = total.item(), True
        if self.save_best and runner.rank == 0:
            self._save_ckpt(runner, 1 / (1 + runner.epoch))


class Counter(mmcv_runner.Hook):
    def before_epoch(self, runner):
        Faults.step = runner.iter

    def before_train_iter(self, runner):
        resumable.begin_step(runner.iter + 1)


def ema_hook(recipe):
    if 'mmdet2' in stack.TOOLBOXES and recipe.accumulate == 1:  # it averages the buffers too
        return {'type': 'ExpMomentumEMAHook', 'momentum': 0.2, 'total_iter': 2, 'priority': 49}
    return {'type': 'EMAHook', 'momentum': 0.2, 'warm_up': 1}


def train(recipe, faults=(), start=0, guarded=True, resume=None):
    import mmddp_guard  # noqa: F401

    job.shorten_sleep()
    Faults.planned, by_epoch = faults, recipe.by_epoch
    resumable.seed(start)
    model = Model().to(launch.device())
    runner = (mmcv_runner.EpochBasedRunner if by_epoch else mmcv_runner.IterBasedRunner)(
        MMDistributedDataParallel(model, [launch.device().index], broadcast_buffers=False),
        optimizer=resumable.Optimizer(model.parameters(), **resumable.SGD),
        work_dir='work',
        logger=get_logger('toy'),
        meta={},
        **({'max_epochs': resumable.EPOCHS} if by_epoch else {'max_iters': resumable.STEPS}),
    )
    runner.timestamp = f'start{start}'
    timing = {'by_epoch': by_epoch, 'interval': 1 if by_epoch else 5}
    runner.register_training_hooks(
        lr_config={'policy': 'CosineAnnealing', 'by_epoch': False, 'min_lr': 0.001},
        optimizer_config=job.optimizer_hook(toy.Setup(accumulate=recipe.accumulate)),
        checkpoint_config=dict(timing),
        log_config={'interval': 2, 'hooks': [{'type': 'TextLoggerHook', 'by_epoch': by_epoch}]},
        custom_hooks_config=[ema_hook(recipe), *job.HOOK * guarded],
    )
    runner.register_hook(Counter(), 'HIGHEST')
    if recipe.extra == 'evaluation':
        timing.update(start=1, save_best='fit', rule='greater')
    if recipe.extra == 'YOLOX':
        runner.register_hook_from_cfg({'type': 'YOLOXModeSwitchHook', 'num_last_epochs': 1})
    runner.register_hook(Validation(resumable.validation_loader(), **timing), 'LOW')
    if by_epoch and recipe.sampler == 'seeded':
        runner.register_hook(mmcv_runner.DistSamplerSeedHook())
    if (bool(start) if resume is None else resume) and os.path.exists('work/latest.pth'):
        runner.resume('work/latest.pth', map_location='cpu')
    runner.run([resumable.loader(recipe, start)], [('train', 1)])
    if runner.rank == 0:
        resumable.store_result(model.state_dict())
