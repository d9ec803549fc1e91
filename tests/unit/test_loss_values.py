import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard import Guard, GuardError

numbers = st.integers(-9, 9) | st.floats(-9, 9, width=32)
vectors = st.lists(numbers, min_size=1, max_size=3)
parts = st.one_of(
    st.just((None, None)),
    numbers.map(lambda number: (number, number)),
    numbers.map(lambda number: (np.float64(number), number)),
    vectors.map(lambda vector: (torch.tensor(vector), np.mean(vector))),
)


def gathered(container, drawn):
    present = [mean for _, mean in drawn if mean is not None]
    return container(value for value, _ in drawn), sum(present) if present else None


# Each is a pair: a loss value, and its mean or None.
values = parts | st.builds(gathered, st.sampled_from([list, tuple]), st.lists(parts, max_size=3))


@pytest.fixture(scope='module')
def guard():
    guard = Guard(torch.nn.Linear(1, 1))
    yield guard
    guard.close()


@given(st.dictionaries(st.sampled_from(['loss', 'loss_a', 'd0.loss_b', 'acc', 'Loss']), values))
def test_meaning_of_any_dict_of_losses(guard, drawn):
    loss, log_vars = guard.parse_losses({key: value for key, (value, _) in drawn.items()})
    loss.backward()
    means = {key: mean for key, (_, mean) in drawn.items() if mean is not None}
    total = sum(mean for key, mean in means.items() if 'loss' in key)
    assert loss.item() == pytest.approx(total, abs=1e-4)
    assert dict(log_vars) == pytest.approx({**means, 'loss': total}, abs=1e-4)
    assert list(log_vars)[-1] == 'loss'


@pytest.mark.parametrize(
    ('value', 'kind'),
    [
        ('0.5', 'str'),
        ({'a': 1.0}, 'dict'),
        (np.ones(2), 'ndarray'),
        ([[1.0]], 'list'),
        ([1.0, object()], 'object'),
        (1j, 'complex'),
        (torch.tensor(1j), 'Tensor of torch.complex64'),
    ],
)
def test_other_values_name_the_key_the_type_and_the_rank(guard, value, kind):
    with pytest.raises(TypeError, match=f"rank 0 the loss 'loss_x' holds a value of type {kind}"):
        guard.parse_losses({'loss_x': value})


def test_other_containers_and_keys(guard):
    with pytest.raises(TypeError, match='the losses are of type Tensor'):
        guard.parse_losses(torch.ones(1))
    with pytest.raises(TypeError, match='key 3 is of type int'):
        guard.parse_losses({3: 1.0})
    assert guard.parse_losses(None)[1] == {'loss': 0}


def test_flags_and_nan_are_logged_as_they_are(guard):
    losses = {'hit': torch.tensor([True, False]), 'ok': np.bool_(1), 'loss': float('nan')}
    _, log_vars = guard.parse_losses(losses)
    assert (log_vars['hit'], log_vars['ok']) == (0.5, 1)
    assert np.isnan(log_vars['loss'])


def test_steps_do_not_nest(guard):
    with guard.step(), pytest.raises(GuardError, match='inside another step'), guard.step():
        pass


@pytest.mark.parametrize(
    ('arguments', 'complaint'),
    [
        (['net'], 'model must be a torch module, not str'),
        ([torch.nn.ReLU(), 'out'], 'optimizer must be an optimizer, not str'),
        ([torch.nn.ReLU(), None, 3], 'work_dir must be a path, not int'),
    ],
)
def test_bad_arguments_of_guard(arguments, complaint):
    with pytest.raises(TypeError, match=complaint):
        Guard(*arguments)
