"""The commit rule, as a table. No rank is started."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.step.decide import Action, BadBackward, Excuse, Gradients, Policy, Report, decide
from mmddp_guard.step.record import StepRecord

STEP = StepRecord(number=7, run=7, is_open=True)
COMMIT, DROP, STOP = Action
UNCHECKED, FINITE, NONFINITE, OVERFLOW = Gradients
NAN_LOSS = BadBackward(nonfinite.loss_cause({'loss': float('nan')}), 7, 'step 7', 6)
CONSTANT_NAN_LOSS = NAN_LOSS._replace(is_in_gradients=False)
NAN_GRADIENT = BadBackward(nonfinite.FROM_A_FINITE_LOSS, 7, 'step 7', 6)
EARLIER_NAN_LOSS = NAN_LOSS._replace(step=5, label='step 5', reductions=4)


def report(gradients, bad=None, **fields):
    recent = None if bad is EARLIER_NAN_LOSS else bad
    return Report(gradients, bad, recent, **fields)


def scaled(gradients, bad=None, overflows=None):
    overflows = int(gradients is OVERFLOW) if overflows is None else overflows
    return report(gradients, bad, is_scaled=True, overflows=overflows)


def outcome(reports, on_bad_step, **policy):
    decision = decide(STEP, dict(enumerate(reports)), Policy(on_bad_step, len(reports), **policy))
    return decision.action, list(decision.causes)


# What ranks 0 and 1 report; the action with 'stop' and with 'skip'; and the ranks that are blamed.
TABLE = {
    'healthy': ([report(FINITE)] * 2, COMMIT, COMMIT, []),
    'healthy after backward': ([report(UNCHECKED)] * 2, COMMIT, COMMIT, []),
    'NaN loss': ([report(NONFINITE), report(NONFINITE, NAN_LOSS)], STOP, DROP, [1]),
    'NaN loss, ahead of the update': (
        [report(UNCHECKED), report(UNCHECKED, NAN_LOSS)],
        COMMIT,
        DROP,
        [1],
    ),
    'constant NaN loss': ([report(FINITE), report(FINITE, CONSTANT_NAN_LOSS)], STOP, DROP, [1]),
    'NaN from backward': ([report(NONFINITE), report(NONFINITE, NAN_GRADIENT)], STOP, DROP, [1]),
    'NaN loss through SyncBN': (
        [report(NONFINITE, NAN_GRADIENT), report(NONFINITE, NAN_LOSS)],
        STOP,
        DROP,
        [1],
    ),
    'NaN that a reduction spread': (
        [report(NONFINITE, EARLIER_NAN_LOSS), report(NONFINITE, NAN_LOSS)],
        STOP,
        DROP,
        [0],
    ),
    'NaN after backward on one': ([report(FINITE), report(NONFINITE)], STOP, DROP, [1]),
    'NaN after backward on all': ([report(NONFINITE)] * 2, STOP, DROP, [0, 1]),
    'the loop mended it': ([report(FINITE), report(FINITE, NAN_LOSS)], COMMIT, DROP, [1]),
    'the loop skipped it': (
        [report(FINITE), report(FINITE, EARLIER_NAN_LOSS)],
        COMMIT,
        COMMIT,
        [1],
    ),
    'usual overflow': ([scaled(OVERFLOW)] * 2, COMMIT, COMMIT, []),
    'NaN loss with a scaler': ([scaled(OVERFLOW), scaled(OVERFLOW, NAN_LOSS)], COMMIT, DROP, [1]),
    'earlier in the window': (
        [scaled(OVERFLOW), scaled(OVERFLOW, EARLIER_NAN_LOSS)],
        COMMIT,
        DROP,
        [1],
    ),
    'overflow on one rank': ([scaled(FINITE), scaled(OVERFLOW)], STOP, DROP, [1]),
    'NaN after unscaling': ([scaled(NONFINITE)] * 2, STOP, DROP, [0, 1]),
    'no recovery': ([scaled(OVERFLOW, overflows=50)] * 2, STOP, STOP, []),
    'not yet': ([scaled(OVERFLOW, overflows=49)] * 2, COMMIT, COMMIT, []),
    'an obstacle': (
        [report(NONFINITE, obstacle_to_drop='why'), report(NONFINITE, NAN_LOSS)],
        STOP,
        STOP,
        [1],
    ),
}


@pytest.mark.parametrize('case', TABLE)
def test_table(case):
    reports, with_stop, with_skip, blamed = TABLE[case]
    assert outcome(reports, 'stop') == (with_stop, blamed)
    assert outcome(reports, 'skip') == (with_skip, blamed)
    assert outcome(reports, 'warn')[0] is COMMIT


def test_a_nan_loss_stops_at_once_where_no_update_is_seen():
    reports = [report(UNCHECKED), report(UNCHECKED, NAN_LOSS)]
    assert outcome(reports, 'stop', sees_updates=False) == (STOP, [1])


def test_scalers_may_differ_where_the_gradients_may():
    reports = [scaled(FINITE), scaled(OVERFLOW)]
    assert outcome(reports, 'stop', has_equal_gradients=False) == (COMMIT, [])


@pytest.mark.parametrize(
    ('reports', 'policy', 'words', 'culprits'),
    [
        ([report(NONFINITE, EARLIER_NAN_LOSS), report(NONFINITE)], {}, 'loss at step 5', (0,)),
        ([report(NONFINITE, NAN_LOSS, bad_weights=('w',))], {}, 'weights are no longer finite', ()),
        ([report(FINITE), report(NONFINITE)], {'is_sharded': True}, 'a shard', ()),
        (
            [report(NONFINITE, NAN_LOSS, missing_keys=('loss_box',))],
            {},
            'no value for loss_box',
            (0,),
        ),
        (
            [report(NONFINITE, NAN_GRADIENT._replace(cause=nonfinite.MAYBE_AVERAGED))] * 2,
            {},
            'may be the source',
            (),
        ),
    ],
)
def test_what_the_verdict_says(reports, policy, words, culprits):
    finding = decide(STEP, dict(enumerate(reports)), Policy('stop', 2, **policy)).finding
    assert words in repr(finding)
    assert finding.culprits == culprits


def test_each_commit_despite_a_nan_has_its_reason():
    def excuse(case, on_bad_step='stop'):
        return decide(STEP, dict(enumerate(TABLE[case][0])), Policy(on_bad_step, 2)).excuse

    assert excuse('healthy') is None
    assert excuse('usual overflow') is excuse('NaN loss with a scaler') is Excuse.SCALER_SKIPS
    assert excuse('the loop skipped it') is Excuse.LOOP_HANDLED_IT
    assert excuse('NaN loss', 'warn') is Excuse.ONLY_WARNS


any_report = st.builds(
    report,
    st.sampled_from(list(Gradients)),
    st.sampled_from([None, NAN_LOSS, CONSTANT_NAN_LOSS, NAN_GRADIENT, EARLIER_NAN_LOSS]),
    is_scaled=st.booleans(),
    overflows=st.sampled_from([0, 1, 50]),
    obstacle_to_drop=st.sampled_from(['', '', 'why']),
)
any_policy = st.builds(Policy, st.sampled_from(['stop', 'skip']), st.just(4), *[st.booleans()] * 3)


@given(st.lists(any_report, min_size=1, max_size=4), any_policy)
def test_no_policy_but_warn_commits_a_nan(reports, policy):
    decision = decide(STEP, dict(enumerate(reports)), policy)
    if any(each.gradients is NONFINITE for each in reports):
        assert decision.action is not COMMIT
    if decision.action is DROP:
        assert policy.on_bad_step == 'skip' and decision.causes
        assert not any(each.obstacle_to_drop for each in reports)
    if decision.action is STOP:
        assert decision.finding.kind == 'nonfinite'
