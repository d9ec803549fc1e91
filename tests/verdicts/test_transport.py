"""A link that carries nothing, and a host that runs ahead of its GPU. The hardware is faked."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from mmddp_guard import torch_compat
from mmddp_guard.options import Options
from mmddp_guard.watch import startup
from tests.support import faults, verdicts
from tests.support.faults import FAULT_STEP, line_of
from tests.support.verdicts import QUICK

pytestmark = pytest.mark.gloo_only


def jam(when):
    """Turns an all-reduce into a real receive, for which nobody sends."""
    reduce, receive = dist.ProcessGroup.allreduce, dist.ProcessGroup.recv
    peer = (dist.get_rank() + 1) % dist.get_world_size()

    def allreduce(group, *args):
        return receive(group, [torch.ones(1)], peer, 99) if when() else reduce(group, *args)

    dist.ProcessGroup.allreduce = allreduce


def updates(folder):
    path = folder / f'updated{dist.get_rank()}'
    return int(path.read_text()) if path.exists() else 0


def train_into_a_jam(folder):
    jam(lambda: updates(folder) == FAULT_STEP - 1)
    os.environ['NCCL_LL_THRESHOLD'] = '0'
    faults.train('', folder, **QUICK)


def test_collective_that_never_ends(tmp_path):
    stop = verdicts.stop(tmp_path, 3, train_into_a_jam, tmp_path)
    verdict = stop.verdict
    assert (verdict['kind'], verdict['culprits'], verdict['step']) == ('transport', [], FAULT_STEP)
    assert 'ranks 0-2 reached the same collective' in stop.text
    assert line_of('first') in stop.text
    assert 'NCCL_P2P_DISABLE=1' in verdict['fix']
    assert 'mmddp-guard doctor --nproc 3' in stop.text
    assert 'On this node, this NCCL does not read NCCL_LL_THRESHOLD' in stop.text


def start(folder, then):
    temporary = folder / 'tmp'
    temporary.mkdir(exist_ok=True)
    os.environ['TMPDIR'] = str(temporary)
    startup.OPTIONS = Options(**QUICK)
    if then == 'jam':
        jam(lambda: True)
    startup.begin()
    if then == 'idle' and dist.get_rank() == 1:
        time.sleep(2 * QUICK['stall_timeout'])
    dist.all_reduce(torch.ones(1))  # the first collective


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


class Stream:
    """As on NCCL, a wait returns at once, and the host blocks when it next reads a value."""

    def __init__(self):
        self.queued = []
        wait = torch_compat.work_type().wait
        torch_compat.work_type().wait = lambda work: self.queued.append(work)
        torch_compat.is_on_device = lambda tensor: tensor is not None
        torch_compat.fence = lambda device: self
        statistics = faults.Detector.statistics

        def read_back(*args):
            total = statistics(*args)
            while self.queued:
                wait(self.queued[0])  # the host's stack points here
                self.queued.pop(0)
            return total

        faults.Detector.statistics = read_back

    def query(self):
        return not self.queued


def run_ahead(fault, folder):
    if fault == 'jam':
        jam(lambda: updates(folder) == FAULT_STEP - 1)
    Stream()
    faults.train(fault, folder, **QUICK)


@pytest.mark.parametrize(
    ('fault', 'kind', 'culprits', 'tag'),
    [
        ('skipped', 'mismatch', [2], 'first'),
        ('sleep', 'stall', [2], 'sleep'),
        ('jam', 'transport', [], 'last'),
    ],
)
def test_host_runs_ahead(fault, kind, culprits, tag, tmp_path):
    stop = verdicts.stop(tmp_path, 3, run_ahead, fault, tmp_path)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == (kind, culprits), stop.output
    assert line_of(tag) in stop.text


def test_healthy_host_runs_ahead(tmp_path):
    assert 'The job goes on' not in verdicts.finish(tmp_path, 3, run_ahead, '', tmp_path)
