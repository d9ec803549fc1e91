"""Ranks that exist only as records, run by a random scheduler, on gloo or on NCCL."""

import copy
import zlib
from typing import NamedTuple

from mmddp_guard.diagnosis import digests
from mmddp_guard.records.schema import (
    CLOSED,
    GRADIENTS,
    RAISED,
    Awaiting,
    Call,
    Ending,
    Entry,
    Failure,
    Frame,
    Lane,
    Objection,
    Observation,
    Phase,
    Record,
    Site,
    State,
)

WORLD = 'group 0'


class Launch(NamedTuple):
    lane: str
    members: tuple
    call: Call
    site: Site
    waits: bool = True


def site(line, source, function='loss'):
    helper = Frame('utils.py', 7, 'reduce_mean', 'dist.all_reduce(tensor)')
    return Site((helper, Frame('head.py', line, function, source), Frame('train.py', 1, 'main')))


def all_reduce(members, line, size=(), lane=WORLD):
    call = Call('all_reduce', 'float32', size, 'sum', None, (size,))
    return Launch(
        lane, members, call, site(line, f'value{line} = reduce_mean(x{line})', f'loss{line}')
    )


class Rank:
    """Runs a list of steps. Each is a list of launches and of the words below."""

    def __init__(self, world, number, steps):
        self.world, self.record = world, Record(number)
        self.is_stuck = False
        self._run = self._main(steps)

    def advance(self):
        """Whether anything happened."""
        return next(self._run, False)

    def _main(self, steps):
        record = self.record
        for step in steps:
            if step == 'leave':
                break
            record.step = record.steps_run = record.step + 1
            record.phase = Phase.FORWARD
            yield True
            for action in step:
                if action == 'swallow':
                    record.abandoned = Failure('BadBatch', step=record.step)
                    break
                if action == 'raise':
                    record.failure = Failure('BadBatch', step=record.step)
                    record.ending = Ending(RAISED)
                while action in ('raise', 'hang'):
                    yield False
                yield from self._launch(action)
            else:
                yield from self._finish_step()
            record.phase = Phase.BETWEEN
            yield True
        yield from self._until(self.device_is_done)
        record.ending = Ending(CLOSED)
        yield True

    def _until(self, condition):
        while not condition():
            yield False
        yield True

    def _launch(self, launch):
        record = self.record
        lane = record.lanes.get(launch.lane, Lane(launch.members))
        record.lanes[launch.lane] = lane._replace(calls=lane.calls + 1)
        entry = Entry(launch.lane, lane.calls, launch.call, launch.site, record.step, record.phase)
        index = len(record.entries)
        record.entries.append(entry._replace(state=State.CALLING))
        yield True
        if launch.waits:
            yield from self._wait(index)
        else:
            self._set(index, State.LAUNCHED)

    def _set(self, index, state):
        self.record.entries[index] = self.record.entries[index]._replace(state=state)

    def _wait(self, index):
        self._set(index, State.QUEUED if self.world.nccl else State.WAITING)
        yield True
        if not self.world.nccl:
            yield from self._until(lambda: self.world.has_ended(self.record, index))
            self._set(index, State.FINISHED)

    def device_is_done(self):
        queued = [i for i, e in enumerate(self.record.entries) if e.state is State.QUEUED]
        return all(self.world.has_ended(self.record, index) for index in queued)

    def _finish_step(self):
        record, world = self.record, self.world
        for index, entry in enumerate(record.entries):
            if entry.state is State.LAUNCHED:
                yield from self._wait(index)
        if world.reads_losses:  # a copy to the host, behind all that is queued
            yield from self._until(self.device_is_done)
            yield from self._exchange('losses')
        record.phase = Phase.BACKWARD
        gradients = Call(GRADIENTS, size=(record.steps_run,))
        yield from self._launch(Launch(WORLD, world.members, gradients, Site()))
        yield from self._exchange('votes')
        if world.audit_fails(record.step):
            record.objection = Objection('they differ', 'Fix it.')
            while True:
                yield False
        record.phase = Phase.UPDATE
        world.updates.append(record.step)
        yield from self._until(self.device_is_done)

    def _exchange(self, topic):
        record = self.record
        number = record.lanes.get(topic, Lane(())).calls
        record.lanes[topic] = Lane(self.world.members, number + 1)
        if topic == 'votes':
            self.world.tallies.setdefault(record.step, {})[record.rank] = self._tally()
        peers = [rank.record for rank in self.world.ranks if rank is not self]
        record.awaiting = Awaiting(topic, 'to go on', tuple((p.rank, number) for p in peers))
        yield True
        yield from self._until(
            lambda: all(p.lanes.get(topic, Lane(())).calls > number for p in peers)
        )
        record.awaiting = None

    def _tally(self):
        entries = [entry for entry in self.record.entries if entry.lane == WORLD]
        legend = {zlib.crc32(repr(e.site).encode()): e.site for e in entries}
        sites = [zlib.crc32(repr(e.site).encode()) for e in entries if e.step == self.record.step]
        digest = zlib.crc32(repr([entry.call.signature for entry in entries]).encode())
        return {
            WORLD: digests.CollectiveDigest(
                len(entries), digest, (0,) * len(sites), tuple(sites), legend
            )
        }


class World:
    """With ``forgiving``, calls that do not fit end all the same, as they may on NCCL."""

    def __init__(self, programs, nccl, reads_losses, forgiving=False, dead_link=None):
        self.members = tuple(range(len(programs)))
        self.nccl, self.reads_losses = nccl, reads_losses
        self._forgiving, self._dead_link = forgiving, dead_link
        self.tallies, self.updates = {}, []
        self.ranks = [Rank(self, number, steps) for number, steps in enumerate(programs)]

    def has_ended(self, record, index):
        entry = record.entries[index]
        if self._dead_link is not None and entry.step >= self._dead_link:
            return False
        needed = record.lanes[entry.lane].members
        if entry.call.operation == 'broadcast' and entry.call.root != record.rank:
            needed = [entry.call.root]
        partners = [
            other
            for member in needed
            for other in self.ranks[member].record.entries
            if (other.lane, other.number) == (entry.lane, entry.number)
        ]
        fit = all(other.call.signature == entry.call.signature for other in partners)
        is_pair = entry.call.operation in ('send', 'recv')
        return len(partners) == len(needed) and (fit or is_pair or self._forgiving)

    def audit_fails(self, step):
        tallies = self.tallies[step]
        if len(tallies) < len(self.ranks) or digests.calls_differ(tallies, WORLD):
            return True
        legend = {d: s for own in tallies.values() for d, s in own[WORLD].legend.items()}
        return any(digests.is_swap(pair, legend) for pair in digests.differing_orders(tallies))

    def run(self, random):
        """Yields after each event, until nothing more can happen."""
        while True:
            for rank in random.sample(self.ranks, len(self.ranks)):
                if rank.advance():
                    break
            else:
                return
            yield

    def record(self, number, seconds, probed=True):
        """As a monitor reports it after the rank has been quiet for that long."""
        rank = self.ranks[number]
        record = copy.copy(rank.record)
        record.entries, record.lanes = list(record.entries), dict(record.lanes)
        pending = -1 if rank.device_is_done() else seconds
        record.seen = Observation(
            seconds, seconds, seconds, device_pending=pending if probed and self.nccl else None
        )
        return record

    def records(self, seconds):
        return {number: self.record(number, seconds) for number in self.members}
