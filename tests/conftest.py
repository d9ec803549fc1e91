import os

import hypothesis
import pytest

pytest.register_assert_rewrite('tests.support')

from tests.support import stack  # noqa: E402
from tests.support.nodes import nodes  # noqa: E402, F401

hypothesis.settings.register_profile('seeded', derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile('seeded')

# One environment never has both generations. nox runs each folder in a stack that has its own.
collect_ignore = [
    folder
    for folder, present in {
        'mmengine_host': stack.has('mmengine'),
        'mmcv1_host': stack.HAS_MMCV1,
        'toolboxes': stack.TOOLBOXES,
        'huggingface': stack.has('transformers'),
        'package': stack.has('mmengine'),
    }.items()
    if not present
]


def pytest_addoption(parser):
    parser.addoption('--nccl', action='store_true', help='run the ranks on GPUs, over NCCL')


def pytest_configure(config):
    config.addinivalue_line('markers', 'gloo_only: relies on how gloo behaves')
    config.addinivalue_line('markers', 'slow: left out unless asked for with -m')
    os.environ['TEST_BACKEND'] = 'nccl' if config.getoption('--nccl') else 'gloo'


def pytest_runtest_setup(item):
    if item.config.getoption('--nccl'):
        import torch

        if not torch.cuda.is_available():
            pytest.skip('NCCL needs a GPU, and torch sees none')
        if item.get_closest_marker('gloo_only'):
            pytest.skip('relies on how gloo behaves')
