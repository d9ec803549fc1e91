"""The diagnosis, driven by simulated ranks."""

import copy
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmddp_guard.diagnosis import verdict
from mmddp_guard.diagnosis.judge import judge
from mmddp_guard.records import codec
from mmddp_guard.records.schema import Call, Job
from tests.support.simulation import WORLD, Launch, World, all_reduce, site

STEPS, FAULT_STEP = 3, 2
seeds = st.integers(0, 2**32)


def job_of(size, **options):
    return Job(dict.fromkeys(range(size), 'node'), **options)


def healthy_step(size, chance):
    """Each rank's launches, cut from one order that all ranks keep."""
    everyone = tuple(range(size))
    step = [[] for _ in everyone]
    for line in range(10, 10 * chance.randint(2, 7), 10):
        kind = chance.choice(['plain', 'async', 'subgroup', 'branches', 'root', 'pair'])
        few = tuple(sorted(chance.sample(everyone, 2)))
        launch = all_reduce(everyone, line, chance.choice([(), (4,)]))
        for rank in everyone:
            if kind in ('plain', 'async'):
                step[rank].append(launch._replace(waits=kind == 'plain'))
            elif kind == 'branches':  # in a loop, each turn through either branch
                branches = [site(1, 'n = reduce_mean(n)'), site(2, 'n = reduce_mean(nothing)')]
                step[rank] += [launch._replace(site=chance.choice(branches)) for _ in range(3)]
            elif kind == 'root':
                call = Call('broadcast', 'float32', (1,), root=few[0])
                where = site(line + (rank == few[0]), f'broadcast(x{line}{rank == few[0]})')
                step[rank].append(Launch(WORLD, everyone, call, where))
            elif rank in few and kind == 'subgroup':
                step[rank].append(all_reduce(few, line, lane=f'group {few}'))
            elif rank in few:
                call = Call('send' if rank == few[0] else 'recv', 'float32', (2,))
                step[rank].append(Launch(f'from {few}', few, call, site(line, 'pass_on(x)')))
    return step


@settings(max_examples=50)
@given(st.integers(2, 5), st.booleans(), st.booleans(), seeds)
def test_healthy_schedule_is_never_accused(size, nccl, reads_losses, seed):
    """However slow the ranks are, and although their records come from different moments."""
    chance = random.Random(seed)
    steps = [healthy_step(size, chance) for _ in range(STEPS)]
    world = World([[step[rank] for step in steps] for rank in range(size)], nccl, reads_losses)
    job, stale = job_of(size, stall_timeout=math.inf), world.records(0)
    for _ in world.run(chance):
        assert judge(world.records(100), {}, job).verdict is None
        rank = chance.randrange(size)
        stale[rank] = world.record(rank, chance.choice([0, 1]), probed=chance.random() < 0.5)
        if not any(record.ending for record in stale.values()):
            assert judge(stale, {}, job).verdict is None
    assert len(world.updates) == size * STEPS
    assert judge(world.records(10**6), {}, job_of(size)) == (None, None, ())


def edit(**fields):
    def plant(step, at):
        step[at] = step[at]._replace(call=step[at].call._replace(**fields))

    return plant


def swap(step, at):
    other = (at + 1) % len(step)
    step[at], step[other] = step[other], step[at]


def as_broadcast(root):
    return edit(operation='broadcast', operator='', root=root)


FAULTS = {
    'skipped': ('mismatch', lambda step, at: step.pop(at)),
    'extra': ('mismatch', lambda step, at: step.insert(at, all_reduce(step[0].members, 99))),
    'swapped': ('mismatch', swap),
    'shape': ('mismatch', edit(size=(7,), shapes=((7,),))),
    'dtype': ('mismatch', edit(dtype='int64')),
    'operator': ('mismatch', edit(operator='max')),
    'operation': ('mismatch', edit(operation='all_gather', operator='')),
    'root': ('mismatch', as_broadcast(1)),
    'swallowed': ('mismatch', lambda step, at: step.insert(at, 'swallow')),
    'left': ('mismatch', None),
    'raised': ('crash', lambda step, at: step.insert(at, 'raise')),
    'hung': ('stall', lambda step, at: step.insert(at, 'hang')),
}


def faulty_world(fault, size, culprit, chance, **backend):
    """Returns the world, and the line that the verdict must show."""
    everyone = tuple(range(size))
    sizes = [()] if fault == 'swapped' else [(), (), (3,)]
    lines = range(10, 10 * chance.randint(3, 6), 10)
    usual = [all_reduce(everyone, line, chance.choice(sizes)) for line in lines]
    at = chance.randrange(len(usual))
    if fault == 'root':
        as_broadcast(0)(usual, at)
    programs = [[copy.copy(usual) for _ in range(STEPS)] for _ in everyone]
    if fault == 'left':
        programs[culprit][FAULT_STEP - 1] = 'leave'
    else:
        FAULTS[fault][1](programs[culprit][FAULT_STEP - 1], at)
    return World(programs, **backend), 99 if fault == 'extra' else lines[at]


@pytest.mark.parametrize('fault', FAULTS)
@settings(max_examples=40)
@given(st.integers(3, 5), st.booleans(), st.booleans(), st.booleans(), seeds)
def test_planted_fault_is_found(fault, size, nccl, reads_losses, forgiving, seed):
    chance = random.Random(seed)
    culprit = chance.randrange(size)
    backend = dict(nccl=nccl, reads_losses=reads_losses, forgiving=forgiving)
    world, line = faulty_world(fault, size, culprit, chance, **backend)
    list(world.run(chance))
    kind = FAULTS[fault][0]
    # Only a stall may need the timeout.
    records = world.records(600 if kind == 'stall' else 0.5)
    finding = judge(records, {}, job_of(size)).verdict
    text = verdict.render(finding)
    assert (finding.kind, finding.culprits, finding.step) == (kind, (culprit,), FAULT_STEP), text
    assert max(world.updates) < FAULT_STEP
    if kind == 'mismatch' and fault not in ('left', 'swallowed'):
        assert f'head.py:{line} ' in text

    stored = {r: codec.record_from_rows(codec.record_rows(records[r])) for r in records}
    assert stored == records


@pytest.mark.parametrize('fault', ['shape', 'dtype', 'operator', 'swapped', 'extra'])
@settings(max_examples=15)
@given(st.booleans(), seeds)
def test_two_ranks_that_merely_differ_are_both_shown(fault, nccl, seed):
    chance = random.Random(seed)
    world, _ = faulty_world(fault, 2, chance.randrange(2), chance, nccl=nccl, reads_losses=False)
    list(world.run(chance))
    finding = judge(world.records(1), {}, job_of(2)).verdict
    assert (finding.kind, finding.culprits) == ('mismatch', ())
    assert {line[:6] for line in finding.paragraphs[0]} >= {'rank 0', 'rank 1'}


@given(st.integers(2, 4), st.booleans(), st.booleans(), seeds)
def test_dead_link_is_transport_and_only_after_the_timeout(size, nccl, reads_losses, seed):
    step = [all_reduce(tuple(range(size)), line) for line in (10, 20)]
    world = World([[step] * STEPS] * size, nccl, reads_losses, dead_link=FAULT_STEP)
    list(world.run(random.Random(seed)))
    early = judge(world.records(599), {}, job_of(size))
    assert (early.verdict, early.delay.finding.kind) == (None, 'transport')
    finding = judge(world.records(600), {}, job_of(size)).verdict
    assert (finding.kind, finding.culprits, finding.step) == ('transport', (), FAULT_STEP)


def test_skippers_are_blamed_even_as_the_majority():
    usual = [all_reduce((0, 1, 2), line) for line in (10, 20)]
    world = World([[usual, usual], [usual, usual[1:]], [usual, usual[1:]]], False, False)
    list(world.run(random.Random(0)))
    assert judge(world.records(1), {}, job_of(3)).verdict.culprits == (1, 2)


@pytest.mark.parametrize('skipper', [0, 1])
def test_a_call_skipped_between_layers_that_all_make_the_same_call(skipper):
    layer = all_reduce((0, 1), 10, size=(7,))
    usual = [layer, layer, all_reduce((0, 1), 20), layer]
    programs = [[usual, [layer] * 3 if rank == skipper else usual] for rank in range(2)]
    world = World(programs, False, False)
    list(world.run(random.Random(0)))
    assert judge(world.records(1), {}, job_of(2)).verdict.culprits == (skipper,)


def test_many_ranks_fit_on_a_screen():
    everyone = tuple(range(64))
    programs = [[[all_reduce(everyone, 10, size=(rank % 9 + 2,))]] for rank in everyone]
    world = World(programs, nccl=False, reads_losses=False)
    list(world.run(random.Random(0)))
    text = verdict.render(judge(world.records(1), {}, job_of(64)).verdict)
    assert len(text.splitlines()) < 35
    assert 'more ranks differ in other ways' in text
