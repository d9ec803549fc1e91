"""``Runner.test`` and ``Runner.val`` without training, as under dist_test.sh."""

import time

import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import Runner

from tests.support import clock, faults, launch, verdicts
from tests.support.loop import rank


class Model(BaseModel):
    def __init__(self, fault):
        super().__init__()
        self.layer, self.fault = torch.nn.Linear(1, 1), fault

    def forward(self, index, mode):
        if mode == 'loss':
            return {'loss': self.layer.weight.sum()}
        if self.fault == 'stuck' and rank() == 1:
            clock.strike()
            time.sleep(faults.FOREVER)  # in the test
        if self.fault == 'raises' and rank() == 1:
            raise ValueError('bad image')
        return [{'index': number} for number in index]


class Count(BaseMetric):
    default_prefix = 'count'

    def __init__(self, for_each_sample):
        super().__init__()
        self.for_each_sample = for_each_sample

    def process(self, data_batch, data_samples):
        self.results.extend(self.for_each_sample * data_samples)

    def compute_metrics(self, results):
        return {'scored': len(results)}


class Numbers(torch.utils.data.Dataset):
    metainfo = {}  # noqa: RUF012

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return {'index': index}


def evaluate(method, fault='', for_each_sample=1, config=None):
    import mmddp_guard  # noqa: F401

    loader = dict(dataset=Numbers(), sampler=dict(type='DefaultSampler', shuffle=False))
    stage = 'test' if method == 'test' else 'val'
    parts = {'dataloader': loader, 'cfg': {}, 'evaluator': [Count(for_each_sample)]}
    given = {f'{stage}_{name}': part for name, part in parts.items()}
    if method == 'train':
        given.update(train_dataloader=loader, train_cfg=dict(by_epoch=True, max_epochs=2))
        given.update(optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)))
    config = {'ddp_guard': clock.QUICK} if config is None else config
    getattr(Runner(Model(fault), 'work', launcher='pytorch', cfg=config, **given), method)()


@pytest.mark.parametrize(
    ('method', 'fault', 'kind', 'words'),
    [('test', 'stuck', 'stall', '# in the test'), ('val', 'raises', 'crash', 'bad image')],
)
def test_a_fault_gets_its_verdict(method, fault, kind, words, tmp_path):
    stop = verdicts.stop(tmp_path, 2, evaluate, method, fault)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == (kind, [1]), stop.output
    assert words in stop.text
    assert 'during the evaluation' in stop.verdict['summary']
    assert ('set ddp_guard = dict(stall_timeout=' in stop.text) == (kind == 'stall')


@pytest.mark.parametrize('method', ['test', 'train'])
def test_results_that_are_cut_off(method, tmp_path):
    output = verdicts.finish(tmp_path, 2, evaluate, method, for_each_sample=3)
    assert output.count('only 7 of 24 results are scored') == 1
    assert 'count/scored: 7' in output


@pytest.mark.parametrize(('config', 'lines'), [({'ddp_guard': {}}, 1), ({}, 0)])
def test_a_healthy_test(config, lines):
    output = launch.report(launch.attempt(2, evaluate, 'test', config=config))
    assert output.count('mmddp_guard: ') == lines
    assert 'count/scored: 7' in output
