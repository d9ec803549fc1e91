"""Healthy but odd jobs on an overloaded machine. Fails if one is stopped or warned about."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import healthy, launch, verdicts

JOBS_AT_ONCE = 2


def alarm_in(job):
    name, lockstep = job
    with tempfile.TemporaryDirectory() as work_dir:
        folder = Path(work_dir)
        outcomes = verdicts.run(folder, 3, healthy.train, name, folder, lockstep=lockstep)
        output = launch.report(outcomes)
        failed = any(outcome.status for outcome in outcomes) or verdicts.stored_verdicts(folder)
        if failed or 'mmddp_guard:' in output:
            print(f'{name}, lockstep={lockstep}\n{output}', flush=True)
            return True
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('runs', type=int, nargs='?', default=200)
    runs, cores = parser.parse_args().runs, len(os.sched_getaffinity(0))
    kinds = [*healthy.ODD_JOBS, *((name, False) for name in healthy.SLOW)]
    hogs = [subprocess.Popen([sys.executable, '-c', 'while True: pass']) for _ in range(cores)]
    try:
        with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
            alarms = sum(pool.map(alarm_in, itertools.islice(itertools.cycle(kinds), runs)))
    finally:
        for hog in hogs:
            hog.kill()
    print(
        f'{alarms} alarms in {runs} runs: {JOBS_AT_ONCE} jobs of 3 ranks at a time, '
        f'beside {cores} busy loops on {cores} cores'
    )
    return alarms > 0


if __name__ == '__main__':
    sys.exit(main())
