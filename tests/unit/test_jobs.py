"""Which runs are starts of one job."""

import time

import pytest

from mmddp_guard.records import history, jobs, store


def agent(name, restarts=0):
    return {
        'TORCHELASTIC_RESTART_COUNT': str(restarts),
        'TORCHELASTIC_ERROR_FILE': f'/tmp/{name}/attempt_{restarts}/0/error.json',
    }


def slurm(job, requeues=0):
    return {'SLURM_JOB_ID': job, 'SLURM_RESTART_COUNT': str(requeues)}


def start(work_dir, variables, guards='g'):
    """Be one process. In ``guards``, g makes a guard in a new run, s steps, and f finishes."""
    with pytest.MonkeyPatch.context() as patch:
        for name in (*agent(''), *slurm('')):
            patch.delenv(name, raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setattr('sys.argv', ['train.py', variables.get('CONFIG', 'a.py')])
        process, runs = jobs.ThisProcess(), []
        for letter in guards:
            if letter == 'g':
                time.sleep(0.002)  # names sort by the millisecond
                runs.append(store.new_name())
                events = history.History(str(work_dir), runs[-1], 0)
                process.note_guard(events, is_first_rank=True)
            elif letter == 's':
                process.has_stepped = True
            else:
                events.add(history.FINISHED)
    return runs


CASES = {
    'by hand, twice': ([{}, {}], [[1], [0]]),
    'a restart': ([agent('a'), agent('a', 1), agent('a', 2)], [[0, 1, 2]]),
    'a restart that another node caused': ([agent('a'), agent('a')], [[0, 1]]),
    'two agents': ([agent('a'), agent('b'), agent('a', 1)], [[0, 2], [1]]),
    'other arguments': ([agent('a'), {**agent('a', 1), 'CONFIG': 'b.py'}], [[1], [0]]),
    'a requeue': ([slurm('7'), slurm('7', 1)], [[0, 1]]),
    'twice in one allocation': ([slurm('7'), slurm('7')], [[1], [0]]),
    'another Slurm job': ([slurm('7'), slurm('8', 1)], [[1], [0]]),
    'twice, and a requeue': ([slurm('7')] * 2 + [slurm('7', 1)] * 2, [[1, 3], [0, 2]]),
    'a requeue between restarts': (
        [
            {**slurm('7'), **agent('a')},
            {**slurm('7'), **agent('a', 1)},
            {**slurm('7', 1), **agent('b')},
            {**slurm('7', 1), **agent('b', 1)},
        ],
        [[0, 1, 2, 3]],
    ),
}


@pytest.mark.parametrize('case', CASES)
def test_starts_are_grouped_into_jobs(tmp_path, case):
    starts, expected = CASES[case]
    runs = [start(tmp_path, variables)[0] for variables in starts]
    found = history.jobs_under(tmp_path)
    assert [[runs.index(folder.name) for folder in job] for job in found] == expected
    for job in found:
        assert [history.start_of(folder).number for folder in job] == [*range(1, len(job) + 1)]


def names(work_dir):
    return [[folder.name for folder in job] for job in history.jobs_under(work_dir)]


def test_two_trainings_of_one_process_are_two_jobs(tmp_path):
    first, again = start(tmp_path, agent('a'), 'gsfgs'), start(tmp_path, agent('a', 1), 'gsfgs')
    assert names(tmp_path) == [[first[1], again[1]], [first[0], again[0]]]


def test_a_guard_that_takes_over_is_no_new_start(tmp_path):
    first, again = start(tmp_path, agent('a'), 'ggs'), start(tmp_path, agent('a', 1), 'ggs')
    assert names(tmp_path) == [[first[1], again[1]]]


def test_a_finished_command_that_runs_again_under_one_agent_is_a_new_job(tmp_path):
    first, again = start(tmp_path, agent('a'), 'gsf'), start(tmp_path, agent('a'), 'gs')
    assert names(tmp_path) == [again, first]


def test_a_run_without_a_history_is_a_job_of_its_own(tmp_path):
    old = tmp_path / store.FOLDER / '20200101-000000.000-00000000'
    old.mkdir(parents=True)
    (old / 'rank0.journal').touch()
    runs = start(tmp_path, {})
    assert names(tmp_path) == [runs, [old.name]]
    assert history.jobs_under(old) == [[old]]


def test_a_start_says_when_its_process_began(tmp_path):
    start(tmp_path, {})
    [[folder]] = history.jobs_under(tmp_path)
    assert time.time() - 86400 < history.start_of(folder).began < history.read(folder)[0].time


@pytest.mark.parametrize(
    ('script', 'usual_questions', 'trainings'),
    [
        ('f g s f g s', 1, [0, 1]),
        ('f g f g', 1, [0, 1]),  # the first was resumed at its end
        ('f f g', 1, [0, 1]),  # and its framework made no guard for it
        ('a a g s', 1, [0, 0]),
        ('a g a g a g s', 1, [0, 1, 2]),
        ('g a g a s', 1, [0, 1]),
        ('g a s g a s', 1, [0, 1]),
        ('a g a s', 2, [0, 0]),  # before the DDP wrap and after it
        ('a g a a g a s', 2, [0, 0, 1, 1]),
    ],
)
def test_which_training_asks_for_its_checkpoint(script, usual_questions, trainings):
    """A framework (f) or a script (a) asks and gets a file. g makes a guard, and s steps."""
    process, asked = jobs.ThisProcess(), []
    for letter in script.split():
        if letter == 'g':
            process.note_guard(history.History(None, '', 0), is_first_rank=True)
        elif letter == 's':
            process.has_stepped = True
        else:
            asked.append(process.note_question(begins_training=letter == 'f').training)
            process.note_resume(asked[-1], usual_questions)
    assert asked == trainings
