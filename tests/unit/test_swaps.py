import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.diagnosis.digests import swapped
from tests.support.simulation import site


def lines(*sources, start=1, function='loss'):
    return [site(start + i, source, function) for i, source in enumerate(sources)]


@given(st.permutations(range(6)))
def test_any_other_order_of_distinct_calls_is_a_swap(order):
    calls = lines(*(f'n{i} = reduce_mean(x{i})' for i in range(6)))
    positions = swapped(calls, [calls[i] for i in order], or_suspected=True)
    assert bool(positions) == (list(order) != sorted(order))
    assert all(order[position] != position for position in positions)


@pytest.mark.parametrize(
    'sources',
    [
        ('n = reduce_mean(n)', 'n = reduce_mean(torch.tensor(1e-6))'),
        ('reduce_mean(a)', 'reduce_mean(b)'),
        ('return reduce_mean(a)', 'return reduce_mean(b)'),
        ('factor = reduce_mean(n)', 'other = reduce_mean(n)'),
        ('n = reduce_mean(n)', 'm = reduce_mean(x.sum() * 0)'),
        ('n = reduce_mean(n)', '_ = reduce_mean(other)'),
        ('n = reduce_mean(n)', 'ignored = reduce_mean(n.new_zeros(1))'),
        ('n = reduce_mean(n)', 'reduce_mean(n.new_tensor(0.))'),
    ],
)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=8))
def test_two_branches_in_a_loop_are_no_swap(sources, choices):
    branches = lines(*sources)
    ours, theirs = ([branches[pair[rank]] for pair in choices] for rank in (0, 1))
    assert swapped(ours, theirs) == []


def test_branches_written_out_for_each_level_are_no_swap():
    first, second = (lines('n = reduce_mean(n)', 'n = reduce_mean(z)', start=s) for s in (1, 11))
    assert swapped([first[0], second[1]], [first[1], second[0]]) == []


def test_the_other_order_on_lines_of_its_own():
    a, b = 'pos = reduce_mean(p)', 'box = reduce_mean(b)'
    assert swapped(lines(a, b), lines(f'{b}  # first here', a, start=20, function='other')) == [
        0,
        1,
    ]
    assert swapped(lines('sync(a)', 'sync(b)'), lines('sync(b)', 'sync(a)', start=5)) == [0, 1]


def test_two_functions_called_in_another_order():
    calls = [site(1, 'return reduce_mean(a)', 'count'), site(5, 'return reduce_mean(b)', 'area')]
    assert swapped(calls, calls[::-1]) == [0, 1]


@pytest.mark.parametrize('value', ['.sum(0)', '.size(0)', '.nonzero()', '.clamp(min=0.)', ' * 0.5'])
def test_a_zero_in_the_line_is_no_excuse(value):
    calls = lines(f'pos = reduce_mean(a{value})', f'neg = reduce_mean(b{value})')
    assert swapped(calls, calls[::-1], or_suspected=True) == [0, 1]
    assert swapped(calls, calls[::-1]) == []  # names prove nothing


def test_one_call_less_and_one_more_later():
    first, shared, last = lines('pos = reduce_mean(a)', 'n = reduce_mean(b)', 'bg = reduce_mean(c)')
    assert swapped([first, shared], [shared, last]) == [0, 1]
