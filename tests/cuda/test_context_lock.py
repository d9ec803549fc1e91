"""A rank that waits for its GPU in a call that holds the driver's lock, such as ``.cpu()``."""

import functools
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mmddp_guard.backend import heartbeat
from mmddp_guard.tracing import startup
from tests.cuda import job
from tests.cuda.job import FAULT_STEP, assert_saved, in_a_new_group, train
from tests.support import gpu, launch, toy, verdicts

LOCKED = 'the driver lets no other thread read from it'
BLOCKING_CALLS = {
    'pageable copy': lambda value: value.cpu(),
    'first launch': lambda value: value.lgamma(),
    'data-dependent shape': lambda value: value.nonzero(),
}
has_heartbeat = pytest.mark.skipif(toy.TORCH < (2, 2), reason='no heartbeat monitor')


def query_beside(call):
    """Return whether another thread's query had to wait until the GPU had finished."""
    value, earlier, reached = torch.ones(1, device='cuda'), torch.cuda.Event(), torch.cuda.Event()
    value.nonzero()
    earlier.record()
    gpu.occupy(2)
    reached.record()
    blocked = BLOCKING_CALLS.get(call, lambda _: reached.synchronize())
    threading.Thread(target=blocked, args=(value,)).start()
    time.sleep(0.5)
    earlier.query()
    return reached.query()


@pytest.mark.softgpu_only
@pytest.mark.parametrize('call', [*BLOCKING_CALLS, 'event'])
def test_software_gpu_makes_other_threads_wait(call):
    assert launch.run(0, query_beside, call) == [call != 'event']


def read_from_a_dead_peer(call):
    if dist.get_rank():
        time.sleep(1)
        job.die()
    value = torch.ones(1, device='cuda')
    dist.all_reduce(value)
    BLOCKING_CALLS[call](value)
    Path('went on').touch()


def stop_in(folder, call, place='forward', **options):
    planted = {place: functools.partial(read_from_a_dead_peer, call)}
    stop = verdicts.stop(folder, 2, train, [0, 1], planted=planted, **options)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('crash', [1]), stop.output
    assert stop.statuses == [1, -signal.SIGKILL], 'the survivor ends by itself'
    assert not (folder / 'went on').exists()
    return stop


def assert_not_saved(stop, folder):
    assert LOCKED in stop.verdict['checkpoint']['text'], stop.output
    assert not list(folder.glob('*.pth'))


@pytest.mark.softgpu_only
@pytest.mark.parametrize('call', ['pageable copy', 'first launch'])
def test_survivor_saves_where_torch_can_abort_nccl(call, tmp_path):
    stop = stop_in(tmp_path, call, norm=True)
    if toy.TORCH >= (2, 7):
        assert_saved(stop, FAULT_STEP - 1, norm=True)
    else:
        assert_not_saved(stop, tmp_path)


def test_with_lockstep_the_survivor_never_enters_the_call(tmp_path):
    assert_saved(stop_in(tmp_path, 'pageable copy', lockstep=True), FAULT_STEP - 1)


@pytest.mark.softgpu_only
@pytest.mark.parametrize('case', [dict(place='before'), dict(on_bad_step='warn')], ids=str)
def test_no_abort_where_the_state_may_depend_on_the_collective(case, tmp_path):
    assert_not_saved(stop_in(tmp_path, 'pageable copy', **case), tmp_path)


def evaluate_on_one_rank():
    if dist.get_rank():
        job.work(12)
    value = torch.ones(1, device='cuda')
    dist.all_reduce(value)
    time.sleep(0.3)  # so that the watchdog is asking about this collective
    value.cpu()


def wait_with_a_heartbeat(extended_seconds, **arguments):
    del os.environ[heartbeat.VARIABLE]
    os.environ['TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC'] = '1'
    heartbeat.EXTENDED_SECONDS = extended_seconds or heartbeat.EXTENDED_SECONDS
    startup.begin()  # as the import does under a launcher
    in_a_new_group(train, [0, 1], planted={'before': evaluate_on_one_rank}, **arguments)
    assert heartbeat.VARIABLE not in os.environ


@pytest.mark.slow
@has_heartbeat
@pytest.mark.softgpu_only
def test_heartbeat_ends_the_wait_after_the_time_that_the_guard_sets():
    """torch's own 480 s cannot be shortened, so this shows both the abort and who decides it."""
    waiting, _ = launch.attempt(2, wait_with_a_heartbeat, 2, guarded=False)
    assert waiting.status == -signal.SIGABRT
    assert 'watchdog got stuck for 2 seconds' in waiting.output


def test_locked_rank_that_waits_for_a_working_one_is_only_warned_about(tmp_path):
    output = verdicts.finish(
        tmp_path, 2, wait_with_a_heartbeat, None, warn_after=1, stall_timeout=4
    )
    assert 'rank 1 is working outside a step' in output
    assert 'heartbeat monitor' not in output


def train_in_a_group_from_before_the_import():
    del os.environ[heartbeat.VARIABLE]
    train()


@has_heartbeat
def test_start_up_says_so_if_the_heartbeat_could_not_be_extended(tmp_path):
    output = verdicts.finish(tmp_path, 2, train_in_a_group_from_before_the_import)
    assert output.count(f'set {heartbeat.VARIABLE}=') == 1
