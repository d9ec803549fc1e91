"""``on_bad_step='skip'``: the weights are those of a run that never had the step."""

import contextlib
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis import drops
from tests.support import launch, loop, mishaps, toy, verdicts
from tests.support.checks import assert_identical
from tests.support.marks import slow_on_new_torch
from tests.support.mishaps import KINDS, PLACES, Mishap, assert_left_no_trace
from tests.support.toy import HEALTHY, Setup

SETUPS = {
    'plain': Setup(),
    'SyncBN': Setup('torch'),
    'own norm, checkpoints': Setup('own', 'reentrant'),
    'bucket views, unused': Setup(bucket_view=True, find_unused=True, keep_zeros=True),
    'accumulation': Setup('torch', accumulate=3),
    'accumulation that always reduces': Setup(accumulate=3, no_sync=False),
}
if toy.TORCH >= (1, 9):
    SETUPS['comm hook'] = Setup(comm_hook=True)


def every_mishap(setup, culprits):
    """With accumulation, they fall on each position of a window in turn."""
    cases = enumerate(itertools.product(KINDS, PLACES))
    stride = 7 if setup.accumulate > 1 else 3
    return [Mishap(4 + n * stride, rank, *case) for n, case in cases for rank in culprits]


def train_and_list(setup, planned, steps, **options):
    return mishaps.train(setup, planned, steps, **options).extra, mishaps.listed_drops('.')


@pytest.mark.parametrize(
    ('name', 'culprits'),
    [*((name, [1]) for name in SETUPS), *itertools.product(['plain', 'SyncBN'], [[0], [0, 2]])],
)
def test_every_kind_in_every_place(name, culprits):
    setup = SETUPS[name]
    planned = every_mishap(setup, culprits)
    steps = planned[-1].step // 3 * 3 + 6
    states, lists = zip(*launch.run(3, train_and_list, setup, planned, steps))
    assert_left_no_trace(states, setup, planned, steps)
    listed = {(row['step'] - 1, row['rank']): row for row in lists[0]}
    assert {step for step, _ in listed} == {mishap.step for mishap in planned}
    for mishap in planned:
        row = listed[mishap.step, mishap.rank]
        assert row['images'][0]['path'] == f'train/{mishap.rank}_{mishap.step}.jpg'
        assert row['kind'].startswith(mishap.kind.replace('nan', 'nonfinite'))
    if name == 'plain':
        assert len(listed) == len(planned)


def train_each(jobs):
    return [mishaps.train(setup, planned, lockstep=lock).extra for setup, planned, lock in jobs]


def keeps_an_update(job):
    setup, planned, _ = job
    return len({mishap.step // setup.accumulate for mishap in planned}) < 6 // setup.accumulate


def check_random_mishaps(data):
    mishap = st.builds(
        Mishap, st.integers(0, 5), st.integers(0, 2), *map(st.sampled_from, (KINDS, PLACES))
    )
    # A loop that accumulates without no_sync is not known to before its first update.
    setups = st.sampled_from([setup for setup in SETUPS.values() if setup.no_sync])
    job = st.tuples(setups, st.lists(mishap, min_size=1, max_size=5), st.booleans())
    job = job.filter(keeps_an_update)
    jobs = data.draw(st.lists(job, min_size=5, max_size=5))
    for (setup, planned, _), states in zip(jobs, zip(*launch.run(3, train_each, jobs))):
        assert_left_no_trace(states, setup, planned)


@pytest.mark.on_old_torch('the reducer is reset in another way')
@pytest.mark.on_nccl('a dropped step must leave no collective queued')
@settings(max_examples=4, phases=[Phase.generate])
@given(st.data())
def test_random_mishaps(data):
    check_random_mishaps(data)


@pytest.mark.slow
@settings(max_examples=60, phases=[Phase.generate])
@given(st.data())
def test_many_random_mishaps(data):
    check_random_mishaps(data)


@pytest.mark.parametrize('size', [0, 1])
def test_single_process(size):
    planned = every_mishap(Setup(), [0])
    (result,) = launch.run(size, mishaps.train, Setup('torch'), planned, 50)
    assert_left_no_trace([result.extra], Setup('torch'), planned, 50)


@pytest.mark.parametrize('kind', KINDS)
def test_stock_fails(kind):
    arguments = (Setup(), [Mishap(2, 1, kind)])
    outcomes = launch.attempt(2, mishaps.train, *arguments, guarded=False, group_timeout=5)
    if kind == 'nan':
        assert outcomes[0].value.weights['stem.0.weight'].isnan().all()
    else:
        assert all(outcome.status for outcome in outcomes)


def train_scaled(planned):
    job = mishaps.MishapJob(
        Setup('torch', scaler=True, dtype=torch.float32), planned, on_bad_step='skip'
    )
    job.run([[HEALTHY] * 3] * 6)
    return job.finish((mishaps.state_of(job.net), job.scaler.state_dict())).extra


@pytest.mark.skipif(not loop.HAS_CPU_SCALER, reason='needs torch.amp.GradScaler')
def test_scaler_never_sees_a_dropped_step():
    planned = [Mishap(1, 0, 'nan'), Mishap(3, 2, 'memory', 'backward')]
    states, scalers = zip(*launch.run(3, train_scaled, planned))
    assert_left_no_trace(states, Setup('torch', dtype=torch.float32), planned, tolerance=1e-5)
    assert [(own['scale'], own['_growth_tracker']) for own in scalers] == [(1024, 4)] * 3


def update_outside_the_block(planned):
    job = mishaps.MishapJob(Setup(accumulate=2, keep_zeros=True), planned, on_bad_step='skip')
    schedule = torch.optim.lr_scheduler.StepLR(job.optimizer, 100)  # made after the guard
    update, job.update = job.update, lambda: None
    dropped = []
    for step in range(8):
        job.step(step, HEALTHY)
        if step % 2:
            update()
            schedule.step()
        dropped += [step] * job.guard.dropped
    return job.finish((mishaps.state_of(job.net), dropped)).extra


def test_update_outside_the_block():
    planned = [Mishap(2, 0), Mishap(5, 1, 'nan', 'backward')]
    states, dropped = zip(*launch.run(2, update_outside_the_block, planned))
    assert_left_no_trace(states, Setup(accumulate=2, keep_zeros=True), planned, 8)
    assert dropped == ([2, 3, 5],) * 2


def test_log_has_each_drop_and_one_traceback_of_a_kind():
    planned = [Mishap(1, 1), Mishap(3, 1), Mishap(4, 0, 'nan', 'loss')]
    speaker, other = launch.run(2, mishaps.train, Setup(), planned)
    first, second, third, count = [line for line in speaker.messages if 'dropped' in line]
    assert 'dropped step 2 on every rank' in first
    assert 'rank 1 raised BadBatch: corrupt annotation' in second
    assert "rank 1's batch: train/1_3.jpg" in second
    assert ('Traceback' in first, 'Traceback' in second) == (True, False)
    assert 'rank 0 had loss_box = nan' in third
    assert 'dropped 3 of 6 steps' in count
    said = [line.split(': ')[1] for line in other.messages]  # its captures are on its own node
    assert (said, len(other.logs)) == (['to run step 2 again', 'to run step 4 again'], 3)


def healthy_run(**options):
    topics, post = set(), Channel.post
    Channel.post = lambda self, name, *a, **k: topics.add(name) or post(self, name, *a, **k)
    return mishaps.train(Setup('torch'), [], **options).extra, topics


def test_healthy_run_is_bit_identical_and_tells_no_collective():
    stock, skipping = (launch.run(3, healthy_run, guarded=on)[0] for on in (False, True))
    assert_identical(skipping[0], stock[0])
    assert not skipping[1] & {'launches', 'alarm', 'gave up'}


@pytest.mark.parametrize(
    ('stride', 'kind', 'words', 'verdict_kind'),
    [(1, 'nan', '10 steps in a row', 'nonfinite'), (3, 'exception', '20 of the last 58', 'crash')],
)
@slow_on_new_torch
def test_budget(stride, kind, words, verdict_kind, tmp_path):
    planned = [Mishap(step, 1, kind) for step in range(1, 99, stride)]
    stop = verdicts.stop(tmp_path, 2, mishaps.train, Setup(), planned, 99)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == (verdict_kind, [1])
    assert words in stop.text
    assert 'dropped_steps.jsonl' in stop.verdict['fix']
    assert len(mishaps.listed_drops(tmp_path)) in (drops.MOST_IN_A_ROW, drops.MOST_RECENT)


def fail_with(case):
    job, rank = loop.ToyJob(Setup(), on_bad_step='skip'), dist.get_rank()
    forward, group = job.forward, dist.new_group([0, 1])

    def fail(text='no such file'):
        if rank == 0 and job.guard.steps == 3:
            raise RuntimeError(text)

    def forward_and_more(step, batch):
        if case == 'broken device':  # tests/cuda breaks a real context
            fail('CUDA error: an illegal memory access was encountered')
        elif case != 'in the update':
            fail()
        ones = torch.ones(2, device=launch.device())
        if case == 'broadcast':
            dist.broadcast(ones, 0)
        elif case == 'objects':
            dist.broadcast_object_list([step], 1)
        elif case == 'send' and rank < 2:
            time.sleep(0.2 * rank)  # so that rank 2 is heard first, from its backward
            (dist.recv if rank else dist.send)(ones, 1 - rank)
        elif case == 'harmless':
            dist.broadcast(ones, 1)
            dist.barrier()
            dist.reduce(ones, 0, dist.ReduceOp.MAX)
            dist.all_gather([ones.clone() for _ in range(3)], ones)
            if rank < 2 and not launch.on_gpu():
                time.sleep(0.2 * rank)
                dist.all_reduce(ones, group=group, async_op=True).wait()
        elif case == 'counter' and job.guard.steps > 3 and rank and len(job.logs) % 2:
            dist.all_reduce(ones)
        return forward(step, batch)

    job.forward = forward_and_more
    if case == 'in the update':
        job.optimizer.param_groups.append(Saboteur(job.optimizer.param_groups[0], fail))
    job.run([[HEALTHY] * 3] * 6).finish()


class Saboteur(dict):
    """A second group of parameters, which fails once the first has been updated."""

    def __init__(self, group, fail):
        super().__init__(group, params=[])
        self.fail = fail

    def __getitem__(self, key):
        if key == 'momentum':
            self.fail()
        return super().__getitem__(key)


@pytest.mark.parametrize(
    ('case', 'words'),
    [
        ('broadcast', 'for which rank 0 owes real data'),
        ('objects', 'which carries Python objects'),
        ('send', 'for which rank 0 owes real data'),
        ('broken device', 'the CUDA context is broken'),
        ('in the update', "the optimizer's update had begun"),
    ],
)
def test_unsafe_drop_is_a_verdict(case, words, tmp_path):
    stop = verdicts.stop(tmp_path, 3, fail_with, case)
    verdict = stop.verdict
    assert (verdict['kind'], verdict['culprits'], verdict['step']) == ('crash', [0], 3), stop.output
    assert words in stop.text
    assert 'raise RuntimeError(text)' in stop.text
    if case == 'in the update':
        assert verdict['checkpoint']['rank'] != 0


def test_other_collectives_are_joined(tmp_path):
    verdicts.finish(tmp_path, 3, fail_with, 'harmless')
    assert [row['step'] for row in mishaps.listed_drops(tmp_path)] == [3]


def test_later_mismatch_names_the_drop(tmp_path):
    stop = verdicts.stop(tmp_path, 3, fail_with, 'counter')
    assert stop.verdict['kind'] == 'mismatch'
    assert 'Step 3 was dropped.' in stop.text


def leave_the_step(error):
    guard = loop.ToyJob(Setup(), on_bad_step='skip').guard
    with contextlib.suppress(error), guard.step():
        raise error
    return guard.dropped


@pytest.mark.parametrize('error', [StopIteration, KeyboardInterrupt])
def test_control_flow_is_no_bad_step(error):
    assert launch.run(0, leave_the_step, error) == [False]
