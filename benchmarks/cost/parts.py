"""Where the guard's CPU time goes, in a host-bound step and in one collective.

``python -m benchmarks.cost.parts`` runs it. A profiler would inflate small calls, so only a few
functions are timed, one in each round, and the clock's own time is taken off.
"""

import functools
import importlib
import statistics
import time

from benchmarks.cost import teams, workloads
from mmddp_guard.patching import Patches

OF_A_STEP = {
    'checking the gradients before the update': 'step.update:UpdateGate._read_gradients',
    'sending the losses': 'guard:Guard.take_total',
    'the vote, and finishing the reduction': 'step.sync.ddp:DdpSync.after_backward',
    'the report, and deciding': 'step.controller:StepController.may_apply',
    'keeping the batch and the random state': 'step.controller:StepController.on_forward',
    'beginning the step': 'step.controller:StepController._begin_step',
    'noting the update': 'state:Updates.finish',
}
OF_A_COLLECTIVE = {
    'the journal entry, with the digest': 'tracing.recorder:Recorder.enter',
    'the call site': 'records.stacks:SiteCache.here',
    'the arguments': 'tracing.recorder:Recorder._read_call',
    'notes for a verdict': 'tracing.recorder:Recorder._note_sum',
    "SyncBN's count": 'step.sync.sync_layers:SyncLayers.note_collective',
}


def _seconds_in(place, step, count):
    """Runs inside a rank."""
    module, _, path = place.partition(':')
    owner, name = path.split('.')
    patches, spent = Patches(), []
    owner = getattr(importlib.import_module(f'mmddp_guard.{module}'), owner)
    original = getattr(owner, name)
    # The CPU's clock is too slow to read for a collective, and a step waits for its peer.
    clock = time.thread_time if place in OF_A_STEP.values() else time.perf_counter

    def timed(*args, **kwargs):
        before, started = clock(), clock()
        result = original(*args, **kwargs)
        spent.append(clock() - started - (started - before))
        return result

    patches.set(owner, name, timed)
    for _ in range(count):
        step()
    patches.undo()
    return sum(spent) / count


def show(title, workload, parts, count, unit, scale, rounds=15):
    stock, guard = (teams.Team(workload, variant) for variant in ('stock', 'guard'))
    seconds = {name: [] for name in ['stock', 'all that the guard adds', *parts]}
    for _ in range(rounds + 1):
        base, whole = (team.ask('time', count)[0][1] for team in (stock, guard))
        timed = (guard.ask(functools.partial(_seconds_in, p), count)[0] for p in parts.values())
        for own, value in zip(seconds.values(), [base, whole - base, *timed]):
            own.append(value)
    stock.close()
    guard.close()
    print(title)
    for name, own in seconds.items():
        print(f'  {name:44} {scale * statistics.median(own[1:]):6.2f} {unit}')


if __name__ == '__main__':
    show('A step with 300 parameters', workloads.chain, OF_A_STEP, 3, 'ms', 1e3)
    show('A collective', workloads.finished_all_reduce, OF_A_COLLECTIVE, 500, 'µs', 1e6)
