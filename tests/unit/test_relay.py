"""A large job's messages mean what a small job's do, and are combined on their way."""

import collections
import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmddp_guard import GuardError
from mmddp_guard.bitmask import Counts, mask_of, numbers_in
from mmddp_guard.comm import relay
from mmddp_guard.comm.channel import GAVE_UP, by_rank
from mmddp_guard.errors import PeerDisabled, StepDropped
from tests.support import channels

masks = st.integers(0, 2**70)
shapes = st.tuples(st.integers(2, 24), st.integers(1, 8))


@pytest.fixture
def patient(monkeypatch):
    """So that only a complete round, or an urgent message, passes a relay."""
    monkeypatch.setattr(relay, 'HOLD_SECONDS', 3600)


@given(st.lists(masks, max_size=40))
def test_counts_of_masks(added):
    counts = Counts()
    for mask in added:
        assert mask_of(numbers_in(mask)) == mask
        counts.add(mask)
    assert [counts[n] for n in range(72)] == [sum(m >> n & 1 for m in added) for n in range(72)]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=300))
def test_tree_leaves_each_node_once_and_has_few_neighbours(nodes):
    parents = relay.parents_in_tree(dict(enumerate(nodes)))
    assert sorted(parents) == list(range(1, len(nodes)))
    assert all(parent < child for child, parent in parents.items())
    assert (
        sum(nodes[child] != nodes[parent] for child, parent in parents.items())
        == len(set(nodes)) - 1
    )
    assert all(list(parents.values()).count(rank) <= 8 for rank in range(len(nodes)))


@settings(max_examples=30)
@given(shapes, st.randoms(use_true_random=True))
def test_every_rank_gets_every_message_in_its_senders_order(shape, random):
    size = shape[0]
    sent = {
        topic: [random.choices([b'', b'odd'], [5, 1], k=3) for _ in range(size)] for topic in 'ab'
    }
    turns = [(topic, rank) for topic in 'ab' for rank in range(size)] * 3
    random.shuffle(turns)
    with channels.tree(*shape) as job:
        for at, (topic, rank) in enumerate(turns):
            payload = sent[topic][rank][turns[:at].count((topic, rank))]
            job[rank].post(topic, payload, is_urgent=random.random() < 0.1)
        for channel in job:
            for number in range(3):
                for topic in 'ba':
                    expected = {r: sent[topic][r][number] for r in range(size) if r != channel.rank}
                    assert by_rank(channel.collect(topic, 'to send')) == expected


def test_equal_messages_arrive_as_one_with_the_same_sums_everywhere(patient):
    with channels.tree(40, 8) as job:
        for channel in reversed(job):
            payload = b'other keys' * (channel.rank == 21)
            channel.post('losses', payload, sums=(0.1 * channel.rank, 1))
        got = [channel.collect('losses', 'to send', 2**40 - 1) for channel in job]
    results = {tuple(sorted((m.payload, m.senders, m.sums) for m in own)) for own in got}
    ((usual, odd),) = results
    assert usual[1:] == (2**40 - 1 - 2**21, (pytest.approx(78 - 2.1), 39))
    assert odd[1:] == (2**21, (0.1 * 21, 1))


def test_a_sub_group_does_not_wait_for_the_others(patient):
    members = [3, 9, 17]
    with channels.tree(20, 4) as job:
        for rank in members:
            job[rank].post('topic', b'x', mask_of(members) & job[rank].peers, number=7)
        assert by_rank(job[9].collect('topic', 'to send', mask_of([3, 17]))) == {3: b'x', 17: b'x'}


def test_a_message_arrives_although_its_round_stays_incomplete():
    with channels.tree(20, 4) as job:
        job[19].post('topic', b'alone')
        assert by_rank(job[6].collect('topic', 'to send', 1 << 19)) == {19: b'alone'}


@pytest.mark.parametrize('leaving', [0, 4, 19], ids=['root', 'relay', 'leaf'])
def test_the_rank_that_left_is_named_and_not_those_behind_it(leaving, patient):
    with channels.tree(20, 4) as job:
        job.pop(leaving).close()
        for channel in job:
            channel.post('topic', b'')
        for channel in job:
            with pytest.raises(GuardError, match=f': rank {leaving} ended, left the loop'):
                channel.collect('topic', 'to send')


def test_a_relays_last_message_reaches_its_children_after_it_has_left(patient):
    with channels.tree(20, 4) as job:
        leaving = job.pop(4)
        for channel in job:
            channel.post('topic', b'', is_urgent=True)
        leaving.collect('topic', 'to send')
        leaving.post('topic', b'')
        leaving.close()
        assert [len(by_rank(channel.collect('topic', 'to send'))) for channel in job] == [19] * 19


def test_a_failed_step_leaves_nothing_behind(patient):
    with channels.tree(12, 4) as job:
        for channel in job[1:]:
            channel.post('losses', b'failed', sums=(1.0,))
        job[0].give_up(b'')
        for channel in job[1:]:
            with pytest.raises(StepDropped):
                channel.collect('losses', 'to send')
            channel.give_up(b'')
        for channel in job:
            behind = set(numbers_in(channel.peers))
            while behind:
                behind -= {peer for peer, _, _ in channel.take_any([GAVE_UP], sorted(behind))}
            channel.forget_failed_step()
            channel.post('losses', b'next', sums=(2.0,))
        for channel in job:
            (message,) = channel.collect('losses', 'to send', 2**12 - 1)
            assert (message.payload, message.sums) == (b'next', (24,))


def test_a_bug_in_a_relay_disables_every_guard_and_ends_every_wait(patient, caplog):
    with channels.tree(20, 4) as job:
        job[4].relay._combine = functools.partial(divmod, 1)
        job[5].post('votes', b'')
        for channel in job:
            with pytest.raises(PeerDisabled):
                channel.collect('votes', 'to send')
    assert 'the guard has a bug' in caplog.text


@pytest.mark.parametrize('can_compare', [True, False], ids=['new store', 'old store'])
@pytest.mark.parametrize('size', [3, 64])
def test_rendezvous_ignores_what_an_earlier_attempt_left(size, can_compare, monkeypatch):
    if not can_compare:
        monkeypatch.delattr(channels.CountingStore, 'clone')
    store = channels.CountingStore()
    for attempt in range(2):
        monkeypatch.setattr('mmddp_guard.comm.rendezvous._rendezvous', collections.Counter())
        with channels.met(size, store) as job:
            for channel in job:
                channel.post('topic', b'%d' % attempt)
            assert set(by_rank(job[-1].collect('topic', 'to send')).values()) == {b'%d' % attempt}
            assert max(map(channels.sockets_of, job)) < 12
