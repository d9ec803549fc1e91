"""The README's line keeps all that the base config has."""

from mmcv import Config

from tests.mmcv1_host import job
from tests.support import checks, config_files, launch, toy

PLAN = toy.plan_with(toy.BACKGROUND, 2)


def train(lines):
    cfg = config_files.load(Config, lines)  # by this name, as in the toolboxes' train_detector
    runner = job.build(toy.Setup(), PLAN, hooks=map(dict, cfg.custom_hooks))
    return job.finish(runner, PLAN), config_files.summary(runner)


def test_one_line_keeps_the_bases_hooks_and_imports():
    result, summary = launch.run(2, train, config_files.ONE_LINE)[0]
    assert any('repaired step 3' in message for message in result.messages)
    assert summary == (True, True, {'warn_after': 31})


def test_replacing_the_bases_hooks_is_refused_with_lines_that_work():
    outcome, _ = launch.attempt(2, train, config_files.REPLACING)
    assert 'and so drops EMAHook' in outcome.output
    keep, drop = config_files.advice_in(outcome.output)
    assert launch.run(2, train, keep)[0][1] == (True, True, {})
    results, summaries = zip(*launch.run(2, train, drop))
    assert summaries[0] == (False, True, {})
    checks.assert_matches_replay(results, toy.Setup(), PLAN)


def test_a_dumped_config_loads_without_the_package(tmp_path):
    config_files.check_dumped_configs(Config, config_files.SPELLINGS, tmp_path)
