"""Who keeps the others waiting."""

import random

from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.diagnosis import stragglers
from mmddp_guard.records.schema import Timing

seeds, sizes = st.integers(0, 10**6), st.sampled_from([2, 3, 8, 16])


def run(seed, size, steps, gap=lambda rank, step: 0, compute=lambda rank, step: 0, noise=0.3):
    """Each rank works for about 0.3 s, and then waits for the slowest."""
    draw, timings = random.Random(seed).uniform, {rank: [] for rank in range(size)}
    for step in range(1, steps + 1):
        own = [
            (0.01 + gap(rank, step), 0.3 * draw(1 - noise, 1 + noise) + compute(rank, step))
            for rank in range(size)
        ]
        length = max(map(sum, own))
        for rank, (loading, work) in enumerate(own):
            timings[rank].append(
                Timing(step, loading, 0, length - loading, length - loading - work)
            )
    return timings


@given(seeds, sizes, st.integers(0, 100))
def test_noise_is_no_straggler(seed, size, steps):
    assert stragglers.find(run(seed, size, steps)) is None


@given(seeds, sizes, st.integers(2, 40))
def test_an_evaluation_is_no_straggler(seed, size, at):
    assert stragglers.find(run(seed, size, 40, lambda r, s: 500 * ((r, s) == (0, at)))) is None


@given(seeds, sizes, st.booleans())
def test_a_slow_rank_is_named_with_its_cost_and_place(seed, size, in_loading):
    slow = {'gap' if in_loading else 'compute': lambda rank, _: 0.3 * (rank == 1)}
    found = stragglers.find(run(seed, size, 60, noise=0.1, **slow))
    assert (found.ranks, found.in_loading) == ((1,), in_loading)
    assert 0.44 < found.share < 0.56


def test_a_slow_node_and_a_loader_that_stalls_now_and_then():
    assert stragglers.find(run(0, 8, 50, lambda r, _: 0.3 * (r > 5))).ranks == (6, 7)
    assert stragglers.find(run(0, 8, 100, lambda r, s: (r, s % 4) == (3, 0))).ranks == (3,)


def test_on_gpus_a_slow_loader_shows_without_any_measured_wait():
    timings = run(0, 4, 40, lambda rank, _: 0.3 * (rank == 2))
    blind = {rank: [t._replace(inside_waited=0) for t in own] for rank, own in timings.items()}
    assert stragglers.find(blind) is None
    assert stragglers.find(blind, runs_ahead=True).ranks == (2,)


@given(seeds, st.integers(2, 9), st.integers(100, 300))
def test_wide_and_skewed_noise_is_no_straggler(seed, size, steps):
    draw = random.Random(seed).expovariate
    assert stragglers.find(run(seed, size, steps, compute=lambda *_: draw(2), noise=0.9)) is None
