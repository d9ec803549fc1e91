"""RT-DETRv2 on background batches: in an unedited script, and under the Trainer."""

import datetime
import gc
import json
import os
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.huggingface import detectors, rt_detr_script
from tests.scripts.loops import unedited
from tests.support import checks, gpu, launch, stack, toy, verdicts
from tests.support.launchers import Command
from tests.support.marks import slow

BACKGROUNDS = (3, 7)  # rank 1's second and last batch


def test_an_unedited_script_ends_as_with_find_unused_parameters():
    outcomes = launch.attempt(2, unedited, rt_detr_script.train, False)
    assert 'denoising_class_embed: weight' in launch.report(outcomes)
    for outcome, expected in zip(outcomes, launch.run(2, rt_detr_script.train, True)):
        checks.assert_identical(outcome.value, expected)


@pytest.mark.slow
def test_the_same_under_torchrun(tmp_path):
    launcher = [sys.executable, '-m', 'torch.distributed.run', '--standalone', '--nproc_per_node=2']
    script = stack.ROOT / 'tests/huggingface/rt_detr_script.py'
    with Command([*launcher, '-m', 'mmddp_guard.run', script, 'weights'], tmp_path) as job:
        assert job.wait() == 0
    expected, _ = launch.run(2, rt_detr_script.train, True)
    checks.assert_identical(torch.load(tmp_path / 'weights1'), expected)


@pytest.mark.slow
def test_the_script_fails_unguarded():
    outcomes = launch.attempt(2, rt_detr_script.train, False, group_timeout=10)
    assert all(outcome.status for outcome in outcomes)


def train(options, spoil=None, resume=None, scaler=False, **arguments):
    """``options`` is None for a run without the callback."""
    from mmddp_guard import DDPGuardCallback

    os.environ['LOCAL_WORLD_SIZE'] = '2'
    samples = [detectors.sample(index, 0 if index in BACKGROUNDS else 2) for index in range(8)]
    model = detectors.rt_detr()

    def spoil_the_loss(_, __, inputs, outputs):
        if torch.equal(inputs['pixel_values'][0].cpu(), samples[5]['pixel_values']):
            if spoil == 'raise':
                raise ValueError('bad sample')
            outputs['loss'] = outputs['loss'] * float('nan')

    if spoil:
        model.register_forward_hook(spoil_the_loss, with_kwargs=True)
    callbacks = [] if options is None else [DDPGuardCallback(**options)]
    arguments.setdefault('ddp_find_unused_parameters', options is None)
    trainer = detectors.trainer(
        model, samples, callbacks, fp16=scaler and launch.on_gpu(), **arguments
    )
    if scaler:  # accelerate makes one only for a GPU, and its first scale overflows
        trainer.accelerator.scaler = torch.amp.GradScaler(launch.device().type, init_scale=4.0)
        assert trainer.accelerator.scaler.is_enabled()
    trainer.train(resume_from_checkpoint=resume)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return toy.weights_of(model), trainer.state.log_history


@pytest.mark.on_nccl('the Trainer moves and casts the batch itself')
@pytest.mark.parametrize(
    'arguments',
    [
        dict(gradient_accumulation_steps=2, bf16=True, save_strategy='steps', save_steps=1),
        slow({}),
        slow(dict(scaler=True)),
    ],
    ids=str,
)
def test_the_trainer_ends_as_with_find_unused_parameters(arguments):
    outcomes = launch.attempt(2, train, {}, **arguments)
    assert 'denoising_class_embed: weight' in outcomes[0].output, launch.report(outcomes)
    for outcome, (expected, _) in zip(outcomes, launch.run(2, train, None, **arguments)):
        weights, history = outcome.value
        checks.assert_identical(weights, expected)
        assert history[-2]['guard/repairs'] == 2


@pytest.mark.slow
def test_the_trainer_fails_unguarded():
    outcomes = launch.attempt(2, train, None, ddp_find_unused_parameters=False, group_timeout=10)
    assert all(outcome.status for outcome in outcomes)


def test_a_nan_stops_the_trainer_and_it_resumes(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, {}, 'nan')
    assert 'rank 1 had a non-finite loss at step 3 (update 3 of 4)' in stop.text
    assert "rank 1's batch had ground truth: image_id 105" in stop.text
    path = stop.verdict['checkpoint']['path']
    assert f'resume_from_checkpoint={path!r}' in stop.output
    (weights, history), _ = launch.run(2, train, {}, resume=path)
    assert [entry['step'] for entry in history if 'loss' in entry] == [1, 2, 3, 4]
    saved = torch.load(os.path.join(path, 'pytorch_model.bin'))
    assert 0 < max((weights[name] - saved[name]).abs().max() for name in weights) < 2e-3


def _updates_and_history(*args, **kwargs):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    updates = []
    register_optimizer_step_post_hook(lambda *_: updates.append(dist.get_rank()))
    return (*train(*args, **kwargs), len(updates))


@pytest.mark.parametrize(
    ('spoil', 'arguments', 'updates'),
    [
        ('raise', dict(gradient_accumulation_steps=2), 1),
        slow('nan', {}, 3),
        slow('nan', dict(gradient_accumulation_steps=3), 1),
        slow('raise', dict(scaler=True), 3),
    ],
)
def test_the_trainer_drops_a_bad_step(spoil, arguments, updates):
    ranks = launch.run(2, _updates_and_history, dict(on_bad_step='skip'), spoil, **arguments)
    for weights, history, count in ranks:
        assert count == updates
        assert history[-2]['guard/drops'] == 1
        checks.assert_identical(weights, ranks[0][0])


def _fails_then_trains_anew():
    """As a search for the largest batch does, on every rank."""
    from mmddp_guard import DDPGuardCallback

    def fail(*_):
        raise ValueError('too large')

    os.environ['LOCAL_WORLD_SIZE'] = '2'
    model, samples = detectors.rt_detr(), [detectors.sample(index, 2) for index in range(4)]
    model.register_forward_pre_hook(fail)
    with pytest.raises(ValueError, match='too large'):
        detectors.trainer(model, samples, [DDPGuardCallback()]).train()
    return train({})


@pytest.mark.slow
def test_a_new_trainer_after_one_that_failed():
    for _, history in launch.run(2, _fails_then_trains_anew):
        assert history[-2]['guard/repairs'] == 2


def is_model_freed_after_fp16():
    from mmddp_guard import DDPGuardCallback

    samples = [detectors.sample(index, 2) for index in range(4)]
    trainer = detectors.trainer(detectors.rt_detr(), samples, [DDPGuardCallback()], fp16=True)
    trainer.train()
    held = [weakref.ref(part) for part in (trainer.model, trainer.optimizer.optimizer)]
    del trainer
    gc.collect()
    return [part() is None for part in held]


@pytest.mark.nccl_only
def test_fp16_leaks_neither_model_nor_optimizer():
    assert launch.run(2, is_model_freed_after_fp16) == [[True, True]] * 2


def timeout_in_training(**arguments):
    """The Trainer makes the group, and passes ``ddp_timeout`` whether or not it was set."""
    from mmddp_guard import DDPGuardCallback

    seconds, seen = arguments.get('ddp_timeout', 1800), []
    backend = dist.group.WORLD._get_backend(launch.device())
    backend._set_default_timeout(datetime.timedelta(seconds=seconds))
    model, samples = detectors.rt_detr(), [detectors.sample(index, 2) for index in range(2)]
    model.register_forward_pre_hook(lambda *_: seen.append(backend.options._timeout))
    detectors.trainer(model, samples, [DDPGuardCallback()], **arguments).train()
    return seen[0].total_seconds()


@pytest.mark.nccl_only
def test_only_the_trainers_default_timeout_is_lifted():
    assert launch.run(2, timeout_in_training)[0] > 86400
    assert launch.run(2, timeout_in_training, ddp_timeout=900) == [900, 900]


def train_into_a_dead_link():
    from mmddp_guard import DDPGuardCallback

    model, samples = detectors.rt_detr(), [detectors.sample(index, 2) for index in range(8)]
    unread = dict(logging_nan_inf_filter=False, logging_steps=100)  # so the host runs ahead
    saving = dict(save_strategy='steps', save_steps=2)
    trainer = detectors.trainer(model, samples, [DDPGuardCallback()], **unread, **saving)

    def cut(*_):
        if trainer.state.global_step == 2:
            gpu.cut_link(noticed=True)

    model.register_forward_hook(cut)
    trainer.train()


@pytest.mark.nccl_only
@pytest.mark.softgpu_only
def test_checkpoint_of_a_trainer_that_ran_ahead(tmp_path):
    checkpoint = verdicts.stop(tmp_path, 2, train_into_a_dead_link).verdict['checkpoint']
    assert checkpoint['step'] == 2, checkpoint['text']
    folders = Path(checkpoint['path']), tmp_path / 'out' / 'checkpoint-2'
    for name in ('optimizer.pt', 'scheduler.pt'):
        saved, expected = (torch.load(folder / name, map_location='cpu') for folder in folders)
        torch.testing.assert_close(
            saved.pop('state', {}), expected.pop('state', {}), rtol=0, atol=0
        )
        assert saved == expected
    assert json.loads((folders[0] / 'trainer_state.json').read_text())['global_step'] == 2
