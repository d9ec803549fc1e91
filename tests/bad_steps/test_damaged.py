"""A file that fails to load is named in the verdict, or with ``skip`` replaced and listed once."""

import os
import sys

import pytest

from mmddp_guard.records import history
from tests.scripts.loops import unedited
from tests.support import damaged, launch, launchers, verdicts
from tests.support.marks import slow

pytestmark = [
    pytest.mark.on_nccl('pinned memory adds a thread to the loader'),
    pytest.mark.on_old_torch("the loader's internals differ"),
]

SKIP = dict(on_bad_step='skip')
WORKERS = dict(num_workers=2, persistent_workers=True, pin_memory=launch.on_gpu())


def listed(folder):
    (run,) = {path.parent for path in folder.glob('**/history*.jsonl')}
    return [event for event in history.read(run) if event.kind == history.DAMAGED]


def in_folder(folder, function, *args, **kwargs):
    os.chdir(folder)
    return function(*args, **kwargs)


@pytest.mark.parametrize('loading', [{}, WORKERS], ids=['in the rank', 'in a worker'])
def test_the_verdict_names_the_file(loading, tmp_path):
    damaged.write(tmp_path, 16, [7])
    stop = verdicts.stop(tmp_path, 2, damaged.train, loading=loading)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('crash', [1])
    summary = 'rank 1 could not load data/7.txt (sample 7 of Files) after step 1'
    assert stop.verdict['summary'] == summary
    assert "raised ValueError: could not convert string to float: 'x'" in stop.text
    assert 'while loading' not in stop.text
    assert 'repair it' in stop.verdict['fix']
    assert "pass on_bad_step='skip' to Guard" in stop.verdict['fix']
    assert stop.verdict['checkpoint']['step'] == 1


@pytest.mark.parametrize(
    'loading', [slow({}), WORKERS, slow(dict(num_workers=1, multiprocessing_context='spawn'))]
)
def test_skip_lists_each_file_once_for_the_job(loading, tmp_path):
    damaged.write(tmp_path, 18, [4, 7, 11])
    job = dict(epochs=4, shuffle=True, loading=loading, **SKIP)
    outcomes = launch.attempt(3, in_folder, tmp_path, damaged.train, **job)
    output = launch.report(outcomes)
    assert [outcome.status for outcome in outcomes] == [0] * 3, output
    assert [[len(batch) for batch in outcome.value] for outcome in outcomes] == [[2] * 12] * 3
    trained_on = {number for o in outcomes for batch in o.value for number in batch}
    assert trained_on == set(range(18)) - {4, 7, 11}
    files = ['data/11.txt', 'data/4.txt', 'data/7.txt']
    assert sorted(event.path for event in listed(tmp_path)) == files
    assert [output.count(file) for file in files] == [1] * 3, output


@pytest.mark.parametrize(
    ('index', 'fails_at'), [(7, None), (1, (0, 1))], ids=['in the last step', 'in a dropped step']
)
def test_no_file_goes_unlisted(index, fails_at, tmp_path):
    damaged.write(tmp_path, 8, [index])
    verdicts.finish(tmp_path, 2, damaged.train, epochs=1, fails_at=fails_at, **SKIP)
    (event,) = listed(tmp_path)
    assert event.text.startswith(f'rank 1 could not load data/{index}.txt (sample {index} of')


def test_a_data_set_that_is_mostly_unreadable_stops_the_job(tmp_path):
    damaged.write(tmp_path, 16, range(4, 16))
    stop = verdicts.stop(tmp_path, 2, damaged.train, loading=WORKERS, **SKIP)
    assert 'too much of the data set is unreadable: 5 of its 16 samples' in stop.text
    assert 'a wrong path' in stop.verdict['fix']
    assert 'skip' not in stop.verdict['fix']


def test_an_unedited_script_is_told_of_skip(tmp_path):
    damaged.write(tmp_path, 16, [7])
    stop = verdicts.stop(tmp_path, 2, unedited, damaged.train, 2, False, loading=WORKERS)
    assert 'could not load data/7.txt (sample 7 of Files)' in stop.verdict['summary']
    assert 'To train on past such files' in stop.verdict['fix']


def test_an_unedited_script_skips(tmp_path):
    damaged.write(tmp_path, 16, [1, 15])
    job = dict(options=SKIP, loading=WORKERS)
    output = verdicts.finish(tmp_path, 2, unedited, damaged.train, 2, False, **job)
    assert [event.path for event in listed(tmp_path)] == ['data/1.txt', 'data/15.txt']
    assert output.count('skipped a sample') == 2


@pytest.mark.slow
def test_the_command_with_a_launcher(tmp_path):
    damaged.write(tmp_path, 16, [1])
    (tmp_path / 'train.py').write_text(
        'from tests.support import damaged, launch\n'
        'launch.join_from_launcher()\n'
        'damaged.train(guarded=False, loading=dict(num_workers=2))\n'
    )

    def run(*flags):
        words = [sys.executable, '-m', 'mmddp_guard', 'run', *flags, '--']
        with launchers.Command([*words, *launchers.launcher(size=2), 'train.py'], tmp_path) as job:
            return job.wait(), job.output

    status, output = run('--on-bad-step', 'skip')
    assert (status, [event.path for event in listed(tmp_path)]) == (0, ['data/1.txt']), output
    status, output = run()
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    assert status, output
    assert 'rank 1 could not load data/1.txt (sample 1 of Files)' in verdict['summary']
    assert 'pass --on-bad-step skip to mmddp-guard run' in verdict['fix']
