"""Silent mistakes under MMEngine's Runner."""

import os

import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn

from tests.support import launch, loop, verdicts
from tests.support.checks import Messages


class Rows(torch.utils.data.Dataset):
    """Unshuffled, two ranks get the even and the odd rows, which lie ``apart``."""

    metainfo = dict(classes=())  # noqa: RUF012

    def __init__(self, apart):
        self.apart = apart

    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return {'inputs': noise + self.apart * (index % 2)}


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, inputs, mode):
        errors = self.layers(torch.stack(inputs)).square()
        return {'loss': errors.mean()} if mode == 'loss' else [{} for _ in inputs]


class Count(BaseMetric):
    default_prefix = 'val'

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return {'count': len(results)}


def train(apart=0, hooks=(), epochs=3, **more):
    import mmddp_guard  # noqa: F401

    torch.manual_seed(0)
    sampler = dict(type='DefaultSampler', shuffle=False)
    loader = dict(dataset=Rows(apart), batch_size=4, sampler=sampler)
    runner = Runner(
        Model(),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.02, momentum=0.9)),
        val_dataloader=loader,
        val_cfg={},
        val_evaluator=[Count()],
        custom_hooks=[dict(type=name) for name in (*hooks, 'DDPGuardHook')],
        launcher='pytorch',
        cfg=dict(name='mistakes'),
        **{'work_dir': 'work', **more},
    )
    messages = Messages(runner.logger)
    runner.train()
    return [line for line in messages.lines[1:] if 'repaired 0 of' not in line]


@pytest.mark.parametrize(
    ('apart', 'hooks', 'lines'), [(1, [], 1), (1, ['SyncBuffersHook'], 0), (0, [], 0)]
)
def test_validation_with_different_statistics(apart, hooks, lines):
    warnings = launch.run(2, train, apart, hooks)[0]
    assert ['SyncBuffersHook' in line and '\n' not in line for line in warnings] == [True] * lines


def on_its_own_disk(**more):
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
    train(work_dir=f'node{loop.rank()}', **more)


def test_only_one_node_finds_the_checkpoint(tmp_path):
    verdicts.finish(tmp_path, 2, on_its_own_disk, epochs=1)
    outcomes = verdicts.run(tmp_path, 2, on_its_own_disk, resume=True)
    assert all(outcome.status for outcome in outcomes), launch.report(outcomes)
    verdict = verdicts.stored_verdicts(tmp_path)[0]
    assert verdict['kind'] == 'drift'
    assert 'rank 0 had done 8 steps\n  rank 1 had done 0 steps' in verdict['text']
    assert verdict['checkpoint']['path'].endswith('epoch_1.pth')
