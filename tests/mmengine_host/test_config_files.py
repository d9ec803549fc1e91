"""The README's line keeps all that the base config has, and nothing of ours gets in the way."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import mmengine.hooks
import pytest
import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.dist import collect_results
from mmengine.hooks import Hook

from tests.mmengine_host import job
from tests.support import checks, config_files, launch, loop, resumable, toy, verdicts

PLAN = toy.plan_with(toy.BACKGROUND, 2)


def train(lines):
    config = config_files.load(Config, lines)
    runner = job.build(toy.Setup(), PLAN, {'custom_hooks': config.custom_hooks})
    runner.cfg = config
    return job.finish(runner, config_files.summary)


def test_one_line_keeps_the_bases_hooks_and_imports():
    results = launch.run(2, train, config_files.ONE_LINE)
    checks.assert_matches_replay(results, toy.Setup(), PLAN)
    assert results[0].extra == (True, True, {'warn_after': 31})


def test_replacing_the_bases_hooks_is_refused_with_lines_that_work():
    (outcome,) = launch.attempt(0, train, config_files.REPLACING)
    assert 'and so drops EMAHook' in outcome.output
    for lines, keeps in zip(config_files.advice_in(outcome.output), (True, False)):
        assert launch.run(0, train, lines)[0].extra == (keeps, True, {})


class Fails(Hook):
    def after_train_iter(self, runner, batch_idx, **_):
        assert batch_idx < 3 or (runner.rank == 0 and self.alone)


def fail_twice():
    models = []
    for Fails.alone in (False, True):
        runner = job.build(toy.Setup(), PLAN, job.HOOK, hooks=[Fails()])
        models.append(weakref.ref(runner.model))
        try:
            runner.train()
        except AssertionError:
            if Fails.alone:
                gc.collect()
                print('the first model is ' + ('kept' if models[0]() else 'freed'), flush=True)
                raise


def test_training_after_one_that_failed(tmp_path):
    stop = verdicts.stop(tmp_path, 2, fail_twice)
    assert stop.verdict['checkpoint']['saved'], stop.output
    assert 'the first model is freed' in stop.output


class Spoils(Hook):
    def after_train_iter(self, runner, **_):
        next(runner.model.parameters()).data.fill_(float('nan'))
        raise ValueError


def train_after_a_trial_that_diverged():
    with pytest.raises(ValueError):
        job.train(toy.Setup(), PLAN, job.HOOK, hooks=[Spoils()])
    return job.train(toy.Setup(), PLAN, job.HOOK)


def test_a_failed_trial_does_not_stop_the_next():
    checks.assert_matches_replay(
        launch.run(2, train_after_a_trial_that_diverged), toy.Setup(), PLAN
    )


def fail_once():
    Fails.alone = True
    job.build(toy.Setup(), PLAN, job.HOOK, hooks=[Fails()]).train()


def resume(path):
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
    job.train(toy.Setup(), PLAN, {**job.HOOK, 'load_from': path, 'resume': True})


def test_logs_around_an_emergency_resume(tmp_path):
    path = verdicts.stop(tmp_path, 2, fail_once).verdict['checkpoint']['path']
    resumable.remove_our_entry(path)  # so the epoch is repeated, and runs past the planned end
    output = launch.report(launch.attempt(2, resume, path))
    assert 'eta: 0:00' in output
    assert '-1 day' not in output
    assert 'resumed key' not in output
    log = min(tmp_path.glob('work/2*/*.log')).parent
    command = [sys.executable, '-m', 'mmddp_guard', 'explain', str(log)]
    assert 'rank 1 raised AssertionError' in subprocess.check_output(command, text=True)


class CollectsOnItsOwnDisk(Hook):
    def after_train_epoch(self, runner):
        Path(f'node{runner.rank}').mkdir()
        os.chdir(f'node{runner.rank}')
        collect_results([1], 2)


def test_results_without_a_shared_disk(tmp_path):
    arguments = dict(hooks=[CollectsOnItsOwnDisk()])
    stop = verdicts.stop(tmp_path, 2, job.train, toy.Setup(), PLAN, job.HOOK, **arguments)
    assert "collect_device='gpu'" in stop.verdict['fix'], stop.output


class AveragesItsKeys(job.Model):
    def parse_losses(self, losses):
        total, log_vars = (
            loop.per_key_parser(losses)
            if self.logs_means
            else (toy.plain_total(toy.means_of(losses)), {})
        )
        return total / len(losses), {**log_vars, 'loss': total}


class NormalisesByAll(job.Model):
    def parse_losses(self, losses):
        count = torch.ones((), device=launch.device()) + dist.get_rank()
        dist.all_reduce(count)
        total = toy.plain_total(toy.means_of(losses)) / len(losses) / count
        return total, {'loss': total}


def train_with_a_counting_parser(logs_means):
    AveragesItsKeys.logs_means = logs_means
    return job.train(toy.Setup(), PLAN, job.HOOK, AveragesItsKeys).weights


def test_parser_that_counts_its_keys_does_not_count_our_zeros():
    padded, local = (launch.run(2, train_with_a_counting_parser, it)[0] for it in (True, False))
    checks.assert_identical(padded, local)


def test_parser_whose_total_cannot_be_known(tmp_path):
    stop = verdicts.stop(tmp_path, 2, job.train, toy.Setup(), PLAN, job.HOOK, NormalisesByAll)
    assert 'return every key on every rank' in stop.text


def train_with_bugs_in_the_hook():
    from mmddp_guard.hosts import runner

    runner.images_of = runner.GuardHook.scalars = None
    return job.train(toy.Setup(), PLAN, job.HOOK)


def test_bugs_in_the_hook_do_not_end_the_job():
    outcomes = launch.attempt(2, train_with_bugs_in_the_hook)
    assert outcomes[0].output.count('the guard has a bug. Training goes on, but') == 2
    checks.assert_matches_replay([outcome.value for outcome in outcomes], toy.Setup(), PLAN)


def test_a_dumped_config_loads_without_the_package(tmp_path):
    others = [
        "default_hooks = dict(guard=dict(type='DDPGuardHook', warn_after=31))",
        "model_wrapper_cfg = dict(type='GuardedDistributedDataParallel', warn_after=31)",
    ]
    spellings = [f'{config_files.IMPORT_LINE}\n{line}' for line in others]
    config_files.check_dumped_configs(Config, config_files.SPELLINGS + spellings, tmp_path)


def train_without_a_name():
    del mmengine.hooks.CheckpointHook._save_best_checkpoint
    return job.train(toy.Setup(), PLAN, job.HOOK)


def test_a_version_that_lacks_a_name_is_guarded_as_a_script():
    result, _ = launch.run(2, train_without_a_name)
    checks.assert_close(result.weights, toy.replay(toy.Setup(), PLAN)[0])
    assert 'has no CheckpointHook._save_best_checkpoint, so its DDP model' in result.messages[0]
