import math

import pytest

from mmddp_guard.doctor import memory
from tests.doctor.nodes import rtx_4090


def test_key_changes_with_the_node():
    facts = rtx_4090()
    others = [
        facts._replace(driver='550.40.07'),
        facts._replace(cards=facts.cards[:2]),
        rtx_4090(settings={'NCCL_IB_DISABLE': '1'}),
    ]
    keys = [memory.key_of(facts, '2.1'), *(memory.key_of(it, '1.7') for it in [facts, *others])]
    assert len(set(keys)) == len(keys)
    assert memory.key_of(rtx_4090(settings={'NCCL_DEBUG': 'INFO'}), '1.7') in keys


@pytest.mark.parametrize(('proven', 'probes'), [(True, 2), (False, 3)])
def test_only_a_proven_answer_outlives_its_job(proven, probes, tmp_path, monkeypatch):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path))
    calls = []

    def find():
        calls.append(None)
        return {'proven': proven, 'settings': {}, 'text': ''}

    for since in (0, 0, math.inf):
        memory.recall('key', since, find)
    (tmp_path / 'mmddp_guard' / 'cure-key.json').write_text('{"torn')
    assert memory.recall('key', 0, find)['proven'] == proven
    assert len(calls) == probes
