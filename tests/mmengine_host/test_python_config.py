"""MMEngine's pure-Python configs, which ignore ``custom_imports``."""

import os
from pathlib import Path

import pytest
from mmengine.config import Config

from mmddp_guard.hosts.configs import PURE_PYTHON_LINES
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
    is_dumped = f'ddp_guard = dict({option}=30)' in config.pretty_text  # as train.py does
    assert is_dumped == (option == 'warn_after')
    return job.train(toy.Setup(), PLAN, {'custom_hooks': config.custom_hooks})


def test_it_trains():
    checks.assert_matches_replay(launch.run(2, train, 'warn_after'), toy.Setup(), PLAN)


@pytest.mark.slow
def test_a_misspelt_option_is_named():
    assert 'Did you mean warn_after?' in launch.attempt(0, train, 'warn_afer')[0].output


def train_on_a_base():
    name = f'base{os.getpid()}'
    Path(f'{name}.py').write_text("default_hooks = dict(timer=dict(type='IterTimerHook'))")
    lines = ['from mmengine import read_base', f'with read_base():\n    from .{name} import *']
    Path(f'on_{name}.py').write_text('\n'.join([*lines, *PURE_PYTHON_LINES]))
    config = Config.fromfile(f'on_{name}.py')
    return job.train(toy.Setup(), PLAN, {'default_hooks': config.default_hooks})


def test_the_lines_that_messages_advise():
    checks.assert_matches_replay(launch.run(2, train_on_a_base), toy.Setup(), PLAN)
