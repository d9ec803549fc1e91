"""The shared memory in which a rank keeps its own state."""

import contextlib
import os
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.records import rank_states

WRITES = st.lists(st.tuples(st.integers(0, 5), st.binary(min_size=1, max_size=40)), max_size=20)


@given(WRITES, st.integers(0, 5), st.integers(0, 60))
def test_last_three_steps_outlive_a_torn_write(writes, torn_step, written):
    expected, pwrite = {}, os.pwrite
    with contextlib.closing(rank_states.RankStateWriter()) as writer:
        for step, data in writes:
            writer.keep(step, data)
            expected.pop(step, None)
            expected[step] = data
        with mock.patch('os.pwrite', lambda file, data, at: pwrite(file, data[:written], at)):
            writer.keep(torn_step, b'x' * 100)
        found = {step: rank_states.read(writer.descriptor, step) for step in range(6)}
    assert all(found[step] == expected[step] for step in list(expected)[-3:])
    assert all(data in (b'', expected.get(step)) for step, data in found.items())


def test_too_much_data_leaves_the_step_without_any():
    with contextlib.closing(rank_states.RankStateWriter()) as writer:
        writer.keep(1, b'1' * rank_states.MOST_BYTES)
        writer.keep(2, b'outdated')
        writer.keep(2, b'2' * (rank_states.MOST_BYTES + 1))
        sizes = [len(rank_states.read(writer.descriptor, step)) for step in (1, 2)]
    assert sizes == [rank_states.MOST_BYTES, 0]
