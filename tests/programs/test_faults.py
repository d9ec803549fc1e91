"""Faults that the guard could make worse, or explain wrongly."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmddp_guard import Guard
from mmddp_guard.tracing import startup
from tests.scripts.loops import unedited
from tests.support import clock, gpu, launch, loop, toy, verdicts
from tests.support.checks import as_text
from tests.support.clock import QUICK
from tests.support.job import Job, at, batch, mlp, ones, sgd, squares

needs_new_torch = pytest.mark.skipif(toy.TORCH < (2, 3), reason='needs a recent torch')


def blamed(stop):
    return stop.verdict['kind'], stop.verdict['culprits']


def with_norm():
    return nn.Sequential(nn.BatchNorm1d(8), mlp())


def replay(steps, make=mlp):
    return Job(False, make()).train(steps=steps).finish()


def assert_saved(stop, steps, make=mlp):
    checkpoint = stop.verdict['checkpoint']
    assert (checkpoint['saved'], checkpoint['step']) == (True, steps), stop.output
    expected = launch.run(len(stop.statuses), replay, steps, make)[checkpoint['rank']]
    assert as_text(torch.load(checkpoint['path'])['model']) == expected


# --- The emergency checkpoint ---


def nan_only_in_backward():
    Job().train(
        lambda m, step: (
            squares(m, step) + (squares(m.module, step) * 0).sqrt()
            if at(1, 3, step)
            else squares(m, step)
        )
    )


def test_nan_in_backward_never_reaches_the_weights(tmp_path):
    stop = verdicts.stop(tmp_path, 2, nan_only_in_backward)
    assert blamed(stop) == ('nonfinite', [1]), stop.output
    assert_saved(stop, 2)


class OwnStep(torch.optim.SGD):
    def step(self):
        super().step()


def nan_loss(model, step):
    return squares(model, step) * (float('nan') if at(1, 3, step) else 1)


def nan_with_an_optimizer_of_ones_own():
    Job(optimizer=sgd(OwnStep)).train(nan_loss)


def nan_with_a_disabled_scaler():
    job, scaler = Job(), torch.cuda.amp.GradScaler(enabled=False)
    job.train(nan_loss, before_update=lambda _: bool(scaler.step(job.optimizer)))


@pytest.mark.parametrize('script', [nan_with_an_optimizer_of_ones_own, nan_with_a_disabled_scaler])
def test_nan_that_nothing_skips(script, tmp_path):
    stop = verdicts.stop(tmp_path, 2, script)
    assert blamed(stop) == ('nonfinite', [1]), stop.output
    assert_saved(stop, 2)


class Queue(nn.Module):
    """Its buffer is too large to be copied before it is seen to change."""

    def __init__(self, first_step):
        super().__init__()
        self.register_buffer('keys', torch.zeros(2**17))
        self.steps_left = first_step

    def forward(self, x):
        self.steps_left -= 1
        if self.steps_left <= 0:
            self.keys += 1
        return x


def raise_beside_a_queue(first_step):
    job = Job(net=nn.Sequential(Queue(first_step), mlp()), ddp=dict(broadcast_buffers=False))
    job.train(lambda m, step: squares(m, step) * (1 // (step != 4)))


@pytest.mark.parametrize('first_step', [1, 4])
def test_large_buffer_is_that_of_the_saved_step(first_step, tmp_path):
    checkpoint = verdicts.stop(tmp_path, 2, raise_beside_a_queue, first_step).verdict['checkpoint']
    if first_step == 4:
        assert 'has changed the buffer keys' in checkpoint['text']
    else:
        assert torch.load(checkpoint['path'])['model']['0.keys'].unique().tolist() == [3]


def raise_after_forward():
    Job(net=with_norm()).train(
        lambda model, step: squares(model, step) * (1 // (not at(1, 3, step)))
    )


def test_statistics_are_those_of_the_last_finished_step(tmp_path):
    stop = verdicts.stop(tmp_path, 2, raise_after_forward)
    assert 'mend the error' not in stop.text
    assert_saved(stop, 2, with_norm)


def resume_by(command):
    job = Job(guarded=False)
    exec(command, {'torch': torch, 'model': job.model, 'optimizer': job.optimizer})
    return job.finish()


def test_printed_resume_line_runs_on_the_wrapper(tmp_path):
    checkpoint = verdicts.stop(tmp_path, 2, nan_only_in_backward).verdict['checkpoint']
    assert launch.run(2, resume_by, checkpoint['resume']) == launch.run(2, replay, 2)


def crash_while_an_average_is_swapped_in():
    job = Job()
    average = [parameter.detach().clone() for parameter in job.net.parameters()]
    job.train(steps=3)
    for parameter, averaged in zip(job.net.parameters(), average):
        parameter.data.copy_(averaged)
    dist.barrier()
    assert not dist.get_rank()
    dist.barrier()


def test_swapped_in_weights_are_not_saved(tmp_path):
    stop = verdicts.stop(tmp_path, 2, crash_while_an_average_is_swapped_in)
    assert 'as by an EMA' in stop.verdict['checkpoint']['text']
    assert not list(tmp_path.glob('*.pth'))


def wrong_collective_before_the_update():
    def scale(step):
        value = ones(1) / 2
        dist.all_reduce(value, dist.ReduceOp.MAX if at(1, 3, step) else dist.ReduceOp.SUM, group)
        for parameter in job.net.parameters():
            parameter.grad /= value

    group, job = dist.new_group(), Job()
    job.train(before_update=scale)


def test_wrong_collective_reaches_neither_weights_nor_checkpoint(tmp_path):
    stop = verdicts.stop(tmp_path, 2, wrong_collective_before_the_update)
    assert stop.verdict['kind'] == 'mismatch'
    assert_saved(stop, 2)


def nan_in_the_first_closure():
    job = Job(guarded=False)

    def closure():
        job.optimizer.zero_grad()
        (squares(job.model, 1) * (float('nan') if dist.get_rank() else 1)).backward()

    job.optimizer.step(closure)
    Path('updated').touch()


def test_nan_in_the_first_closure(tmp_path):
    stop = verdicts.stop(tmp_path, 2, unedited, nan_in_the_first_closure)
    assert blamed(stop) == ('nonfinite', [1]), stop.output
    assert '--on-bad-step skip' in stop.text
    assert not (tmp_path / 'updated').exists()


def drop_with_powersgd():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    job = Job(on_bad_step='skip')
    state = hooks.PowerSGDState(None, 1, start_powerSGD_iter=2, min_compression_rate=0.5)
    job.model.register_comm_hook(state, hooks.powerSGD_hook)
    job.train(lambda m, step: squares(m, step) * (float('nan') if at(1, 4, step) else 1), 12)
    return job.guard.scalars(), job.finish()


@needs_new_torch
def test_dropped_nan_does_not_stay_in_a_communication_hook():
    for scalars, weights in launch.run(2, drop_with_powersgd):
        assert scalars['guard/drops'] == 1
        assert 'nan' not in weights


# --- Hangs ---


def in_a_watched_group(function):
    """As under a launcher, where the import starts the watch."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore('new', dist.distributed_c10d._get_default_store())
    dist.barrier()
    dist.destroy_process_group()
    startup.begin()
    dist.init_process_group(launch.backend(), store=store, rank=rank, world_size=size)
    function()


def raise_before_the_guard():
    model = loop.wrap(mlp())
    if dist.get_rank():
        raise ValueError('bad config')
    Guard(model)


def raise_before_the_gpu_has_run_a_collective():
    value = torch.ones(1, device='cuda')
    dist.all_reduce(value)  # the first one connects the ranks, and so waits
    value.item()
    gpu.occupy(60 * dist.get_rank())
    dist.all_reduce(value)
    if dist.get_rank():
        raise ValueError('bad config')
    value.cpu()


def skip_a_barrier_before_the_wrap():
    if not dist.get_rank():
        dist.barrier()
    Job().train()


@pytest.mark.parametrize(
    ('fault', 'words'),
    [
        (raise_before_the_guard, ['rank 1 raised ValueError before the first step', 'bad config']),
        pytest.param(
            raise_before_the_gpu_has_run_a_collective,
            ['rank 1 raised ValueError before the first step'],
            marks=pytest.mark.nccl_only,
        ),
        (skip_a_barrier_before_the_wrap, ['disagree before the first step', 'dist.barrier()']),
    ],
)
def test_proof_stops_a_job_before_its_guard_exists(fault, words, tmp_path):
    outcomes = verdicts.run(tmp_path, 2, in_a_watched_group, fault)
    output = launch.report(outcomes)
    assert [outcome.status for outcome in outcomes] == [1, 1], output
    assert all(part in output for part in words), output


def hang_beside_a_logging_thread():
    def log():
        while True:
            with open('metrics', 'a') as file:
                file.write('alive\n')
            time.sleep(0.3)

    threading.Thread(target=log, daemon=True).start()
    Job(**QUICK).train(after=lambda step: at(1, 2, step) and (clock.strike(), time.sleep(10**6)))


def test_a_log_from_another_thread_is_no_work(tmp_path):
    assert blamed(verdicts.stop(tmp_path, 2, hang_beside_a_logging_thread)) == ('stall', [1])


def stop_itself():
    def after(step):
        if at(1, 2, step):
            clock.strike()
            os.kill(os.getpid(), signal.SIGSTOP)
            Path('ran on').touch()

    Job(**QUICK).train(after=after)


def test_stopped_rank_shows_its_line_and_does_not_run_on(tmp_path):
    stop = verdicts.stop(tmp_path, 2, stop_itself)
    assert 'os.kill(os.getpid(), signal.SIGSTOP)' in stop.text
    assert not (tmp_path / 'ran on').exists()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()

    def forward(self, x, both=True):
        return self.first(x) + (self.second(x) if both else 0)


def without_a_head(model, step):
    return model(batch(step), not at(1, 3, step)).pow(2).mean()


def unused_head_after_join():
    job = Job(net=Heads())
    job.optimizer.param_groups[0]['momentum'] = 0  # join() would leave it different on each rank
    with job.model.join():
        job.train(steps=2 + dist.get_rank())
    return job.train(without_a_head).guard.scalars()['guard/repairs']


@needs_new_torch
def test_repair_resumes_after_join():
    assert launch.run(2, unused_head_after_join) == [1, 1]


def train_on_after_an_uneven_join():
    job = Job(False)
    job.optimizer.param_groups[0]['momentum'] = 0
    with job.model.join():
        job.train(steps=2 + 2 * dist.get_rank())
    return job.train().finish()


@needs_new_torch
def test_an_unedited_script_trains_on_after_an_uneven_join():
    script = train_on_after_an_uneven_join
    assert launch.run(2, unedited, script) == launch.run(2, script)


def look_between_backward_and_update():
    net = Heads()
    net.first = with_norm()
    job = Job(False, net)
    return job.train(
        without_a_head, before_update=torch.no_grad()(lambda s: job.model(batch(s)))
    ).finish()


def test_forward_between_an_incomplete_backward_and_the_update():
    outcomes = launch.attempt(2, unedited, look_between_backward_and_update)
    assert [outcome.status for outcome in outcomes] == [0, 0], launch.report(outcomes)
    assert 'repaired step 3' in outcomes[0].output


def change_a_static_graph(guarded):
    Job(guarded, Heads(), dict(static_graph=True)).train(without_a_head)


@needs_new_torch
@pytest.mark.parametrize(
    'start', [(change_a_static_graph, True), (unedited, change_a_static_graph, False)]
)
def test_changed_static_graph(start, tmp_path):
    stop = verdicts.stop(tmp_path, 2, *start)
    assert stop.verdict['culprits'] == [1], stop.output
    assert 'static_graph' in stop.verdict['fix']
    assert 'no longer used these parameters:' in stop.text
    assert stop.verdict['checkpoint'].get('step') in (None, 2), stop.output


# --- Explanations ---


def retry_after_an_error():
    failed = []

    def attempt(model, step):
        dist.all_reduce(ones())
        if at(1, 3, step) and not failed:
            failed.append(step)
            raise RuntimeError('out of memory')
        return squares(model, step)

    def retrying(model, step):
        try:
            return attempt(model, step)
        except RuntimeError:
            return attempt(model, step)

    Job().train(retrying)


def test_retry_after_a_caught_error(tmp_path):
    stop = verdicts.stop(tmp_path, 2, retry_after_an_error)
    assert blamed(stop) == ('mismatch', [1]), stop.output
    assert 'repeated all_reduce(float32[]) after an error that it caught' in stop.text


def mean_of_no_rows():
    def loss(model, step):
        rows = model(batch(step))[: 0 if at(1, 3, step) else 4]
        return (rows - toy.sum_over_ranks(rows.mean(0))).pow(2).sum()

    Job().train(loss)


def test_nan_that_came_through_a_collective(tmp_path):
    stop = verdicts.stop(tmp_path, 2, mean_of_no_rows)
    assert stop.verdict['kind'] == 'nonfinite'
    assert 'all_reduce(float32[4])' in stop.text
    assert stop.verdict['culprits'] != [0]


LIBRARY = """import torch.distributed as dist
def gather(value, depth=12):
    return gather(value, depth - 1) if depth else dist.all_reduce(value)
"""


def gather_each_key_in_a_framework():
    sys.path.insert(0, os.path.abspath('site-packages'))
    import framework

    def log(step):
        for key in ['cls'] if at(1, 3, step) else ['box', 'cls']:  # noqa: B007
            framework.gather(ones())

    Job().train(after=log)


def test_users_line_under_a_deep_framework(tmp_path):
    (tmp_path / 'site-packages').mkdir()
    (tmp_path / 'site-packages/framework.py').write_text(LIBRARY)
    stop = verdicts.stop(tmp_path, 2, gather_each_key_in_a_framework)
    assert blamed(stop) == ('mismatch', [1]), stop.output
    assert 'framework.gather(ones())' in stop.text
    assert 'rank 1 had no box.' in stop.verdict['fix']


def skip_a_batch_and_evaluate():
    job = Job(False, with_norm()).train(steps=4 - dist.get_rank())
    with torch.no_grad():
        job.model.eval()(batch(0))
    dist.all_reduce(ones(5))


def test_skipped_batch_before_an_evaluation(tmp_path):
    stop = verdicts.stop(tmp_path, 2, unedited, skip_a_batch_and_evaluate)
    assert blamed(stop) == ('mismatch', [1]), stop.output
    assert 'skipped a batch' in stop.verdict['fix']


def skip_one_of_many():
    def loss(model, step):
        for _ in range(1200 - at(1, 2, step)):
            dist.all_reduce(ones())
        return squares(model, step)

    Job().train(loss, steps=2)


def test_one_of_very_many_calls_is_skipped(tmp_path):
    assert blamed(verdicts.stop(tmp_path, 2, skip_one_of_many)) == ('mismatch', [1])


def save_shards_on_one_rank():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    job = Job()
    sharded = ZeroRedundancyOptimizer(job.net.parameters(), torch.optim.SGD, lr=0.1)
    job.train(after=lambda step: at(0, 2, step) and sharded.consolidate_state_dict())


@needs_new_torch
def test_sharded_optimizer_saved_by_one_rank(tmp_path):
    stop = verdicts.stop(tmp_path, 2, save_shards_on_one_rank)
    assert blamed(stop) == ('mismatch', [0]), stop.output
    assert 'on every rank' in stop.verdict['fix']


def raise_in_a_subgroup():
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
    time.sleep(0.5 * (dist.get_rank() < 2))  # so that the bystanders' run is the latest
    job = Job(ddp=dict(process_group=group), **QUICK)
    job.train(
        lambda m, step: squares(m, step) * (1 // (not at(3, 2, step) or clock.strike() or 0)),
        after=lambda _: dist.barrier(),
    )


@pytest.mark.gloo_only("without a launcher, the other group waits for torch's timeout")
def test_explain_shows_the_subgroup_with_the_cause(tmp_path):
    verdicts.run(tmp_path, 4, raise_in_a_subgroup)
    command = [sys.executable, '-m', 'mmddp_guard', 'explain', str(tmp_path)]
    assert 'rank 3 raised ZeroDivisionError' in subprocess.check_output(command, text=True)
