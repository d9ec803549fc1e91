"""The emergency checkpoint of a plain loop."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import tempfile
import threading
import time

import pytest
import torch

from mmddp_guard import Guard
from mmddp_guard.cli.main import main
from mmddp_guard.monitor import proc, unfinished
from mmddp_guard.records import history
from tests.support import faults, launch, mishaps, processes, toy, verdicts
from tests.support.checks import assert_close
from tests.support.clock import QUICK
from tests.support.faults import FAULT_STEP
from tests.support.launchers import Command, fault_script, launcher
from tests.support.marks import slow_on_new_torch
from tests.support.mishaps import Mishap
from tests.support.toy import HEALTHY, Setup

pytestmark = [
    pytest.mark.on_nccl('saving reads the weights from a GPU that may be stuck'),
    pytest.mark.on_old_torch('torch.save and the state dicts differ'),
]


def crash(setup=Setup('torch'), mishap=Mishap(3, 0)):  # noqa: B008
    mishaps.train(setup, [mishap], on_bad_step='stop')


def resume(command):
    job = mishaps.MishapJob(Setup('torch'), [])
    exec(command, {'torch': torch, 'model': job.net, 'optimizer': job.optimizer})
    return job.run([[HEALTHY] * 3] * 6, start=3).finish().weights


def test_resumed_run_ends_as_if_nothing_had_happened(tmp_path, capsys):
    (tmp_path / 'out').mkdir()
    (tmp_path / 'out' / 'emergency_step_3.pth').write_text("the user's own")
    stop = verdicts.stop(tmp_path, 3, crash)
    checkpoint = stop.verdict['checkpoint']
    assert checkpoint['path'] == str(tmp_path / 'out' / 'emergency2_step_3.pth')
    assert (tmp_path / 'out' / 'emergency_step_3.pth').read_text() == "the user's own"
    assert stop.output.index(stop.text) < stop.output.index(checkpoint['text'])
    main(['explain', str(tmp_path / 'out')])
    assert checkpoint['resume'] in capsys.readouterr().out
    weights = launch.run(3, resume, checkpoint['resume'])[0]
    assert_close(weights, toy.replay(Setup('torch'), [[HEALTHY] * 3] * 6)[0])


def test_no_step_to_save(tmp_path):
    stop = verdicts.stop(tmp_path, 2, crash, mishap=Mishap(0, 1))
    assert 'no step had been completed' in stop.verdict['checkpoint']['text']
    assert not list(tmp_path.glob('**/*.pth'))


def test_nan_in_every_ranks_syncbn_statistics_is_not_saved(tmp_path):
    checkpoint = verdicts.stop(tmp_path, 2, crash, mishap=Mishap(3, 1, 'nan')).verdict['checkpoint']
    assert checkpoint['step'] == 3
    assert all(part.isfinite().all() for part in torch.load(checkpoint['path'])['model'].values())


@pytest.mark.parametrize('fault', ['SIGKILL', 'GIL', 'SIGSTOP', 'swapped', 'no backward'])
@slow_on_new_torch
def test_another_rank_saves_for_rank_0(fault, tmp_path):
    stop = verdicts.stop(tmp_path, 3, faults.train, fault, tmp_path, [0], **QUICK)
    checkpoint = stop.verdict['checkpoint']
    assert (checkpoint['rank'], checkpoint['step']) == (1, FAULT_STEP - 1), stop.output
    assert torch.load(checkpoint['path'], map_location='cpu')['step'] == FAULT_STEP - 1


def crash_and_save(how):
    def save(content, path):
        with open(path, 'wb') as file:
            file.write(b'half a checkpoint')
        if how == 'killed':
            os.kill(os.getpid(), signal.SIGKILL)
        if how == 'disk full':
            raise OSError(28, 'No space left on device')
        time.sleep(10**6)

    torch.save = save
    crash()


@pytest.mark.parametrize(
    ('how', 'words'),
    [
        ('killed', 'ended while it was saving'),
        ('disk full', 'No space left'),
        pytest.param('stuck', 'made no progress for 20 s', marks=pytest.mark.slow),
    ],
)
@slow_on_new_torch
def test_failed_save_leaves_earlier_files_whole(how, words, tmp_path):
    (tmp_path / 'out').mkdir()
    (tmp_path / 'out' / 'emergency_step_1.pth').write_text('earlier')
    stop = verdicts.stop(tmp_path, 3, crash_and_save, how)
    assert words in stop.verdict['checkpoint']['text']
    assert [path.read_text() for path in tmp_path.glob('**/*.pth')] == ['earlier']
    assert not list(tmp_path.glob('out/.*'))


@pytest.mark.skipif(toy.TORCH < (1, 9), reason='this launcher sends no signal')
def test_survivors_save_although_torchrun_ends_them(tmp_path):
    script = fault_script('SIGKILL', culprits=[0], workers=1)
    with Command([*launcher('--monitor_interval=0.01', size=2), *script], tmp_path) as job:
        assert job.wait() != 0
    assert 'closing signal SIGTERM' in job.output
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert (verdict['culprits'], verdict['checkpoint']['step']) == ([0], FAULT_STEP - 1)


def end_the_job_when_rank_0_dies(folder):
    """As ``srun --kill-on-bad-exit`` does: every process gets SIGTERM, the loaders' workers too."""
    processes.wait_until((folder / 'struck').exists, 'the fault')
    pid, others = int((folder / 'pid0').read_text()), processes.processes_in(folder)
    while proc.birth(pid):
        time.sleep(0.001)
    for other in others:
        with contextlib.suppress(ProcessLookupError):
            os.kill(other, signal.SIGTERM)


def train_with_workers(folder):
    multiprocessing.current_process()._config['daemon'] = False
    faults.train('SIGKILL', folder, [0], workers=1)


def test_survivors_save_although_slurm_ends_them(tmp_path):
    srun = threading.Thread(target=end_the_job_when_rank_0_dies, args=(tmp_path,))
    srun.start()
    verdict = verdicts.stop(tmp_path, 3, train_with_workers, tmp_path).verdict
    srun.join()
    assert (verdict['culprits'], verdict['checkpoint']['step']) == ([0], FAULT_STEP - 1)


def crash_beside(teacher_is_trained):
    job, teacher = mishaps.MishapJob(Setup('torch'), []), mishaps.MishapJob(Setup('torch'), [])
    job.run([[HEALTHY] * 2] * 3)
    if teacher_is_trained:
        teacher.run([[HEALTHY] * 2])
    torch.distributed.barrier()
    raise KeyError('in validation')


def test_model_beside_a_frozen_teacher_is_saved(tmp_path):
    checkpoint = verdicts.stop(tmp_path, 2, crash_beside, False).verdict['checkpoint']
    (event,) = [e for e in events(tmp_path) if e.kind == history.CHECKPOINT]
    assert (event.step, event.path) == (3, checkpoint['path'])
    assert torch.load(event.path, map_location='cpu')['step'] == 3


def test_line_says_why_two_trained_models_are_not_saved(tmp_path):
    stop = verdicts.stop(tmp_path, 2, crash_beside, True)
    assert 'no emergency checkpoint: several guarded models are trained' in stop.output


def events(folder):
    return history.read(next(folder.glob('out/mmddp_guard/*')))


def drift():
    job = mishaps.MishapJob(Setup('torch'), [], drift_interval=2).run([[HEALTHY] * 3] * 2)
    if job.guard.rank == 0:
        next(job.net.parameters()).data.add_(1)
    job.run([[HEALTHY] * 3] * 8, start=2)


def test_drift_saves_one_ranks_weights_where_no_restart_looks(tmp_path):
    stop = verdicts.stop(tmp_path, 3, drift)
    checkpoint = stop.verdict['checkpoint']
    (path,) = tmp_path.glob('out/*.*')
    step = torch.load(path, map_location='cpu')['step']
    assert path.name == f'step_{step}_rank1.drifted'
    assert (checkpoint['saved'], checkpoint['drifted']) == (False, str(path))
    assert f"Rank 1's weights, which no restart uses, are in {path}" in stop.output
    assert history.CHECKPOINT not in [event.kind for event in events(tmp_path)]


class SlowToWrite:
    def __reduce__(self):
        with tempfile.TemporaryFile(buffering=0) as file:
            for _ in range(450):
                file.write(bytes(2**10))
                time.sleep(0.1)
        return int, ()


def crash_with_a_slow_disk():
    job = mishaps.MishapJob(Setup('torch'), [Mishap(3, 1)])
    job.optimizer.param_groups[0]['note'] = SlowToWrite()
    job.run([[HEALTHY] * 2] * 6)


@pytest.mark.slow
def test_slow_disk_is_waited_for(tmp_path):
    assert verdicts.stop(tmp_path, 2, crash_with_a_slow_disk).verdict['checkpoint']['step'] == 3


def test_next_start_removes_only_hidden_files_whose_writer_is_gone(tmp_path):
    live = unfinished.path_in(str(tmp_path / 'out'), 'run')
    with subprocess.Popen(['true']) as ended:
        dead = live.replace(f'-{os.getpid()}.tmp', f'-{ended.pid}.tmp')
    fresh, old = (str(tmp_path / 'out' / f'.emergency-run-00000000-{n}.tmp') for n in (1, 2))
    for path in (live, dead, fresh, old):
        os.makedirs(path)
    for path in (live, old):
        os.utime(path, (0, 0))
    Guard(torch.nn.Linear(1, 1), None, tmp_path / 'out').close()
    assert set(map(str, tmp_path.glob('out/.*'))) == {live, fresh}


def crash_after(what):
    job = mishaps.MishapJob(Setup('torch'), []).run([[HEALTHY] * 2] * 2)
    state = {'model': job.net.state_dict()}
    state['itself'] = state
    torch.save(state, f'good{job.guard.rank}.pth')
    if what == 'EMA':
        job.net.load_state_dict(toy.Net(Setup('torch')).state_dict())
    else:
        job.net.stem[1].running_mean.fill_(float('inf'))
        torch.save(state, f'spoilt{job.guard.rank}.pth')
    torch.distributed.barrier()
    raise KeyError('in validation')


@pytest.mark.parametrize(('what', 'words'), [('EMA', 'been replaced'), ('inf', 'is not finite')])
def test_state_that_was_changed_after_the_update(what, words, tmp_path):
    checkpoint = verdicts.stop(tmp_path, 2, crash_after, what).verdict['checkpoint']
    assert words in checkpoint['text']
    assert (checkpoint['saved'], checkpoint['path']) == (False, str(tmp_path / 'good0.pth'))
