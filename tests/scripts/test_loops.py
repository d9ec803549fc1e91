"""The guard finds the steps of loops that do not mark them."""

import pytest
import torch

from mmddp_guard import Guard
from tests.scripts import loops
from tests.scripts.loops import unedited
from tests.support import checks, launch, loop, toy, verdicts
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


def test_work_between_micro_batches_is_no_stall(tmp_path):
    script = loops.plain, toy.Setup(accumulate=2)
    more = dict(options=verdicts.QUICK, after_step=loops.work_on_rank_0)
    assert 'is working outside a step' in verdicts.finish(tmp_path, 2, unedited, *script, **more)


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


def test_a_loop_that_bypasses_the_wrapper_drifts(tmp_path):
    options = dict(drift_interval=3)
    stop = verdicts.stop(tmp_path, 2, unedited, loops.bypasses_the_wrapper, options=options)
    assert stop.verdict['kind'] == 'drift'
    assert 'not through model.module' in stop.text


def _with_a_guard_of_its_own():
    job = loop.Job(toy.Setup(), on_bad_step='skip')
    assert isinstance(job.guard, Guard)
    return job.run(toy.ROUGH).finish()


def test_a_guard_in_the_script_takes_over():
    results = launch.run(3, unedited, _with_a_guard_of_its_own)
    checks.assert_matches_replay(results, toy.Setup(), toy.ROUGH)
