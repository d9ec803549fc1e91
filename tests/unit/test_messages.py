import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.step.messages import Losses, Vote, mean_over_ranks

keys = st.sampled_from(['loss', 'acc', '']) | st.text(st.characters(), max_size=4)
indices = st.frozensets(st.integers(0, 3000))


def as_losses(values, place=0):
    return Losses(place, place % 2 == 0, tuple(values), tuple(values.values()))


def bits(numbers):
    return [struct.pack('d', number) for number in numbers]


@given(st.lists(st.dictionaries(keys, st.floats(), max_size=3)))
def test_a_stream_of_losses_survives_the_wire(steps):
    sender_keys = receiver_keys = ()
    for place, values in enumerate(steps):
        sent = as_losses(values, place)
        received = Losses.decode(sent.encode(sender_keys), receiver_keys)
        assert received[:3] == sent[:3]
        assert bits(received.values) == bits(sent.values)
        sender_keys, receiver_keys = sent.keys, received.keys


@given(st.builds(Vote, indices, indices, indices, st.integers(0, 99), st.booleans()))
def test_a_vote_survives_the_wire(vote):
    assert Vote.decode(vote.encode()) == vote


@given(st.lists(st.dictionaries(keys, st.floats(-1e6, 1e6)), min_size=1), st.randoms())
def test_means_ignore_absent_ranks_and_the_order_of_arrival(ranks, random):
    messages = [(rank, as_losses(values)) for rank, values in enumerate(ranks)]
    means = mean_over_ranks(dict(messages))
    assert means.keys() == set().union(*ranks)
    for key, mean in means.items():
        present = [values[key] for values in ranks if key in values]
        assert mean * len(present) == pytest.approx(sum(present))
    random.shuffle(messages)
    assert list(mean_over_ranks(dict(messages)).items()) == list(means.items())
