"""What the guard says: repairs, unused parameters, and the protection that is off."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard, GuardError
from tests.support import launch, loop, toy
from tests.support.checks import Messages, assert_identical, assert_matches_replay
from tests.support.toy import BACKGROUND, HEALTHY, Setup, plan_with, without

needs_torch_2 = pytest.mark.skipif(not hasattr(torch, 'compile'), reason='needs torch 2')


def test_first_repair_of_each_kind_and_the_count():
    plan = plan_with(without('loss_box'), 3, steps=[1, 2], ranks=[1, 2], length=6)
    plan[4][0] = {}
    speaker, *others = launch.run(3, loop.train, Setup('torch'), plan)
    start, first, second, count = speaker.messages
    assert start == 'mmddp_guard: guarding losses and gradients, 3 ranks.'
    assert first.splitlines() == [
        'mmddp_guard: repaired step 2. Training goes on with exact gradients.',
        '  ranks 1,2 had no value for loss_box',
        '  ranks 1,2 left these parameters without a gradient:',
        '      heads.loss_box: weight, bias',
        '  Later repairs of these kinds are only counted.',
    ]
    assert 'repaired step 5.' in second
    assert 'rank 0 had no loss with a graph' in second
    assert 'rank 0 ran a synchronised layer' in second
    assert '      kernel.1.1: weight, bias' in second
    assert count == (
        'mmddp_guard: repaired 3 of 6 steps (missing keys: 3, no loss to differentiate: 1, '
        'unused parameters: 3, SyncBN outside the loss: 1).'
    )
    assert [result.messages for result in others] == [[], []]


def test_healthy_run_reports_no_repair():
    speaker, _ = launch.run(2, loop.train, Setup('torch'), [[HEALTHY] * 2] * 3)
    assert speaker.messages[1:] == ['mmddp_guard: repaired 0 of 3 steps.']


def test_part_that_all_ranks_skip_under_find_unused_parameters_is_no_repair():
    plan = plan_with(BACKGROUND, 2, ranks=[0, 1])
    speaker, _ = launch.run(2, loop.train, Setup(find_unused=True), plan)
    assert speaker.messages[1:] == ['mmddp_guard: repaired 0 of 5 steps.']


@pytest.mark.parametrize(('length', 'warned_at'), [(3, 3), (210, 200)])
def test_parameter_that_no_rank_ever_uses(length, warned_at):
    plan = [[without('loss_mask', 'loss_box'), without('loss_mask')]] * length
    speaker, _ = launch.run(2, loop.train, Setup(), plan)
    (warning,) = [line for line in speaker.messages if 'no rank has used' in line]
    assert f'2 parameters in {warned_at} steps' in warning
    assert warning.splitlines()[1:] == ['      heads.loss_mask: weight, bias']


def unguardable(kind):
    net = toy.Net(Setup()).to(launch.device())
    if kind == 'static_graph':
        return loop.wrap(net, static_graph=True)
    if kind == 'FSDP':
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(net, device_id=launch.device())
    return net


def train_unguardable(kind, guarded):
    messages, model = Messages(), unguardable(kind)
    optimizer = torch.optim.SGD(model.parameters(), **toy.SGD)
    guard = Guard(model, optimizer) if guarded else None
    for step in range(3):
        x = toy.inputs(step, loop.rank(), torch.float64).to(launch.device())
        loss, log_vars = (guard.parse_losses if guard else loop.per_key_parser)(model(x, HEALTHY))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if guard:
        with pytest.raises(GuardError, match='no loss with a graph, and gradient repair is off'):
            guard.parse_losses({'loss': None})[0].backward()
        guard.close()
    return toy.weights_of(model), dict(log_vars), messages.lines


@pytest.mark.parametrize(
    ('kind', 'named'),
    [
        pytest.param('static_graph', 'static_graph', marks=needs_torch_2),
        pytest.param(
            'FSDP',
            'FSDP',
            marks=pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs FSDP on the CPU'),
        ),
        ('bare', 'Net, which is not a DistributedDataParallel'),
    ],
)
def test_what_cannot_be_guarded_is_said_in_one_line_and_left_alone(kind, named):
    stock, guarded = (launch.run(2, train_unguardable, kind, on)[0] for on in (False, True))
    assert_identical(guarded[0], stock[0])
    assert guarded[1] == pytest.approx(stock[1])
    assert guarded[2][0].startswith(f'mmddp_guard: gradient repair is OFF with {named}:')
    assert '\n' not in guarded[2][0]


def start_on_deepspeed():
    class DeepSpeedEngine(nn.Linear):  # DeepSpeed needs a GPU; the guard goes by this name alone
        pass

    messages = Messages()
    Guard(DeepSpeedEngine(1, 1)).close()
    return messages.lines


def test_deepspeed_is_named():
    assert 'gradient repair is OFF with DeepSpeed' in launch.run(2, start_on_deepspeed)[0][0]


def train_with_join(guarded):
    job = loop.ToyJob(Setup(), guarded)
    with job.model.join():
        for step in range(2 + 2 * loop.rank()):
            if guarded:
                job.step(step, HEALTHY)
            else:
                toy.plain_total(job.forward(step, HEALTHY)).backward()
                job.update()
    return job.finish()


def test_join_with_uneven_batches_is_left_alone():
    stock, guarded = (launch.run(2, train_with_join, on) for on in (False, True))
    assert_identical(guarded[0].weights, stock[0].weights)
    assert 'gradient repair is OFF with join()' in guarded[0].messages[1]


def patchable_things(model):
    owners = [dist.ProcessGroup, type(model.reducer), torch.autograd.Function]
    owners += [torch.autograd.Variable, *torch.cuda.amp.GradScaler.__mro__, model, model.module]
    return [dict(vars(owner)) for owner in owners]


def close_and_start_again(plan):
    job = loop.ToyJob(Setup(), guarded=False)
    before = patchable_things(job.model)
    first = job.guard = Guard(job.model, job.optimizer)
    with pytest.raises(GuardError, match='has a Guard already'):
        Guard(job.model, job.optimizer)
    job.step(0, plan[0][loop.rank()])
    first.close()
    first.close()
    with pytest.raises(GuardError, match='closed'):
        first.parse_losses({})
    after = patchable_things(job.model)
    for old, new in zip(before[:-2], after[:-2]):
        assert old == new
    assert [list(things) for things in before] == [list(things) for things in after]

    job.guard = None
    job.step(1, plan[1][loop.rank()])
    job.guard = Guard(job.model, job.optimizer)
    return job.run(plan, start=2).finish()


def test_close_undoes_every_patch_and_a_new_guard_may_follow():
    plan = plan_with(BACKGROUND, 2, steps=[0, 2, 4])
    assert_matches_replay(launch.run(2, close_and_start_again, plan), Setup(), plan)
