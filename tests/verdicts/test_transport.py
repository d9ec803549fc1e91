"""A link that carries nothing."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from mmddp_guard.options import Options
from mmddp_guard.tracing import startup
from tests.support import clock, faults, gpu, launch, verdicts
from tests.support.clock import QUICK
from tests.support.faults import FAULT_STEP, line_of
from tests.support.marks import cuts_the_link

pytestmark = [*cuts_the_link, pytest.mark.on_nccl('NCCL reports a dead link later, or never')]


def jam(when):
    """From an all-reduce on. Gloo has no link to cut, so it gets a receive without a send."""
    reduce, receive = dist.ProcessGroup.allreduce, dist.ProcessGroup.recv
    peer = (dist.get_rank() + 1) % dist.get_world_size()

    def allreduce(group, *args):
        if when() and not launch.on_gpu():
            return receive(group, [torch.ones(1)], peer, 99)
        if when():
            gpu.cut_link()
        return reduce(group, *args)

    dist.ProcessGroup.allreduce = allreduce


def updates(folder):
    path = folder / f'updated{dist.get_rank()}'
    return int(path.read_text()) if path.exists() else 0


def train_into_a_jam(folder):
    jam(lambda: updates(folder) == FAULT_STEP - 1 and not clock.strike())
    os.environ['NCCL_LL_THRESHOLD'] = '0'
    faults.train('', folder, **QUICK)


def test_collective_that_never_ends(tmp_path):
    stop = verdicts.stop(tmp_path, 3, train_into_a_jam, tmp_path)
    verdict = stop.verdict
    assert (verdict['kind'], verdict['culprits'], verdict['step']) == ('transport', [], FAULT_STEP)
    assert 'ranks 0-2 reached the same collective' in stop.text
    # On NCCL the host goes on, and no rank can tell which of its collectives is the stuck one.
    assert line_of('backward' if launch.on_gpu() else 'first') in stop.text
    assert 'NCCL_P2P_DISABLE=1' in verdict['fix']
    assert 'mmddp-guard doctor --nproc 3' in stop.text
    assert 'On this node, this NCCL does not read NCCL_LL_THRESHOLD' in stop.text


def start(folder, then, work_dir=None):
    temporary = folder / 'tmp'
    temporary.mkdir(exist_ok=True)
    os.environ['TMPDIR'] = str(temporary)
    startup.OPTIONS = Options(**QUICK)
    if work_dir:
        startup.configure(work_dir, startup.OPTIONS)
    if then == 'jam':
        jam(lambda: True)
    startup.begin()
    clock.strike()
    if then == 'idle' and dist.get_rank() == 1:
        time.sleep(2 * clock.STALL_SECONDS)
    value = torch.ones(1, device=launch.device())
    dist.all_reduce(value)  # the first collective
    value.item()


def test_first_collective_never_ends(tmp_path):
    stop = verdicts.stop(tmp_path, 3, start, tmp_path, 'jam')
    assert stop.verdict['kind'] == 'transport'
    assert 'before the first step' in stop.text
    assert '# the first collective' in stop.text
    assert f'Full record: {tmp_path / "tmp"}' in stop.text


def test_only_transport_stops_a_job_at_start_up(tmp_path):
    assert 'for rank 1 before the first step' in verdicts.finish(
        tmp_path, 3, start, tmp_path, 'idle'
    )


def test_a_warning_at_start_up_is_recorded_in_the_work_folder_of_run(tmp_path):
    output = verdicts.finish(tmp_path, 2, start, tmp_path, 'idle', str(tmp_path / 'work'))
    assert f'Full record: {tmp_path / "work"}' in output
    assert not list(tmp_path.glob('tmp/mmddp_guard*'))


def arrive_after_start_up_has_ended():
    if dist.get_rank() == 0:
        startup.begin()
        torch.ones(1, requires_grad=True).backward()  # a model of its own, before any guard
    dist.barrier()
    if dist.get_rank() == 1:
        startup.begin()
    dist.barrier()


def test_a_rank_that_arrives_after_start_up_has_ended_says_nothing(tmp_path):
    assert 'mmddp_guard' not in verdicts.finish(tmp_path, 2, arrive_after_start_up_has_ended)
