"""A small model in each framework, which knows nothing of restarts. argv: FRAMEWORK [RESUME]

It has eight steps, and saves after every third.
"""

import os
import sys

import torch
import torch.distributed as dist

from tests.restarts import running

STEPS = 8


class Net(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.dropout = torch.nn.Linear(16, 1), torch.nn.Dropout(dropout)

    def loss(self, step):
        running.meet_fault(step)
        x = torch.arange(16.0).add(step + 3 * dist.get_rank()).sin().to(self.linear.weight.device)
        return (self.linear(self.dropout(x)) - 1).square().sum()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def pretrained():
    """Write what ``load_from`` names: a bias that no initialisation gives."""
    path = f'pretrained{os.environ["RANK"]}.pth'
    torch.save({'state_dict': {**Net().state_dict(), 'linear.bias': torch.tensor([50.0])}}, path)
    return path


def mmengine(fold=0):
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(Net, BaseModel):
        def forward(self, *_, **__):
            return {'loss': self.loss(STEPS * fold + runner.iter + 1)}

    runner = Runner(
        Model(),
        work_dir='exp',
        load_from=pretrained(),
        train_dataloader=torch.utils.data.DataLoader([{'x': 0}] * STEPS),
        train_cfg={'by_epoch': False, 'max_iters': STEPS},
        optim_wrapper={'optimizer': {'type': 'SGD', 'lr': 0.01, 'momentum': 0.9}},
        default_hooks={'checkpoint': {'type': 'CheckpointHook', 'by_epoch': False, 'interval': 3}},
        custom_hooks=[{'type': 'EMAHook', 'momentum': 0.3}],
        launcher='pytorch',
    )
    runner.train()
    return torch.load('exp/iter_8.pth', weights_only=False)['state_dict'] if not runner.rank else {}


def two_folds():
    mmengine(0)
    return mmengine(1)


def mmcv1():
    import time

    from mmcv import runner as mmcv_runner
    from mmcv.parallel import MMDistributedDataParallel
    from mmcv.utils import get_logger

    class Model(Net):
        def train_step(self, *_):
            return {'loss': self.loss(runner.iter + 1)}

    time.sleep = lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01))  # 2 s each epoch
    mmcv_runner.init_dist('pytorch')
    model = MMDistributedDataParallel(Model().cuda(), device_ids=[torch.cuda.current_device()])
    runner = mmcv_runner.IterBasedRunner(
        model, optimizer=sgd(model), work_dir='exp', logger=get_logger('toy'), max_iters=STEPS
    )
    saving = {'by_epoch': False, 'interval': 3}
    runner.register_training_hooks(None, {'grad_clip': None}, saving)
    runner.register_hook(mmcv_runner.EMAHook(momentum=0.3), 'NORMAL')
    runner.load_checkpoint(pretrained())
    runner.run([torch.utils.data.DataLoader([0] * STEPS)], [('train', 1)])
    return model.module.state_dict()


def huggingface(resume=''):
    import transformers

    class Model(Net):
        def forward(self, step):
            return {'loss': self.loss(int(step))}

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        output_dir='exp',
        per_device_train_batch_size=1,
        num_train_epochs=1,
        learning_rate=0.1,
        save_steps=3,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        use_cpu=not torch.cuda.is_available(),
    )
    samples = [{'step': torch.tensor(step + 1)} for step in range(STEPS) for _ in range(2)]
    trainer = Trainer(Model(dropout=0.5), arguments, train_dataset=samples)
    torch.manual_seed(dist.get_rank())
    trainer.train(resume_from_checkpoint=bool(resume))
    return trainer.model.state_dict()


def lightning(resume=None):
    import pytorch_lightning as pl

    class Model(Net, pl.LightningModule):
        def training_step(self, *_):
            return self.loss(self.global_step + 1)

        def configure_optimizers(self):
            return sgd(self)

    trainer = pl.Trainer(
        accelerator='cpu',
        devices=2,
        strategy='ddp',
        max_steps=STEPS,
        logger=False,
        enable_progress_bar=False,
        callbacks=[pl.callbacks.ModelCheckpoint('exp', every_n_train_steps=3, save_last=True)],
    )
    model = Model()
    trainer.fit(model, torch.utils.data.DataLoader([0] * 100), ckpt_path=resume)
    return model.state_dict()


def detectron2():
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.engine import SimpleTrainer, hooks

    class Model(Net):
        def forward(self, _):
            return {'loss_toy': self.loss(trainer.iter + 1)}

    dist.init_process_group('gloo')
    net = Model()
    model = torch.nn.parallel.DistributedDataParallel(net)
    trainer = SimpleTrainer(model, [0] * STEPS, sgd(model))
    os.makedirs('exp', exist_ok=True)
    checkpointer = DetectionCheckpointer(model, 'exp', trainer=trainer)
    # As in lazyconfig_train_net.py, where only rank 0 has this hook.
    trainer.register_hooks(
        [None if dist.get_rank() else hooks.PeriodicCheckpointer(checkpointer, 3)]
    )
    trainer.train(0, STEPS)
    return net.state_dict()


def accelerate():
    """Its hooks are like those of diffusers' examples."""
    from accelerate import Accelerator

    import mmddp_guard

    class Model(Net):
        def forward(self, step):
            return self.loss(step)

    def save(_, weights, folder):
        if accelerator.is_main_process:
            torch.save((net.state_dict(), done), os.path.join(folder, 'net.pt'))
            weights.pop()

    def load(models, folder):
        state, done[:] = torch.load(os.path.join(folder, 'net.pt'))
        net.load_state_dict(state)
        models.pop()

    accelerator, net, done = Accelerator(cpu=True), Model(), []
    model, optimizer = accelerator.prepare(net, sgd(net))
    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    path = mmddp_guard.restart_checkpoint()
    if path is not None:
        accelerator.load_state(path)
    for step in range(len(done) + 1, STEPS + 1):
        accelerator.backward(model(step))
        optimizer.step()
        optimizer.zero_grad()
        done.append(step)
        if step % 3 == 0:
            accelerator.save_state(f'exp/step{step}')
    return net.state_dict()


if __name__ == '__main__':
    weights = globals()[sys.argv[1]](*sys.argv[2:])
    if os.environ['RANK'] == '0':
        torch.save(weights, 'result.pt')
    if dist.is_initialized():  # else gloo may abort as Python shuts down
        dist.barrier()
        dist.destroy_process_group()
