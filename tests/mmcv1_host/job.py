"""The toy model under MMCV 1.x's own runners. Runs inside a rank."""

import time

import torch
import torch.distributed as dist
from mmcv import runner as mmcv_runner
from mmcv.parallel import MMDataParallel, MMDistributedDataParallel
from mmcv.utils import get_logger
from torch import nn

from tests.support import hosted, launch, loop, stack, toy
from tests.support.checks import Messages, Result

HOOK = [{'type': 'DDPGuardHook'}]


class OwnParser(nn.Module):
    """Where no toolbox can be installed, a model brings a parser like theirs."""

    def _parse_losses(self, losses):
        return loop.per_key_parser(losses)


def base_classes():
    yield 'own', OwnParser
    if 'mmdet2' in stack.TOOLBOXES:
        from mmdet.models import BaseDetector
        from mmseg.models import BaseSegmentor

        yield 'mmdet', BaseDetector
        yield 'mmseg', BaseSegmentor


BASES = dict(base_classes())


def make_model(setup, plan, base, override):
    class Model(BASES[base]):
        def __init__(self):
            super().__init__()
            self.net = toy.Net(setup, dist.is_initialized())

        def forward(self, step):
            return hosted.losses_of(self.net, setup, plan, step)

        def train_step(self, data, optimizer=None):
            loss, log_vars = self._parse_losses(self(**data))
            return {'loss': loss, 'log_vars': log_vars, 'num_samples': 1}

        val_step = train_step

    class CallsSuper(Model):
        def _parse_losses(self, losses):
            return super()._parse_losses(hosted.reweigh_in_place(losses))

    class Static(Model):
        @staticmethod
        def _parse_losses(losses):
            return loop.per_key_parser(hosted.reweigh_in_place(losses))

    class Local(Model):
        def _parse_losses(self, losses):
            means = toy.means_of(losses)
            means['loss'] = hosted.reweighed_total(means)
            return means['loss'], {key: value.item() for key, value in means.items()}

    kind = {None: Model, 'super': CallsSuper, 'static': Static, 'local': Local}[override]
    kind.__abstractmethods__ = frozenset()
    return kind().to(launch.device())


class Recorder(mmcv_runner.Hook):
    def __init__(self):
        self.logs, self.val_logs = [], []

    def after_train_iter(self, runner):
        assert all(type(value) is float for value in runner.outputs['log_vars'].values())
        self.logs.append(dict(runner.outputs['log_vars']))

    def after_val_iter(self, runner):
        self.val_logs.append(dict(runner.outputs['log_vars']))


class CpuScaler:
    """Stands in for ``GradScaler``, which switches itself off on the CPU before torch 2.3."""

    def __init__(self, init_scale):
        self.factor, self.steps = init_scale, 0

    def scale(self, loss):
        return loss * self.factor

    def unscale_(self, optimizer):
        for parameter in optimizer.param_groups[0]['params']:
            if parameter.grad is not None:
                parameter.grad /= self.factor

    def step(self, optimizer):
        optimizer.step()
        self.steps += 1

    def update(self, scale):
        self.factor = scale

    def state_dict(self):
        return {'steps': self.steps}


def optimizer_hook(setup):
    if setup.scaler and not launch.on_gpu():
        mmcv_runner.hooks.optimizer.GradScaler = CpuScaler
    name = 'GradientCumulative' * (setup.accumulate > 1) + 'Fp16' * setup.scaler + 'OptimizerHook'
    options = {'cumulative_iters': setup.accumulate} if setup.accumulate > 1 else {}
    grad_clip = {'max_norm': setup.clip} if setup.clip else None
    return getattr(mmcv_runner, name)(grad_clip=grad_clip, **options)


def shorten_sleep():
    time.sleep = lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01))  # 2 s each epoch


def build(setup, plan, hooks=HOOK, base=None, override=None, wrapper=None, by_epoch=True):
    import mmddp_guard

    shorten_sleep()
    model = make_model(setup, plan, base or list(BASES)[-1], override)
    if not dist.is_initialized():
        model = MMDataParallel(model, device_ids=[0])
    else:
        kind = MMDistributedDataParallel
        model = (kind if wrapper is None else mmddp_guard.GuardedDistributedDataParallel)(
            model,
            device_ids=[launch.device().index],
            broadcast_buffers=False,
            find_unused_parameters=setup.find_unused,
            **(wrapper or {}),
        )
    runner = (mmcv_runner.EpochBasedRunner if by_epoch else mmcv_runner.IterBasedRunner)(
        model,
        optimizer=torch.optim.SGD(model.parameters(), **toy.SGD),
        work_dir='work',
        logger=get_logger('toy'),
        meta={},
        **({'max_epochs': 1} if by_epoch else {'max_iters': len(plan)}),
    )
    runner.register_training_hooks(
        lr_config=None,
        optimizer_config=optimizer_hook(setup),
        log_config={'interval': 2, 'hooks': [{'type': 'TextLoggerHook'}]},
        custom_hooks_config=[*hooks, Recorder()],
    )
    return runner


def finish(runner, plan, validate=False):
    messages = Messages(runner.logger)
    phases = ['train', 'val'] if validate else ['train']
    runner.run([hosted.loader(plan) for _ in phases], [(phase, 1) for phase in phases])
    recorder = next(hook for hook in runner.hooks if isinstance(hook, Recorder))
    weights = toy.weights_of(runner.model.module.net)
    return Result(weights, recorder.logs, messages.lines, recorder.val_logs)


def train(setup, plan, validate=False, **options):
    return finish(build(setup, plan, **options), plan, validate)
