"""Runs stock, the guard and its peers in interleaved rounds, and prints their ratios."""

import argparse
import functools
import json
import operator
import os
import statistics
from pathlib import Path
from typing import Callable, NamedTuple
from unittest import mock

import torch

from benchmarks.cost import gpu_bound, teams, workloads
from benchmarks.cost.workloads import FIND_UNUSED
from tests.support import stack, toy

RECORDER = ['Flight Recorder'] * (toy.TORCH >= (2, 8))
DETAIL = ['DETAIL'] * hasattr(torch.distributed, 'set_debug_level')
WARM_UP = 11  # DDP waits for the GPU in its first ten steps, to time them
BARE = [workloads.BARE_HOOKS, *[workloads.BARE_CHECK] * hasattr(torch, '_foreach_norm')]
PEERS = [FIND_UNUSED, *DETAIL, *RECORDER]


class Race(NamedTuple):
    workload: Callable
    others: list
    steps: int
    target: float  # for the guard, against the base
    base: str = 'stock'
    variables: tuple = ()


def _with(workload, **settings):
    return functools.partial(workload, **settings)


RACES = {
    'host-bound step': Race(workloads.chain, [*PEERS, *BARE, 'per-key logging', 'skip'], 3, 1.08),
    'repaired step': Race(_with(workloads.chain, odd=True), [], 3, 1.05, FIND_UNUSED),
    'SyncBN step': Race(_with(workloads.chain, layers=100, norm=True), PEERS, 1, 1.02),
    'ranks late in turn': Race(_with(workloads.chain, uneven=0.05, layers=15), PEERS, 1, 1.02),
    'tracing alone': Race(workloads.finished_all_reduce, [], 200, 2.0),
    'scalar all-reduce': Race(workloads.all_reduce, ['lockstep', *DETAIL, *RECORDER], 100, 1.05),
    'parsing 12 keys': Race(_with(workloads.parsing, keys=12), [], 20, 1 / 5),
    'parsing 40 keys': Race(_with(workloads.parsing, keys=40), [], 10, 1 / 10),
}
if 'SOFTGPU' in os.environ or torch.cuda.device_count():
    _slow_link = _with(gpu_bound.loop, width=128, norm=True)
    RACES['GPU-bound, loading'] = Race(
        _with(gpu_bound.loop, loading=0.1), ['warn', *PEERS], 6, 1.01
    )
    RACES['GPU-bound, SyncBN in the head'] = Race(
        _slow_link, PEERS, 3, 1.01, variables=gpu_bound.LINK.items()
    )
    _hosts = {'loop': gpu_bound.loop}
    if stack.HAS_MMCV1:
        _hosts['MMCV 1.x'] = gpu_bound.on_mmcv1
    else:
        _hosts['MMEngine'] = gpu_bound.on_mmengine
    for where, workload in _hosts.items():
        for how, setup in (
            ('plain', {}),
            ('AMP', dict(amp=True)),
            ('SyncBN', dict(norm=True)),
            ('accumulation', dict(batches=2)),
        ):
            floor = [] if where == 'loop' or how == 'AMP' else [workloads.BARE_CHECK]
            RACES[f'GPU-bound, {where}, {how}'] = Race(_with(workload, **setup), floor, 3, 1.01)
if stack.has('mmdet') and 'SOFTGPU' not in os.environ:
    host, target = ('MMCV 1.x', 1.0) if stack.HAS_MMCV1 else ('MMEngine', 1.01)
    RACES[f'detector, {host}'] = Race(workloads.detector, PEERS, 1, target)


def measure(race, rounds, launches):
    def workload(variant, exits):
        return race.workload(race.base if variant == 'noise' else variant, exits)

    variants = [race.base, 'noise', 'guard', *race.others]
    with mock.patch.dict(os.environ, race.variables):
        times, work = teams.race(workload, variants, race.steps, rounds, launches, warm_up=WARM_UP)
    seconds = statistics.median(times[race.base])
    return dict(
        base=race.base,
        seconds=seconds,
        target=race.target,
        own_seconds=statistics.median(map(operator.sub, work['guard'], work[race.base])),
        ratios={
            variant: teams.spread(times[variant], times[race.base]) for variant in variants[1:]
        },
        torch=torch.__version__,
    )


def describe(name, result):
    yield f'{name}: {result["base"]} takes {1000 * result["seconds"]:.3f} ms'
    for variant, (median, low, high) in result['ratios'].items():
        yield f'  {variant:24} {median:7.3f}  ({low:.3f} to {high:.3f})'
    ratios = {variant: own[0] for variant, own in result['ratios'].items()}
    own = result['own_seconds']
    verb = 'meets' if ratios['guard'] <= result['target'] else 'MISSES'
    yield (
        f'  The guard {verb} its target of {result["target"]:g}. '
        f'It adds {1000 * own:.4f} ms of CPU time, or {own / result["seconds"]:.1%} of that step.'
    )
    if 'lockstep' in ratios and DETAIL:
        share = (ratios['lockstep'] - ratios['guard']) / (ratios['DETAIL'] - 1)
        yield f'  lockstep adds {share:.2f} of what DETAIL adds. The target is 0.33.'


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', help=f'parts of these names: {", ".join(RACES)}')
    parser.add_argument('--rounds', type=int, default=25, help='in each launch (default: 25)')
    parser.add_argument('--launches', type=int, default=3, help='(default: 3)')
    parser.add_argument('--results', type=Path, default=Path('work_dirs/cost.json'))
    given = parser.parse_args()
    results = json.loads(given.results.read_text()) if given.results.exists() else {}
    for name, race in RACES.items():
        if any(part in name for part in given.names or [name]):
            results[name] = measure(race, given.rounds, given.launches)
            print(*describe(name, results[name]), sep='\n', flush=True)
            given.results.parent.mkdir(parents=True, exist_ok=True)
            given.results.write_text(json.dumps(results, indent=1))


if __name__ == '__main__':
    main()
