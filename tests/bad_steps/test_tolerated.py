"""What goes on after a NaN, and what the guard says where one of its parts cannot work."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import backend
from mmddp_guard.comm import timed
from mmddp_guard.step.buffers import BufferCopier
from tests.scripts.loops import unedited
from tests.support import launch, loop, toy, verdicts
from tests.support.checks import as_text
from tests.support.job import Job, at, batch, mlp, ones, squares

NAN = float('nan')
needs_scaler = pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler')


def find_a_learning_rate():
    job = Job(False, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)))
    start = copy.deepcopy(job.net.state_dict())
    for tries in range(60):
        job.optimizer = torch.optim.SGD(job.net.parameters(), 1e-3 * 3**tries)
        if 'nan' in job.train(steps=1).finish():
            break
    job.net.load_state_dict(start)
    job.optimizer = torch.optim.SGD(job.net.parameters(), 0.01)
    return tries, job.train().finish()


def test_a_learning_rate_finder_ends_on_stocks_weights(tmp_path):
    options = dict(on_bad_step='warn', drift_interval=1)
    outcomes = launch.attempt(2, unedited, find_a_learning_rate, options=options)
    stock, output = launch.run(2, find_a_learning_rate), launch.report(outcomes)
    assert [outcome.value for outcome in outcomes] == stock, output
    assert stock[0][0] < 59
    assert output.count("as on_bad_step='warn' asks") == 1
    assert verdicts.stop(tmp_path, 2, unedited, find_a_learning_rate).verdict['kind'] == 'nonfinite'


def repair_and_then_skip_a_call():
    net = nn.ModuleList([mlp(), mlp()])
    net.forward = lambda x, both: sum(head(x) for head in net[: 2 if both else 1])

    def loss(model, step):
        if not at(1, 4, step):
            dist.all_reduce(ones(3))
        return model(batch(step), not at(1, 2, step)).sum()

    Job(net=net, on_bad_step='warn').train(loss)


def test_warn_still_repairs_and_gives_verdicts(tmp_path):
    stop = verdicts.stop(tmp_path, 2, repair_and_then_skip_a_call)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('mismatch', [1])
    assert 'repaired step 2' in stop.output
    assert stop.verdict['checkpoint']['step'] == 3


class Masked(nn.Module):
    """It fills its mask in the first forward, where a scaler's first overflow comes too."""

    def __init__(self):
        super().__init__()
        self.register_buffer('mask', torch.zeros(4))
        self.body = nn.Sequential(nn.BatchNorm1d(8), mlp())

    def forward(self, x):
        self.mask[0] = float('-inf')
        return (self.body(x) + self.mask).softmax(1)


def overflow_at_first(guarded):
    job = Job(guarded, Masked())
    scaler = torch.amp.GradScaler(launch.device().type, 2.0**127, backoff_factor=2.0**-60)

    def update(_):
        scaler.step(job.optimizer)
        scaler.update()
        return False

    job.train(lambda m, step: scaler.scale(squares(m, step) * 1e4), before_update=update)
    return job.finish(), scaler.get_scale()


@needs_scaler
def test_a_usual_overflow_changes_no_buffer():
    stock, guarded = (launch.run(2, overflow_at_first, on) for on in (False, True))
    assert guarded == stock
    assert stock[0][1] < 2.0**127


def skip_by_hand_with_statistics():
    job = Job(net=nn.Sequential(nn.BatchNorm1d(8), mlp()), ddp=dict(broadcast_buffers=False))
    return job.train(
        lambda model, step: model(batch(step) * (NAN if at(1, 3, step) else 1)).sum(),
        before_update=lambda step: step != 3,
    ).finish()


def test_statistics_are_put_back_where_the_loop_skips_the_update():
    outcomes = launch.attempt(2, skip_by_hand_with_statistics)
    assert ['nan' in outcome.value for outcome in outcomes] == [False, False]
    assert 'rank 1 put back statistics' in outcomes[1].output


def spoil_late(seconds, outside):
    """Rank 1 alone has the NaN, after backward. The update may be outside the step's block."""
    job = Job(on_bad_step='skip')
    timed.SECONDS = timed.PATIENT_SECONDS = 0.1 if seconds else launch.DEADLINE

    def before_update(step):
        if at(1, 3, step):
            job.net[0].bias.grad.mul_(NAN)
            time.sleep(seconds)
        return not outside

    job.train(before_update=before_update, after=lambda _: outside and job.optimizer.step())
    return job.finish()


def without_step_3():
    return Job(False).train(before_update=lambda step: step != 3).finish()


@pytest.mark.parametrize('outside', [False, True])
def test_one_ranks_nan_at_the_update_is_dropped_on_all(outside):
    assert launch.run(3, spoil_late, 0, outside) == launch.run(3, without_step_3)


def test_no_rank_drops_a_step_that_another_has_applied(tmp_path):
    stop = verdicts.stop(tmp_path, 2, spoil_late, 3, False)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('nonfinite', [1])
    assert 'the other ranks had gone on to their update' in stop.text


def go_wrong_after_late_answers(what):
    job, group = Job(), dist.new_group()
    timed.SECONDS = 0.05

    def before_update(step):
        value, is_wrong = ones(1), at(1, 9, step)
        operator = dist.ReduceOp.MAX if is_wrong and what == 'collective' else dist.ReduceOp.SUM
        dist.all_reduce(value, operator, group)
        if is_wrong and what == 'rate':
            job.optimizer.param_groups[0]['lr'] = 0.01
        if step <= 5 and dist.get_rank():
            time.sleep(0.5)
        if step == 5:
            timed.SECONDS = launch.DEADLINE

    job.train(steps=12, before_update=before_update)


@pytest.mark.parametrize(('what', 'kind'), [('rate', 'drift'), ('collective', 'mismatch')])
def test_checks_go_on_after_late_answers(what, kind, tmp_path):
    verdict = verdicts.stop(tmp_path, 2, go_wrong_after_late_answers, what).verdict
    assert (verdict['kind'], verdict['step'], verdict['checkpoint']['step']) == (kind, 9, 8)


def update_on_rank_0_alone(guarded):
    job, waits, collect = Job(guarded), [], timed.Channel.collect_round
    timed.SECONDS = 0.01
    timed.Channel.collect_round = lambda *args: (
        waits.append(args[2] == 'report' and args[1]) or collect(*args)
    )

    def update(_):
        if not dist.get_rank():
            job.optimizer.step()
        for parameter in job.net.parameters():
            dist.broadcast(parameter.data, 0)
        return False

    return job.train(steps=64, before_update=update).finish(), sum(map(bool, waits))


def test_a_rank_that_never_reports_is_waited_for_ever_more_rarely():
    (weights, waits), _ = launch.run(2, update_on_rank_0_alone, True)
    assert weights == launch.run(2, update_on_rank_0_alone, False)[0][0]
    assert 4 <= waits <= 10


def run_out_of_memory_in(owner, name):
    job, original = (
        Job(net=nn.Sequential(nn.BatchNorm1d(8), mlp())),
        getattr(owner or backend, name),
    )

    def allocate(*args, **kwargs):
        if at(1, 3, job.guard.steps):
            setattr(owner or backend, name, original)
            torch.empty(
                2**40 if launch.on_gpu() else 2**60, dtype=torch.uint8, device=launch.device()
            )
        return original(*args, **kwargs)

    setattr(owner or backend, name, allocate)
    job.train()


@pytest.mark.parametrize('place', [(None, 'finite_witnesses'), (BufferCopier, '_find_places')])
def test_running_out_of_memory_in_the_guard_is_the_jobs_error(place, tmp_path):
    stop = verdicts.stop(tmp_path, 2, run_out_of_memory_in, *place)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('crash', [1]), stop.output
    assert 'the guard has a bug' not in stop.output
    assert stop.verdict['checkpoint']['saved']


def train_on_a_torch_without(name, guarded):
    """The method is gone from its class, and DDP calls it under another name."""
    reducer, owners = (
        vars(dist)['Reducer'],
        [vars(dist)['Reducer'], nn.parallel.DistributedDataParallel],
    )
    owner = next(owner for owner in owners if hasattr(owner, name))
    method = vars(owner)[name]
    delattr(owner, name)
    if owner is reducer:
        reducer.__getattr__ = lambda self, asked: method.__get__(self) if asked == name else None
    return as_text(Job(guarded).train().finish())


@pytest.mark.skipif(toy.TORCH < (1, 9), reason='its reducer is called in other ways')
@pytest.mark.parametrize('front_end', ['Guard', 'run'])
@pytest.mark.parametrize(
    ('name', 'lost'),
    [
        ('prepare_for_backward', 'gradients are not repaired'),
        ('_rebuild_buckets', 'forwards are not seen'),
        ('no_sync', 'accumulation is not seen'),
    ],
)
def test_start_up_says_what_a_renamed_seam_costs(name, lost, front_end):
    arguments = train_on_a_torch_without, name, front_end == 'Guard'
    outcomes = launch.attempt(2, unedited, *arguments, guarded=front_end == 'run')
    output = launch.report(outcomes)
    assert [o.value for o in outcomes] == launch.run(2, train_on_a_torch_without, name, False), (
        output
    )
    assert output.count(f'It has no {name}, so {lost}.') == 1
    assert ('gradient repair is OFF' in output) == (name != 'no_sync')
