"""What a restart decides, without ranks: the flag, the file, and when to give up."""

import json
import os
import subprocess
import sys

import pytest
import torch

from mmddp_guard.checkpoint import restart
from mmddp_guard.errors import GuardError
from mmddp_guard.hosts.script import restarts, settings
from mmddp_guard.records import history, jobs, resumable, store
from mmddp_guard.records.history import Event, Start
from tests.support import stack

pytestmark = pytest.mark.on_old_torch('they run on Python 3.7 too')

SHOW = 'import json, os; print(json.dumps(dict(os.environ)))'


def run(*flags, **variables):
    words = [sys.executable, '-m', 'mmddp_guard', 'run', *flags, '--', sys.executable, '-c', SHOW]
    environment = stack.environment(**variables)
    return subprocess.run(words, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ('flags', 'variables', 'expected'),
    [
        ([], {}, [None, None]),
        (['--max-restarts', '0'], {}, [None, None]),
        (['--max-restarts', '3'], {'PET_MAX_RESTARTS': '9'}, ['3', '0.1']),
        (['--max_restarts=3'], {'PET_MONITOR_INTERVAL': '2'}, ['3', '2']),
    ],
)
def test_the_flag_reaches_torchrun(flags, variables, expected):
    seen = json.loads(run(*flags, **variables).stdout)
    assert [seen.get('PET_MAX_RESTARTS'), seen.get('PET_MONITOR_INTERVAL')] == expected


@pytest.mark.parametrize('value', ['-1', '1.5', 'many', '', '²'])
def test_a_bad_count_is_refused(value):
    result = run('--max-restarts', value)
    assert (result.returncode, result.stdout) == (2, '')
    assert '--max-restarts: must be a whole number, 0 or more' in result.stderr


def test_the_printed_resume_command_keeps_the_flag(monkeypatch):
    for name, value in settings.environment(None, {}, 3).items():
        monkeypatch.setenv(name, value)
    assert settings.prefix()[-3:] == ['--max-restarts', '3', '--']


@pytest.mark.parametrize(
    ('variables', 'reason'),
    [
        ({jobs.RESTARTS: '0', 'TORCHELASTIC_MAX_RESTARTS': '3'}, None),
        ({jobs.RESTARTS: '0', 'TORCHELASTIC_MAX_RESTARTS': '0'}, 'Give the launcher'),
        ({jobs.SLURM_JOB: '7'}, 'only when Slurm requeues it'),
        ({}, 'Use torchrun'),
    ],
)
def test_a_launcher_that_cannot_restart(variables, reason, monkeypatch):
    monkeypatch.setattr(os, 'environ', variables)
    assert reason in restarts.why_no_restart() if reason else not restarts.why_no_restart()


def saved(step, path, text='', time=0):
    return Event(history.CHECKPOINT, time, 0, step, path, text)


def test_the_order_of_checkpoints(tmp_path):
    first = [saved(4, 'last'), saved(9, 'ahead'), saved(8, 'best_mAP_8.pth')]
    second = [
        saved(7, 'own', resumable.BY_SCRIPT),
        saved(6, 'other node', time=-5),
        saved(5, 'last'),
    ]
    starts = [jobs.Training(tmp_path, Start('job'), events) for events in (first, second)]
    found = [(event.step, event.path) for event in resumable.checkpoints_of(starts, False)]
    assert found == [(6, 'other node'), (5, 'last'), (9, 'ahead')]
    assert resumable.checkpoints_of(starts, True)[0].path == 'own'


def test_a_file_that_was_cut_short_is_not_whole(tmp_path):
    path = tmp_path / 'last.pth'
    assert not resumable.is_whole(str(path))
    torch.save(torch.ones(1000), path)
    content = path.read_bytes()
    assert resumable.is_whole(str(path))
    for size in (0, 2, 100, len(content) - 30):
        path.write_bytes(content[:size])
        assert not resumable.is_whole(str(path)), size


def test_weights_alone_are_told_from_a_checkpoint(tmp_path):
    model, path = torch.nn.Linear(1, 1), str(tmp_path / 'file')
    torch.save({'model': model.state_dict()}, path)
    assert resumable.lacks_optimizer(path)
    torch.save({'any name': torch.optim.SGD(model.parameters(), lr=1).state_dict()}, path)
    assert not resumable.lacks_optimizer(path)


def test_all_ranks_must_see_the_file():
    offered = (restart.Resumption('new', 2), restart.Resumption('old', 1))
    assert restart.choose(offered, {0: ('new', 'old'), 1: ('old',)}).path == 'old'
    with pytest.raises(GuardError, match='rank 1 cannot read new'):
        restart.choose(offered, {0: ('new', 'old'), 1: ()})


def verdict(step, end='', kind='crash', rank=1, phase='forward'):
    facts = {'rank': rank, 'phase': phase, 'exception': None, 'death': None}
    if end.startswith('SIG'):
        facts['death'] = {'signal': end}
    elif end:
        facts['exception'] = {'headline': end}
    return dict(kind=kind, step=step, culprits=[rank], ranks=[facts], summary='it \x1b[2J', fix='')


NAN = verdict(3, kind='nonfinite')


@pytest.mark.parametrize(
    ('verdicts', 'gives_up'),
    [
        ([NAN], False),
        ([NAN, NAN], True),
        ([verdict(2, 'SIGKILL'), NAN, NAN], True),
        ([NAN, None, NAN], False),
        ([NAN, NAN, None], False),
        ([NAN, verdict(4, kind='nonfinite')], False),
        ([NAN, verdict(3, kind='stall')], False),
        ([verdict(3, 'OSError: 1 GiB'), verdict(3, 'OSError: 2 GiB', rank=0)], True),
        ([verdict(3, 'OSError: a'), verdict(3, 'ValueError: a')], False),
        ([verdict(3, 'SIGKILL')] * 2, True),
        ([verdict(3, 'SIGKILL'), verdict(3, 'SIGSEGV')], False),
        ([verdict(3, 'SIGKILL'), verdict(3, 'SIGKILL', rank=0)], False),
        ([verdict(3, 'SIGKILL'), verdict(3, 'SIGKILL', phase='backward')], True),
        ([verdict(3, 'SIGKILL'), verdict(3, 'SIGKILL', phase='between')], False),
        ([verdict(0, 'SIGKILL')] * 2, False),
        ([{}, {}], False),
    ],
)
def test_when_the_job_gives_up(verdicts, gives_up, tmp_path):
    trainings = []
    for number, document in enumerate(verdicts, 1):
        trainings.append(jobs.Training(tmp_path / str(number), Start('job', number), []))
        if document is not None:
            store.write_whole(str(tmp_path / str(number) / store.VERDICT), json.dumps(document))
    text = restarts.why_give_up(trainings)
    assert ('twice at step 3' in text) == bool(text) == gives_up
    assert '\x1b' not in text


def test_a_script_that_asks_before_it_has_a_group_is_told_so(monkeypatch):
    import mmddp_guard

    monkeypatch.setenv('RANK', '0')
    monkeypatch.setenv('WORLD_SIZE', '2')
    with pytest.raises(GuardError, match='after init_process_group'):
        mmddp_guard.restart_checkpoint()
