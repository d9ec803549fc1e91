"""No NaN gets through where two modes cross. CI has every pair of modes, and ``slow`` the rest."""

import os

import pytest
import torch

from tests.bad_steps import modes
from tests.bad_steps.modes import BAD_STEP, STEPS
from tests.support import launch, verdicts
from tests.support.checks import as_text
from tests.support.marks import slow

pytestmark = [
    pytest.mark.on_nccl('a NaN must not reach the weights while the CPU runs ahead'),
    pytest.mark.on_old_torch("the optimizer's and the scaler's internals differ"),
]

PAIRS = modes.covering_all_pairs(modes.ALL)
# The centre's gradient is not averaged, so it overflows on one rank alone.
PAIRS.append(modes.Mode('backward', 'in use', 'marked', 'centre first', 'real'))
in_every_mode = pytest.mark.parametrize(
    'mode', [mode if mode in PAIRS else slow(mode) for mode in modes.ALL], ids=str
)
STATISTICS = ('1.running_mean', '1.running_var')


def guarded(mode, on_bad_step):
    outcomes = launch.attempt(2, modes.guarded, mode, on_bad_step)
    output = launch.report(outcomes)
    assert [outcome.status for outcome in outcomes] == [0, 0], output
    assert 'the guard has a bug' not in output
    return [outcome.value for outcome in outcomes], output


def has_nan(state):
    return any('nan' in text for text in state.values())


@in_every_mode
def test_skip_leaves_no_trace(mode):
    states, output = guarded(mode, 'skip')
    if mode.is_left_to_the_scaler and mode.fault != 'input':
        assert states == launch.run(2, modes.stock, mode)
        assert 'dropped' not in output.replace('with a NaN is dropped', '')
    else:
        good_steps = [number for number in range(1, STEPS + 1) if number != BAD_STEP]
        assert states == launch.run(2, modes.stock, mode, numbers=good_steps)
        assert f'dropped step {BAD_STEP} on every rank' in output


@in_every_mode
def test_stop_keeps_the_step_before(mode, tmp_path):
    if mode.is_left_to_the_scaler:
        check_that_the_scaler_skips(mode)
        return
    stop = verdicts.stop(tmp_path, 2, modes.guarded, mode, 'stop')
    culprits = [0, 1] if mode.fault in ('edit on all', 'edit after unscaling') else [1]
    facts = [stop.verdict[key] for key in ('kind', 'step', 'culprits')]
    assert facts == ['nonfinite', BAD_STEP, culprits], stop.output
    checkpoint = stop.verdict['checkpoint']
    assert (checkpoint['saved'], checkpoint['step']) == (True, BAD_STEP - 1), stop.output
    saved = torch.load(os.path.join(tmp_path, checkpoint['path']))
    expected = launch.run(2, modes.stock, mode, numbers=range(1, BAD_STEP))[checkpoint['rank']]
    assert {name: as_text(value) for name, value in saved['model'].items()} == {
        name: text for name, text in expected.items() if name != 'centre'
    }
    assert len(saved['optimizer']['state']) == len(saved['optimizer']['param_groups'][0]['params'])


def check_that_the_scaler_skips(mode):
    (states, output), stock = guarded(mode, 'stop'), launch.run(2, modes.stock, mode)
    if mode.fault == 'input':
        assert has_nan(stock[1])
        assert output.count('rank 1 put back statistics') == 1
        for name in STATISTICS:  # the next steps had the same weights, and so the same batch means
            assert 'nan' not in states[1].pop(name)
            del stock[1][name]
    assert states == stock


@in_every_mode
def test_warn_ends_as_stock_does(mode):
    if (mode.fault, mode.scaler) == ('edit on one', 'in use'):
        pytest.skip('only one rank skips its update, which is drift')
    (states, output), stock = guarded(mode, 'warn'), launch.run(2, modes.stock, mode)
    assert states == stock
    is_seen = has_nan(stock[1])
    assert is_seen or mode.scaler == 'in use', 'without the guard, the NaN reaches the weights'
    assert output.count("as on_bad_step='warn' asks") == is_seen, output
