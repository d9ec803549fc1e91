"""What ``check`` reads from a config alone, and how it compares outcomes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mmddp_guard.check import command, compare, data, report
from mmddp_guard.check.compare import Outcome
from mmddp_guard.check.models import FrozenStatistics
from mmddp_guard.hosts import configs

HOOK = dict(type='DDPGuardHook')
names = st.lists(st.sampled_from('abcde'), unique=True).map(tuple)


@given(names, names, names, names, st.booleans())
def test_the_answer_is_no_only_if_nothing_differs(keys, unused, other_keys, other_unused, mmcv1):
    ordinary, odd = Outcome(keys, unused=unused), Outcome(other_keys, unused=other_unused)
    found = report.new('config.py')
    report.add(found, 'empty', compare.differences(ordinary, odd, compare.Stock(mmcv1, False)))
    is_same = (keys, set(unused)) == (other_keys, set(other_unused))
    assert report.conclude(found)['status'] == (0 if is_same else 1)
    assert report.conclude(found, 'it could not run')['status'] == (2 if is_same else 1)


def mmengine(*pipeline, filters=True, size=2):
    dataset = dict(ann_file='a', filter_cfg=dict(filter_empty_gt=filters), pipeline=pipeline)
    return dict(train_dataloader=dict(batch_size=size, dataset=dataset))


CROP = dict(type='RandomCrop', allow_negative_crop=True)


@pytest.mark.parametrize(
    ('config', 'possible', 'reason'),
    [
        (mmengine(), False, 'filter_empty_gt is on'),
        (mmengine(filters=False, size=1), True, 'batch size of 1, one is enough'),
        (mmengine(CROP), True, 'RandomCrop may cut all objects away'),
        (mmengine(CROP, dict(type='FilterAnnotations')), False, 'no known transform'),
        (mmengine(dict(type='mmdet.Mosaic')), True, 'all 2 images of a rank'),
        (dict(train_dataloader=dict(dataset=dict(type='Own'))), True, 'nothing shows'),
        (dict(data=dict(train=dict(ann_file='a'))), False, 'filter_empty_gt is on'),
        (dict(data=dict(train=dict(ann_file='a', filter_empty_gt=False))), True, 'is off'),
    ],
)
def test_whether_the_data_can_give_an_empty_batch(config, possible, reason):
    chance = data.chances(config, 'data' in config, is_segmentation=False)['empty']
    assert chance.possible == possible
    assert reason in chance.reason


@pytest.mark.parametrize(
    ('config', 'is_mmcv1', 'text'),
    [
        (dict(custom_hooks=[dict(type='EMAHook'), HOOK]), False, None),
        (dict(custom_hooks=[dict(type='EMAHook')], default_hooks=dict(guard=HOOK)), False, None),
        (dict(custom_hooks=[HOOK]), False, '[*_base_.custom_hooks,'),
        (dict(custom_hooks=[HOOK]), True, 'so drops EMAHook. Repeat'),
        ({}, False, 'training is not guarded'),
        (dict(model_wrapper_cfg=dict(type=configs.WRAPPER)), True, 'ignores model_wrapper_cfg'),
        (
            dict(model_wrapper_cfg=dict(type=configs.WRAPPER), find_unused_parameters=True),
            False,
            'discards the top-level find_unused_parameters',
        ),
        (
            dict(model_wrapper_cfg=dict(type='Other'), default_hooks=dict(guard=HOOK)),
            False,
            'discards its broadcast_buffers=False',
        ),
    ],
)
def test_mistakes(config, is_mmcv1, text):
    found = configs.find_mistakes(
        config, [dict(custom_hooks=[dict(type='EMAHook')])], True, is_mmcv1
    )
    assert [text in mistake for mistake in found] == [True] * bool(text)


@pytest.mark.parametrize(('has_gpu', 'devices'), [(True, ['cpu', 'cuda']), (False, ['cpu'])])
def test_a_gpu_is_tried_when_the_cpu_cannot_tell(has_gpu, devices, monkeypatch):
    tried = []

    def run(path, settings, device):
        tried.append(device)
        found = {**report.new(path), 'device': device}
        return report.conclude(found, 'an op has no CPU build' * (device == 'cpu'))

    monkeypatch.setattr(command, '_run', run)
    monkeypatch.setattr(command, 'has_a_gpu', lambda: has_gpu)
    assert command.check('config.py')['status'] == (0 if has_gpu else 2)
    assert tried == devices


def test_a_gpu_that_cannot_tell_does_not_undo_a_finding(monkeypatch):
    def run(path, settings, device):
        found = {**report.new(path), 'device': device}
        if device == 'cpu':
            report.add(found, 'empty', [compare.crash('was killed by SIGSEGV')])
        return report.conclude(found, 'it could not run')

    monkeypatch.setattr(command, '_run', run)
    monkeypatch.setattr(command, 'has_a_gpu', lambda: True)
    assert command.check('config.py')['status'] == 1


def test_frozen_norms_keep_a_deep_random_model_in_range():
    def growing():
        torch.manual_seed(0)
        blocks = [(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(30)]
        for linear, _ in blocks:
            nn.init.normal_(linear.weight)
        return nn.Sequential(*(layer for block in blocks for layer in block)).eval()

    statistics, first, second, x = FrozenStatistics(), growing(), growing(), torch.ones(2, 8)
    assert first(x).abs().max() > 1e6
    for model in (first, second):
        statistics.give_to(model)
    assert first(x).abs().max() < 10
    assert torch.equal(second(2 * x), first(2 * x))
