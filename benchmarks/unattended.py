"""Runs a small job through drawn faults under ``--max-restarts``, with no human step.

It fails unless each job ends on the weights of stock's uninterrupted run. It also measures how many
steps a fault costs, and the time from a fault to the next step beside a cold start.

    python -m benchmarks.unattended [SCHEDULES [FIRST_SEED]]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support import resumable, stack, unattended

if stack.HAS_MMCV1:
    from tests.mmcv1_host.resumable import train
else:
    from tests.mmengine_host.resumable import train

TARGET_SECONDS = 5.0


def one_schedule(seed, root):
    """Return what went wrong, the steps repeated, and the cold and the restarted starts' times."""
    recipe, faults = unattended.draw(seed)
    reference, job = root / repr(tuple(recipe)), root / str(seed)
    if not reference.exists():
        resumable.run_stock(train, reference, recipe)
    began = time.time()
    status, output = unattended.run(job, recipe, faults)
    fired = sorted(path.stat().st_mtime for path in job.glob('fired-*'))
    starts = sorted(path.stat().st_mtime for path in job.glob('first-step-*'))
    repeated = len(resumable.noted(job, 'steps')) - resumable.STEPS
    restarts = [start - max(t for t in fired if t < start) for start in starts[1:]]
    problem = f'status {status}' if status else ''
    if not status:
        try:
            resumable.assert_same_result(job, reference)
        except AssertionError:
            problem = 'other weights'
    print(f'{seed}: {problem or "ok"}; {len(fired)} faults, {repeated} steps repeated; {recipe}')
    print('   ', *(tuple(fault) for fault in faults), flush=True)
    if problem:
        print(output[-3000:])
    # An emergency checkpoint needs a rank that survives until it has saved.
    has_survivor = not any(f.place == 'saving' or (f.to_all and f.number == 9) for f in faults)
    if has_survivor and repeated > len(fired) * recipe.accumulate:
        problem = problem or 'too many steps repeated'
        print(problem)
    return problem, len(fired), starts[0] - began, restarts


def main(count='50', first='0'):
    with tempfile.TemporaryDirectory() as root:
        seeds = range(int(first), int(first) + int(count))
        problems, faults, colds, restarts = zip(*(one_schedule(seed, Path(root)) for seed in seeds))
    extra = sorted(each - cold for cold, times in zip(colds, restarts) for each in times)
    cold, failed = statistics.median(colds), sum(map(bool, problems))
    print(f'{len(seeds) - failed} of {len(seeds)} schedules passed, with {sum(faults)} faults.')
    print(
        f'A cold start took {cold:.1f} s. From a fault to the next step took '
        f'{statistics.median(extra):+.1f} s more (median), and at most {extra[-1]:+.1f} s. '
        f'The target is {TARGET_SECONDS:+.0f} s.'
    )
    return bool(failed)


if __name__ == '__main__':
    sys.exit(main(*sys.argv[1:]))
