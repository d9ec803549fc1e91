"""Verdicts between two nodes that share no folder."""

import pytest

from tests.support import processes, verdicts
from tests.support.faults import line_of
from tests.support.launchers import fault_script
from tests.support.marks import slow_on_new_torch
from tests.support.nodes import ADDRESSES, NODE_OF_RANK, ip, ranks_on


def verdict_of(ranks):
    """These ranks are all of one node."""
    assert all(rank.wait() for rank in ranks)
    processes.assert_nothing_is_left(ranks[0].folder)
    (verdict,) = verdicts.stored_verdicts(ranks[0].folder)
    assert sum(rank.output.count(verdict['text']) for rank in ranks) == 1
    return verdict


@slow_on_new_torch
def test_mismatch(nodes, tmp_path):
    with ranks_on(nodes, tmp_path, fault_script('skipped')) as ranks:
        for verdict in (verdict_of(ranks[:2]), verdict_of(ranks[2:])):
            assert (verdict['kind'], verdict['culprits']) == ('mismatch', [2])
            assert line_of('first') in verdict['text']


@pytest.mark.parametrize('lost', [[2], [0, 1]])
@slow_on_new_torch
def test_killed_node(lost, nodes, tmp_path):
    with ranks_on(nodes, tmp_path, fault_script('pause', culprits=lost)) as ranks:
        processes.wait_until((ranks[lost[0]].folder / 'struck').exists, 'the job ran')
        ranks[lost[0]].kill_all()
        verdict = verdict_of([rank for number, rank in enumerate(ranks) if number not in lost])
        assert (verdict['kind'], verdict['culprits']) == ('crash', lost)
        assert 'was lost' in verdict['summary']
        assert ADDRESSES[NODE_OF_RANK[lost[0]]] in verdict['summary']


@slow_on_new_torch
def test_cut_link(nodes, tmp_path):
    with ranks_on(nodes, tmp_path, fault_script('pause', warn_after=2, stall_timeout=5)) as ranks:
        processes.wait_until((ranks[2].folder / 'struck').exists, 'the job ran')
        ip('-n', nodes[1], 'link', 'set', 'wire', 'down').check_returncode()
        (ranks[2].folder / 'go on').touch()
        for other, node in ((1, ranks[:2]), (0, ranks[2:])):
            verdict = verdict_of(node)
            assert verdict['kind'] == 'transport'
            assert f'at {ADDRESSES[other]}' in verdict['summary']
