"""``python -m tests.upstream BACKEND [NAME ...]`` runs all of torch's DDP tests, or the named."""

import collections
import sys
from pathlib import Path

from tests.upstream.compare import CHANGED, compare


def main(backend, *names):
    folder = Path('work_dirs/upstream', backend).absolute()
    outcomes = compare(backend, folder, names)
    wrong = [name for name, outcome in outcomes.items() if outcome == 'broken']
    for name in wrong:
        print(f'Passes only in stock: {folder}/guarded/{name}.log')
    stale = [name for name in CHANGED if outcomes.get(name) == 'passed']
    for name in stale:
        print(f'Is listed as changed, and passes: {name}')
    counts = collections.Counter(outcomes.values())
    print(f'{backend}:', ', '.join(f'{count} {outcome}' for outcome, count in counts.items()))
    return bool(wrong or stale)


if __name__ == '__main__':
    sys.exit(main(*sys.argv[1:]))
