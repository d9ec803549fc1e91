"""Who ends a wait, by the kind of timeout that its group has."""

from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.diagnosis import waits
from mmddp_guard.diagnosis.judge import judge
from mmddp_guard.records.schema import (
    ABORTS,
    EXTENDED,
    Call,
    Entry,
    Job,
    Lane,
    Observation,
    Phase,
    Record,
    State,
)

JOB = Job({0: 'node', 1: 'node'})
seconds = st.floats(2, 10**5)


def verdict(waited, timeout, on_timeout, has_monitor=True, **seen):
    """Rank 0 waits for rank 1, which is between steps."""
    lane = Lane((0, 1), 1, False, timeout, on_timeout)
    entry = Entry('group 0', 0, Call('barrier'), state=State.WAITING)
    states = [
        dict(lanes={'group 0': lane}, entries=[entry], seen=Observation(waited, waited)),
        dict(lanes={'group 0': lane._replace(calls=0)}, seen=Observation(waited, waited, **seen)),
    ]
    records = {r: Record(r, 1, 1, Phase.BETWEEN, **own) for r, own in enumerate(states)}
    return judge(records if has_monitor else {0: records[0]}, {}, JOB).verdict


@given(seconds, seconds, st.sampled_from([EXTENDED, '']))
def test_working_rank_is_never_stopped_unless_torch_would_abort(waited, timeout, on_timeout):
    assert verdict(waited, timeout, on_timeout) is None


@given(seconds)
def test_verdict_comes_shortly_before_an_abort(timeout):
    deadline = waits.verdict_deadline(Lane((0, 1), timeout=timeout, on_timeout=ABORTS))
    assert max(0.75 * timeout, timeout - 30) - 1e-6 <= deadline < timeout
    assert verdict(deadline, timeout, ABORTS).culprits == (1,)
    assert verdict(0.99 * deadline, timeout, ABORTS) is None


@given(seconds, seconds, st.sampled_from(['in_call', 'device_stuck', 'no monitor']))
def test_without_proof_of_work_a_wait_ends_no_sooner_than_in_stock(waited, timeout, sign):
    evidence = {'has_monitor': False} if sign == 'no monitor' else {sign: waited}
    is_stopped = verdict(waited, timeout, EXTENDED, **evidence) is not None
    assert is_stopped == (waited >= max(timeout, JOB.stall_timeout))


@given(st.floats(0, 10**4))
def test_a_hang_is_timed_from_the_last_ranks_arrival(since_arrival):
    """Rank 1 came after hours, and has left the collective a moment before rank 0."""
    lanes, entry = {'group 0': Lane((0, 1), 1)}, Entry('group 0', 0, Call('barrier'))
    records = {
        rank: Record(rank, lanes=lanes, entries=[entry._replace(state=state)], seen=seen)
        for rank, state, seen in [
            (0, State.WAITING, Observation(10**5, 10**5)),
            (1, State.FINISHED, Observation(since_arrival, since_arrival)),
        ]
    }
    assert (judge(records, {}, JOB).verdict is None) == (since_arrival < JOB.stall_timeout)
