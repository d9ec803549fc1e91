"""The emergency checkpoint from a stuck GPU."""

import functools
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.cuda import job
from tests.cuda.job import FAULT_STEP, assert_saved, in_a_new_group, train
from tests.support import gpu, verdicts
from tests.support.clock import QUICK
from tests.support.marks import slow


def die_soon():
    time.sleep(1)
    job.die()


def hang_and_die():
    job.occupy_for_good()
    threading.Thread(target=die_soon).start()


# Its host launches the reduction and votes, so the survivor waits before its update.
KILLED_IN_THE_REDUCTION = {'backward': hang_and_die}


@pytest.mark.parametrize(
    'setup',
    [
        dict(optimizer='SGD'),
        dict(optimizer='AdamW'),
        dict(optimizer='out of place'),
        dict(optimizer='fused AdamW', amp=True, parses=False),
        dict(optimizer='counting', amp=True),
        dict(optimizer='AdamW', side_stream=True),
        dict(optimizer='fused AdamW', amp=True),
    ],
    ids=str,
)
def test_survivor_saves_the_update_before_the_stuck_one(setup, tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, planted=KILLED_IN_THE_REDUCTION, **setup)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('crash', [1]), stop.output
    assert_saved(stop, FAULT_STEP - 1, **setup)


@pytest.mark.softgpu_only
@pytest.mark.parametrize('setup', [{}, dict(amp=True), slow(dict(norm=True))], ids=str)
@pytest.mark.parametrize('noticed', [False, True])
def test_dead_link_in_the_reduction(noticed, setup, tmp_path):
    """With AMP, the host waits in the scaler. An error that NCCL notices needs no timeout."""
    planted = {'backward': functools.partial(gpu.cut_link, noticed)}
    options = {} if noticed else QUICK
    stop = verdicts.stop(tmp_path, 3, train, [0, 1, 2], planted=planted, **setup, **options)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('transport', []), stop.output
    assert_saved(stop, FAULT_STEP - 1, **setup)


def reduce_and_die():
    if dist.get_rank():
        die_soon()
    dist.all_reduce(torch.ones(1, device='cuda'))


def test_buffer_that_no_kernel_has_written_is_not_saved(tmp_path):
    stop = verdicts.stop(tmp_path, 2, train, [0, 1], planted={'forward': reduce_and_die})
    assert_saved(stop, FAULT_STEP - 1)


def test_with_warn_the_host_has_gone_past_the_stuck_update(tmp_path):
    arguments = dict(planted=KILLED_IN_THE_REDUCTION, on_bad_step='warn')
    checkpoint = verdicts.stop(tmp_path, 2, train, **arguments).verdict['checkpoint']
    assert 'the GPU has not finished the last update' in checkpoint['text']
    assert not list(tmp_path.glob('*.pth'))


def await_the_abort():
    torch.cuda.synchronize()


@pytest.mark.softgpu_only
def test_update_that_ran_after_an_abort_is_not_saved(tmp_path):
    variables = {'TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC': '1', 'TORCH_NCCL_ASYNC_ERROR_HANDLING': '2'}
    planted = {'backward': functools.partial(gpu.cut_link, True), 'after': await_the_abort}
    arguments = dict(variables=variables, planted=planted, optimizer='fused AdamW', amp=True)
    stop = verdicts.stop(tmp_path, 2, in_a_new_group, train, [0, 1], **arguments)
    assert stop.verdict['kind'] == 'transport', stop.output
    assert 'may have had wrong gradients' in stop.verdict['checkpoint']['text']
    assert not list(tmp_path.glob('*.pth'))


def use_up_the_pool_of_streams(count):
    """The next "new" stream is then the one that trains."""
    for _ in range(32):
        if torch.cuda.Stream() == torch.cuda.current_stream():
            return [torch.cuda.Stream() for _ in range(count)]


def test_saving_avoids_a_pooled_stream_that_is_stuck(tmp_path):
    planted = {
        **KILLED_IN_THE_REDUCTION,
        'before': functools.partial(use_up_the_pool_of_streams, 31),
    }
    stop = verdicts.stop(tmp_path, 2, train_with_a_slow_peer, planted, side_stream=True)
    assert_saved(stop, FAULT_STEP - 1)


def train_with_a_slow_peer(planted, **setup):
    own = planted if dist.get_rank() else {'before': planted['before']}
    train([0, 1], planted=own, **setup)
