"""Records of a large job that has come to rest on a fault."""

from mmddp_guard.records.schema import (
    GRADIENTS,
    Batch,
    Call,
    Entry,
    Job,
    Lane,
    Observation,
    Phase,
    Record,
    Site,
    State,
)
from tests.support.simulation import WORLD, all_reduce

FAULTS = {'skipped': 'mismatch', 'shapes': 'mismatch', 'stuck': 'stall', 'jam': 'transport'}


def job_of(size):
    return Job({rank: f'node{rank // 8}' for rank in range(size)})


def records_of(size, fault, culprit, calls=10, image='train/{}.jpg'):
    """Three steps of ``calls`` reductions. With 'shapes', every rank has a shape of its own."""
    members = tuple(range(size))
    usual = [all_reduce(members, 10 + line, (line + 2,))[2:4] for line in range(calls)]
    steps = [[*usual, (Call(GRADIENTS, size=(step,)), Site())] for step in (1, 2)]
    records = {}
    for rank in members:
        last = usual[: calls - 1]
        if fault == 'shapes':
            last = [*last[:-1], all_reduce(members, 99, (rank + 2,))[2:4]]
        elif rank == culprit and fault != 'jam':
            last = last[:-1] + usual[-1:] * (fault == 'skipped')
        made = [(step, *call) for step, own in enumerate([*steps, last], 1) for call in own]
        entries = [
            Entry(WORLD, number, call, site, step, Phase.FORWARD)
            for number, (step, call, site) in enumerate(made)
        ]
        if not (fault == 'stuck' and rank == culprit):
            entries[-1] = entries[-1]._replace(state=State.WAITING)
        records[rank] = Record(
            rank,
            3,
            3,
            Phase.FORWARD,
            lanes={WORLD: Lane(members, len(entries))},
            entries=entries,
            batches=(Batch(3, '', ((image.format(rank), rank != culprit),)),),
            seen=Observation(700, 700, 700),
        )
    return records
