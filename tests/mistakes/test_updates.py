"""Updates that would leave the ranks with different weights."""

import pytest
import torch

from tests.mistakes import loops
from tests.scripts.loops import unedited
from tests.support import launch, loop, verdicts

pytestmark = [
    pytest.mark.on_nccl('rates and loss scales may be tensors on the GPU'),
    pytest.mark.on_old_torch("the optimizer's internals differ"),
]

SETTINGS = [
    ('rate', 3, 'rank 2    has lr = 0.01 in group 0'),
    ('late rate', 3, 'rank 2    has lr = 0.01 in group 0'),
    ('iteration', None, 'rank 2    had done 100 steps'),
    ('state', 1, 'rank 2    has an optimizer with a state'),
    *[('scale', 1, 'rank 2    has a scale of 4.0')] * loop.HAS_CPU_SCALER,
]


@pytest.mark.parametrize(('what', 'step', 'words'), SETTINGS)
def test_other_settings_stop_the_job_before_the_update(what, step, words, tmp_path):
    verdict = verdicts.stop(tmp_path, 3, loops.with_other_settings, what).verdict
    assert (verdict['kind'], verdict['culprits']) == ('drift', [2])
    assert step in (None, verdict['step'])
    assert words in verdict['text']
    if step == 3:
        assert verdict['checkpoint']['step'] == 2, verdict['checkpoint']
        saved = torch.load(verdict['checkpoint']['path'], map_location='cpu')
        assert saved['optimizer']['param_groups'][0]['lr'] != 0.01


def test_also_in_an_unedited_script(tmp_path):
    verdict = verdicts.stop(tmp_path, 3, unedited, loops.with_other_settings, 'rate', False).verdict
    assert (verdict['kind'], verdict['step'], verdict['checkpoint']['step']) == ('drift', 3, 2)


def test_stock_trains_on_with_different_weights():
    first, _, odd = launch.run(3, loops.with_other_settings, 'rate', guarded=False)
    assert not torch.equal(first, odd)


def test_only_the_rates_at_the_update_count():
    assert launch.run(2, loops.with_rates_that_are_equal_by_the_update) == [[], []]


def say_and_train(*args):
    import logging

    logging.basicConfig()
    loops.without_averaging(*args)


@pytest.mark.parametrize(
    ('how', 'then', 'cause'),
    [('bypass', 'save', 'No forward had gone through'), ('no_sync', 'close', 'under no_sync()')],
)
def test_an_update_without_averaging_is_named_and_stopped(how, then, cause, tmp_path):
    stop = verdicts.stop(tmp_path, 2, say_and_train, how, then)
    assert stop.output.count('the update at step 2 used gradients that were not averaged') == 1
    assert (stop.verdict['kind'], stop.verdict['step']) == ('drift', 5)
    assert cause in stop.text
    assert not list(tmp_path.glob('**/*.pth'))


def with_each_remedy():
    return [loops.without_averaging('no_sync', 'save', own) for own in REMEDIES]


REMEDIES = ['gradients', 'weights', 'broadcast']


def test_a_loop_that_averages_by_itself_is_not_stopped():
    assert list(map(len, launch.run(2, with_each_remedy)[0])) == [0, 1, 1]


def with_each_extra():
    return list(map(loops.with_an_extra_parameter, ['forgotten', 'averaged', 'sharded']))


def test_a_parameter_that_nothing_reduces():
    (warning,), averaged, sharded = launch.run(2, with_each_extra)[0]
    assert 'the optimizer holds 1 parameter whose gradients nothing averages' in warning
    assert '(outside the model): param_groups[0][4] of [3]' in warning
    assert averaged == sharded == []
