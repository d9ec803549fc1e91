"""The guard finds the steps of loops that do not mark them."""

import pytest
import torch

from mmddp_guard import Guard
from tests.scripts import loops
from tests.scripts.loops import unedited
from tests.support import checks, clock, launch, loop, toy, verdicts
from tests.support.marks import slow

SETUPS = {
    'plain': toy.Setup(),
    'SyncBN': toy.Setup(norm='torch'),
    'accumulation': toy.Setup(accumulate=2, checkpoint='reentrant'),
    **({'scaler': toy.Setup(scaler=True)} if loop.HAS_CPU_SCALER else {}),
}
HEALTHY = [
    loops.uneven_micro_batches,
    loops.rank_0_validates_with_gradients_on,
    loops.skips_a_nan_by_itself,
    loops.adversarial,
    loops.in_stages,
    loops.sharpness_aware,
    loops.with_optimizers_of_its_own,
    slow(loops.with_a_closure),
    slow(loops.with_several_passes_per_update),
    slow(loops.two_optimizers_in_turn),
    slow(loops.trains_in_eval_mode),
    slow(loops.rank_0_trains_on_alone),
    *[slow(loops.compiled)] * hasattr(torch, 'compile'),
]


@pytest.mark.parametrize('name', SETUPS)
def test_gradients_are_exact(name):
    expected, _ = toy.replay(SETUPS[name], loops.PLAN)
    for weights in launch.run(3, unedited, loops.plain, SETUPS[name]):
        checks.assert_close(weights, expected)


@pytest.mark.slow
def test_the_same_loop_fails_unguarded():
    outcomes = launch.attempt(3, unedited, loops.plain, toy.Setup(), guarded=False, group_timeout=5)
    assert all(outcome.status for outcome in outcomes)


@pytest.mark.parametrize('script', HEALTHY)
def test_a_healthy_script_is_neither_stopped_nor_changed(script):
    outcomes = launch.attempt(3, unedited, script, options=dict(drift_interval=1))
    output = launch.report(outcomes)
    assert [outcome.status for outcome in outcomes] == [0] * 3, output
    assert 'guarding losses and gradients' in output
    assert 'repaired step' not in output
    for outcome, stock in zip(outcomes, launch.run(3, unedited, script, guarded=False)):
        checks.assert_identical(outcome.value, stock)


@pytest.mark.parametrize(
    ('setup', 'work'),
    [
        (toy.Setup(accumulate=2), loops.work_on_rank_0),
        (toy.Setup(), loops.evaluate_on_rank_0_after_a_spare_forward),
    ],
)
def test_work_outside_a_step_is_no_stall(setup, work, tmp_path):
    more = dict(options=clock.QUICK, after_step=work)
    output = verdicts.finish(tmp_path, 2, unedited, loops.plain, setup, **more)
    assert 'is working outside a step' in output


def test_models_and_optimizers_that_the_script_drops_are_freed():
    assert launch.run(2, unedited, loops.folds) == [[False] * 7 + [True] * 2] * 2


@pytest.mark.parametrize(
    ('fault', 'kind', 'text'),
    [
        (dict(spoil=(2, 1)), 'nonfinite', 'rank 1 had a non-finite loss at step 3'),
        (dict(after_step=loops.edit_on_rank_1), 'drift', 'rank 1 drifted from ranks 0,2'),
        (dict(after_step=loops.raise_on_rank_1), 'crash', 'rank 1 raised ValueError after step 2'),
    ],
)
def test_verdicts(fault, kind, text, tmp_path):
    options = dict(drift_interval=4)
    stop = verdicts.stop(tmp_path, 3, unedited, loops.plain, toy.Setup(), options=options, **fault)
    assert (stop.verdict['kind'], stop.verdict['culprits']) == (kind, [1])
    assert text in stop.text
    assert stop.verdict['checkpoint']['saved'] == (kind != 'drift')


@pytest.mark.parametrize('script', [loops.with_a_closure, slow(loops.two_optimizers_in_turn)])
def test_a_nan_never_reaches_the_weights(script, tmp_path):
    stop = verdicts.stop(tmp_path, 2, unedited, script, spoil=(2, 1))
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('nonfinite', [1])
    assert stop.verdict['checkpoint']['saved']


def test_a_loop_that_bypasses_the_wrapper_drifts(tmp_path):
    options = dict(drift_interval=3)
    stop = verdicts.stop(tmp_path, 2, unedited, loops.bypasses_the_wrapper, options=options)
    assert stop.verdict['kind'] == 'drift'
    assert 'not through model.module' in stop.text


def _with_a_guard_of_its_own():
    job = loop.ToyJob(toy.Setup(), on_bad_step='skip')
    assert isinstance(job.guard, Guard)
    return job.run(toy.ROUGH).finish()


def test_a_guard_in_the_script_takes_over():
    results = launch.run(3, unedited, _with_a_guard_of_its_own)
    checks.assert_matches_replay(results, toy.Setup(), toy.ROUGH)
