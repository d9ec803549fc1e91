"""Taking back the host's part of an optimizer's state."""

import copy
import types

import torch
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.recovery.queued_updates import _on_host, _put_back, _state_on_host

leaves = st.one_of(st.integers(0, 99), st.none(), st.integers(0, 99).map(torch.tensor))
values = st.recursive(
    leaves, lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.text('ab'), parts)
)


def advance(value):
    """In place where it can be, as an optimizer does."""
    if isinstance(value, dict):
        value.update({key: advance(part) for key, part in value.items()}, new=1)
    elif isinstance(value, list):
        value[:] = [*map(advance, value), 1]
    elif value is not None:
        value += 1
    return value


@given(st.dictionaries(st.text('ab'), values))
def test_state_is_put_back(state):
    expected, earlier = copy.deepcopy(state), _on_host(state)
    _put_back(advance(state), earlier)
    assert repr(state) == repr(expected)


counters = st.dictionaries(st.text('ab'), st.integers(0, 99).map(torch.tensor))


@given(st.dictionaries(st.integers(), counters) | st.dictionaries(st.integers(), values))
def test_copy_of_an_optimizers_state_is_that_of_its_moment(state):
    expected, later = _on_host(state), _state_on_host(types.SimpleNamespace(state=state))
    advance(state)
    assert repr(later()) == repr(expected)
