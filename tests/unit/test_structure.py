"""Rules of the source that keep one step readable. See docs/contributing.md."""

import re

import pytest

from mmddp_guard.backend.events import Event, Order, TorchEvents
from mmddp_guard.patching import Patches
from tests.support import stack

PACKAGE = stack.ROOT / 'mmddp_guard'
CORE = [
    path
    for part in 'guard.py state.py step recovery tracing backend comm records'.split()
    for path in [*PACKAGE.glob(part), *(PACKAGE / part).glob('*.py')]
    if path.is_file()
]


def files_with(pattern, paths):
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in paths
        if re.search(pattern, path.read_text(encoding='utf-8'))
    }


def test_only_the_accelerator_uses_cuda():
    pattern = r"torch\.cuda\.(?!amp\.GradScaler)|is_cuda|'cuda'|'nccl'|ProcessGroupNCCL"
    assert files_with(pattern, CORE) == {'backend/accelerator.py'}


@pytest.mark.parametrize(
    ('pattern', 'allowed'),
    [
        (r'\.(bind|listen)\(\(?(address|callers)|create_connection', {'comm/connection.py'}),
        (r'subprocess\.(Popen|run)\(', {'children.py', 'tracing/client.py'}),
    ],
)
def test_one_mechanism(pattern, allowed):
    assert files_with(pattern, PACKAGE.rglob('*.py')) == allowed


def test_hosts_touch_no_private_name_of_the_guard():
    assert files_with(r'\b_?(guard|controller)\._[a-z]', (PACKAGE / 'hosts').rglob('*.py')) == set()


def test_subscribers_run_in_the_written_order_whenever_they_came():
    event, patches, seen = Event(), Patches(), []
    for order, name in [(Order.TRACER, 'c'), (Order.HOST, 'b'), (Order.SIMULATION, 'd')]:
        event.listen(patches, order, lambda _, name=name: seen.append(name))
    event.listen(patches, Order.HOST, lambda _: seen.append('a'))
    event.emit('torch', seen.append)
    assert seen == ['a', 'b', 'c', 'd', 'torch']


def test_a_seam_is_patched_once_and_restored_with_its_last_subscriber():
    import torch

    original, first, second = torch.save, Patches(), Patches()
    TorchEvents.save.listen(first, Order.STEP, id)
    patched = torch.save
    TorchEvents.save.listen(second, Order.HOST, id)
    first.undo()
    assert torch.save is patched is not original
    second.undo()
    assert torch.save is original
