"""SIGTERM saves a plain loop, and ends it without a verdict."""

import ctypes
import functools
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mmddp_guard.monitor import proc
from mmddp_guard.records import history
from tests.support import launch, loop, processes, toy, verdicts
from tests.support.checks import assert_close
from tests.support.launchers import Command, fault_script, launcher
from tests.support.marks import slow_on_new_torch
from tests.support.toy import HEALTHY, Setup

pytestmark = [
    pytest.mark.on_nccl("the signal may reach one of NCCL's threads"),
    pytest.mark.on_old_torch('Python 3.7 and old loaders handle signals differently'),
]

SETUP, SIZE, SIGNALLED_AFTER = Setup('torch'), 2, 3


def signal_itself():
    os.kill(os.getpid(), signal.SIGTERM)


def train_for_ever(job, after_step):
    for step in itertools.count(1):
        job.step(step - 1, HEALTHY)
        Path(f'step{loop.rank()}').write_text(str(step))
        after_step(step)
        time.sleep(0.02)


def train_until_signalled(ranks):
    logging.basicConfig(format='%(message)s')  # a single process has no monitor that prints

    def after_step(step):
        if step == SIGNALLED_AFTER and loop.rank() in ranks:
            signal_itself()

    train_for_ever(loop.ToyJob(SETUP), after_step)


def events(folder):
    found = [event for run in folder.glob('**/mmddp_guard/*') for event in history.read(run)]
    return [event for event in found if event.kind in (history.CHECKPOINT, history.TERMINATED)]


def terminate(folder, function, *args, status=-signal.SIGTERM, size=SIZE):
    """Return the output of a job that must end with one line about SIGTERM, and no verdict."""
    outcomes = verdicts.run(folder, size, function, *args)
    output = launch.report(outcomes)
    assert {outcome.status for outcome in outcomes} == {status}, output
    assert (output.count('got SIGTERM'), verdicts.stored_verdicts(folder)) == (1, []), output
    assert 'Traceback' not in output
    assert not list(folder.glob('out/.*'))
    return output


def saved_step(folder, output, size=SIZE):
    """Return the step of the one checkpoint, which must hold the weights of a run that long."""
    saved, ended = events(folder)
    assert (saved.kind, ended.kind) == (history.CHECKPOINT, history.TERMINATED)
    assert saved.step == ended.step
    assert f'Saved step {saved.step} to {saved.path}\n  Resume with: ' in output
    net = toy.Net(SETUP)
    net.load_state_dict(torch.load(saved.path, map_location='cpu')['model'])
    assert_close(toy.weights_of(net), toy.replay(SETUP, [[HEALTHY] * size] * saved.step)[0])
    return saved.step


@pytest.mark.parametrize(('ranks', 'who'), [([0, 1], 'the job'), ([1], 'rank 1')])
def test_all_ranks_stop_at_the_saved_step(ranks, who, tmp_path):
    output = terminate(tmp_path, train_until_signalled, ranks)
    step = saved_step(tmp_path, output)
    assert [path.read_text() for path in tmp_path.glob('step*')] == [str(step)] * SIZE
    assert f'mmddp_guard: {who} got SIGTERM.' in output


def test_single_process_is_saved(tmp_path):
    output = terminate(tmp_path, train_until_signalled, [0], size=0)
    assert saved_step(tmp_path, output, size=1) == SIGNALLED_AFTER


def signal_a_native_thread():
    """The kernel picks any thread if the main one is busy with another signal."""

    def after_step(step):
        if step == SIGNALLED_AFTER:
            libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
            assert not libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
            assert not libc.pthread_kill(thread, signal.SIGTERM)

    train_for_ever(loop.ToyJob(SETUP), after_step)


def test_signal_that_reaches_a_thread_outside_python_is_not_lost(tmp_path):
    assert saved_step(tmp_path, terminate(tmp_path, signal_a_native_thread)) >= SIGNALLED_AFTER


def validate_until_signalled(steps, work_dir='out'):
    job = loop.ToyJob(SETUP, work_dir=work_dir)
    job.run([[HEALTHY] * SIZE] * steps)
    signal_itself()
    time.sleep(launch.DEADLINE)


def test_validation_is_saved_from_the_last_update(tmp_path):
    assert saved_step(tmp_path, terminate(tmp_path, validate_until_signalled, 3)) == 3


@pytest.mark.parametrize(
    ('steps', 'work_dir', 'why'),
    [(0, 'out', 'no step had been completed'), (2, None, 'the guard has no work_dir')],
)
@slow_on_new_torch
def test_line_says_why_nothing_was_saved(steps, work_dir, why, tmp_path):
    output = terminate(tmp_path, validate_until_signalled, steps, work_dir)
    assert f'got SIGTERM. No emergency checkpoint: {why}' in output


def signal_the_workers_during_an_update():
    """As Slurm does. torch would raise a worker's death in the middle of the update."""
    multiprocessing.current_process()._config['daemon'] = False
    job, steps = loop.ToyJob(SETUP), itertools.count(1)
    forking = {'num_workers': 1, 'multiprocessing_context': 'fork'}
    batches = iter(torch.utils.data.DataLoader(range(10**4), **forking))

    class Groups(list):
        def __iter__(self):
            is_update = sys._getframe(1).f_code.co_filename.endswith('sgd.py')
            if is_update and next(steps) == SIGNALLED_AFTER:
                worker = batches._workers[0].pid
                os.system(f'kill {worker} {os.getpid()}')  # torch's workers know their parent's
                processes.wait_until(lambda: not proc.birth(worker), "the worker's death")
                time.sleep(0.1)
            return super().__iter__()

    job.optimizer.param_groups = Groups(job.optimizer.param_groups)
    train_for_ever(job, lambda _: next(batches))


def test_death_of_the_loaders_workers_is_no_crash(tmp_path):
    output = terminate(tmp_path, signal_the_workers_during_an_update)
    assert saved_step(tmp_path, output) >= SIGNALLED_AFTER


def signal_again_while_saving():
    def save(_, path):
        Path(path).write_text('half a checkpoint')
        while True:
            time.sleep(1.2)
            signal_itself()

    torch.save = save
    train_until_signalled([0, 1])


@pytest.mark.parametrize('size', [SIZE, 0])
@slow_on_new_torch
def test_second_signal_ends_the_save(size, tmp_path):
    output = terminate(tmp_path, signal_again_while_saving, size=size)
    assert 'a second signal has ended the job' in output
    assert [event.kind for event in events(tmp_path)] == [history.TERMINATED]


def lose_a_rank_while_saving():
    Path(f'pid{loop.rank()}').write_text(str(os.getpid()))

    def save(original, *args, **kwargs):
        os.kill(int(Path('pid1').read_text()), signal.SIGKILL)
        time.sleep(2)
        signal_itself()  # as torchrun would
        time.sleep(1)  # for the monitors to see it
        return original(*args, **kwargs)

    torch.save = functools.partial(save, torch.save)
    train_until_signalled([0, 1])


def test_the_launchers_signal_after_a_death_does_not_end_the_save(tmp_path):
    outcomes = verdicts.run(tmp_path, SIZE, lose_a_rank_while_saving)
    assert 'the job got SIGTERM. Saved step' in outcomes[0].output, launch.report(outcomes)


def exit_from_the_handler():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    validate_until_signalled(3)


def test_handler_that_exits_keeps_its_status_and_is_saved(tmp_path):
    assert saved_step(tmp_path, terminate(tmp_path, exit_from_the_handler, status=143)) == 3


def train_on_after_a_late_handler():
    job, calls, steps_since = loop.ToyJob(SETUP), [], itertools.count()

    def after_step(step):
        if step == 1:
            signal.signal(signal.SIGTERM, lambda *_: calls.append(step))
        if step == SIGNALLED_AFTER:
            signal_itself()
        if list(Path().glob('out/*.pth')) and next(steps_since) == 20:
            torch.save((step, calls, toy.weights_of(job.net)), f'end{loop.rank()}')
            dist.barrier()
            raise KeyError('much later')

    train_for_ever(job, after_step)


def test_program_with_a_handler_trains_on_unchanged_and_is_still_guarded(tmp_path):
    stop = verdicts.stop(tmp_path, SIZE, train_on_after_a_late_handler)
    assert 'raised KeyError' in stop.verdict['summary']
    assert stop.output.count('the job got SIGTERM. Saved step') == 1
    assert [event.kind for event in events(tmp_path)] == [history.CHECKPOINT] * 2
    for rank in range(SIZE):
        steps, calls, weights = torch.load(tmp_path / f'end{rank}')
        assert calls == [1]
        assert_close(weights, toy.replay(SETUP, [[HEALTHY] * SIZE] * steps)[0])


@pytest.mark.skipif(toy.TORCH < (1, 9), reason='this launcher passes no signal on')
@slow_on_new_torch
def test_sigterm_to_torchrun_saves_while_a_rank_is_stuck(tmp_path):
    with Command([*launcher(size=2), *fault_script('sleep', culprits=[1])], tmp_path) as job:
        processes.wait_until((tmp_path / 'struck').exists, 'the fault')
        job.process.terminate()
        assert job.wait() != 0
    assert 'the job got SIGTERM. Saved step 3' in job.output
    assert verdicts.stored_verdicts(tmp_path) == []
