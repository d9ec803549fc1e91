"""The long sweep: ``python -m tests.programs [--healthy N] [--faulty N] [--seed FIRST]``."""

import argparse
import sys

from tests.programs import features, properties

BATCH = 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in dict(healthy=2000, faulty=200, seed=1000).items():
        parser.add_argument(f'--{name}', type=int, default=default)
    given, wrong, saved = parser.parse_args(), 0, 0
    seeds = range(given.seed, given.seed + given.healthy)
    for start in range(0, len(seeds), BATCH):
        found = properties.unaltered(list(map(features.draw, seeds[start : start + BATCH])))
        wrong += len(found)
        print(*found, f'{min(start + BATCH, len(seeds))} healthy programs', sep='\n', flush=True)
    for seed in range(given.seed, given.seed + given.faulty):
        found, has_saved = properties.stopped_soundly(seed)
        wrong, saved = wrong + len(found), saved + has_saved
        for text in found:
            print(text, flush=True)
    print(f'{given.healthy} healthy, {given.faulty} faulty with {saved} checkpoints: {wrong} wrong')
    return bool(wrong)


if __name__ == '__main__':
    sys.exit(main())
