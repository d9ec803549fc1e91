"""A NaN on a GPU that is behind its host: no update is made, and no line of the loop runs on."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard, GuardError
from mmddp_guard.backend import tensors
from tests.support import gpu, launch, loop, verdicts
from tests.support.job import Job, at, batch, squares

NAN, BAD_STEP = float('nan'), 4
OPTIMIZERS = {
    'SGD': lambda own: torch.optim.SGD(own, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    'AdamW': lambda own: torch.optim.AdamW(own, 0.1, amsgrad=True),
    'fused Adam': lambda own: torch.optim.Adam(own, 0.1, fused=True),
}


def spoil(loss, how):
    if how == 'gradient':
        loss.register_hook(lambda gradient: gradient * NAN)
    return {'loss': loss * NAN, 'loss alone': loss + float('inf')}.get(how, loss)


def train(how='', steps=7, guarded=True, optimizer='AdamW', mends=False, end=None):
    """The GPU is behind the host at every update. Rank 1 has the bad step."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    job = Job(guarded, net, dict(broadcast_buffers=False), OPTIMIZERS[optimizer])
    model, optimizer, guard = job.model, job.optimizer, job.guard
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    batches = [batch(step) for step in range(steps + 1)]
    for step in range(1, steps + 1):
        with job.in_step():
            if guard:
                guard.note_images([f'{step}-{dist.get_rank()}.jpg'])
            gpu.occupy(0.1)
            loss = spoil(model(batches[step]).square().mean(), how * at(1, BAD_STEP, step))
            loss = job.parse(loss)
            optimizer.zero_grad()
            loss.backward()
            for parameter in (
                net[2].parameters() if how == 'later' and at(1, BAD_STEP, step) else ()
            ):
                parameter.grad.mul_(NAN)
            for parameter in net.parameters() if mends else ():
                parameter.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
        schedule.step()
        if end == 'save' and not dist.get_rank():
            with open('last.pth', 'wb') as file:
                torch.save(net.state_dict(), file)
    if guard and end != 'exit':
        guard.close()
    return end or tensors.moved_to_host(
        dict(model=net.state_dict(), optimizer=optimizer.state_dict())
    )


def assert_saved_the_step_before(stop, **setup):
    checkpoint = stop.verdict['checkpoint']
    assert (checkpoint['saved'], checkpoint['step']) == (True, BAD_STEP - 1), stop.output
    saved = torch.load(checkpoint['path'])
    expected = launch.run(2, train, steps=BAD_STEP - 1, guarded=False, **setup)[checkpoint['rank']]
    torch.testing.assert_close({key: saved[key] for key in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ('how', 'words', 'setup'),
    [
        ('loss', 'had loss = nan', dict(optimizer='SGD')),
        ('loss alone', 'had loss = inf', {}),
        ('gradient', 'not finite, from a finite loss', {}),
        ('gradient', 'not finite, from a finite loss', dict(optimizer='fused Adam')),
        ('later', 'became NaN or infinite after backward', {}),
        ('loss', 'had loss = nan', dict(steps=BAD_STEP)),
    ],
    ids=str,
)
def test_bad_update_is_not_made(how, words, setup, tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, how, **setup)
    assert [stop.verdict[key] for key in ('kind', 'culprits', 'step')] == [
        'nonfinite',
        [1],
        BAD_STEP,
    ]
    assert words in stop.text
    assert f'{BAD_STEP}-1.jpg' in stop.text
    setup.pop('steps', None)
    assert_saved_the_step_before(stop, **setup)


def test_without_the_guard_the_weights_are_lost():
    weights = launch.run(2, train, 'gradient', guarded=False)[0]['model']
    assert weights['2.weight'].isnan().all()


def test_the_loops_last_checkpoint_keeps_the_last_good_step(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, 'loss', end='save')
    assert stop.verdict['kind'] == 'nonfinite'
    expected = launch.run(2, train, steps=BAD_STEP - 1, guarded=False)[0]['model']
    saved = torch.load(tmp_path / 'last.pth', map_location='cpu')
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


@pytest.mark.parametrize('how', ['loss', 'loss alone'])
def test_a_script_that_just_ends_gets_the_verdict_of_its_last_step(how, tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, how, BAD_STEP, end='exit')
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('nonfinite', [1])


def edit_one_weight(steps, at_steps, guarded=True):
    job = Job(guarded)

    def loss(model, step):
        total = squares(model, step)
        gpu.occupy(0.5)
        return spoil(total, 'loss' * at(1, BAD_STEP, step))

    job.train(loss, steps, after=lambda step: step in at_steps and job.net[2].weight.data.mul_(0.9))
    job.finish()
    return tensors.moved_to_host(job.net.state_dict())


@pytest.mark.parametrize('at_steps', [range(9), [BAD_STEP]], ids=['every step', 'once'])
def test_an_edit_after_the_bad_update_reaches_no_checkpoint(at_steps, tmp_path):
    checkpoint = verdicts.stop(tmp_path, 2, edit_one_weight, 7, at_steps).verdict['checkpoint']
    expected = launch.run(2, edit_one_weight, BAD_STEP - 1, at_steps, False)[0]
    torch.testing.assert_close(torch.load(checkpoint['path'])['model'], expected, rtol=0, atol=0)


def backward_twice(mends, accumulates):
    """The NaN is the last rank's, in the second backward of a step or in the first of a window."""
    model = loop.wrap(nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard, x = Guard(model, optimizer, '.'), torch.ones(2, 8).cuda()
    for step in range(1, 9):
        is_local = accumulates and step % 2
        with guard.step(), model.no_sync() if is_local else contextlib.nullcontext():
            for is_last in [False, True][accumulates:]:
                is_bad = step == 5 and is_last and loop.rank() == dist.is_initialized()
                total, logs = guard.parse_losses({'loss': spoil(model(x).sum(), 'loss' * is_bad)})
                total.backward()
            for parameter in model.parameters() if mends else ():
                parameter.grad.nan_to_num_(0, 0, 0)
            if not is_local:
                optimizer.step()
                optimizer.zero_grad()
        len(logs)
    guard.close()


@pytest.mark.parametrize('size', [0, 2])
def test_a_loop_may_mend_the_nan_of_its_second_backward(size, tmp_path):
    outcomes = verdicts.run(tmp_path, size, backward_twice, mends=True, accumulates=False)
    assert {outcome.status for outcome in outcomes} == {0}, launch.report(outcomes)
    assert 'It reached no update' in outcomes[0].output


def test_a_good_update_does_not_excuse_the_nan_that_follows_it(tmp_path):
    stop = verdicts.stop(tmp_path, 2, backward_twice, mends=False, accumulates=True)
    assert 'rank 1 had a non-finite loss at step 5' in stop.text
    assert 'It reached no update' not in stop.output


@pytest.mark.parametrize(
    'setup',
    [dict(optimizer='SGD'), dict(how='loss', mends=True)],
    ids=str,
)
def test_healthy_or_mended_run_is_bit_identical(setup):
    stock, guarded = (launch.run(3, train, guarded=on, **setup) for on in (False, True))
    torch.testing.assert_close(guarded, stock, rtol=0, atol=0)


def alone():
    model = nn.Linear(2, 2).cuda()
    optimizer = OPTIMIZERS['AdamW'](model.parameters())
    guard, x, seen = Guard(model, optimizer, '.'), torch.ones(2).cuda(), []
    with pytest.raises(GuardError, match='non-finite loss at step 4'):
        for step in range(1, 9):
            seen.append(model.weight.detach().clone())
            with guard.step():
                gpu.occupy(0.1)
                loss = spoil(model(x).sum(), 'loss' * (step == BAD_STEP))
                optimizer.zero_grad()
                guard.parse_losses({'loss': loss})[0].backward()
                optimizer.step()
    guard.release()
    return model.weight.equal(seen[BAD_STEP - 1]), int(optimizer.state[model.weight]['step'])


def test_one_process_is_left_with_the_state_before_the_bad_step():
    assert launch.run(0, alone) == [(True, BAD_STEP - 1)]
