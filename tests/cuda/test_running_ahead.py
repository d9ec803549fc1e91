"""The host queues an update before it knows that the step is finite, and a bad one is undone."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard, GuardError
from mmddp_guard.backend import tensors
from mmddp_guard.recovery import backup
from tests.programs.small import at, batch
from tests.support import gpu, launch, loop, verdicts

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


def train(
    how='', steps=7, guarded=True, optimizer='AdamW', undo='on the GPU', mends=False, end=None
):
    """The GPU is behind the host at every update. Rank 1 has the bad step."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    net[0].bias.requires_grad_(undo != 'by the host')
    if undo == 'without memory':
        backup.Backup.take = lambda _: None
    model, optimizer = (
        loop.wrap(net, broadcast_buffers=False),
        OPTIMIZERS[optimizer](net.parameters()),
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    guard = Guard(model, optimizer, '.') if guarded else None
    batches = [batch(step) for step in range(steps + 1)]
    for step in range(1, steps + 1):
        with guard.step() if guard else contextlib.nullcontext():
            if guard:
                guard.note_images([f'{step}-{dist.get_rank()}.jpg'])
            gpu.occupy(0.1)
            loss = spoil(model(batches[step]).square().mean(), how * at(1, BAD_STEP, step))
            loss = guard.parse_losses({'loss': loss})[0] if guard else loss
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
    if end == 'save':
        torch.save(net.state_dict(), 'own.pth')
    if guard and end != 'exit':
        guard.close()
    return tensors.moved_to_host(dict(model=net.state_dict(), optimizer=optimizer.state_dict()))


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
        ('gradient', 'not finite, from a finite loss', dict(undo='by the host')),
        ('loss', 'had loss = nan', dict(undo='without memory')),
        ('loss', 'had loss = nan', dict(steps=BAD_STEP)),
    ],
    ids=str,
)
def test_bad_update_is_undone(how, words, setup, tmp_path):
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


def test_no_peer_builds_on_an_update_that_one_rank_has_undone(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, 'later')
    checkpoint = stop.verdict['checkpoint']
    assert (stop.verdict['culprits'], checkpoint['step'] <= BAD_STEP) == ([1], True), stop.output
    expected = launch.run(2, train, steps=checkpoint['step'], guarded=False)[checkpoint['rank']]
    torch.testing.assert_close(
        torch.load(checkpoint['path'])['model'], expected['model'], rtol=0, atol=0
    )


def test_the_users_own_save_waits_for_the_check(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, 'loss', BAD_STEP, end='save')
    assert stop.verdict['kind'] == 'nonfinite'
    assert not (tmp_path / 'own.pth').exists()


def test_a_script_that_just_ends_hears_of_its_last_step(tmp_path):
    output = launch.report(verdicts.run(tmp_path, 2, train, 'loss', BAD_STEP, end='exit'))
    assert f'step {BAD_STEP}' in output
    assert 'finite' in output


@pytest.mark.parametrize(
    'setup',
    [dict(optimizer='SGD'), dict(undo='by the host'), dict(how='loss', mends=True)],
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


def step_with_a_stuck_gpu(amp, accumulates):
    """Returns whether the GPU was still in the step's first kernel when the step had ended."""
    model = loop.wrap(nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters(), fused=amp or None)
    guard, x = Guard(model, optimizer), batch(0)
    scaler, reached = torch.amp.GradScaler(enabled=amp), torch.cuda.Event()
    for window in range(4):
        gpu.occupy(10 if window == 3 else 0.2)
        reached.record()
        for updates in [False, True][not accumulates :]:
            with guard.step(), contextlib.nullcontext() if updates else model.no_sync():
                scaler.scale(guard.parse_losses({'loss': model(x).sum()})[0]).backward()
                if updates:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
    is_ahead = not reached.query()
    guard.close()
    return is_ahead


@pytest.mark.parametrize(('amp', 'accumulates'), [(False, False), (True, True)])
def test_a_step_does_not_wait_for_its_own_kernels(amp, accumulates):
    assert launch.run(2, step_with_a_stuck_gpu, amp, accumulates) == [True] * 2
