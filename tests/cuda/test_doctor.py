"""The doctor's live probe on NCCL."""

import json
import sys

import pytest

from tests.support.launchers import Command

pytestmark = pytest.mark.softgpu_only


def doctor(folder, **environment):
    command = [sys.executable, '-m', 'mmddp_guard', 'doctor', '--json']
    with Command(command, folder, SOFTGPU_DEVICES='2', **environment) as job:
        return job.wait(), json.loads(job.output)


def test_sound_node(tmp_path):
    status, found = doctor(tmp_path)
    assert (status, found['status']) == (0, 'sound'), found
    assert [card['name'] for card in found['facts']['cards']] == ['Software GPU'] * 2
    assert found['backend'] == 'nccl'


@pytest.mark.slow
def test_broken_peer_to_peer_leads_to_its_cure(tmp_path):
    status, found = doctor(tmp_path, SOFTGPU_BROKEN_P2P='1')
    assert (status, found['cure']) == (1, ['export NCCL_P2P_DISABLE=1']), found
    assert 'hung for 30 s in a small all_reduce' in found['summary']
