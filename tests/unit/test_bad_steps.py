"""The pure logic behind dropped steps, drift and the emergency checkpoint."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.diagnosis import drift, drops, known_errors, nonfinite, verdict
from mmddp_guard.hosts import checkpoints
from mmddp_guard.monitor.messages import Offered
from mmddp_guard.monitor.saving import SaveCoordinator
from mmddp_guard.records.schema import Batch, Failure, Finding, SaveOffer
from mmddp_guard.step.drop.window import AccumulationWindow


@given(st.integers(1, 5), st.sets(st.integers(0, 29)), st.booleans(), st.booleans())
def test_only_windows_without_a_drop_are_updated(size, bad, is_told, updates_outside):
    """An untold loop needs one whole window to show its length."""
    bad = {step for step in bad if is_told or step >= size}
    window, updated = AccumulationWindow(), set()
    for step in range(30 // size * size):
        is_last = (step + 1) % size == 0
        window.begin_step()
        if step in bad:
            window.drop(is_last if is_told else None)
        if is_last and (step not in bad or updates_outside) and window.close():
            updated.add(step // size)
    assert updated == set(range(30 // size)) - {step // size for step in bad}


@given(st.lists(st.sampled_from([1, 1, 1, 2, 9, 30]), max_size=60))
def test_budget(gaps):
    budget, bad = drops.DropLimit(), [0]
    for gap in gaps:
        bad.append(bad[-1] + gap)
        in_a_row = all(bad[-1] - back in bad[1:] for back in range(10))
        frequent = sum(step > bad[-1] - 200 for step in bad[1:]) >= 20
        assert bool(budget.spend(bad[-1])) == (in_a_row or frequent)


@pytest.mark.parametrize(
    ('headline', 'kind', 'is_fatal'),
    [
        ('OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB', 'memory', False),
        ('RuntimeError: CUDA error: out of memory', 'memory', False),
        ('RuntimeError: CUDA error: device-side assert triggered', 'exception', True),
        ('IndexError: max(): Expected reduction dim 1 to have non-zero size', 'exception', False),
    ],
)
def test_kind_of_an_error(headline, kind, is_fatal):
    failure = Failure(headline)
    assert (drops.cause_of(failure).kind, known_errors.breaks_the_device(failure)) == (
        kind,
        is_fatal,
    )


@given(st.text(), st.text())
def test_names_in_a_drop_stay_text(path, headline):
    cause = drops.cause_of(Failure(headline, headline))
    drop = drops.Drop(1, {0: cause}, {0: Batch(1, images=((path, None),))})
    assert all(line.isprintable() for line in drop.describe('step 1', True).split('\n'))
    assert drop.rows()[0]['images'][0]['path'] == path


@given(st.dictionaries(st.sampled_from(['loss_a', 'loss_b', 'acc']), st.floats(width=16)))
def test_only_losses_are_a_cause(values):
    bad = [key for key in values if 'loss' in key and not math.isfinite(values[key])]
    total = sum(value for key, value in values.items() if 'loss' in key)
    cause = nonfinite.loss_cause({**values, 'loss': total})
    assert [key for key in values if cause and key in cause.what] == bad


def weights(checksum, gap=0.0, updates=0, precision=2**-23):
    usual = drift.ParameterSummary(1, 'reduced', 100, 1.0, (0.5, 0.5), precision)
    other = usual._replace(checksum=checksum, sums=(0.5 + gap, 0.5 - gap))
    return drift.WeightSummary({'a': usual, 'b': other}, updates=updates)


@given(st.lists(st.integers(0, 2), min_size=2, max_size=7).filter(lambda it: len(set(it)) > 1))
def test_only_a_minority_is_blamed_for_drift(checksums):
    ranks = dict(enumerate(map(weights, checksums)))
    assert drift.differing(ranks) == ['b']
    usual = [value for value in checksums if 2 * checksums.count(value) > len(checksums)]
    odd = tuple(rank for rank, value in enumerate(checksums) if usual and value != usual[0])
    assert drift.explain(ranks, ['b'], 5, 'now', None).culprits == odd


@pytest.mark.parametrize(
    ('gap', 'updates', 'precision', 'is_excused'),
    [
        (1e-7, 1, 2**-23, True),
        (1e-5, 1, 2**-23, False),
        (1e-5, 10**4, 2**-23, True),
        (1e-3, 10**6, 2**-23, False),
        (1e-7, 1, 2**-52, False),
        (1e-2, 1, 2**-7, True),
        (1e-1, 10**6, 2**-7, False),
    ],
)
def test_only_a_gap_that_rounding_explains_is_excused(gap, updates, precision, is_excused):
    ranks = {0: weights(1, 0, updates, precision), 1: weights(2, gap, updates, precision)}
    assert bool(drift.harmless_reason(ranks, ['b'])) == is_excused


offers = st.tuples(st.integers(1, 2), st.integers(0, 1), st.sampled_from(['', '', 'NaN'])).map(
    lambda fields: SaveOffer(*fields)
)


@given(st.dictionaries(st.integers(0, 3), offers), st.sets(st.integers(0, 3)))
def test_saver_is_sound_and_uncontradicted(offered, culprits):
    choice = verdict.choose_saver(offered, culprits)
    sound = [offer for offer in offered.values() if not offer.obstacle]
    unblamed = [o for rank, o in offered.items() if not o.obstacle and rank not in culprits]
    latest = {offer for offer in sound if offer.step == max(o.step for o in unblamed or sound)}
    assert isinstance(choice, int) == (len(latest) == 1)
    if isinstance(choice, int):
        assert offered[choice] in latest
        assert choice not in culprits or all(r in culprits for r in offered if offered[r] in latest)


@pytest.mark.parametrize(
    ('given_flags', 'expected'),
    [
        ('', "--cfg-options 'load_from=a b.pth' --resume"),
        ('--resume --amp', "--amp --cfg-options 'load_from=a b.pth' --resume"),
        ('--cfg-options x=1 load_from=old', "--cfg-options 'load_from=a b.pth' x=1 --resume"),
    ],
)
def test_resume_command_for_a_flag_that_takes_no_path(given_flags, expected, monkeypatch):
    monkeypatch.setattr(checkpoints, '_outermost_command', ['train.py', *given_flags.split()].copy)
    assert checkpoints.JobCommand().for_mmengine('a b.pth').endswith(f'train.py {expected}')


def test_earlier_resume_flags_are_dropped():
    words = 'train.py --resume c.py --resume-from a.pth --auto-resume --resume=b.pth --seed 1'
    assert checkpoints.without_resuming(words.split()) == ['train.py', 'c.py', '--seed', '1']


@pytest.mark.parametrize(('culprits', 'is_over'), [((0,), True), ((0, 1), False)])
def test_culprit_is_waited_for_only_if_there_is_nobody_else(culprits, is_over):
    attempt = SaveCoordinator(Finding('stall', culprits, 1, ''), [0, 1], lambda *_: None)
    attempt.handle(1, Offered(SaveOffer(obstacle='NaN')))
    assert attempt.is_over(0.1, [0, 1]) == is_over
