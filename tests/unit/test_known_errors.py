"""Every row of the table of errors has an example, which no earlier row takes."""

import pytest

from mmddp_guard.diagnosis import known_errors
from mmddp_guard.records.schema import Failure, Site

WORKER = 'RuntimeError: DataLoader worker (pid 7) is killed by signal: '
IN_PLACE = 'RuntimeError: one of the variables has been modified by an inplace operation: '
COLLECTING = (
    '  File "{}", line 9, in collect_results_cpu\n    open(x)\nFileNotFoundError: part_1.pkl'
)
EXAMPLES = {
    'RuntimeError: CUDA error: device-side assert triggered': 'CUDA_LAUNCH_BLOCKING',
    "DistBackendError: NCCL error: Cuda failure 2 'out of memory'": "outside torch's cache",
    'DistBackendError: NCCL error: invalid usage': 'NCCL_DEBUG',
    WORKER + 'Bus error.': 'shm-size',
    WORKER + 'Segmentation fault.': 'num_workers=0',
    'RuntimeError: DataLoader worker (pid 7) exited unexpectedly with exit code 3.': 'by itself',
    'Traceback\nFileNotFoundError: [Errno 2] No such file or directory': 'handed a batch over',
    WORKER + 'Killed.': 'host memory',
    'RuntimeError: received 0 items of ancdata': 'ulimit -n',
    'OutOfMemoryError: CUDA out of memory.': 'batch or image size',
    "AttributeError: 'MMDistributedDataParallel' object has no attribute '_sync_params'": 'private',
    "AttributeError: 'DistributedDataParallel' object has no attribute 'head'": 'model.module',
    IN_PLACE + '[torch.cuda.FloatTensor [64]] is at version 4': 'most likely',
    IN_PLACE + '[torch.FloatTensor [64]], which is output 0 of Relu': 'set_detect_anomaly',
    'ValueError: Expected more than 1 value per channel when training': 'drop_last',
    'IndexError: Target 255 is out of bounds.': 'num_classes',
    'RuntimeError: Trying to backward through the graph a second time': 'on the sum',
    'RuntimeError: Expected to mark a variable ready only once.': 'use_reentrant',
    'RuntimeError: Your training graph has changed in this iteration': 'static_graph',
    'RuntimeError: Expected to have finished reduction in the prior': 'find_unused_parameters',
    COLLECTING.format('mmengine/dist/dist.py'): 'collect_device',
    COLLECTING.format('mmdet/apis/test.py'): 'gpu_collect',
}


def row_for(text):
    site = Site(via='DataLoader' if text.startswith('Traceback') else '')
    return known_errors.find(Failure(text.splitlines()[-1], text, site))


@pytest.mark.parametrize('text', EXAMPLES)
def test_an_error_gets_its_fix(text):
    assert EXAMPLES[text] in row_for(text).fix


def test_each_row_has_an_example():
    assert set(map(row_for, EXAMPLES)) == set(known_errors.KNOWN_ERRORS)


def test_any_other_error_gets_no_fix():
    assert row_for('ValueError: bad sample') is None
    assert row_for('Traceback\nOriginal Traceback\nFileNotFoundError: 7.jpg') is None
