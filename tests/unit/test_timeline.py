"""A job's history, and which job ``status`` and ``explain`` show, from written records."""

import json
import os
import shutil
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.cli.main import main
from mmddp_guard.diagnosis import timeline
from mmddp_guard.monitor import notices, proc
from mmddp_guard.records import codec, history, store
from mmddp_guard.records.history import Event
from mmddp_guard.records.schema import Death, Ending, Failure, Job, Observation, Phase, Record
from tests.support import stack

JOB = Job({0: 'node', 1: 'node'})
MIDNIGHT = 1767225600  # of 2026-01-01


class Run:
    """Writes a start that begins ``at`` seconds after midnight. A step takes a second."""

    def __init__(self, work_dir, at, first=1, job=None, number=1, set_up=10):
        name = time.strftime('%Y%m%d-%H%M%S.000-00000000', time.gmtime(MIDNIGHT + at + set_up))
        self.folder = work_dir / store.FOLDER / name
        self._history = history.History(str(work_dir), name, 0)
        self.begin(at, first, job or name, number, set_up)

    def begin(self, at, first, job, number=1, set_up=10):
        self.job, self._zero = job, MIDNIGHT + at + set_up - first + 1
        start = history.Start(job, number, MIDNIGHT + at)
        self.add(history.START, first - 1, text=json.dumps(start._asdict()))
        return self.add(history.FIRST_STEP, first)

    def add(self, kind, step, **more):
        with mock.patch('time.time', lambda: self._zero + step):
            self._history.add(kind, step, **more)
        return self

    def journals(self, step, idle=0, ending=None, is_live=False):
        process = proc.identity(os.getpid())
        for rank in JOB.nodes:
            seen = Observation(stage=idle)
            record = Record(rank, step, 1, Phase.BETWEEN, ending=ending, seen=seen)
            journal = codec.Journal(JOB, record, self._zero + step + idle)
            journal = journal._replace(process=process if is_live else process._replace(birth='0'))
            (self.folder / store.journal_name(rank)).write_text(codec.dump_journal(journal))
        return self

    def finish(self, step):
        return self.add(history.FINISHED, step).journals(step, ending=Ending('closed'))

    def stall(self, step, idle=0, summary='rank 1 hangs'):
        document = {'format': 1, 'kind': 'stall', 'summary': summary, 'text': summary}
        (self.folder / store.VERDICT).write_text(json.dumps(document))
        return self.journals(step, idle)

    def drop(self, step):
        row = dict(format=1, step=step, rank=1, cause='a NaN', images=[{'path': 'a.jpg'}])
        with (self.folder / store.DROPS).open('a') as file:
            file.write(json.dumps(row) + '\n')
        return self


@pytest.fixture
def ask(capsys):
    def ask(*words):
        assert main(list(map(str, words))) == 0
        out, ask.errors = capsys.readouterr()
        return json.loads(out) if '--json' in words else out

    return ask


def test_one_history_of_a_restarted_job(tmp_path, ask):
    first = Run(tmp_path, 0).add(history.CHECKPOINT, 8, path='8.pth').drop(4).drop(10)
    first.add(history.DAMAGED, 10, path='图\x1b.png', text='truncated').stall(12, idle=38)
    second = Run(tmp_path, 74, 9, first.job, 2).drop(10)
    second.add(history.DAMAGED, 10, path='图\x1b.png', text='truncated').finish(24)

    document = ask('status', tmp_path, '--json')
    (job,) = document['jobs']
    assert (document['format'], job['state'], job['steps']) == (1, 'finished', 24)
    # The set-ups, the stall, the restart and the four repeated steps are not training.
    assert (job['seconds'], job['training_seconds'], job['training_share']) == (100, 24, 0.24)
    assert [(s['first_step'], s['last_step'], s['checkpoint']) for s in job['starts']] == [
        (1, 12, '8.pth'),
        (9, 24, None),
    ]
    assert [(d['step'], d['images']) for d in job['dropped_steps']] == [
        (4, ['a.jpg']),
        (10, ['a.jpg']),
    ]
    assert job['damaged_files'] == [{'path': '图\x1b.png', 'cause': 'truncated', 'rank': 0}]
    assert [row['step'] for row in job['ranks']] == [24, 24]

    text = ask('status', tmp_path)
    assert text.startswith('finished after 24 steps')
    assert '1-12   stopped by a verdict, stall: rank 1 hangs\n' in text
    assert '24 steps in 2 starts and 100 s. 24% of that time went to training.' in text
    assert '1 damaged file:\n  图\\x1b.png: truncated' in text
    assert 'ended normally after 24 steps' in ask('explain', tmp_path)
    assert f'An earlier run has one: mmddp-guard explain {first.folder}' in ask('explain', tmp_path)
    for run, count in ((first, 1), (second, 2)):
        assert len(ask('status', run.folder, '--json')['jobs'][0]['starts']) == count


def test_live_jobs_come_first_and_explain_finds_the_one_that_failed(tmp_path, ask):
    old = Run(tmp_path, -500).stall(5, summary='long ago')
    live = Run(tmp_path, 0).journals(300, is_live=True)
    failed = Run(tmp_path, 20).stall(5, summary='beside it')
    done = Run(tmp_path, 100).finish(5)
    newer = Run(tmp_path, 200).journals(7, is_live=True)
    jobs = ask('status', tmp_path, '--json')['jobs']
    assert [job['name'] for job in jobs] == [r.job for r in (newer, live, done, failed, old)]
    assert [job['ranks'] is not None for job in jobs] == [True, True, False, False, False]
    shown, _, listed = ask('status', tmp_path).partition('other jobs')
    assert shown.count('\nrank  step') == 2
    assert [line.split()[0] for line in listed.splitlines()[1:]] == [
        str(run.folder) for run in (done, failed, old)
    ]
    assert ask('explain', tmp_path) == 'beside it\n'
    assert f'(running), run: mmddp-guard explain {live.folder}' in ask.errors


def test_a_job_that_outlasts_a_later_one_is_the_latest(tmp_path, ask):
    Run(tmp_path, 0).stall(300, summary='the long one')
    Run(tmp_path, 20).finish(5)
    assert ask('explain', tmp_path) == 'the long one\n'
    assert ask('status', tmp_path).startswith('stopped by a verdict, stall: the long one')


def test_a_job_that_was_run_again_is_not_shown_with_the_old_verdict(tmp_path, ask):
    old = Run(tmp_path, 0).stall(5)
    Run(tmp_path, 60).finish(9)
    text = ask('explain', tmp_path)
    assert 'ended normally after 9 steps' in text
    assert f'Another job in this folder has one: mmddp-guard explain {old.folder}' in text


def test_two_trainings_that_share_a_monitor(tmp_path, ask):
    run = Run(tmp_path, 0).add(history.FINISHED, 8)
    run.begin(30, 1, 'second').stall(3)
    jobs = ask('status', tmp_path, '--json')['jobs']
    assert [(job['state'], job['steps']) for job in jobs] == [('verdict', 3), ('finished', 8)]
    assert ask('explain', tmp_path) == 'rank 1 hangs\n'


def test_a_logs_folder_names_its_own_run(tmp_path, ask):
    for at, name in ((0, '20260101_000001'), (1, '20260101_000002')):
        log = tmp_path / name / f'{name}.log'
        log.parent.mkdir()
        log.touch()
        run = Run(tmp_path, at).stall(5, summary=name)
        (run.folder / store.LOGS).write_text(json.dumps({'format': 1, 'paths': [str(log)]}))
    for name in ('20260101_000001', '20260101_000002'):
        assert ask('explain', tmp_path / name) == f'{name}\n'


def test_a_terminated_job_has_no_fault(tmp_path, ask):
    Run(tmp_path, 0).add(history.TERMINATED, 7).journals(7, ending=Ending('exited', status=143))
    text = ask('status', tmp_path)
    assert text.startswith('terminated by SIGTERM after 7 steps')
    assert 'explain' not in text
    assert 'no verdict: the latest run was terminated by SIGTERM' in ask('explain', tmp_path)


def test_a_job_in_one_process_has_a_history_and_hides_no_verdict(tmp_path, ask):
    Run(tmp_path, 0).stall(5)
    alone = Run(tmp_path, 60)
    assert ask('status', tmp_path).startswith('running or dead')
    alone.add(history.FINISHED, 9)
    assert ask('status', tmp_path).startswith('finished after 9 steps')
    assert ask('explain', tmp_path) == 'rank 1 hangs\n'


def test_a_newer_history_is_skipped_with_a_word(tmp_path, ask):
    path = Run(tmp_path, 0).finish(5).folder / 'history0.jsonl'
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    assert ask('status', tmp_path, '--json')['jobs'][0]['training_share'] is None
    assert 'it has format 2' in ask.errors


@pytest.mark.parametrize('stored', sorted((stack.ROOT / 'tests/unit/stored').iterdir()), ids=str)
def test_records_without_a_history(stored, tmp_path, ask):
    shutil.copytree(stored, tmp_path / store.FOLDER / '20260101-000000.000-00000000')
    (job,) = ask('status', tmp_path, '--json')['jobs']
    assert (len(job['starts']), job['training_share'], len(job['ranks'])) == (1, None, 3)
    assert 'went to training' not in ask('status', tmp_path)


@pytest.mark.parametrize(
    ('kinds', 'fields', 'alive', 'state'),
    [
        ([], {}, True, 'running'),
        ([], {}, None, 'unknown'),
        ([], {}, False, 'killed'),
        ([], {'seen': Observation(death=Death(0, 'SIGTERM'))}, False, 'terminated'),
        ([], {'ending': Ending('interrupted')}, False, 'interrupted'),
        ([], {'ending': Ending('closed')}, True, 'finished'),
        ([], {'ending': Ending('closed'), 'failure': Failure('KeyError')}, False, 'failed'),
        (['finished'], {'ending': Ending('exited', status=3)}, False, 'failed'),
        (['terminated', 'finished'], {'ending': Ending('closed')}, False, 'terminated'),
    ],
)
def test_ends(kinds, fields, alive, state):
    events = [Event(kind, 0, 0) for kind in kinds]
    assert timeline.end_of(events, {0: Record(0, **fields)}, {0: alive}, None).state == state


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=6))
def test_each_step_of_the_job_is_counted_once(plan):
    starts, last, now = [], 0, 0
    for number, (lost, steps) in enumerate(plan, 1):
        first = max(last - lost, 0) + 1
        last, began, now = first + steps - 1, now, now + 5 + steps
        starts.append(timeline.Start(None, number, began, now, None, first, last, 1.0, '', ()))
    job = timeline.Timeline('', starts)
    assert job.training_seconds == job.steps == last


@given(st.lists(st.text('ab ', max_size=90), min_size=1, max_size=9), st.integers(20, 200))
def test_a_shortened_text_keeps_both_ends(lines, limit):
    text = '\n'.join(['first', *lines, 'last'])
    short = notices.shortened(text, limit)
    assert len(short) <= limit
    assert (short[:5], short[-4:]) == ('first', 'last')


@pytest.mark.parametrize(
    ('has_lost_coordinator', 'expected'), [(False, [0]), (True, [0, 2])], ids=['led', 'alone']
)
def test_which_nodes_send_the_verdict(has_lost_coordinator, expected, monkeypatch):
    monkeypatch.delenv(notices.VARIABLE, raising=False)
    job, senders = Job({rank: f'node{rank // 2}' for rank in range(8)}), []
    monkeypatch.setattr(notices.Notices, '_post', lambda self, *_: senders.append(self.rank))
    for rank in range(0, 8, 2):  # these print it
        monitor = notices.Notices(mock.Mock(rank=rank, coordinator=0, job=job), print)
        monitor.rank, monitor.has_lost_coordinator = rank, has_lost_coordinator
        monitor.note_verdict('text')
    assert senders == expected
