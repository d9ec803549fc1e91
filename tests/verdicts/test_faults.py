"""Each kind of fault on three ranks: the right kind, rank, step and line."""

import contextlib
import re
import subprocess
import time
from datetime import timedelta
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from mmddp_guard import Guard, backend
from mmddp_guard.tracing import startup
from tests.support import faults, healthy, launch, launchers, loop, processes, toy, verdicts
from tests.support.checks import Messages
from tests.support.clock import QUICK
from tests.support.faults import FAULT_STEP, line_of
from tests.support.marks import slow_on_new_torch


class Case(NamedTuple):
    kind: str
    tag: str
    words: str
    culprit: int = 2
    step: int = FAULT_STEP


BEFORE = FAULT_STEP - 1
CASES = {
    'skipped': Case('mismatch', 'first', 'rank 2 skipped all_reduce'),
    'skipped last': Case('mismatch', 'last', 'call reduce_mean on every rank'),
    'extra': Case('mismatch', 'extra', 'rank 2 alone called all_reduce'),
    'swapped': Case('mismatch', 'swapped', 'in another order'),
    'shape': Case('mismatch', 'last', 'all_reduce(float32[8])'),
    'transposed': Case('mismatch', 'last', 'the shape differs'),
    'dtype': Case('mismatch', 'first', 'all_reduce(int64[])'),
    'operation': Case('mismatch', 'operation', 'the operation differs'),
    'operator': Case('mismatch', 'last', 'op=max'),
    'root': Case('mismatch', 'root', 'root=1'),
    'skipped SyncBN': Case('mismatch', 'norm', 'run this SyncBN branch on every rank'),
    'stray barrier': Case('mismatch', 'barrier', 'alone called barrier()', 0, BEFORE),
    'stray object': Case('mismatch', 'object', 'inside broadcast_object_list', 0, BEFORE),
    'forward alone': Case('mismatch', 'alone', 'model.module', 0, BEFORE),
    'late operator': Case('mismatch', 'late', 'op=max'),
    'late swap': Case('mismatch', 'total', 'in another order'),
    'skipped in a handler': Case('mismatch', 'handler', 'rank 1 skipped all_reduce', 1),
    'skipped in a sub-group': Case('mismatch', 'sub-group', 'rank 1 skipped all_reduce', 1),
    'no backward': Case('mismatch', 'backward', 'backward()'),
    'fewer batches': Case('mismatch', 'close', 'ran out of batches'),
    'fewer batches, then a barrier': Case('mismatch', 'epoch end', 'number of batches', 2, BEFORE),
    'quiet exit': Case('mismatch', 'quiet exit', 'left the loop', 0),
    'exception swallowed': Case('mismatch', 'raise', 'abandoned the step'),
    'continue': Case('mismatch', 'backward', 'never leave a step early'),
    'exception': Case('crash', 'raise', 'BadBatch: corrupt annotation'),
    'exception, barrier at exit': Case('crash', 'raise', 'Traceback', 0),
    'exception, barrier in finally': Case('crash', 'raise', 'BadBatch'),
    'exception, close in finally': Case('crash', 'raise', 'BadBatch', 0),
    'error': Case('crash', 'error', 'no such file', 1, BEFORE),
    'exit': Case('crash', 'exit', 'status 3', 1, BEFORE),
    'built-in exit': Case('crash', 'built-in exit', 'status 3', 1, BEFORE),
    'SystemExit': Case('crash', 'system exit', 'bad annotation'),
    'SIGKILL': Case('crash', '', 'SIGKILL', 0, BEFORE),
    'SIGHUP': Case('crash', 'signal', 'SIGHUP', 2, BEFORE),
    'segfault': Case('crash', 'segfault', 'SIGSEGV', 2, BEFORE),
    'loader': Case('stall', 'loader', 'in __getitem__'),
    'GIL': Case('stall', 'gil', 'holding the GIL'),
    'SIGSTOP': Case('stall', 'signal', 'is stopped', 0),
    'build lock': Case('stall', 'lock', 'Delete '),
    'stuck in forward': Case('stall', 'spin( body)?', 'is working in forward'),
    'stuck in backward': Case('stall', 'hook', 'in backward'),
}


def check(stop, case):
    verdict = stop.verdict
    assert (verdict['kind'], verdict['culprits']) == (case.kind, [case.culprit]), stop.output
    assert case.words in stop.text, stop.output
    if case.tag:
        tags = {re.sub(r'\((.*)\)\?', ending, case.tag) for ending in ('', r'\1')}
        assert any(line_of(tag) in stop.text for tag in tags), stop.output
    assert verdict['step'] == case.step, stop.output
    assert verdict['format'] == 1
    assert verdict['fix'] and verdict['summary'] in stop.text.splitlines()[0]
    assert [entry['rank'] for entry in verdict['ranks']] == [0, 1, 2]


def stop_at(fault, folder, size=3, **options):
    options = {'culprits': [CASES[fault].culprit], **options}
    return verdicts.stop(folder, size, faults.train, fault, folder, **options)


def last_updates(folder):
    return {int(path.read_text()) for path in folder.glob('updated*')}


@pytest.mark.on_old_torch("the process group's methods and errors differ")
@pytest.mark.on_nccl("NCCL's collectives return before they have finished")
@pytest.mark.parametrize('fault', CASES)
def test_verdict(fault, tmp_path):
    case = CASES[fault]
    # The other kinds must not need a timeout: with the defaults, the deadline would catch them.
    stop = stop_at(fault, tmp_path, **(QUICK if case.kind == 'stall' else {}))
    check(stop, case)
    if fault != 'no backward' and not fault.startswith('skipped in'):  # these update, rightly
        assert last_updates(tmp_path) == {BEFORE}
    if case.kind == 'stall':
        assert 'The job goes on waiting.' in stop.output
    # On NCCL, torch's own thread may note that the store has gone, if rank 0 exits first.
    if case.kind == 'crash' and not launch.on_gpu():
        assert 'Connection' not in stop.output


def test_stray_receive(tmp_path):
    """Either the receive is too many or a send is missing, so both sides are shown."""
    stop = verdicts.stop(tmp_path, 3, faults.train, 'stray receive', tmp_path)
    assert stop.verdict['kind'] == 'mismatch'
    assert line_of('receive') in stop.text
    assert line_of('root') in stop.text


@pytest.mark.parametrize('fault', ['swapped', 'shape', 'operator'])
@slow_on_new_torch
def test_two_ranks_that_merely_differ_are_both_shown(fault, tmp_path):
    stop = stop_at(fault, tmp_path, 2, culprits=[1])
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('mismatch', [])
    for rank in (0, 1):
        assert re.search(f'^  rank {rank} +(first )?called', stop.text, re.MULTILINE), stop.text
        assert f'train/{rank}_{FAULT_STEP}.jpg' in stop.text


@pytest.mark.parametrize(
    ('fault', 'size', 'culprits', 'at'),
    [
        ('skipped', 2, [1], FAULT_STEP),
        ('skipped', 3, [0, 2], FAULT_STEP),
        ('skipped', 3, [1], 1),
        ('swapped', 3, [0], 1),
        ('skipped last', 3, [1], faults.STEPS),
        ('exception', 3, [0, 1, 2], 2),
    ],
)
@slow_on_new_torch
def test_other_ranks_and_steps(fault, size, culprits, at, tmp_path):
    stop = stop_at(fault, tmp_path, size, culprits=culprits, at=at)
    assert (stop.verdict['culprits'], stop.verdict['step']) == (culprits, at), stop.output
    assert line_of(CASES[fault].tag) in stop.text
    assert f'had no ground truth: train/{culprits[0]}_{at}.jpg' in stop.text


def train_and_note_launches(fault, folder):
    launch = dist.ProcessGroup.allreduce

    def noting(group, tensors, *args):
        if tensors[0].dtype == torch.int64:
            (folder / 'launched').touch()
        return launch(group, tensors, *args)

    dist.ProcessGroup.allreduce = noting
    faults.train(fault, folder, lockstep=True)


@pytest.mark.parametrize('fault', ['dtype', 'skipped', 'stray barrier'])
def test_lockstep_stops_before_the_launch(fault, tmp_path):
    stop = verdicts.stop(tmp_path, 3, train_and_note_launches, fault, tmp_path)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('mismatch', [2]), stop.output
    assert line_of(CASES[fault].tag) in stop.text
    assert not (tmp_path / 'launched').exists()


def test_timeout_of_torch_is_foretold(tmp_path):
    """The rank works, so the guard would wait for good."""
    arguments = (faults.train, 'work', tmp_path)
    script = (verdicts.as_a_script, tmp_path, *arguments)
    output = launch.report(launch.attempt(3, *script, group_timeout=8))
    if toy.TORCH >= (1, 13):  # before, it is known only for a group made after the import
        assert "torch's own timeout ends this wait at 8 s" in output
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert (verdict['kind'], verdict['culprits']) == ('stall', [2])
    assert 'raise init_process_group(timeout=...)' in verdict['fix']


def first_step_in_a_group_with_the_default_timeout():
    startup.begin()  # as the import does under a launcher
    group = dist.new_group()
    model = loop.wrap(torch.nn.Linear(1, 1), process_group=group)
    messages, guard = Messages(), Guard(model)
    with guard.step():
        is_extended = backend.is_timeout_extended(group)
    guard.close()
    return is_extended, messages.lines


def test_default_timeout_is_lifted_where_torch_can_and_draws_no_line():
    (is_extended, lines), _ = launch.run(2, first_step_in_a_group_with_the_default_timeout)
    assert is_extended == (launch.on_gpu() or hasattr(dist.ProcessGroup, 'set_timeout'))
    assert len(lines) == 2


def evaluate_past_the_default_timeout(folder):
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=3)
    group = dist.new_group(backend='gloo')
    job = loop.ToyJob(toy.Setup())
    job.step(0, toy.HEALTHY)
    for _ in range(2 * dist.get_rank()):
        healthy.compute()
    dist.all_reduce(torch.ones(1), group=group)
    job.finish()


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, 'set_timeout'), reason='this gloo cannot')
def test_default_timeout_of_a_gloo_group_is_lifted_too(tmp_path):
    verdicts.finish(tmp_path, 2, evaluate_past_the_default_timeout, tmp_path)


def give_up_on_rank_1(patience, on_bad_step):
    job = loop.ToyJob(toy.Setup(), on_bad_step=on_bad_step)
    job.step(0, toy.HEALTHY)
    group = dist.new_group(timeout=timedelta(seconds=5))
    with job.guard.step():
        if dist.get_rank() == 1:
            time.sleep(faults.FOREVER)
        first = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        if patience:
            first.wait(timedelta(seconds=patience))
        with contextlib.suppress(RuntimeError):  # as with a bucket that DDP has yet to look at
            first.wait()
        dist.all_reduce(torch.ones(1), group=group)


@pytest.mark.gloo_only("NCCL's timeout raises no error: see tests/cuda/test_timeouts.py")
@pytest.mark.parametrize(
    ('patience', 'on_bad_step', 'error', 'fix'),
    [
        (None, 'stop', 'Application timeout caused pair closure', 'raise init_process_group('),
        (None, 'skip', 'Application timeout caused pair closure', 'raise init_process_group('),
        (0.5, 'skip', 'Operation timed out!', 'the timeout passed to wait()'),
    ],
)
def test_a_rank_that_gives_up_waiting_is_not_blamed(patience, on_bad_step, error, fix, tmp_path):
    stop = verdicts.stop(tmp_path, 2, give_up_on_rank_1, patience, on_bad_step)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('stall', [1]), stop.output
    assert error in stop.text
    assert fix in stop.verdict['fix']


def stock_outcome(fault, folder):
    """The status is None for a job that hangs."""
    culprits = [CASES[fault].culprit]
    with launchers.Command(
        [*launchers.launcher(), *launchers.fault_script(fault, culprits=culprits, guarded=False)],
        folder,
    ) as job:
        processes.wait_until((folder / 'struck').exists, 'the fault')
        with contextlib.suppress(subprocess.TimeoutExpired):
            return job.process.wait(15), job.output
        return None, job.output


@pytest.mark.slow
@pytest.mark.parametrize('fault', CASES)
def test_stock_fails(fault, tmp_path):
    """It hangs or dies, or it ends well although the fault has changed the weights."""
    status, output = stock_outcome(fault, tmp_path)
    assert 'mmddp_guard:' not in output
    if status == 0:
        sums = [float((tmp_path / f'sum{rank}').read_text()) for rank in range(3)]
        assert sums != launch.run(3, faults.train, fault, tmp_path, culprits=(), guarded=False)
