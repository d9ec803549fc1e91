"""Lightning starts its own ranks. argv: RANKS CASE [accumulate | spawn | zero | CHECKPOINT]"""

import math
import sys

import lightning
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.support import toy
from tests.support.toy import BACKGROUND, HEALTHY

STEPS = 6
FOR_THE_EPOCH = dict(on_step=False, on_epoch=True, batch_size=1)


def plan_of(case, size):
    plan = [[HEALTHY] * size for _ in range(STEPS)]
    if case == 'background':
        plan[0][0], plan[2][1], plan[3][0], plan[5][1] = BACKGROUND, {}, {}, BACKGROUND
    return plan


class Module(lightning.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.net, self.logged = case, toy.Net(toy.Setup()), []

    def training_step(self, batch, _):
        step, rank = int(batch['step']), self.global_rank
        x = toy.inputs(step, rank, torch.float64)
        losses = self.net(x, plan_of(self.case, self.trainer.world_size)[step][rank])
        if {'background': 'loss_box' in losses, 'unusual': rank == 0 or step != 2}.get(self.case):
            self.log('boxes', 2.0, sync_dist=True, **FOR_THE_EPOCH)
        self.log('batches', 7.0, sync_dist=True, prog_bar=rank == 0, **FOR_THE_EPOCH)
        if self.case != 'background' and (self.case, step, rank) != SKIPPED:
            dist.all_reduce(torch.ones(1))
        self.log_dict(losses, sync_dist=True, on_step=True, on_epoch=True, batch_size=1)
        if self.case == 'bad steps' and (step, rank) == (2, 1):
            raise ValueError('bad annotation')
        factor = math.nan if self.case in ('bad steps', 'nan') and (step, rank) == (4, 1) else 1
        return toy.plain_total(losses) * factor if losses else None

    def on_train_batch_end(self, *_):
        self.logged.append({k: float(v) for k, v in self.trainer.callback_metrics.items()})

    def on_train_end(self):
        self.on_train_batch_end()
        if self.global_rank == 0:
            result = {'weights': toy.weights_of(self.net), 'logged': self.logged}
            torch.save({**result, 'global_step': self.global_step}, 'result.pt')

    def configure_optimizers(self):
        if 'zero' in sys.argv:  # whose step(), unlike those of torch.optim, may be anything
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD, **toy.SGD)
        return torch.optim.SGD(self.parameters(), **toy.SGD)


SKIPPED = ('collective', 2, 1)


def main(size, case, extra=''):
    trainer = lightning.Trainer(
        accelerator='cpu',
        devices=int(size),
        strategy='ddp_spawn' if extra == 'spawn' else 'ddp',
        max_epochs=1,
        accumulate_grad_batches=2 if extra == 'accumulate' else 1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing='zero' not in sys.argv,
        enable_progress_bar=False,
    )
    resumes = extra.endswith('.ckpt')
    rank = trainer.global_rank
    batches = [{'step': step, 'path': f'{rank}_{step}.jpg'} for step in range(4 * resumes, STEPS)]
    loader = torch.utils.data.DataLoader(batches + batches[:1] * 4 * resumes)
    trainer.fit(Module(case), loader, ckpt_path=extra if resumes else None)


if __name__ == '__main__':
    main(*sys.argv[1:])
