"""The known ways to diverge: each fails stock, and matches a single process when guarded."""

import re
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import launch, loop, toy
from tests.support.checks import assert_matches_replay
from tests.support.marks import slow
from tests.support.toy import HEALTHY, Setup, plan_with, without

UNUSED = {**HEALTHY, 'loss_box': 'constant'}
KERNEL_UNFED = {**HEALTHY, 'loss_kernel': 'constant'}
ABORT_OR_HANG = f'EnforceNotMet|{launch.TIMED_OUT}'


class Case(NamedTuple):
    batch: dict
    stock_fails_with: str  # empty if it finishes with wrong logs
    setup: Setup = Setup()
    step: int = 2


CASES = {
    'metric key missing': Case(without('acc'), ABORT_OR_HANG),
    'loss key missing': Case(without('loss_box'), f'{ABORT_OR_HANG}|finished reduction'),
    'keys in another order': Case(dict(reversed(list(HEALTHY.items()))), ''),
    'as many keys but others': Case({**without('acc'), 'recall': 'detached'}, ''),
    'one loss is None': Case({**HEALTHY, 'loss_box': 'none'}, 'TypeError'),
    'all losses are None': Case(dict.fromkeys(HEALTHY, 'none'), 'TypeError'),
    'no loss has a graph': Case(dict.fromkeys(HEALTHY, 'detached'), 'does not require grad'),
    'unused parameters': Case(UNUSED, 'Expected to have finished reduction'),
    'unused in the first batch': Case(UNUSED, 'Expected to have finished reduction', step=0),
    'unused in the last batch': Case(UNUSED, launch.TIMED_OUT, step=4),
    'unused with checkpoints': Case(
        UNUSED, 'ready only once', Setup(checkpoint='reentrant', find_unused=True)
    ),
    'SyncBN feeds no loss': Case(KERNEL_UNFED, ABORT_OR_HANG, Setup('torch', find_unused=True)),
}


@pytest.mark.on_old_torch("the reducer's private methods differ")
@pytest.mark.on_nccl("each repair runs in autograd's device thread")
@pytest.mark.parametrize('size', [2, 3])
@pytest.mark.parametrize('name', CASES)
def test_guarded_matches_one_process(name, size):
    case = CASES[name]
    plan = plan_with(case.batch, size, steps=[case.step])
    assert_matches_replay(launch.run(size, loop.train, case.setup, plan), case.setup, plan)


@pytest.mark.on_old_torch("the reducer's private methods differ")
@pytest.mark.parametrize('name', CASES)
def test_stock_fails(name):
    case = CASES[name]
    plan = plan_with(case.batch, 2, steps=[case.step])
    outcomes = launch.attempt(2, loop.train, case.setup, plan, guarded=False, group_timeout=5)
    if case.stock_fails_with:
        output = launch.report(outcomes)
        assert any(outcome.status for outcome in outcomes), output
        assert re.search(case.stock_fails_with, output), output
    else:
        _, logs = toy.replay(case.setup, plan)
        assert outcomes[0].value.logs[0] == pytest.approx(logs[0])
        assert outcomes[0].value.logs[case.step] != pytest.approx(logs[case.step])


@pytest.mark.on_old_torch('old DDP turns a missing gradient into zeros')
@pytest.mark.on_nccl("the gradients are put back in autograd's device thread")
def test_a_parameter_that_no_rank_uses_is_not_updated():
    """A gradient of zero in place of None would let momentum and weight decay move it."""
    plan = plan_with(UNUSED, 2, ranks=[0, 1])
    assert_matches_replay(launch.run(2, loop.train, Setup(), plan), Setup(), plan)


batches = st.one_of(
    st.just(HEALTHY),
    st.dictionaries(
        st.sampled_from([*HEALTHY, 'loss', 'aux.loss_new', '召回']), st.sampled_from(toy.FORMS)
    ),
)
setups = st.builds(
    Setup,
    norm=st.sampled_from([None, 'torch', 'own']),
    checkpoint=st.sampled_from([None, 'reentrant'] + ['non-reentrant'] * toy.HAS_NON_REENTRANT),
    accumulate=st.sampled_from([1, 2, 3]),
    no_sync=st.booleans(),
    clip=st.sampled_from([None, 0.5]),
    keep_zeros=st.booleans(),
    find_unused=st.booleans(),
    bucket_view=st.booleans(),
)


def test_a_checkpoint_that_the_first_step_did_not_reach():
    """DDP's search for unused parameters cannot see into it."""
    setup = Setup(checkpoint='reentrant', find_unused=True)
    plan = [[HEALTHY, {}], [HEALTHY, HEALTHY], [HEALTHY, HEALTHY]]
    assert_matches_replay(launch.run(2, loop.train, setup, plan), setup, plan)


@pytest.mark.parametrize('first_rank', [{}, {'loss_cls': 'detached'}], ids=str)
def test_a_head_that_no_rank_uses_while_one_has_no_loss(first_rank):
    """That rank marks parameters as ready, which DDP before torch 1.10 takes for a use."""
    setup = Setup(find_unused=True)
    plan = [[HEALTHY] * 2] * 2 + [[first_rank, {'loss_cls': 'tensor'}], [HEALTHY] * 2]
    assert_matches_replay(launch.run(2, loop.train, setup, plan), setup, plan)


def train_each(jobs):
    return [loop.train(setup, plan) for setup, plan in jobs]


@pytest.mark.parametrize(('size', 'examples'), [(3, 5), slow(2, 15), slow(3, 15)])
def test_random_divergence_matches_one_process(size, examples):
    # Shrinking would start thousands of ranks.
    limits = settings(max_examples=examples, phases=[Phase.generate])
    limits(given(st.just(size), st.data())(check_random_divergence))()


def check_random_divergence(size, data):
    plans = st.lists(st.lists(batches, min_size=size, max_size=size), min_size=6, max_size=6)
    jobs = data.draw(st.lists(st.tuples(setups, plans), min_size=3, max_size=3))
    for (setup, plan), results in zip(jobs, zip(*launch.run(size, train_each, jobs))):
        assert_matches_replay(results, setup, plan, tolerance=1e-7)
