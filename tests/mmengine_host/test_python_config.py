"""MMEngine's pure-Python configs, which ignore ``custom_imports``."""

import os

import pytest
from mmengine.config import Config

from tests.mmengine_host import job
from tests.support import checks, launch, toy

CONFIG = """from mmddp_guard import DDPGuardHook
custom_hooks = [dict(type=DDPGuardHook, {}=30)]
"""
PLAN = toy.plan_with(toy.BACKGROUND, 2)


def train(option):
    with open(f'config{os.getpid()}.py', 'w') as file:
        file.write(CONFIG.format(option))
    config = Config.fromfile(file.name)
    assert 'DDPGuardHook' in config.pretty_text  # train.py dumps it
    return job.train(toy.Setup(), PLAN, {'custom_hooks': config.custom_hooks})


def test_it_trains():
    checks.assert_matches_replay(launch.run(2, train, 'warn_after'), toy.Setup(), PLAN)


@pytest.mark.slow
def test_a_misspelt_option_is_named():
    assert 'Did you mean warn_after?' in launch.attempt(0, train, 'warn_afer')[0].output
