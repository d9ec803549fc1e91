"""Errors and hangs that only CUDA and NCCL have."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

from mmddp_guard import Guard
from tests.cuda import job
from tests.cuda.job import FAULT_STEP, assert_saved, in_a_new_group, line_of, train
from tests.support import gpu, mishaps, verdicts
from tests.support.clock import QUICK


def assert_blames_rank_1(stop, kind):
    verdict = stop.verdict
    assert (verdict['kind'], verdict['culprits'], verdict['step']) == (kind, [1], FAULT_STEP), (
        stop.output
    )


def throw(error):
    raise error  # <throw>


@pytest.mark.parametrize('on_bad_step', ['stop', 'skip'])
def test_nccl_out_of_memory_is_no_link_fault(on_bad_step, tmp_path):
    error = dist.DistBackendError(
        'NCCL error in: NCCLUtils.cpp:77, unhandled cuda error, NCCL version 2.21.5\n'
        'ncclUnhandledCudaError: Call to CUDA function failed.\n'
        "Last error:\nCuda failure 2 'out of memory'"
    )
    planted = {'forward': functools.partial(throw, error)}
    stop = verdicts.stop(tmp_path, 2, train, planted=planted, on_bad_step=on_bad_step)
    assert_blames_rank_1(stop, 'crash')
    assert "rank 1 raised DistBackendError: NCCL error: Cuda failure 2 'out of memory'" in stop.text
    assert 'P2P' not in stop.output and 'skip' not in stop.verdict['fix']


@pytest.mark.parametrize(
    ('text', 'kind'),
    [
        ('CUDA error: invalid configuration argument', 'exception'),
        ('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`', 'memory'),
    ],
)
def test_cuda_error_that_leaves_the_context_intact_is_dropped(text, kind, tmp_path):
    planted = {'forward': functools.partial(throw, RuntimeError(text))}
    verdicts.finish(tmp_path, 2, train, planted=planted, on_bad_step='skip')
    assert [(row['step'], row['kind']) for row in mishaps.listed_drops(tmp_path)] == [(4, kind)]


def fail_in_a_kernel(reported_as=None):
    gpu.device_assert()
    try:
        torch.cuda.synchronize()  # <assert>
    except RuntimeError:
        if reported_as is None:
            raise
    raise RuntimeError(reported_as)


@pytest.mark.parametrize('on_bad_step', ['stop', 'skip'])
@pytest.mark.parametrize('place', ['forward', 'backward'])
def test_device_side_assert(place, on_bad_step, tmp_path):
    stop = verdicts.stop(
        tmp_path, 2, train, planted={place: fail_in_a_kernel}, on_bad_step=on_bad_step
    )
    assert_blames_rank_1(stop, 'crash')
    assert line_of('assert', __file__) in stop.text
    assert 'CUDA_LAUNCH_BLOCKING=1' in stop.verdict['fix'] and 'skip' not in stop.verdict['fix']
    assert 'During handling' not in stop.text
    assert_saved(stop, FAULT_STEP - 1)


def test_broken_context_is_found_whatever_the_error_says(tmp_path):
    planted = {'forward': functools.partial(fail_in_a_kernel, 'CUDNN_STATUS_EXECUTION_FAILED')}
    stop = verdicts.stop(tmp_path, 2, train, planted=planted, on_bad_step='skip')
    assert_blames_rank_1(stop, 'crash')
    assert 'the CUDA context is broken' in stop.text


def train_and_destroy(**arguments):
    try:
        train(**arguments)
    finally:
        destroy_process_group()


def test_destroying_the_group_does_not_hide_an_exception(tmp_path):
    planted = {'forward': functools.partial(throw, ValueError('bad label'))}
    stop = verdicts.stop(tmp_path, 2, train_and_destroy, planted=planted)
    assert_blames_rank_1(stop, 'crash')
    assert line_of('throw', __file__) in stop.text
    assert_saved(stop, FAULT_STEP - 1)


def destroy_without_closing():
    Guard.close = lambda _: job.work(3 * dist.get_rank())
    train_and_destroy()


def test_destroying_the_group_at_the_end_is_no_fault(tmp_path):
    assert 'The job goes on' not in verdicts.finish(tmp_path, 2, destroy_without_closing)


def test_line_that_blocks_in_the_autograd_thread(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, planted={'backward': job.sleep}, **QUICK)
    assert_blames_rank_1(stop, 'stall')
    assert line_of('sleep', job.__file__) in stop.text
    assert line_of('backward', job.__file__) in stop.text


def test_sync_batch_norm_in_backward_has_a_line(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, planted={'backward': job.sleep}, norm=True, **QUICK)
    waiting = stop.text.partition('\n  rank 0 ')[2].partition('\n  rank 1 ')[0]
    assert 'SyncBatchNorm' in waiting
    assert line_of('backward', job.__file__) in waiting


@pytest.mark.parametrize('amp', [False, True])
def test_kernel_that_never_ends(amp, tmp_path):
    """With AMP, the other rank waits in the scaler and not for a message."""
    planted = {'forward': job.occupy_for_good}
    stop = verdicts.stop(tmp_path, 2, train, planted=planted, amp=amp, **QUICK)
    assert_blames_rank_1(stop, 'stall')
    assert 'rank 1 waits for its GPU' in stop.text
    assert_saved(stop, FAULT_STEP - 1, amp=amp)


@pytest.mark.softgpu_only
def test_stuck_stream_that_is_not_the_default_one(tmp_path):
    arguments = dict(planted={'backward': gpu.cut_link}, side_stream=True, **QUICK)
    stop = verdicts.stop(tmp_path, 2, train, [0, 1], **arguments)
    assert stop.verdict['kind'] == 'transport'
    assert_saved(stop, FAULT_STEP - 1)


@pytest.mark.softgpu_only
def test_watchdog_that_aborts_at_once_is_not_taken_for_an_extension(tmp_path):
    arguments = dict(
        variables={'TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC': '1'},
        planted={'backward': functools.partial(gpu.cut_link, True)},
    )
    stop = verdicts.stop(tmp_path, 2, in_a_new_group, train, **arguments)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('transport', []), stop.output
    # Not its status: faulthandler may crash while it handles the abort.
    assert stop.verdict['ranks'][1]['death']['signal'] == 'SIGABRT'
    assert "NCCL's watchdog" in stop.text and 'extension' not in stop.text
    assert_saved(stop, FAULT_STEP - 1)


def abort():
    os.abort()  # <abort>


def test_abort_in_the_ranks_own_code_is_still_a_crash(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, planted={'backward': abort})
    assert_blames_rank_1(stop, 'crash')
    assert line_of('abort', __file__) in stop.text
