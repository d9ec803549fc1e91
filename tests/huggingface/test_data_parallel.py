"""DETR and its real matcher under ``DataParallel``, on several GPUs."""

import functools

import pytest
import torch
from torch import nn

import mmddp_guard
from tests.huggingface import detectors
from tests.support import launch

pytestmark = pytest.mark.nccl_only


def in_a_process(test):
    """The process that runs pytest never starts CUDA."""

    @functools.wraps(test)
    def run(**arguments):
        if launch.run(0, torch.cuda.device_count)[0] < arguments.get('replicas', 2):
            pytest.skip('needs more GPUs')
        launch.run(0, _run, test.__name__, arguments)

    return run


def _run(name, arguments):
    globals()[name].__wrapped__(**arguments)


def on_gpu_0(batch):
    labels = [{key: value.cuda(0) for key, value in own.items()} for own in batch['labels']]
    return dict(pixel_values=batch['pixel_values'].cuda(0), labels=labels)


def batch_of(boxes):
    batch = detectors.collate([detectors.sample(i, count) for i, count in enumerate(boxes)])
    return on_gpu_0(batch)


def spy_on(model):
    calls = []
    model.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    return calls


@in_a_process
def test_stock_replicas_have_no_device():
    with pytest.raises(StopIteration):
        nn.DataParallel(detectors.detr().cuda(), [0, 1])(**batch_of([2, 2]))


class StockScatter(mmddp_guard.SampleDataParallel):
    """Gets past that, as stock does with transformers 4."""

    scatter, gather = nn.DataParallel.scatter, nn.DataParallel.gather


@in_a_process
def test_stock_fails_in_the_matcher():
    model = detectors.detr().cuda()
    calls, batch = spy_on(model), batch_of([2, 2, 2, 2])
    with pytest.raises((IndexError, RuntimeError), match=r'out of bounds|device-side assert'):
        StockScatter(model, [0, 1])(**batch)
    assert len(calls[0]['pixel_values']) == 2
    assert [len(label['boxes']) for label in calls[0]['labels']] == [1, 1, 1, 1]


@in_a_process
def test_stock_trains_on_half_the_boxes_of_a_short_last_batch():
    model = detectors.detr().cuda()
    calls = spy_on(model)
    assert StockScatter(model, [0, 1])(**batch_of([4])).loss.isfinite().all()
    assert [len(label['boxes']) for call in calls for label in call['labels']] == [2]


@pytest.mark.parametrize('replicas', [2, 3, 4])
@pytest.mark.parametrize('boxes', [[2, 3, 0, 1, 2, 2, 0, 4], [2, 2, 2, 2], [0, 0, 3, 1, 2], [1]])
@in_a_process
def test_each_replica_gets_its_own_targets(replicas, boxes):
    model, batch = detectors.detr().cuda().eval(), batch_of(boxes)
    whole = model(**batch)
    calls = spy_on(model)
    outputs = mmddp_guard.SampleDataParallel(model, range(replicas))(**batch)
    calls.sort(key=lambda call: call['pixel_values'].device.index)  # the replicas are threads
    pairs = [pair for call in calls for pair in zip(call['pixel_values'], call['labels'])]
    assert all(len(call['pixel_values']) == len(call['labels']) for call in calls)
    assert len(pairs) == len(boxes)
    for (image, label), own_image, own in zip(pairs, batch['pixel_values'], batch['labels']):
        assert torch.equal(image.cpu(), own_image.cpu())
        assert all(torch.equal(label[key].cpu(), own[key].cpu()) for key in own)
    assert type(outputs) is type(whole)
    assert torch.allclose(outputs.logits, whole.logits, atol=1e-5)
    assert outputs.loss.tolist() == pytest.approx(
        [model(**on_gpu_0(call)).loss.item() for call in list(calls)]
    )


@in_a_process
def test_outputs_that_differ_between_replicas():
    model = mmddp_guard.SampleDataParallel(detectors.rt_detr().cuda().train(), [0, 1])
    outputs = model(**batch_of([0, 0, 2, 1]))
    assert outputs.loss.shape == (2,)
    assert {len(value) for key, value in outputs.loss_dict.items() if '_dn_' in key} == {1}
    assert len(outputs.logits) == 4
    outputs.loss.mean().backward()
    assert model.module.model.denoising_class_embed.weight.grad.abs().sum() > 0


@pytest.mark.parametrize('how', ['line', 'callback', 'added callback'])
@in_a_process
def test_the_trainer_trains_and_evaluates(how, tmp_path):
    torch.cuda.device_count = lambda: 2  # the Trainer takes all that there are
    samples = [detectors.sample(index, index % 3) for index in range(7)]
    model, callback = detectors.detr(), mmddp_guard.DDPGuardCallback()
    settings = dict(output_dir=str(tmp_path), per_device_eval_batch_size=2)
    trainer = detectors.trainer(model, samples, [callback] * (how == 'callback'), **settings)
    if how == 'line':
        mmddp_guard.split_by_sample(trainer)
    elif how == 'added callback':
        trainer.add_callback(callback)
    calls = spy_on(model)
    trainer.train()
    assert [len(call['labels']) for call in calls] == [1] * 7
    calls.clear()
    assert trainer.evaluate(samples)['eval_loss'] > 0
    assert [len(call['labels']) for call in calls] in ([2, 2, 2, 1], [2, 2, 1, 2])
