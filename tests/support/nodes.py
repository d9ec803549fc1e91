"""Two nodes, each a network namespace of its own."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.launchers import Command

ADDRESSES = ['10.77.0.1', '10.77.0.2']  # exist only inside the namespaces
NODE_OF_RANK = [0, 0, 1]


def ip(*arguments):
    return subprocess.run(['ip', *arguments], capture_output=True, text=True)


@pytest.fixture
def nodes():
    names = [f'mmddp{os.getpid()}{suffix}' for suffix in 'ab']
    try:
        if not shutil.which('ip') or any(ip('netns', 'add', name).returncode for name in names):
            pytest.skip('needs iproute2 and the right to make network namespaces')
        link = f'link add wire netns {names[0]} type veth peer name wire netns {names[1]}'
        ip(*link.split()).check_returncode()
        for name, address in zip(names, ADDRESSES):
            for command in (
                f'addr add {address}/24 dev wire',
                'link set wire up',
                'link set lo up',
            ):
                ip('-n', name, *command.split()).check_returncode()
        yield names
    finally:
        for name in names if shutil.which('ip') else ():
            ip('netns', 'delete', name)


def python_on(node):
    return ['ip', 'netns', 'exec', node, sys.executable]


def variables(rank, master=ADDRESSES[0]):
    return dict(
        MASTER_ADDR=master,
        MASTER_PORT='29500',
        GLOO_SOCKET_IFNAME='wire',
        NCCL_SOCKET_IFNAME='wire',
        RANK=str(rank),
        WORLD_SIZE=str(len(NODE_OF_RANK)),
    )


@contextlib.contextmanager
def ranks_on(nodes, folder, arguments):
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, node in enumerate(NODE_OF_RANK):
            (folder / str(node)).mkdir(exist_ok=True)
            command = [*python_on(nodes[node]), *arguments]
            started = Command(command, folder / str(node), f'output{rank}', **variables(rank))
            ranks.append(stack.enter_context(started))
        yield ranks
