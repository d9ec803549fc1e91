"""A rank's CPU time, sockets and store calls in a large job.

1,024 ranks are simulated in one process, with the real rendezvous, channel, relays and the parts of
a step that exchange messages. 32 ranks are real processes, which train.
"""

import collections
import os
import statistics
import time
from unittest import mock

import torch.distributed as dist

from benchmarks.cost import teams, workloads
from mmddp_guard import backend
from mmddp_guard.bitmask import size_of
from mmddp_guard.comm.channel import VOTES, Channel
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis.digests import CollectiveDigest
from mmddp_guard.records import codec
from mmddp_guard.step.collectives import CollectiveCheck
from mmddp_guard.step.decide import Gradients, Report
from mmddp_guard.step.log_vars import LogVars
from mmddp_guard.step.losses import Exchange, LossExchange
from mmddp_guard.step.messages import Vote
from mmddp_guard.step.record import StepRecord
from tests.support import channels

STEPS = 40
HEALTHY = Report(Gradients.FINITE)


def _relay_seconds(channel):
    relay = channel.relay
    return time.clock_gettime(time.pthread_getcpuclockid(relay.thread.ident)) if relay else 0


class Simulated:
    """One rank's four messages of a healthy step."""

    def __init__(self, channel):
        self.channel, self.seconds = channel, -_relay_seconds(channel)
        self.arrived = []
        self.losses = LossExchange(channel, self.arrived.append)
        self.collectives = CollectiveCheck(channel, None)
        self.reports = TimedExchange(channel, 'report')

    def send_losses(self, step):
        values = {f'loss_{key}': self.channel.rank + step / (key + 1) for key in range(12)}
        record = StepRecord(step, step, is_open=True)
        self.losses.send(Exchange(LogVars.pending(values), record, step, True))

    def vote(self, step):
        self.collectives.post({'group 0': CollectiveDigest(step, step, (1, 2), (3, 4))}, 'group 0')
        self.channel.post(VOTES, Vote().encode())

    def report(self, step):
        votes = self.channel.collect(VOTES, 'to vote')
        self.collectives.check()
        self.losses.collect()
        exchange = self.arrived.pop()
        assert sum(size_of(vote.senders) for vote in votes) == size_of(self.channel.peers)
        assert exchange.log_vars['loss_0'] == size_of(self.channel.peers) / 2 + step
        assert not exchange.repairs()
        self.channel.post('report', codec.dumps(HEALTHY), self.channel.peers, number=step)

    def decide(self, step):
        answers = self.reports.listen(step, HEALTHY, -1)
        assert answers.are_complete and not answers.differ


def _summary(values, unit, scale=1):
    mean, most = scale * statistics.mean(values), scale * max(values)
    return f'{mean:.2f} {unit} on average, at most {most:.2f}'


def simulated(size):
    store = channels.CountingStore()
    # Two cores run all ranks in turn, so a round or a greeting takes far longer than in a real job.
    holds = mock.patch('mmddp_guard.comm.relay.HOLD_SECONDS', 600)
    patience = mock.patch('mmddp_guard.comm.timed.SECONDS', 600)
    with holds, patience, mock.patch(
        'mmddp_guard.comm.connection._HELLO_SECONDS', 600
    ), channels.met(size, store) as job:
        ranks = list(map(Simulated, job))
        for step in range(1, STEPS + 1):
            for part in (Simulated.send_losses, Simulated.vote, Simulated.report, Simulated.decide):
                for rank in ranks:
                    started = time.thread_time()
                    part(rank, step)
                    rank.seconds += time.thread_time() - started
        seconds = [(rank.seconds + _relay_seconds(rank.channel)) / STEPS for rank in ranks]
        print(f'{size} simulated ranks, 8 a node')
        print('  CPU time in a step:', _summary(seconds, 'ms', 1000))
        print('  sockets:', _summary(list(map(channels.sockets_of, job)), 'sockets'))
        print(f'  store calls: {len(store.calls) / size:.1f} a rank')


class _Counted:
    """The job's store. The class keeps all that this rank counts."""

    def __getattr__(self, name):
        self.calls[name] += name != 'host'
        return getattr(dist.distributed_c10d._get_default_store(), name)


def _guarded_chain(variant, stack):
    """The time in the channel's calls is added up, since the job's own would hide it."""
    backend.default_store = _Counted
    _Counted.seconds, _Counted.calls = 0, collections.Counter()

    def timed(method):
        def call(channel, *args, **kwargs):
            _Counted.channel, started = channel, time.thread_time()
            try:
                return method(channel, *args, **kwargs)
            finally:
                _Counted.seconds += time.thread_time() - started

        return call

    for name in ('post', 'collect', 'collect_round'):
        setattr(Channel, name, timed(getattr(Channel, name)))
    return workloads.chain(variant, stack, layers=2, reductions=0)


def _sample(step, count):
    before = _Counted.seconds + _relay_seconds(_Counted.channel)
    for _ in range(count):
        step()
    seconds = _Counted.seconds + _relay_seconds(_Counted.channel) - before
    return seconds / count, channels.sockets_of(_Counted.channel), sum(_Counted.calls.values())


def real(size):
    team = teams.Team(_guarded_chain, 'guard', size)
    team.ask('time', 3)
    seconds, sockets, calls = zip(*team.ask(_sample, STEPS))
    team.close()
    print(f'{size} real ranks, on {len(os.sched_getaffinity(0))} cores')
    print('  CPU time in the channel, in a step:', _summary(seconds, 'ms', 1000))
    print('  sockets:', _summary(sockets, 'sockets'))
    print(f'  store calls in Guard(): {statistics.mean(calls):.1f} a rank')


if __name__ == '__main__':
    real(32)
    for size in (8, 64, 1024):
        simulated(size)
