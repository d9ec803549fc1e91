"""``mmddp-guard status`` beside a live job, and what each command says to a newcomer's slips."""

import re

import pytest

from mmddp_guard.cli.main import main
from tests.support import processes
from tests.support.launchers import Command, launcher
from tests.support.marks import slow_on_new_torch
from tests.views.asking import await_status, status

RUN = '20270101-000000.000-00000000'


def paced(folder, late_by):
    return Command(launcher('-m', 'tests.views.paced_job', late_by, size=2), folder)


@slow_on_new_torch
def test_an_even_job_trains_evaluates_and_finishes(tmp_path):
    out = tmp_path / 'out'
    with paced(tmp_path, 0) as job:
        text = await_status(out, r'^training\n.*\n1 +([3-9]\d|\d{3,}) ')
        assert [line.split()[-2:] for line in text.splitlines()[3:5]] == [['1', '0']] * 2
        (tmp_path / 'evaluate').touch()
        text = await_status(out, '^waiting for rank 0, which is evaluating\n')
        assert re.search(r'\n0 +\d+ +evaluating +\d\S* s +- .*\n1 .* s +rank 0 ', text)
        assert main(['report', str(out), '-o', str(tmp_path / 'live.html')]) == 0
        page = (tmp_path / 'live.html').read_text(encoding='utf-8')
        assert '>waiting for rank 0, which is evaluating</h1>' in page
        (tmp_path / 'stop').touch()
        (tmp_path / 'evaluate').unlink()
        watched = status(out, '--watch')
        assert job.wait() == 0
    assert re.search(r'finished after \d+ steps', watched)
    assert '\x1b' not in watched
    assert 'straggler' not in watched + job.output


@slow_on_new_torch
def test_a_slow_loader_is_named_once_and_a_killed_job_is_dead(tmp_path):
    named = r'rank 1 keeps the others waiting: .* of the time.* in data loading'
    with paced(tmp_path, 0.1) as job:
        job.wait_for('keeps the others waiting')
        await_status(tmp_path / 'out', rf'^training\n.*\n1 +([4-9]\d|\d{{3,}}) .*{named}')
        job.kill_all()
        processes.assert_nothing_is_left(tmp_path)
    assert len(re.findall(named, job.output)) == 1
    assert status(tmp_path / 'out').startswith('dead: ended from outside')


@pytest.mark.parametrize('command', ['status', 'report', 'explain'])
def test_a_wrong_folder(command, tmp_path, capsys):
    (tmp_path / '我的 exp/mmddp_guard' / RUN).mkdir(parents=True)
    (tmp_path / '我的 exp/mmddp_guard' / RUN / 'rank0.journal').touch()
    for folder, text in {
        tmp_path: f'the latest job under {tmp_path}, {tmp_path / "我的 exp"}',
        tmp_path / 'missing': 'which does not exist',
        tmp_path / '我的 exp/mmddp_guard' / RUN: 'no readable records',
    }.items():
        assert main([command, str(folder)]) == 2
        assert text in capsys.readouterr().err


@pytest.mark.parametrize('command', ['demo', 'explain', 'doctor', 'check', 'status', 'report'])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match='0'):
        main([command, '--help'])
    assert f'usage: mmddp-guard {command}' in capsys.readouterr().out
