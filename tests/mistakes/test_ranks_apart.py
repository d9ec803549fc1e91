"""Ranks never end with different weights unnoticed, and the fix that a verdict gives works."""

import pytest
import torch

from tests.mistakes import apart
from tests.scripts.loops import unedited
from tests.support import launch, verdicts
from tests.support.marks import slow

# The loop, how it is run, the verdict's step, and its words.
FAULTS = {
    'cast': ('cast', {}, 6, 'double().float()  # the cast'),
    'cast of one layer': ('cast', {'part': slice(2, 3)}, 6, '2: weight, bias'),
    'cast through .data': ('cast_through_data', {}, 6, 'through .data'),
    'unfrozen': ('unfrozen', {}, 6, '0: weight, bias'),
    'replaced': ('replaced', {}, 6, 'frozen or absent at the wrap'),
    'second backward': ('second_backward', {}, 2, 'small.backward()  # the second'),
    'buffers': ('in_another_order', {'kind': 'buffers'}, 0, 'rank 1 has 1.far, 1.near'),
    'parameters': ('in_another_order', {'kind': 'parameters'}, 0, "model's parameters"),
    'edited early': ('edited', {'after': 2, 'steps': 30}, 4, 'last seen equal after step 1'),
    'edited late': ('edited', {'after': 6, 'steps': 8}, 8, '0: bias'),
    'update skipped': ('update_skipped', {}, 8, 'rank 1 made 7 updates'),
    'spare backward': ('update_skipped_before_a_spare_backward', {}, 9, 'made 7 updates'),
}


def start(folder, end, has_guard, name, **how):
    if has_guard:
        return end(folder, 2, apart.run, name, True, **how)
    return end(folder, 2, unedited, apart.run, name, **how)


@pytest.mark.parametrize('has_guard', [False, True], ids=['unedited', 'Guard'])
@pytest.mark.parametrize('fault', FAULTS)
def test_the_job_stops_and_the_cause_is_named(fault, has_guard, tmp_path):
    name, how, step, words = FAULTS[fault]
    stop = start(tmp_path, verdicts.stop, has_guard, name, **how)
    assert (stop.verdict['kind'], stop.verdict['step']) == ('drift', step), stop.output
    assert words in stop.text


@pytest.mark.parametrize('has_guard', [slow(False), True], ids=['unedited', 'Guard'])
def test_a_cast_on_one_rank(has_guard, tmp_path):
    stop = start(tmp_path, verdicts.stop, has_guard, 'cast', ranks=[0])
    assert 'rank 0 cast or moved them' in stop.text


@pytest.mark.parametrize('name', ['last_update_skipped', 'rank_0_edits_what_is_not_sampled'])
def test_what_may_have_come_after_training_is_a_warning(name, tmp_path):
    output = start(tmp_path, verdicts.finish, False, name)
    assert output.count('the ranks differ in') == 1


def in_stock():
    silent = set(FAULTS) - {'cast of one layer'}  # for which DDP raises, with the wrong advice
    return {fault: apart.run(FAULTS[fault][0], **FAULTS[fault][1]) for fault in sorted(silent)}


def test_stock_ends_with_different_weights():
    first, second = launch.run(2, in_stock)
    for fault, weights in first.items():
        assert not all(torch.equal(weights[name], second[fault][name]) for name in weights), fault


def one_after_another(cases, has_guard):
    for name, how in cases:
        apart.run(name, has_guard, closes=True, **how)


FIXED = [('cast', {'fix': 'copy'}), ('cast', {'fix': 'wrap'}), ('unfrozen', {'fix': True})]
FIXED += [('second_backward', {'fix': True})]
FIXED += [('in_another_order', {'kind': 'buffers', 'fix': True})]
RIGHT = 'cast_that_changes_nothing cast_after_training unfrozen_and_averaged_by_the_loop'.split()
RIGHT += ['cast_of_one_layer_after_training']
RIGHT += ['rank_0_loads_its_best_weights', 'rank_0_prunes_at_the_end']


@pytest.mark.parametrize('cases', [FIXED, [(name, {}) for name in RIGHT]], ids=['fixed', 'right'])
def test_these_finish_without_a_word(cases, tmp_path):
    assert 'mmddp_guard' not in verdicts.finish(tmp_path, 2, one_after_another, cases, True)
    cases = [*cases, ('cast_and_averaged_by_the_loop', {})]
    output = verdicts.finish(tmp_path, 2, unedited, one_after_another, cases, False)
    said = [line for line in output.splitlines() if 'mmddp_guard' in line]
    assert said and all('guarding losses' in line or 'repaired 0 of' in line for line in said), said
