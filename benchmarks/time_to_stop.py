"""Seconds from a provable fault to the exit of the last of three ranks. Fails above the target."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support import faults, launch, processes, verdicts
from tests.verdicts.test_faults import CASES

TARGET, REPEATS = 2.0, 3


def seconds_to_stop(fault, case):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script = (verdicts.as_a_script, folder, faults.train, fault, folder, [case.culprit])
        outcomes = launch.attempt(3, *script)
        ended = time.time()
        processes.assert_nothing_is_left(folder)
        (verdict,) = verdicts.stored_verdicts(folder)
        assert verdict['kind'] == case.kind, launch.report(outcomes)
        return ended - float((folder / 'struck').read_text())


def main():
    everything = []
    for fault, case in CASES.items():
        if case.kind != 'stall':
            times = [seconds_to_stop(fault, case) for _ in range(REPEATS)]
            print(f'{fault:32} {case.kind:9}', *(f'{t:.2f}' for t in times), flush=True)
            everything += times
    longest = max(everything)
    print(
        f'{len(everything)} stops: median {statistics.median(everything):.2f} s, '
        f'longest {longest:.2f} s, which is {longest / TARGET:.2f} of the target'
    )
    return longest > TARGET


if __name__ == '__main__':
    sys.exit(main())
