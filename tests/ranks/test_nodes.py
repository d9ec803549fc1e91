"""Ranks on two nodes, each a network namespace of its own."""

import os
import pickle
import subprocess

import pytest
import torch.distributed as dist

from tests.support import launch, loop, stack
from tests.support.checks import assert_matches_replay
from tests.support.marks import slow_on_new_torch
from tests.support.nodes import ADDRESSES, NODE_OF_RANK, python_on, variables
from tests.support.toy import ROUGH, Setup


@pytest.mark.parametrize('first_node_sees', [ADDRESSES[0], '127.0.1.1'])
@slow_on_new_torch
def test_repairs_across_nodes(nodes, first_node_sees, tmp_path):
    """Debian maps a machine's own name to 127.0.1.1, which is of no use to its peers."""
    ranks = []
    try:
        for rank, node in enumerate(NODE_OF_RANK):
            master = ADDRESSES[0] if node else first_node_sees
            environment = stack.environment(**variables(rank, master))
            command = [*python_on(nodes[node]), '-m', __name__]
            ranks.append(subprocess.Popen(command, env=environment, cwd=tmp_path))
        assert [process.wait(launch.DEADLINE) for process in ranks] == [0, 0, 0]
    finally:
        for process in ranks:
            process.kill()
    results = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(3)]
    assert_matches_replay(results, Setup('torch'), ROUGH)


if __name__ == '__main__':
    if not launch.on_gpu():
        launch.choose_device(0, 0)
    launch.join_from_launcher()
    with open(os.environ['RANK'], 'wb') as file:
        pickle.dump(loop.train(Setup('torch'), ROUGH), file)
    dist.barrier()
    dist.destroy_process_group()
