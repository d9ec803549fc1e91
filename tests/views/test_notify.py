"""``MMDDP_GUARD_NOTIFY``: real jobs, the real Apprise, and services that the tests start."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from mmddp_guard import children
from mmddp_guard.cli.main import main
from tests.restarts import running
from tests.support import faults, launch, loop, processes, stack, toy, verdicts
from tests.support.launchers import Command, launcher
from tests.views.asking import status
from tests.views.inbox import SECRET, Inbox, variables

needs_apprise = pytest.mark.skipif(not stack.has('apprise'), reason='needs Apprise')
PLAN = [[toy.HEALTHY] * 2] * 3


def notifying(urls, function, *args, **kwargs):
    os.environ.update(variables(*urls))
    return function(*args, **kwargs)


def assert_no_secret(folder, *texts):
    files = [path.read_bytes() for path in Path(folder).rglob('*') if path.is_file()]
    assert files
    assert not any(SECRET.encode() in data for data in [*files, *map(str.encode, texts)])


@needs_apprise
def test_a_restarted_job_tells_each_event_once_and_has_one_history(tmp_path):
    command = launcher('--max_restarts=1', '-m', 'tests.views.restarted_job', size=2)
    with Inbox() as inbox, Command(command, tmp_path, **variables(inbox.url)) as job:
        assert job.wait() == 0
        processes.assert_nothing_is_left(tmp_path)
    stop, restart, end = 'was stopped by a verdict', 'was restarted', 'has finished'
    assert sorted(inbox.news) == sorted([stop, restart, end])
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert verdict['summary'] in inbox.wait_for(stop)
    assert verdict['checkpoint']['text'].splitlines()[0] in inbox.wait_for(stop)
    assert verdict['summary'] in inbox.wait_for(restart)
    assert '24 steps in 2 starts' in inbox.wait_for(end)
    assert 'step 4, rank 1: ' in inbox.wait_for(end)

    text = status(tmp_path / 'out')
    assert text.startswith('finished after 24 steps')
    assert '1-8    stopped by a verdict' in text
    assert '9-24   finished' in text
    assert main(['report', str(tmp_path / 'out'), '-o', str(tmp_path / 'page.html')]) == 0
    assert_no_secret(tmp_path, text, json.dumps(inbox.messages))


@pytest.mark.slow
@needs_apprise
@pytest.mark.gloo_only('the sender uses no GPU')
def test_the_last_verdict_says_that_no_restart_follows(tmp_path):
    flags = ('--max-restarts', '1')
    command = running.command('-m', 'tests.restarts.plain_script', flags=flags)
    with Inbox() as inbox:
        running.run(tmp_path, command, 'raise@2 raise@4', **variables(inbox.url))
    stops = [each['message'] for each in inbox.messages if each['title'].endswith('a verdict')]
    told = 'The job is not restarted again, because it has used up its 1 restart.'
    assert [text.startswith(told) for text in stops] == [False, True]


def train_when_told():
    job = loop.ToyJob(toy.Setup())
    processes.wait_until(Path('go on').exists, 'the test let the job go on')
    job.run(PLAN).finish()


@needs_apprise
def test_bad_services_hold_up_neither_the_job_nor_a_good_one(tmp_path):
    script = (
        'from tests.views.test_notify import *; launch.join_from_launcher(); train_when_told()\n'
    )
    (tmp_path / 'train.py').write_text(script)
    # The reader of a pipe ends only once no process holds it any more.
    command = ['bash', '-o', 'pipefail', '-c', '"$@" 2>&1 | cat', '-']
    with Inbox(hangs=True) as hanging, Inbox(500) as failing, Inbox() as good:
        urls = variables(hanging.url, f'nosuch://{SECRET},{failing.url}', good.url)
        with Command([*command, *launcher('train.py', size=2)], tmp_path, **urls) as job:
            job.wait_for('Apprise does not accept URL 2 of 4 in MMDDP_GUARD_NOTIFY')
            for pid in processes.processes_in(tmp_path):
                assert SECRET.encode() not in Path(f'/proc/{pid}/cmdline').read_bytes()
            (tmp_path / 'go on').touch()
            assert job.wait() == 0
            for inbox in (good, hanging):
                assert inbox.wait_for('has finished').startswith('After 3 steps: finished.')
            assert processes.processes_in(tmp_path)  # the sender, which still waits
            hanging.released.set()
            processes.assert_nothing_is_left(tmp_path)
    assert job.output.count('does not accept') == 1
    assert [inbox.news for inbox in (hanging, failing, good)] == [['has finished']] * 3
    assert 'could not be sent to URL 3 of 4' in status(tmp_path / 'out')
    assert_no_secret(tmp_path)


def run_in_the_sender(line):
    children._BOOT += f'children._BOOT += {line!r} + chr(10)\n'  # the monitor starts the sender


def train_with_a_short_deadline():
    run_in_the_sender('import mmddp_guard.cli.notify as n; n._DEADLINE_SECONDS = 1')
    loop.train(toy.Setup(), PLAN)


@needs_apprise
def test_the_sender_gives_up_on_a_service_that_never_answers(tmp_path):
    with Inbox(hangs=True) as inbox:  # `finish` waits until no process is left
        verdicts.finish(tmp_path, 2, notifying, [inbox.url], train_with_a_short_deadline)
    assert 'could not be sent to the URL' in status(tmp_path / 'out')


def train_without_apprise():
    run_in_the_sender('sys.modules["apprise"] = None')
    job = loop.ToyJob(toy.Setup())
    console = Path(f'/proc/{os.getpid()}/fd/2')
    if dist.get_rank() == 0:
        processes.wait_until(lambda: 'Apprise' in console.read_text(), 'the warning')
    job.run(PLAN).finish()


def test_missing_apprise_is_said_once(tmp_path):
    output = verdicts.finish(tmp_path, 2, notifying, [f'nosuch://{SECRET}'], train_without_apprise)
    assert output.count(f'{sys.executable} -m pip install apprise') == 1
    assert_no_secret(tmp_path, output)


def wait_twice():
    job = loop.ToyJob(toy.Setup(), warn_after=0.5)
    console = Path(f'/proc/{os.getpid()}/fd/2')
    for step in range(3):
        if step and dist.get_rank() == 0:
            before = console.read_text().count('goes on waiting')
            processes.wait_until(
                lambda count=before: console.read_text().count('goes on waiting') > count,
                'the warning',
            )
        job.step(step, toy.HEALTHY)
    job.finish()


@needs_apprise
def test_long_waits_are_throttled(tmp_path):
    with Inbox() as inbox:
        output = verdicts.finish(tmp_path, 2, notifying, [inbox.url], wait_twice)
    assert output.count('goes on waiting') >= 2
    assert inbox.news == ['is waiting', 'has finished']
    assert 'goes on waiting' in inbox.wait_for('is waiting')


@needs_apprise
def test_a_sigterm_is_told_as_terminated(tmp_path):
    command = launcher('-m', 'tests.views.paced_job', 0, size=2)
    with Inbox() as inbox, Command(command, tmp_path, **variables(inbox.url)) as job:
        processes.wait_until(lambda: status(tmp_path / 'out').startswith('training'), 'it trained')
        job.process.terminate()
        for pid in processes.processes_in(tmp_path):  # Slurm signals the sender too
            if b'cli.notify' in Path(f'/proc/{pid}/cmdline').read_bytes():
                os.kill(pid, signal.SIGTERM)
        assert job.wait() != 0
        processes.assert_nothing_is_left(tmp_path)
    assert inbox.news == ['was terminated']
    assert status(tmp_path / 'out').startswith('terminated by SIGTERM after ')


def kill_the_first_monitor():
    if dist.get_rank() == 0:
        processes.wait_until(lambda: list(Path().glob('out/*/*/rank0.journal')), 'a journal')
        (monitor,) = processes.own_monitors()
        os.kill(monitor, signal.SIGKILL)


def lose_rank_0_and_its_monitor():
    job = loop.ToyJob(toy.Setup()).run([[toy.HEALTHY] * 3])
    processes.wait_until(lambda: len(list(Path().glob('out/*/*/*.journal'))) == 3, 'the journals')
    if dist.get_rank() == 0:
        for pid in processes.processes_in(Path.cwd()):
            if b'cli.notify' in Path(f'/proc/{pid}/cmdline').read_bytes():
                os.kill(pid, signal.SIGKILL)
        kill_the_first_monitor()
        os.kill(os.getpid(), signal.SIGKILL)
    job.step(1, toy.HEALTHY)


@needs_apprise
def test_a_survivor_tells_of_the_loss_of_rank_0(tmp_path):
    with Inbox() as inbox:
        verdicts.run(tmp_path, 3, notifying, [inbox.url], lose_rank_0_and_its_monitor)
    assert inbox.news == ['was stopped by a verdict']


def train_on_without_the_monitor():
    job = loop.ToyJob(toy.Setup())
    kill_the_first_monitor()
    time.sleep(2)
    job.run(PLAN).finish()


@needs_apprise
@pytest.mark.slow
def test_a_killed_monitor_is_not_the_end_of_the_job(tmp_path):
    with Inbox() as inbox:
        verdicts.finish(tmp_path, 2, notifying, [inbox.url], train_on_without_the_monitor)
    assert inbox.news == ['has finished']


@needs_apprise
def test_a_verdict_without_a_work_folder(tmp_path):
    with Inbox() as inbox:
        verdicts.run(tmp_path, 2, notifying, [inbox.url], raise_without_a_work_folder, tmp_path)
    assert inbox.news == ['was stopped by a verdict']
    assert 'rank 1 raised BadBatch' in inbox.messages[0]['message']


def raise_without_a_work_folder(folder):
    os.environ['TMPDIR'] = str(folder)
    job = loop.ToyJob(toy.Setup(), work_dir=None)
    job.run(PLAN[:1])
    if dist.get_rank() == 1:
        raise faults.BadBatch('no such file')
    job.run(PLAN)


def train_with_mmengine():
    from tests.mmengine_host import job

    job.train(toy.Setup(), PLAN, job.HOOK)


@needs_apprise
@pytest.mark.skipif(not stack.has('mmengine'), reason='needs MMEngine')
def test_no_dump_of_the_environment_has_the_urls(tmp_path):
    with Inbox() as inbox:
        output = verdicts.finish(tmp_path, 2, notifying, [inbox.url], train_with_mmengine)
    assert inbox.news == ['has finished']
    assert 'System environment' in output
    (log,) = tmp_path.glob('work/*/*[0-9].log')
    (listed,) = tmp_path.glob('work/mmddp_guard/*/logs.json')
    assert json.loads(listed.read_text()) == {'format': 1, 'paths': [str(log)]}
    assert_no_secret(tmp_path, output)


@pytest.mark.slow
def test_the_doctors_report_lacks_the_urls():
    command = [sys.executable, '-m', 'mmddp_guard', 'doctor', '--json']
    environment = stack.environment(**variables(f'nosuch://{SECRET}'))
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=launch.DEADLINE
    )
    assert json.loads(done.stdout)
    assert SECRET not in done.stdout + done.stderr
