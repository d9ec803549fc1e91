"""Who ends a long wait on NCCL, whose watchdog aborts the process."""

import datetime
import functools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from mmddp_guard import Guard
from mmddp_guard.tracing import startup
from tests.cuda import job
from tests.cuda.job import FAULT_STEP, in_a_new_group, line_of, train, with_default_timeout
from tests.support import gpu, launch, loop, processes, verdicts
from tests.support.marks import slow

DEFAULT = 5  # seconds, for torch's default timeout and for stall_timeout, which are equal
EVALUATION = {'before': functools.partial(job.work, 2 * DEFAULT)}


def stop_with_the_defaults(folder, function=train, **arguments):
    options = dict(stall_timeout=DEFAULT, warn_after=1)
    return verdicts.stop(folder, 2, with_default_timeout, DEFAULT, function, **options, **arguments)


@pytest.mark.slow
def test_stock_is_aborted_during_a_long_evaluation():
    arguments = dict(planted=EVALUATION, guarded=False)
    waiting, _ = launch.attempt(2, with_default_timeout, DEFAULT, train, **arguments)
    assert waiting.status == -signal.SIGABRT


def test_job_goes_on_while_the_awaited_rank_works(tmp_path):
    arguments = dict(planted=EVALUATION, stall_timeout=DEFAULT)
    output = verdicts.finish(tmp_path, 2, with_default_timeout, DEFAULT, train, **arguments)
    assert 'rank 1 is working outside a step' in output
    assert "torch's default timeout of 5 s is lifted" in output


def test_stuck_rank_gets_a_verdict_and_a_checkpoint(tmp_path):
    stop = stop_with_the_defaults(tmp_path, planted={'before': job.sleep})
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('stall', [1]), stop.output
    assert line_of('sleep', job.__file__) in stop.text
    assert stop.statuses == [1, 1]
    job.assert_saved(stop, FAULT_STEP - 1)


class Retries(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        job.work(job.FOREVER)


def load_for_good():
    next(iter(torch.utils.data.DataLoader(Retries())))


def evaluate_into_a_stuck_kernel():
    job.work(2)  # the GPU has finished all collectives, and the monitor has seen that
    job.occupy_for_good()
    torch.ones(1, device='cuda').item()


def prefetch_into_a_stuck_kernel():
    with torch.cuda.stream(torch.cuda.Stream()):
        job.occupy_for_good()
        torch.ones(1, device='cuda').item()


@pytest.mark.parametrize(
    ('fault', 'words'),
    [
        (prefetch_into_a_stuck_kernel, 'rank 1 waits for its GPU'),
        (load_for_good, 'rank 1 is loading one batch'),
        slow(evaluate_into_a_stuck_kernel, 'rank 1 waits for its GPU'),
    ],
)
def test_using_the_cpu_does_not_prove_work(fault, words, tmp_path):
    stop = stop_with_the_defaults(tmp_path, planted={'before': fault})
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('stall', [1]), stop.output
    assert words in stop.text


def launch_alone_and_synchronize():
    if dist.get_rank():
        dist.all_reduce(torch.ones(1, device='cuda'), async_op=True)
        torch.cuda.synchronize()  # <synchronize>
    job.sleep()


def test_collective_that_nobody_is_seen_to_wait_for(tmp_path):
    planted = {'before': launch_alone_and_synchronize}
    stop = stop_with_the_defaults(tmp_path, culprits=[0, 1], planted=planted)
    assert stop.verdict['kind'] == 'stall'
    assert line_of('synchronize', __file__) in stop.text


@pytest.mark.parametrize(
    ('planted', 'kind', 'words'),
    [
        (
            {'before': functools.partial(job.work, job.FOREVER)},
            'stall',
            'raise init_process_group(',
        ),
        slow({'before': job.sleep}, 'stall', 'find what this line waits for'),
        pytest.param({'before': gpu.cut_link}, 'transport', 'link', marks=pytest.mark.softgpu_only),
    ],
)
def test_verdict_comes_before_a_timeout_that_the_user_set(planted, kind, words, tmp_path):
    at_once = {'TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC': '1'}
    arguments = dict(variables=at_once, timeout=16, planted=planted)
    stop = verdicts.stop(tmp_path, 2, in_a_new_group, train, **arguments)
    assert (stop.verdict['kind'], stop.statuses) == (kind, [1, 1]), stop.output
    assert words in stop.verdict['fix']
    job.assert_saved(stop, FAULT_STEP - 1)


def wait_for_a_long_kernel():
    gpu.occupy(9)
    torch.ones(1, device='cuda').item()


def test_long_kernel_is_no_broken_link(tmp_path):
    planted = {'before': wait_for_a_long_kernel}
    verdicts.finish(tmp_path, 2, in_a_new_group, train, [0, 1], timeout=8, planted=planted)


def sleep_while_the_gpu_works():
    for _ in range(2 * DEFAULT):
        gpu.occupy(1)
        time.sleep(0.99)


def test_progress_of_the_gpu_is_work(tmp_path):
    planted = {'before': sleep_while_the_gpu_works}
    verdicts.finish(tmp_path, 2, train, planted=planted, stall_timeout=DEFAULT, warn_after=1)


def receive_from_anyone_and_pause():
    group, value = dist.new_group(backend='gloo'), torch.ones(1)
    dist.send(value, 0, group) if dist.get_rank() else dist.recv(value, group=group)
    time.sleep(2 * DEFAULT)


def with_short_defaults(**arguments):
    short = datetime.timedelta(seconds=DEFAULT)
    dist.constants.default_pg_timeout = dist.distributed_c10d.default_pg_timeout = short
    with_default_timeout(DEFAULT, train, [0, 1], stall_timeout=DEFAULT, warn_after=1, **arguments)


@pytest.mark.slow
def test_pause_after_a_message_from_any_source(tmp_path):
    verdicts.finish(
        tmp_path, 2, with_short_defaults, planted={'before': receive_from_anyone_and_pause}
    )


def lose_the_link_in_the_last_collective(**options):
    guard = Guard(loop.wrap(torch.nn.Linear(1, 1)), None, '.', **options)
    torch.cuda.synchronize()
    gpu.cut_link()
    dist.all_reduce(torch.ones(1, device='cuda'))
    guard.close()
    torch.cuda.synchronize()


@pytest.mark.softgpu_only
def test_collective_that_is_stuck_at_close(tmp_path):
    stop = stop_with_the_defaults(tmp_path, lose_the_link_in_the_last_collective)
    assert stop.verdict['kind'] == 'transport', stop.output


def timeout():
    return dist.group.WORLD._get_backend(launch.device()).options._timeout.total_seconds()


def timeouts_around_a_guard(without_monitor=False):
    during = []

    def look():
        if without_monitor:
            (own,) = processes.own_monitors()
            os.kill(own, signal.SIGKILL)
            processes.wait_until(lambda: timeout() == 600, "torch's timeout was back")
        during.append(timeout())

    train([0, 1], planted={'before': look})
    return during[0], timeout()


def test_default_timeout_is_back_after_close():
    for during, after in launch.run(2, timeouts_around_a_guard):
        assert (during > 86400, after) == (True, 600)


def test_default_timeout_is_back_without_a_monitor():
    assert launch.run(2, timeouts_around_a_guard, True) == [(600, 600)] * 2


def set_to_the_default_value():
    startup.begin()  # as the import does under a launcher
    return in_a_new_group(timeouts_around_a_guard, timeout=600)


def test_timeout_that_equals_the_default_is_still_the_users():
    assert launch.run(2, set_to_the_default_value) == [(600, 600)] * 2
