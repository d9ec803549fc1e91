"""A fix is given only for a cause that was seen, is spelt for the front end, and works."""

import inspect
import os
import re
import shlex
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

from mmddp_guard.cli import guarded
from mmddp_guard.diagnosis import front_ends
from mmddp_guard.hosts.checkpoints import JobCommand
from mmddp_guard.hosts.script import settings
from mmddp_guard.records.schema import CONFIG_FILE, RUN_COMMAND
from tests.scripts.loops import unedited
from tests.support import faults, launch, loop, verdicts
from tests.support.job import Job, sgd
from tests.support.loop import rank

pytestmark = pytest.mark.on_old_torch("torch's errors are worded differently")

KEEPS_VERSIONS = '_unsafe_preserve_version' in inspect.getsource(nn.parallel.distributed)


def train(forward=lambda model, x, step: model(x).sum(), batches=None, net=None, ddp=(), **options):
    job = Job(True, net or nn.Linear(4, 3), ddp, sgd(lr=0.1, momentum=0), 'out', **options)
    for x in batches or [torch.randn(2, 4) for _ in range(4)]:
        with job.in_step():
            forward(job.model, x.to(launch.device()), job.guard).backward()
            job.update()
    job.close()


def raise_at_step_3(ranks, **options):
    def forward(model, x, guard):
        if guard.steps == 3 and rank() in ranks:
            raise ValueError('bad sample')
        return model(x).sum()

    train(forward, **options)


def advised_options(fix):
    (arguments,) = re.findall(r'pass (\w+=\S+) to Guard', fix)
    return eval(f'dict({arguments})')


def test_skip_is_advised_for_one_ranks_error_and_cures_it(tmp_path_factory):
    fix = verdicts.stop(tmp_path_factory.mktemp('a'), 2, raise_at_step_3, [1]).verdict['fix']
    verdicts.finish(tmp_path_factory.mktemp('b'), 2, raise_at_step_3, [1], **advised_options(fix))


def always_raise(**options):
    train(lambda model, *_: model._sync_everything(), **options)


def test_skip_is_not_advised_if_all_ranks_raise_alike(tmp_path):
    fix = verdicts.stop(tmp_path, 2, always_raise).verdict['fix']
    assert 'private name of DDP' in fix
    assert 'skip' not in fix


def test_a_job_that_drops_all_its_steps_fails(tmp_path):
    verdict = verdicts.stop(tmp_path, 2, always_raise, on_bad_step='skip').verdict
    assert 'without a single update' in verdict['summary']
    assert 'private name of DDP' in verdict['fix']


def divide_by_the_number_of_objects(at_least):
    def forward(model, x, guard):
        count = 0 if (guard.steps, rank()) == (2, 1) else 3
        guard.note_images(['sky.jpg'], [count])
        return model(x).sum() / max(count, at_least)

    train(forward)


def test_a_batch_without_ground_truth_has_no_wrong_labels(tmp_path_factory):
    fix = verdicts.stop(tmp_path_factory.mktemp('a'), 2, divide_by_the_number_of_objects, 0).text
    assert 'Divide by max(count, 1)' in fix
    assert 'labels' not in fix
    verdicts.finish(tmp_path_factory.mktemp('b'), 2, divide_by_the_number_of_objects, 1)


def two_forwards(**ddp):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    train(lambda model, x, _: model(x).sum() + model(2 * x).sum(), net=net, ddp=ddp)


def one_value(rows):
    train(batches=[torch.randn(rows, 4)] * 2, net=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


def label(**how):
    labels = torch.tensor([0, 255])
    train(lambda model, x, _: nn.functional.cross_entropy(model(x), labels, **how))


@pytest.mark.gloo_only('the errors of real kernels are in tests/cuda')
@pytest.mark.parametrize(
    ('job', 'broken', 'words', 'fixed'),
    [
        pytest.param(
            *(two_forwards, {}, 'broadcast_buffers=False', {'broadcast_buffers': False}),
            marks=pytest.mark.skipif(KEEPS_VERSIONS, reason='this DDP no longer causes the error'),
        ),
        (one_value, {'rows': 1}, 'at least two samples', {'rows': 2}),
        (label, {}, 'to ignore_index', {'ignore_index': 255}),
    ],
)
def test_well_known_errors(job, broken, words, fixed, tmp_path_factory):
    assert words in verdicts.stop(tmp_path_factory.mktemp('a'), 2, job, **broken).verdict['fix']
    verdicts.finish(tmp_path_factory.mktemp('b'), 2, job, **fixed)


def kill_a_worker():
    def forward(model, x, guard):
        guard.note_images(['healthy.jpg'])
        if (guard.steps, rank()) == (2, 1):
            os.kill(iterator._workers[0].pid, signal.SIGKILL)
            time.sleep(faults.FOREVER)
        return model(x).sum()

    rows = [torch.ones(2, 4)] * 9
    iterator = iter(data.DataLoader(rows, None, num_workers=1, multiprocessing_context='fork'))
    train(forward, iterator, on_bad_step='skip')


def test_a_killed_worker_is_not_blamed_on_the_batch(tmp_path):
    stop = verdicts.stop(tmp_path, 2, kill_a_worker)
    assert all(words in stop.text for words in ('Killed', 'host memory', '/dev/shm', 'num_workers'))
    assert 'healthy.jpg' not in stop.output


def leave_the_loop(batches_of_rank_0=3, stops_early=False, broadcasts=False):
    model = loop.wrap(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = data.DataLoader(torch.randn(3 if rank() else batches_of_rank_0, 4))
    for _ in range(2 if stops_early else 1):
        for x in loader:
            model(x.to(launch.device())).sum().backward()
            optimizer.step()
        decision = torch.tensor(int(stops_early and rank() == 0), device=launch.device())
        if broadcasts:
            dist.broadcast(decision, 0)
        if decision:
            break


@pytest.mark.parametrize(
    ('how', 'words', 'wrong_words'),
    [
        ({'stops_early': True}, 'broadcast the decision', 'DistributedSampler'),
        ({'batches_of_rank_0': 2}, 'DistributedSampler', 'broadcast'),
    ],
)
def test_why_a_rank_left_the_loop(how, words, wrong_words, tmp_path):
    fix = verdicts.stop(tmp_path, 2, unedited, leave_the_loop, **how).verdict['fix']
    assert words in fix
    assert wrong_words not in fix


def test_a_decision_that_is_broadcast(tmp_path):
    verdicts.finish(tmp_path, 2, unedited, leave_the_loop, stops_early=True, broadcasts=True)


@pytest.mark.parametrize(('name', 'value'), [('on_bad_step', 'skip'), ('stall_timeout', 2400)])
def test_each_spelling_sets_the_option(name, value):
    flag = re.fullmatch(
        'pass (.*) to mmddp-guard run', front_ends.setting(RUN_COMMAND, name, value)
    )
    assert vars(guarded.parser_with_flags().parse_args(shlex.split(flag[1]))) == {name: value}
    line = re.fullmatch('set (.*) in the config', front_ends.setting(CONFIG_FILE, name, value))
    config = {}
    exec(line[1], {}, config)
    assert config == {'ddp_guard': {name: value}}
    assert advised_options(front_ends.setting('Guard', name, value)) == {name: value}


def test_under_run_the_advice_is_a_flag(tmp_path):
    fix = verdicts.stop(tmp_path, 2, under_run).verdict['fix']
    assert fix.endswith('pass --on-bad-step skip to mmddp-guard run.')


def under_run():
    os.environ.update(settings.environment(None, {}))
    raise_at_step_3([1])


def test_the_resume_command_uses_the_python_that_has_the_guard(monkeypatch):
    for name, value in settings.environment(None, {'lockstep': True}).items():
        monkeypatch.setenv(name, value)
    pipx = sys.executable
    monkeypatch.setattr(sys, 'executable', '/the/jobs/python')
    assert settings.prefix() == [pipx, '-m', 'mmddp_guard', 'run', '--lockstep', '--']


@pytest.mark.parametrize('flags', ['', "'--cfg-options' '--resume-from'"])
def test_a_script_is_only_given_flags_that_it_has(flags, tmp_path, monkeypatch):
    (tmp_path / 'train.py').write_text(f'parser = [{flags}]')
    monkeypatch.setattr(sys, 'argv', [str(tmp_path / 'train.py')])
    command = JobCommand()
    assert ('--cfg-options' in command.for_mmengine('a.pth')) == bool(flags)
    assert ('--resume-from' in command.for_mmcv1('a.pth', [])) == bool(flags)
    assert 'a.pth' in command.for_mmengine('a.pth')
