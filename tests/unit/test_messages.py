import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.step.messages import Losses, Vote, reduce_over_ranks

keys = st.sampled_from(['loss', 'acc', '']) | st.text(st.characters(), max_size=4)
indices = st.frozensets(st.integers(0, 3000))


def as_losses(values, rank=0, place=0):
    return Losses(1 << rank, place, place % 2 == 0, tuple(values), tuple(values.values()))


@given(st.dictionaries(keys, st.floats(), max_size=3), st.integers(0, 2**59))
def test_losses_survive_the_wire(values, place):
    sent = as_losses(values, 3, place)
    received = Losses.decode(sent.ranks, sent.encode(), sent.sums)
    assert received[:5] == sent[:5]
    odd = [str(value) for value in sent.sums if not math.isfinite(value)]
    assert [str(value) for value in received.nonfinite if value] == odd


@given(st.dictionaries(keys, st.tuples(st.floats(), st.floats()), max_size=3))
def test_only_ranks_that_differ_in_finite_values_can_be_combined(pairs):
    one, other = (as_losses({k: pair[rank] for k, pair in pairs.items()}, rank) for rank in (0, 1))
    are_alike = all(
        (math.isfinite(a) and math.isfinite(b)) or str(a) == str(b) for a, b in pairs.values()
    )
    assert (one.encode() == other.encode()) == are_alike


@given(st.builds(Vote, indices, indices, indices, st.integers(0, 99), st.booleans(), parts=indices))
def test_a_vote_survives_the_wire(vote):
    assert Vote.decode(vote.encode()) == vote


@given(st.lists(st.dictionaries(keys, st.floats(-1e6, 1e6)), min_size=1), st.randoms())
def test_means_ignore_absent_ranks_and_the_order_of_arrival(ranks, random):
    messages = [as_losses(values, rank) for rank, values in enumerate(ranks)]
    means = reduce_over_ranks(messages)
    assert means.keys() == set().union(*ranks)
    for key, mean in means.items():
        present = [values[key] for values in ranks if key in values]
        assert mean * len(present) == pytest.approx(sum(present))
    random.shuffle(messages)
    assert list(reduce_over_ranks(messages).items()) == list(means.items())
