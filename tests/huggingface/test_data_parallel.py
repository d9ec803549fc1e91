"""DETR and its real matcher under ``DataParallel``. Only the copies to devices are faked."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import _functions

import mmddp_guard
from mmddp_guard.hosts import data_parallel
from tests.huggingface import detectors


@pytest.fixture
def gpus(monkeypatch):
    """Returns a function that sets the number of "GPUs", all of which are the CPU."""
    construct, count = nn.DataParallel.__init__, []

    def pretend(model, module):
        construct(model, module)
        model.device_ids, model.output_device = list(range(count[-1])), 0
        model.dim, model.src_device_obj = 0, torch.device('cpu')

    def scatter(devices, _, dim, tensor):
        return tensor.chunk(len(devices), dim) if len(tensor) else (tensor,) * len(devices)

    def run(_, replicas, inputs, kwargs):
        return [replica(*own, **more) for replica, own, more in zip(replicas, inputs, kwargs)]

    monkeypatch.setattr(nn.DataParallel, '__init__', pretend)
    monkeypatch.setattr(nn.DataParallel, 'replicate', lambda _, module, ids: [module] * len(ids))
    monkeypatch.setattr(nn.DataParallel, 'parallel_apply', run)
    monkeypatch.setattr(_functions.Scatter, 'apply', scatter)
    monkeypatch.setattr(
        _functions.Gather, 'apply', lambda _, dim, *parts: torch.cat(torch.atleast_1d(parts), dim)
    )
    monkeypatch.setattr(data_parallel, 'move', lambda tensor, _: tensor)
    return count.append


def batch_of(boxes):
    return detectors.collate([detectors.sample(i, count) for i, count in enumerate(boxes)])


def spy_on(model):
    calls = []
    model.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    return calls


def test_stock_fails_in_the_matcher(gpus):
    gpus(2)
    model = detectors.detr()
    calls, batch = spy_on(model), batch_of([2, 2, 2, 2])
    with pytest.raises(IndexError, match='out of bounds'):
        nn.DataParallel(model)(**batch)
    assert len(calls[0]['pixel_values']) == 2
    assert [len(label['boxes']) for label in calls[0]['labels']] == [1, 1, 1, 1]


def test_stock_trains_on_half_the_boxes_of_a_short_last_batch(gpus):
    gpus(2)
    model = detectors.detr()
    calls = spy_on(model)
    assert nn.DataParallel(model)(**batch_of([4])).loss.isfinite().all()
    assert [len(label['boxes']) for call in calls for label in call['labels']] == [2]


@pytest.mark.parametrize('replicas', [2, 3, 4])
@pytest.mark.parametrize('boxes', [[2, 3, 0, 1, 2, 2, 0, 4], [2, 2, 2, 2], [0, 0, 3, 1, 2], [1]])
def test_each_replica_gets_its_own_targets(gpus, replicas, boxes):
    gpus(replicas)
    model, batch = detectors.detr().eval(), batch_of(boxes)
    whole = model(**batch)
    calls = spy_on(model)
    outputs = mmddp_guard.SampleDataParallel(model)(**batch)
    pairs = [pair for call in calls for pair in zip(call['pixel_values'], call['labels'])]
    assert all(len(call['pixel_values']) == len(call['labels']) for call in calls)
    assert len(pairs) == len(boxes)
    for (image, label), own_image, own in zip(pairs, batch['pixel_values'], batch['labels']):
        assert torch.equal(image, own_image)
        assert all(torch.equal(label[key], own[key]) for key in own)
    assert type(outputs) is type(whole)
    assert torch.allclose(outputs.logits, whole.logits, atol=1e-5)
    assert outputs.loss.tolist() == [model(**call).loss.item() for call in list(calls)]


def test_outputs_that_differ_between_replicas(gpus):
    gpus(2)
    model = mmddp_guard.SampleDataParallel(detectors.rt_detr().train())
    outputs = model(**batch_of([0, 0, 2, 1]))
    assert outputs.loss.shape == (2,)
    assert {len(value) for key, value in outputs.loss_dict.items() if '_dn_' in key} == {1}
    assert len(outputs.logits) == 4
    outputs.loss.mean().backward()
    assert model.module.model.denoising_class_embed.weight.grad.abs().sum() > 0


@pytest.mark.parametrize('how', ['line', 'callback', 'added callback'])
def test_the_trainer_trains_and_evaluates(gpus, how, tmp_path):
    gpus(2)
    samples = [detectors.sample(index, index % 3) for index in range(7)]
    model, callback = detectors.detr(), mmddp_guard.DDPGuardCallback()
    settings = dict(output_dir=str(tmp_path), per_device_eval_batch_size=2)
    trainer = detectors.trainer(model, samples, [callback] * (how == 'callback'), **settings)
    trainer.args._n_gpu, trainer._train_batch_size = 2, 2
    if how == 'line':
        mmddp_guard.split_by_sample(trainer)
    elif how == 'added callback':
        trainer.add_callback(callback)
    calls = spy_on(model)
    trainer.train()
    assert [len(call['labels']) for call in calls] == [1] * 7
    calls.clear()
    assert trainer.evaluate(samples)['eval_loss'] > 0
    assert [len(call['labels']) for call in calls] == [2, 2, 2, 1]
