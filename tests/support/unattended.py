"""The job of ``resumable`` as a script under ``mmddp-guard run --max-restarts`` and torchrun."""

import json
import os
import random
import signal
import sys

from tests.support import launch, launchers, processes, resumable, stack
from tests.support.resumable import Fault, Recipe

_KILLS = ('loading', 'forward', 'backward', 'update', 'validation', 'saving', 'all', 'resuming')


def draw(seed):
    """A recipe, and faults at three different steps. The moment of some may never come."""
    rng = random.Random(seed)
    recipe = Recipe(
        by_epoch=rng.random() < 0.6,
        accumulate=rng.choice([1, 1, 2, 4]),
        sampler=rng.choice(['seeded', 'global']),
    )
    faults = []
    for step in sorted(rng.sample(range(2, resumable.STEPS + 1), 3)):
        rank, place = rng.randrange(2), rng.choice([*_KILLS, 'sigterm', 'sigterm'])
        epoch_end = -(-step // resumable.BATCHES) * resumable.BATCHES
        if place == 'sigterm':
            faults.append(Fault(rank, step, 'forward', int(signal.SIGTERM), rng.random() < 0.7))
        elif place == 'all':
            faults.append(Fault(rank, step, 'forward', to_all=True))
        elif place == 'validation':
            faults.append(Fault(rank, epoch_end, place))
        elif place == 'saving':  # a regular checkpoint, or the emergency one after the other's kill
            if rng.random() < 0.5:
                faults.append(Fault(0, epoch_end, place))
            else:
                faults += [Fault(rank, step, 'forward'), Fault(1 - rank, step, place)]
        elif place == 'resuming':
            faults += [Fault(rank, step, 'forward'), Fault(rng.randrange(2), 0, place)]
        elif place == 'update':
            step = min(-(-step // recipe.accumulate) * recipe.accumulate, resumable.STEPS)
            faults.append(Fault(rank, step, place))
        else:
            faults.append(Fault(rank, step, place))
    return recipe, faults


def run(folder, recipe, faults):
    """Return the job's status and its output."""
    folder.mkdir()
    guard = [sys.executable, '-m', 'mmddp_guard', 'run', '--max-restarts', len(faults) + 1, '--']
    script = ['-m', 'tests.support.unattended', json.dumps([recipe, faults])]
    command = [*guard, *launchers.launcher('--use_env', size=2), *script]
    with launchers.Command(command, folder) as job:
        status = job.wait()
        processes.assert_nothing_is_left(folder)
    return status, job.output


def main(recipe, faults):
    if stack.HAS_MMCV1:
        from tests.mmcv1_host.resumable import train
    else:
        from tests.mmengine_host.resumable import train
    launch.join_from_launcher()
    start = int(os.environ['TORCHELASTIC_RESTART_COUNT'])
    planned = [Fault(*fault) for fault in faults]
    # A start that has nothing to resume from needs the first one's seed to end on its weights.
    has_checkpoint = any(name.endswith('.pth') for _, _, names in os.walk('work') for name in names)
    train(Recipe(*recipe), planned, start if has_checkpoint else 0, guarded=False, resume=False)


if __name__ == '__main__':
    main(*json.loads(sys.argv[1]))
