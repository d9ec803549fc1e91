"""A dropped step on two nodes that share no folder."""

import torch
import torch.distributed as dist

from tests.support import launch, mishaps
from tests.support.marks import slow_on_new_torch
from tests.support.mishaps import Mishap
from tests.support.nodes import NODE_OF_RANK, ranks_on
from tests.support.toy import Setup

PLANNED = [Mishap(1, 2, 'memory'), Mishap(3, 0, 'exception', 'backward'), Mishap(4, 2, 'nan')]


@slow_on_new_torch
def test_drops_across_nodes(nodes, tmp_path):
    with ranks_on(nodes, tmp_path, ['-m', __name__]) as ranks:
        assert [rank.wait() for rank in ranks] == [0, 0, 0]
    paths = [tmp_path / str(node) / f'state{rank}' for rank, node in enumerate(NODE_OF_RANK)]
    mishaps.assert_left_no_trace(list(map(torch.load, paths)), Setup('torch'), PLANNED)
    assert mishaps.listed_drops(tmp_path / '0')[0]['images'][0]['path'] == 'train/2_1.jpg'


if __name__ == '__main__':
    launch.join_from_launcher()
    torch.save(mishaps.train(Setup('torch'), PLANNED).extra, f'state{dist.get_rank()}')
    dist.barrier()
    dist.destroy_process_group()
