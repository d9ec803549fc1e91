"""Four ranks, with faults on 2% of the steps. The run must match its replay, and stay flat."""

import argparse
import os
import random
import statistics
import sys
from pathlib import Path

from tests.support import launch, mishaps
from tests.support.checks import assert_identical
from tests.support.mishaps import KINDS, PLACES, Mishap
from tests.support.processes import own_monitors
from tests.support.toy import BACKGROUND, HEALTHY, Setup

SIZE, SETUP = 4, Setup('torch')
MOST_GROWTH = 1.05


def make_plan(steps):
    """Background batches, which are repaired, come on top of the faults."""
    chance = random.Random(0)
    plan = [chance.choices([HEALTHY, BACKGROUND], [49, 1], k=SIZE) for _ in range(steps)]
    planned = []
    for step in chance.sample(range(steps), steps // 50):
        plan[step] = [HEALTHY] * SIZE
        for rank in chance.sample(range(SIZE), chance.choice([1, 1, 2])):
            planned.append(Mishap(step, rank, chance.choice(KINDS), chance.choice(PLACES)))
    return plan, planned


def usage():
    """Of this rank and its monitor. The list of dropped steps is meant to grow, and is left out."""
    processes = [Path('/proc', str(pid)) for pid in [os.getpid(), *own_monitors()]]
    return {
        'memory': sum(int((it / 'statm').read_text().split()[1]) for it in processes),
        'descriptors': sum(len(os.listdir(it / 'fd')) for it in processes),
        'disk': sum(path.stat().st_size for path in Path('out').glob('**/*.journal')),
    }


def train(steps):
    plan, planned = make_plan(steps)
    job, samples = mishaps.MishapJob(SETUP, planned, on_bad_step='skip'), []
    for step in range(steps):
        job.step(step, plan[step][job.guard.rank])
        job.logs.clear()
        if step % 50 == 49:
            samples.append(usage())
    dropped = {row['step'] - 1 for row in mishaps.listed_drops('out')}
    return job.finish((mishaps.state_of(job.net), samples, dropped)).extra


def growth(samples, name):
    """The last fifth against the second, by their medians. The first has the warm-up."""
    fifth = len(samples) // 5
    early, late = (
        statistics.median(sample[name] for sample in part)
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    return late / early


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('steps', type=int, nargs='?', default=5000)
    steps = parser.parse_args().steps
    launch.DEADLINE = int(os.environ.setdefault('TEST_DEADLINE', str(steps)))
    states, samples, dropped = zip(*launch.run(SIZE, train, steps))
    plan, planned = make_plan(steps)
    expected = mishaps.replay(SETUP, planned, SIZE, steps, plan)
    error = max((states[0][name] - expected[name]).abs().max().item() for name in expected)
    for state in states[1:]:
        assert_identical(state, states[0])
    assert dropped[0] == {mishap.step for mishap in planned}
    ratios = {name: max(growth(own, name) for own in samples) for name in samples[0][0]}
    print(f'{steps} steps, {len(dropped[0])} dropped, largest error {error:.1e}')
    print('last fifth against the second:', ', '.join(f'{k} {v:.3f}' for k, v in ratios.items()))
    return error > 1e-9 or max(ratios.values()) > MOST_GROWTH


if __name__ == '__main__':
    sys.exit(main())
