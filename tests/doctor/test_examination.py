"""The search for a cure, on simulated nodes."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.doctor import trials
from mmddp_guard.doctor.facts import Setting
from mmddp_guard.doctor.report import Report
from mmddp_guard.doctor.trials import HUNG, PASSED, CureSearch, Trial
from tests.doctor.nodes import a100, rtx_4090


def examiner(facts, works, bandwidth=lambda settings: 1e9):
    def run(groups, changes):
        merged = {**{name: own.value for name, own in facts.settings.items()}, **changes}
        settings = {name: value for name, value in merged.items() if value}
        assert len({card for cards in groups for card in cards}) == sum(map(len, groups))
        return [
            Trial(cards, changes, PASSED, '', 1e-5, bandwidth(settings))
            if works(set(cards), settings)
            else Trial(cards, changes, HUNG, 'in a small all_reduce')
            for cards in groups
        ]

    return CureSearch(facts, 'nccl', len(facts.cards), run)


def report(facts, *node):
    return Report(facts, 'nccl', examiner(facts, *node).examine())


@given(st.integers(2, 9))
def test_rounds_hold_every_pair_once(size):
    pairs = [tuple(pair) for pairs in trials.rounds_of_pairs(range(size)) for pair in pairs]
    assert sorted(pairs) == list(itertools.combinations(range(size), 2))


NEEDS = ['NCCL_P2P_DISABLE', 'NCCL_SHM_DISABLE', 'NCCL_IB_DISABLE']
OWN = ['NCCL_ALGO', 'NCCL_PROTO', 'NCCL_BUFFSIZE']


@given(*(st.sets(st.sampled_from(names)) for names in (NEEDS, OWN, OWN)))
def test_cure_is_exactly_what_is_needed(needed, harmless, harmful):
    facts = rtx_4090(settings=dict.fromkeys(sorted(harmless | harmful), 'x'), infiniband=['a:1'])
    node = examiner(
        facts, lambda _, settings: needed <= set(settings) and not harmful & set(settings)
    )
    found = node.examine()
    assert found.first.passed == (found.cure is None) == (not needed and not harmful)
    expected = {**dict.fromkeys(needed, '1'), **dict.fromkeys(harmful)}
    assert (found.cure or found.first).changes == expected
    for_a_job = node.examine_for_a_job(one_node=True).cure
    assert (for_a_job and for_a_job.changes) == (expected if needed and not harmful else None)


def test_nvlink_is_kept_where_that_is_enough():
    def works(cards, settings):
        return not {2, 3} <= cards or {'NCCL_P2P_LEVEL', 'NCCL_P2P_DISABLE'} & set(settings)

    found = report(a100(), works)
    assert (found.status, found.cure()) == (1, ['export NCCL_P2P_LEVEL=NVL'])
    assert 'These pairs fail: 2 and 3.' in found.as_text()
    assert 'passed at 1 GB/s' in found.as_text()


def test_bad_card_is_left_out(monkeypatch):
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '4,5,6,7')
    found = report(rtx_4090(), lambda cards, _: 1 not in cards)
    assert 'GPU 1 fails by itself.' in found.as_text()
    assert found.cure() == ['export CUDA_VISIBLE_DEVICES=4,6,7']


def test_nothing_helps():
    found = report(rtx_4090(), lambda cards, _: len(cards) == 1)
    assert (found.status, found.cure()) == (1, [])
    assert 'No setting helped. Ask an administrator' in found.as_text()


def test_needless_setting_in_a_file():
    facts = a100()._replace(settings={'NCCL_P2P_DISABLE': Setting('1', '/etc/nccl.conf')})
    found = report(facts, lambda *_: True, lambda settings: 1e9 if settings else 2e11)
    assert found.status == 0
    assert 'NCCL_P2P_DISABLE=1, in /etc/nccl.conf, needlessly costs speed' in found.as_text()
    assert "export NCCL_P2P_DISABLE=''  # or edit /etc/nccl.conf" in found.as_text()


def test_cured_4090_is_not_tried_without_its_cure():
    found = report(rtx_4090(settings={'NCCL_P2P_DISABLE': '1'}), lambda *_: True)
    assert len(found.examination.trials) == 1


def test_one_failure_proves_no_cure():
    outcomes = iter([False])
    found = report(rtx_4090(), lambda *_: next(outcomes, True))
    assert (found.status, found.cure()) == (1, [])
    assert 'It passed when it was repeated' in found.as_text()


def test_needed_setting_beside_a_bad_one():
    facts = rtx_4090(settings={'NCCL_P2P_DISABLE': '1', 'NCCL_NET': 'IB'})
    found = report(facts, lambda _, settings: set(settings) == {'NCCL_P2P_DISABLE'})
    assert found.cure() == ['unset NCCL_NET']
