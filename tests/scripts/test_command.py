"""``python -m mmddp_guard.run`` as users type it."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support import launchers, processes, stack, verdicts
from tests.support.launchers import Command
from tests.support.marks import cuts_the_link, slow

RUN = ['-m', 'mmddp_guard.run']
SELF_PORTRAIT = """import json, sys
main = sys.modules['__main__']
spec = main.__spec__ and main.__spec__.name
seen = [sys.argv, sys.path, __name__, __file__, spec, sorted(vars(main)), 'torch' in sys.modules]
print(json.dumps([*seen, getattr(sys, 'customised', False), sys.flags.optimize]))
raise SystemExit(7)
"""


def python(folder, *words, **environment):
    variables = stack.environment(**environment)
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize('target', [['我的 tools/train.py'], ['-m', 'package.train'], ['package']])
def test_the_script_sees_what_it_would_have_seen(target, tmp_path):
    for path in ('我的 tools/train.py', 'package/train.py', 'package/__main__.py'):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(SELF_PORTRAIT)
    (tmp_path / 'own').mkdir()
    (tmp_path / 'own/sitecustomize.py').write_text('import sys; sys.customised = True')
    words = [*target, '--work-dir', 'a b', '--', '-m', '--help', '']
    path = dict(PYTHONPATH=f'{stack.ROOT}:{tmp_path / "own"}')
    stock = python(tmp_path, '-O', *words, **path)
    guarded = python(tmp_path, '-O', *RUN, '--warn_after', '5', '--lockstep', *words, **path)
    assert (stock.returncode, json.loads(stock.stdout)[-2:]) == (7, [True, 1])
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (7, stock.stdout, stock.stderr)


def test_an_old_launchers_flag_goes_to_the_script(tmp_path):
    (tmp_path / 'train.py').write_text(SELF_PORTRAIT)
    result = python(tmp_path, *RUN, '--local_rank=1', '--work-dir=x', 'train.py', 'a')
    assert json.loads(result.stdout)[0] == ['train.py', '--local_rank=1', 'a']


@pytest.mark.parametrize(
    ('words', 'complaint'),
    [
        ('--stall-timeout 0 train.py', 'stall_timeout must be a number of seconds above 0'),
        ('--stall-timout=3 train.py', 'unrecognized arguments: --stall-timout'),
        ('missing.py', 'there is no script missing.py'),
        ('--lockstep', 'name a script'),
    ],
)
def test_bad_command_lines(words, complaint, tmp_path):
    (tmp_path / 'train.py').write_text('print("ran")')
    result = python(tmp_path, *RUN, *words.split())
    assert (result.returncode, result.stdout) == (2, '')
    assert complaint in result.stderr


@pytest.mark.slow
def test_a_script_without_ddp_is_told_that_it_is_unguarded(tmp_path):
    (tmp_path / 'train.py').write_text(
        'import torch; torch.ones((), requires_grad=True).backward()'
    )
    result = python(tmp_path, *RUN, 'train.py')
    assert result.returncode == 0
    assert 'NOT guarded' in result.stderr


def finish(folder, command):
    with Command(command, folder) as job:
        status = job.wait()
        processes.assert_nothing_is_left(folder)
    return status, job.output, verdicts.stored_verdicts(folder)


def evaluate_alone(folder, case, start):
    flags = ['--warn-after=1', '--stall-timeout=3', '-m', 'tests.scripts.evaluates_alone']
    return finish(folder, [sys.executable, *RUN, *flags, case, start])


@pytest.mark.parametrize('start', ['spawn', slow('fork')])
def test_a_slow_evaluation_is_left_alone(start, tmp_path):
    status, output, stored = evaluate_alone(tmp_path, 'slow', start)
    assert (status, stored) == (0, []), output
    assert output.count('has finished') == 2
    assert 'is working outside a step' in output
    assert 'repaired 0 of 6 steps' in output


@pytest.mark.parametrize(
    ('case', 'start', 'kind', 'text'),
    [
        ('stale lock', 'fork', 'stall', 'build/lock'),
        ('collective', 'fork', 'mismatch', 'dist.all_reduce(torch.ones(3))'),
        slow('forward', 'spawn', 'mismatch', 'call model.module instead'),
        pytest.param('dead link', 'fork', 'transport', 'barrier()', marks=cuts_the_link),
        slow('stale lock', 'spawn', 'stall', 'Delete'),
    ],
)
def test_other_ends_of_an_evaluation(case, start, kind, text, tmp_path):
    status, output, stored = evaluate_alone(tmp_path, case, start)
    assert status != 0
    assert [verdict['kind'] for verdict in stored] == [kind], output
    assert text in stored[0]['text']
    assert stored[0]['text'] in output


@pytest.mark.slow
@pytest.mark.parametrize('case', ['stale lock', 'collective', 'forward'])
def test_those_hang_unguarded(case, tmp_path):
    command = [sys.executable, '-m', 'tests.scripts.evaluates_alone', case, 'fork']
    with Command(command, tmp_path) as job, pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(15)
    assert job.output.count('has finished') < 2


def stacks_its_losses(folder, *arguments):
    script = stack.ROOT / 'tests/scripts/stacks_its_losses.py'
    return finish(folder, launchers.launcher(*RUN, script, *arguments, size=2))


def test_a_stacked_dict_is_stopped_by_its_keys(tmp_path):
    status, output, (verdict,) = stacks_its_losses(tmp_path, 'stock')
    assert status != 0
    assert verdict['kind'] == 'mismatch', output
    assert 'rank 1 had no value for loss_dn_cls, loss_dn_box' in verdict['text']
    assert 'from mmddp_guard import reduce_dict' in verdict['fix']
    assert verdict['text'] in output


@pytest.mark.slow
def test_the_same_loop_trains_with_our_reduce_dict(tmp_path):
    status, output, stored = stacks_its_losses(tmp_path, 'ours')
    assert (status, stored) == (0, []), output
    assert output.count("['loss_cls', 'loss_dn_box', 'loss_dn_cls']") == 5
    assert 'denoise: weight' in output
    assert 'repaired 1 of 5 steps' in output


def test_a_script_may_import_the_guard_before_torch(tmp_path):
    (tmp_path / 'train.py').write_text('from mmddp_guard import Guard; print(Guard.__name__)')
    result = python(tmp_path, *RUN, 'train.py')
    assert (result.returncode, result.stdout) == (0, 'Guard\n'), result.stderr


COMMAND = ['-m', 'mmddp_guard', 'run']


def test_the_command_passes_words_status_and_signals_through(tmp_path):
    shell = 'printf "%s|" "$@"; grep SigIgn /proc/self/status; exit 7'
    words = ['bash', '-c', shell, '-', 'a b', '--', '--lockstep', '', '我']
    result = python(tmp_path, *COMMAND, '--on-bad-step', 'skip', '--', *words)
    stock = subprocess.run(words, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, stock.stdout, '')
    assert python(tmp_path, *COMMAND, 'bash', '-c', 'kill -TERM $$').returncode == -signal.SIGTERM


def test_a_process_that_is_no_rank_imports_no_torch(tmp_path):
    code = 'import sys; print("mmddp_guard" in sys.modules, "torch" in sys.modules)'
    result = python(tmp_path, *COMMAND, '--', sys.executable, '-c', code)
    assert (result.stdout, result.stderr) == ('True False\n', '')


@pytest.mark.parametrize(
    ('words', 'status', 'complaint'),
    [
        ('--lockstep --', 2, 'name a command'),
        ('--on-bad-step drop -- true', 2, "must be 'stop', 'skip' or 'warn', not 'drop'"),
        ('--warn-aftr=1 -- true', 2, 'unrecognized arguments: --warn-aftr'),
        ('-- train.py', 127, 'Put python before a script'),
        ('-- PORT=1 true', 127, 'Put env before a variable'),
    ],
)
def test_bad_commands(words, status, complaint, tmp_path):
    result = python(tmp_path, *COMMAND, *words.split())
    assert (result.returncode, result.stdout) == (status, '')
    assert complaint in result.stderr


def test_the_command_around_a_launcher(tmp_path):
    script = stack.ROOT / 'tests/scripts/stacks_its_losses.py'
    ranks = launchers.launcher(script, 'ours', size=2)
    status, output, _ = finish(tmp_path, [sys.executable, *COMMAND, '--work-dir', 'a b', *ranks])
    assert status == 0, output
    assert output.count('guarding losses and gradients, 2 ranks') == 1
    assert 'repaired 1 of 5 steps' in output
    assert len(list(tmp_path.glob('a b/mmddp_guard/*/*.journal'))) == 2
