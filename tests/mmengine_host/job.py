"""The toy model under MMEngine's own Runner. Runs inside a rank."""

import pickle
from collections import OrderedDict

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.optim.optimizer import amp_optimizer_wrapper
from mmengine.runner import EpochBasedTrainLoop, Runner, amp

from tests.support import hosted, launch, loop, toy
from tests.support.checks import Messages, Result

HOOK = {'custom_hooks': [{'type': 'DDPGuardHook'}]}
WRAPPER = {'model_wrapper_cfg': {'type': 'GuardedDistributedDataParallel'}}


class Model(BaseModel):
    def __init__(self, setup, plan):
        super().__init__()
        self.net, self.setup, self.plan = toy.Net(setup, dist.is_initialized()), setup, plan

    def forward(self, step, mode):
        return hosted.losses_of(self.net, self.setup, self.plan, step)


class CallsSuper(Model):
    def parse_losses(self, losses):
        return super().parse_losses(hosted.reweigh_in_place(losses))


class SumsLogVars(Model):
    """Relies on stock ``log_vars`` being this rank's own tensors, with their graph."""

    def parse_losses(self, losses):
        _, log_vars = super().parse_losses(losses)
        del log_vars['loss']
        log_vars = OrderedDict((key, value * 1) for key, value in log_vars.items())
        log_vars['loss'] = hosted.reweighed_total(log_vars)
        return log_vars['loss'], log_vars


class ReducesEachKey(Model):
    def parse_losses(self, losses):
        return loop.per_key_parser(hosted.reweigh_in_place(losses))


class ParsesInForward(Model):
    def forward(self, step, mode):
        losses = super().forward(step, mode) or {}
        if losses.get('loss_box') is not None:
            _, parsed = self.parse_losses({'loss_box': losses['loss_box']})
            losses['loss_box'] = parsed['loss_box']
        return hosted.reweigh_in_place(losses)


class NamesNoLoss(Model):
    """Its keys do not contain "loss", and its parser knows each of them."""

    def forward(self, step, mode):
        losses = super().forward(step, mode)
        return {**{key[5:]: losses[key] for key in toy.HEADS}, 'order': torch.arange(4), 'task': 1}

    def parse_losses(self, losses):
        box = {0: 1.0, 1: 3.0}[losses.pop('task')]
        weights = torch.tensor([1.0, box, 1.0, 1.0])[losses.pop('order')].tolist()
        assert list(losses) == ['cls', 'box', 'mask', 'kernel']
        loss = sum(weight * value for weight, value in zip(weights, losses.values()))
        return loss, {'loss': loss}


class OwnTrainStep(Model):
    def train_step(self, data, optim_wrapper):
        _, log_vars = self.parse_losses(self(**data, mode='loss'))
        extra = (hosted.WEIGHTS['loss_box'] - 1) * log_vars.get('loss_box', 0)
        optim_wrapper.update_params(log_vars['loss'] + extra)
        return log_vars


class LoopWithoutTrainStep(EpochBasedTrainLoop):
    def run_iter(self, idx, data_batch):
        runner = self.runner
        runner.call_hook('before_train_iter', batch_idx=idx, data_batch=data_batch)
        loss, outputs = runner.model.module.parse_losses(runner.model(**data_batch, mode='loss'))
        runner.optim_wrapper.update_params(loss)
        runner.call_hook('after_train_iter', batch_idx=idx, data_batch=data_batch, outputs=outputs)
        self._iter += 1


class Recorder(Hook):
    priority = 'LOWEST'

    def __init__(self):
        self.logs = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        assert torch.isfinite(torch.as_tensor(outputs['loss']))
        self.logs.append({key: float(value) for key, value in outputs.items()})
        self.types = {type(value) for value in outputs.values()}


class ParsesOnRank0(Hook):
    """Harmless in stock MMEngine, whose parser does not communicate."""

    priority = 'HIGHEST'

    def after_train_iter(self, runner, *_, **__):
        if runner.rank == 0:
            model = pickle.loads(pickle.dumps(runner.model.module))
            for parser in (model, runner.model.module):
                assert parser.parse_losses({'loss_a': torch.ones(2)})[1]['loss'].item() == 1


def use_cpu_scaler():
    """MMEngine's AMP insists on a GPU. This gives it a scaler that really scales on the CPU."""
    if not launch.on_gpu():
        amp_optimizer_wrapper.is_cuda_available = lambda: True
        amp_optimizer_wrapper.GradScaler = lambda **options: torch.amp.GradScaler('cpu', **options)
        amp.autocast = lambda dtype: torch.autocast('cpu')


def build(setup, plan, config, model_type=Model, hooks=(), train_cfg=None):
    import mmddp_guard  # noqa: F401  (custom_imports does this when a file is loaded)

    if setup.scaler:
        use_cpu_scaler()
    config = dict(config)
    runner = Runner(
        model_type(setup, plan),
        work_dir='work',
        train_dataloader=hosted.loader(plan),
        train_cfg=train_cfg or {'by_epoch': True, 'max_epochs': 1},
        optim_wrapper={
            'type': 'AmpOptimWrapper' if setup.scaler else 'OptimWrapper',
            'optimizer': {'type': 'SGD', **toy.SGD},
            # The usual first scale overflows in fp16.
            **({'loss_scale': {'init_scale': 256.0}} if setup.scaler else {}),
            'accumulative_counts': setup.accumulate,
            'clip_grad': {'max_norm': setup.clip} if setup.clip else None,
        },
        default_hooks={
            'checkpoint': None,
            'logger': {'type': 'LoggerHook', 'interval': 2},
            **config.pop('default_hooks', {}),
        },
        custom_hooks=[*config.pop('custom_hooks', ()), *hooks, Recorder()],
        launcher='pytorch' if dist.is_initialized() else 'none',
        load_from=config.pop('load_from', None),
        resume=config.pop('resume', False),
        log_processor={'window_size': 2},
        cfg=Config({'find_unused_parameters': setup.find_unused, **config}),
    )
    return runner


def finish(runner, extra=lambda runner: None):
    messages = Messages(runner.logger)
    runner.train()
    model = getattr(runner.model, 'module', runner.model)
    recorder = next(hook for hook in runner.hooks if isinstance(hook, Recorder))
    return Result(toy.weights_of(model.net), recorder.logs, messages.lines, extra(runner))


def train(*args, **kwargs):
    return finish(build(*args, **kwargs))
