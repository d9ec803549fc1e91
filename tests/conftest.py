import os
import subprocess
import sys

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
    parser.addoption('--nccl', action='store_true', help='run the ranks on CUDA and NCCL')
    parser.addoption('--relay', action='store_true', help='relay messages, as large jobs do')


def pytest_configure(config):
    config.addinivalue_line('markers', 'gloo_only(reason): cannot run on NCCL')
    config.addinivalue_line('markers', 'nccl_only: has no meaning on gloo')
    config.addinivalue_line('markers', 'softgpu_only: plants a fault that hardware cannot be given')
    config.addinivalue_line('markers', 'on_nccl(reason): CI runs it on NCCL too')
    config.addinivalue_line('markers', 'on_old_torch(reason): CI runs it on the oldest torch too')
    config.addinivalue_line('markers', 'slow: left out unless asked for with -m')
    os.environ['TEST_BACKEND'] = 'nccl' if config.getoption('--nccl') else 'gloo'
    os.environ['TEST_RELAY'] = '1' * config.getoption('--relay')
    if config.getoption('--nccl') and not hasattr(config, 'workerinput'):
        _provide_gpus()


def _provide_gpus():
    from tools.softgpu import run as softgpu

    # Ranks are forked, which CUDA forbids once it has started. NVML counts GPUs without it.
    os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'
    # A forked rank makes its group before any guard exists, which would draw a warning.
    os.environ['TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC'] = '86400'
    look = [sys.executable, '-c', 'import torch; exit(not torch.cuda.is_available())']
    if 'SOFTGPU' in os.environ or subprocess.run(look).returncode:
        if softgpu.missing():
            raise pytest.UsageError(
                f'torch sees no GPU, and the software GPU needs {softgpu.missing()}. '
                '`nox -s cuda` builds an environment that has it.'
            )
        os.environ.update(softgpu.environment())


def pytest_report_header(config):
    if config.getoption('--nccl'):
        return f'ranks: NCCL on {"the software GPU" if "SOFTGPU" in os.environ else "real GPUs"}'


FOLDER_MARKS = {
    'cuda': pytest.mark.nccl_only,
    'unit': pytest.mark.on_old_torch('that stack has the oldest Python'),
    'doctor': pytest.mark.on_old_torch('that stack has the oldest nvidia-ml-py'),
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name in FOLDER_MARKS:
            item.add_marker(FOLDER_MARKS[item.path.parent.name])
    if not config.getoption('--nccl'):
        items[:] = [item for item in items if not item.get_closest_marker('nccl_only')]


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == 'cuda' and not config.getoption('--nccl')) or None


def pytest_runtest_setup(item):
    gloo_only = item.get_closest_marker('gloo_only')
    reason = gloo_only and gloo_only.args[0]
    if reason and item.config.getoption('--nccl'):
        pytest.skip(f'gloo only: {reason}')
    if item.get_closest_marker('softgpu_only') and 'SOFTGPU' not in os.environ:
        pytest.skip('needs the software GPU')
