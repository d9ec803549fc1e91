"""Ranks on two nodes, each a network namespace of its own."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.support import launch, loop, stack
from tests.support.checks import assert_matches_replay
from tests.support.toy import ROUGH, Setup

pytestmark = pytest.mark.gloo_only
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


@pytest.mark.parametrize('first_node_sees', [ADDRESSES[0], '127.0.1.1'])
def test_repairs_across_nodes(nodes, first_node_sees, tmp_path):
    """Debian maps a machine's own name to 127.0.1.1, which is of no use to its peers."""
    ranks = []
    try:
        for rank, node in enumerate(NODE_OF_RANK):
            environment = stack.environment(
                MMDDP_GUARD_CPU='1',
                MASTER_ADDR=ADDRESSES[0] if node else first_node_sees,
                MASTER_PORT='29500',
                GLOO_SOCKET_IFNAME='wire',
                RANK=str(rank),
                WORLD_SIZE='3',
            )
            command = ['ip', 'netns', 'exec', nodes[node], sys.executable, '-m', __name__]
            ranks.append(subprocess.Popen(command, env=environment, cwd=tmp_path))
        assert [process.wait(launch.DEADLINE) for process in ranks] == [0, 0, 0]
    finally:
        for process in ranks:
            process.kill()
    results = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(3)]
    assert_matches_replay(results, Setup('torch'), ROUGH)


if __name__ == '__main__':
    dist.init_process_group('gloo')
    with open(os.environ['RANK'], 'wb') as file:
        pickle.dump(loop.train(Setup('torch'), ROUGH), file)
    dist.barrier()
    dist.destroy_process_group()
