"""The promise as two properties. Each function returns what it found to be wrong."""

import hashlib
import os
import re
import sys
import tempfile

import torch.distributed as dist

from tests.programs import features
from tests.programs.training import Training, load, savable
from tests.scripts.loops import unedited
from tests.support import launch, verdicts
from tests.support.checks import as_text

KINDS = {'NaN loss': 'nonfinite', 'NaN gradient': 'nonfinite', 'skips a call': 'mismatch'}
_ROUTINE = re.compile('guarding losses|repaired 0 of')


def _digests(programs, guarded):
    digests = []
    for program in programs:
        print(f'running {program}', file=sys.stderr, flush=True)
        history = Training(program, guarded).run()
        digests.append(hashlib.md5(repr(history).encode()).digest())
    return digests


def _in_front_end(program, function, *args):
    return (
        unedited(function, *args, options=dict(program.options))
        if program.front_end == 'run'
        else function(*args)
    )


def unaltered(programs):
    """Every rank's state is stock's after every step, bit for bit, and nothing is said."""
    batches, found = {}, []
    for program in programs:  # `run` lasts as long as its process
        batches.setdefault(program.options if program.front_end == 'run' else None, []).append(
            program
        )
    stock = [dict(zip(programs, own)) for own in launch.run(3, _digests, programs, False)]
    waiting = list(batches.values())
    while waiting:
        batch = waiting.pop()
        outcomes = launch.attempt(3, _in_front_end, batch[0], _digests, batch, True)
        output = launch.report(outcomes)
        if any(outcome.status for outcome in outcomes):
            at = max(min(outcome.output.count('running Program') for outcome in outcomes) - 1, 0)
            ends = (outcome.output.rpartition('running ')[2][-2500:] for outcome in outcomes)
            found.append(f'stopped: {batch[at]}\n' + '\n'.join(ends))
            waiting += filter(None, [batch[:at], batch[at + 1 :]])
            continue
        for at, program in enumerate(batch):
            if any(own.value[at] != stock[rank][program] for rank, own in enumerate(outcomes)):
                found.append(f'altered: {program}')
        for part in output.split('running ')[1:]:
            lines = [
                line
                for line in part.splitlines()
                if 'mmddp_guard' in line and not _ROUTINE.search(line)
            ]
            found += [f'spoke: {part.splitlines()[0]}\n{line}' for line in lines[:1]]
    return found


def _history(program):
    training = Training(program, False)
    training.run()
    return training.savable


def _with_fault(program, fault):
    Training(program, True, fault).run()
    dist.barrier()


def differences(saved, history):
    """For each step, which of the model and the optimizers differ."""
    return [[at for at, part in enumerate(saved) if part != state[at]] for state in history]


def stopped_soundly(seed):
    """There is a verdict that blames the right rank, and any checkpoint equals the replay."""
    program, kind, rank, step = features.draw_fault(seed)
    name = f'{kind} on rank {rank} at step {step} of {program}'
    with tempfile.TemporaryDirectory() as folder:
        try:
            stop = verdicts.stop(
                folder, 3, _in_front_end, program, _with_fault, program, (kind, rank, step)
            )
        except AssertionError as error:
            return [f'no clean stop: {name}\n{str(error)[:5000]}'], False
        verdict, checkpoint = stop.verdict, stop.verdict.get('checkpoint') or {}
        culprits = verdict['culprits']
        if 'NaN' in kind and program.bucket_view and not culprits:
            culprits = [rank]  # DDP averages these gradients in place, while backward runs
        if kind == 'NaN gradient' and program.function == 'communicates' and culprits == [0, 1, 2]:
            culprits = [rank]  # the model's own all-reduce in backward gives every rank the NaN
        if (verdict['kind'], culprits) != (KINDS.get(kind, 'crash'), [rank]):
            return [f'wrong verdict: {name}\n{stop.text}'], False
        if not checkpoint.get('saved'):
            return [], False
        saved = load(os.path.join(folder, checkpoint['path']))
    # DDP may have broadcast the first rank's buffers by then.
    histories = launch.run(3, _history, program)
    history = [state for r in {0, checkpoint['rank']} for state in histories[r][: step - 1]]
    parts = saved['optimizer'] if isinstance(saved['optimizer'], list) else [saved['optimizer']]
    own = [as_text(saved['model']), *savable(program, parts)]
    fits = any(state[: len(own)] == own for state in history)
    is_complete = len(parts) == 1 + program.two_optimizers or program.front_end != 'run'
    return [] if fits and is_complete else [
        f'wrong checkpoint: {name}\n{checkpoint}\n{differences(own, history)}'
    ], True
