import dataclasses

import pytest

from mmddp_guard.options import Options, merge_options


def test_defaults():
    assert dataclasses.asdict(Options.checked({})) == dict(
        warn_after=60, stall_timeout=600, on_bad_step='stop', drift_interval=500, lockstep=False
    )


def test_the_timeouts_are_independent():
    assert Options.checked(dict(warn_after=900, stall_timeout=0.5)).stall_timeout == 0.5


@pytest.mark.parametrize(
    ('name', 'value', 'error'),
    [
        ('warn_after', '60', TypeError),
        ('warn_after', True, TypeError),
        ('warn_after', float('nan'), ValueError),
        ('stall_timeout', None, TypeError),
        ('stall_timeout', -1, ValueError),
        ('drift_interval', 2.5, TypeError),
        ('drift_interval', 0, ValueError),
        ('on_bad_step', 'ignore', ValueError),
        ('on_bad_step', True, TypeError),
        ('lockstep', 'False', TypeError),
        ('patience', 1, TypeError),
    ],
)
def test_a_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=name):
        Options.checked({name: value})


def test_options_from_two_places():
    assert merge_options(dict(a=1, b=2), dict(b=2, c=3)) == dict(a=1, b=2, c=3)
    with pytest.raises(ValueError, match='option b is given twice'):
        merge_options(dict(b=1), dict(b=2))
