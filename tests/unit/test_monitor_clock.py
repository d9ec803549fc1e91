"""Real monitors, journals and sockets in one process, on a fake clock, with the default timeouts.

Only the ranks are stand-ins: each is a journal that the test writes, and an idle process.
"""

import base64
import json
import os
import socket
import subprocess
import threading
import time

import pytest

from mmddp_guard.comm import rendezvous
from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor import output, proc, server
from mmddp_guard.monitor.proc import FATAL, REQUESTS, STACKS
from mmddp_guard.records import codec, rank_states, ring
from mmddp_guard.records.schema import CLOSED, Call, Ending, Job, Phase, SaveOffer, Site, State

SIZE, TICK = 3, 0.5


class Rank:
    def __init__(self, number, link, folder):
        self.journal, self.process = ring.JournalWriter(), subprocess.Popen(['sleep', '1000000'])
        self.lane = self.journal.add_lane('group 0', tuple(range(SIZE)), None)
        self.cpu_seconds, self.is_working, self.offer, self.received = 0.0, False, None, []
        self.dumps = {name: ring.nameless_file() for name in (FATAL, STACKS, *REQUESTS)}
        self.states, self.save_request = rank_states.RankStateWriter(), None
        ours, theirs = socket.socketpair()
        self.connection = m.MessageConnection(ours)
        coordinator = link.coordinator
        config = m.Config(
            *(number, self.process.pid, Job(dict.fromkeys(range(SIZE), 'node')), coordinator.run),
            *(0, coordinator.endpoint.token, link.socket.detach(), self.journal.descriptor),
            *(self.dumps, 0, None, None, True, str(folder), (), {}),
            rank_states=self.states.descriptor,
        )
        self.monitor = server.Monitor(m.MessageConnection(theirs), config)
        self.journal.begin_step(1)

    def wait_in(self, size=1):
        call = codec.dumps(Call('all_reduce', 'float32', (size,), 'sum', None, ((size,),)))
        self.journal.append(self.lane, call, codec.dumps(Site()), State.WAITING, 0)

    def answer(self):
        for message in self.connection.messages():
            self.received.append(type(message))
            if isinstance(message, m.ProbeRequest):
                self.connection.post(m.ProbeReply(message.progress, Site(), '', '', (), 0, False))
            elif isinstance(message, m.OfferRequest):
                self.connection.post(m.Offered(self.offer))
            elif isinstance(message, m.SaveRequest):
                self.save_request = message


class Cluster:
    def __init__(self, folder, capfd):
        first = rendezvous.listen_for_monitors(0, '127.0.0.1', SIZE)
        others = [rendezvous.connect_to_coordinator(r, first.coordinator) for r in range(1, SIZE)]
        self.ranks = [Rank(number, link, folder) for number, link in enumerate([first, *others])]
        self.now, self.frozen, self.output = 0.0, set(), ''
        self._folder, self._capfd = folder, capfd

    def usage(self, pid, *_):
        return proc.Usage(next(r.cpu_seconds for r in self.ranks if r.process.pid == pid), 0, 0)

    def advance(self, seconds, tick=TICK):
        for _ in range(round(seconds / tick)):
            self.now += tick
            for number, rank in enumerate(self.ranks):
                rank.cpu_seconds += tick * rank.is_working
                if not rank.monitor.is_done and number not in self.frozen:
                    rank.monitor.tick(tick)
                    rank.answer()
        self.output += self._capfd.readouterr().err

    @property
    def verdict(self):
        found = [json.loads(path.read_text()) for path in self._folder.glob('**/verdict.json')]
        return found[0] if found else None

    @property
    def stopped(self):
        return [m.Stop in rank.received for rank in self.ranks]


@pytest.fixture
def cluster(tmp_path, capfd, monkeypatch):
    own = Cluster(tmp_path, capfd)
    monkeypatch.setattr(proc, 'usage', own.usage)
    monkeypatch.setattr(server, '_EXIT_SECONDS', 0)
    # Else a busy disk could pass for a dead one.
    monkeypatch.setattr(output, '_DISK_SECONDS', 300)
    yield own
    for rank in own.ranks:
        rank.process.kill()
        rank.process.wait()


def wait_for_the_last_rank(cluster, in_step, is_working):
    *others, late = cluster.ranks
    late.is_working = is_working
    for rank in () if in_step else cluster.ranks:
        rank.journal.enter(Phase.BETWEEN)
    for rank in others:
        rank.wait_in()


@pytest.mark.parametrize(('in_step', 'is_working'), [(True, True), (True, False), (False, False)])
def test_stuck_rank_is_named_at_warn_after_and_stopped_at_stall_timeout(
    in_step, is_working, cluster
):
    wait_for_the_last_rank(cluster, in_step, is_working)
    cluster.advance(59)
    assert cluster.output == ''
    cluster.advance(11)
    assert cluster.output.count('The job goes on waiting') == 1
    assert 'rank 2' in cluster.output
    cluster.advance(529)
    assert (cluster.verdict, cluster.stopped) == (None, [False] * SIZE)
    cluster.advance(21)
    assert (cluster.verdict['kind'], cluster.verdict['culprits']) == ('stall', [2])
    assert cluster.stopped == [True] * SIZE


def test_rank_that_works_between_steps_only_draws_warnings_at_doubling_times(cluster):
    wait_for_the_last_rank(cluster, in_step=False, is_working=True)
    cluster.advance(1500)
    assert cluster.verdict is None
    assert cluster.output.count('The job goes on waiting') == 5  # 60, 120, 240, 480 and 960 s


def test_time_for_which_the_whole_job_was_suspended_does_not_count(cluster):
    wait_for_the_last_rank(cluster, in_step=True, is_working=False)
    cluster.advance(10)
    cluster.advance(86400, tick=86400)
    cluster.advance(10)
    assert (cluster.verdict, cluster.output) == (None, '')


def test_mismatch_needs_no_timeout(cluster):
    for number, rank in enumerate(cluster.ranks):
        rank.wait_in(size=2 + (number == 1))
    cluster.advance(3, tick=0.1)
    assert (cluster.verdict['kind'], cluster.verdict['culprits']) == ('mismatch', [1])
    assert cluster.output.count(cluster.verdict['summary']) == 1


def test_save_that_never_ends_holds_the_job_up_for_twenty_seconds(cluster):
    for number, rank in enumerate(cluster.ranks):
        rank.wait_in(size=2 + (number == 1))
        rank.offer = SaveOffer(step=7)
    cluster.advance(19, tick=0.1)
    assert [m.SaveRequest in rank.received for rank in cluster.ranks] == [True, False, False]
    assert cluster.stopped == [False] * SIZE
    cluster.advance(6, tick=0.1)
    assert 'rank 0 did not finish saving within 20 s' in cluster.verdict['checkpoint']['text']
    assert cluster.stopped == [True] * SIZE


def test_saver_gets_the_state_of_each_rank_and_of_a_dead_one(cluster):
    for number, rank in enumerate(cluster.ranks):
        rank.offer = SaveOffer(step=7)
        for step in (6, 7, 8) if number != 1 else (6,):
            rank.states.keep(step, f'{number} at {step}'.encode())
    cluster.ranks[2].process.kill()
    cluster.ranks[2].process.wait()
    cluster.advance(5, tick=0.1)
    states = cluster.ranks[0].save_request.rank_states
    assert {r: base64.b64decode(data) for r, data in states.items()} == {0: b'0 at 7', 2: b'2 at 7'}


@pytest.mark.parametrize('frozen', [0, 2], ids=['the coordinator', 'another'])
def test_silent_monitor_is_no_reason_to_stop_a_job_that_moves(frozen, cluster):
    cluster.advance(1)
    cluster.frozen = {frozen}
    for step in range(2, 700):
        for rank in cluster.ranks:
            rank.journal.begin_step(step)
        cluster.advance(1)
    assert (cluster.verdict, cluster.stopped) == (None, [False] * SIZE)


def test_rank_that_has_finished_is_held_while_another_is_inside_a_step(cluster):
    *others, first = cluster.ranks
    first.journal.enter(Phase.BETWEEN)
    first.journal.write(ring.Note.ENDING, Ending(CLOSED))
    cluster.advance(10)
    assert m.Release not in first.received
    for rank in others:
        rank.journal.enter(Phase.BETWEEN)
    cluster.advance(5)
    assert m.Release in first.received
    assert cluster.verdict is None


def test_torchrun_finds_the_culprits_error_file_oldest(cluster, monkeypatch):
    """It shows the oldest as the root cause."""
    written = []
    monkeypatch.setattr(output, 'write_error_file', lambda text, when=None: written.append(when))
    for number, rank in enumerate(cluster.ranks):
        rank.wait_in(size=2 + (number == 1))
    cluster.advance(3, tick=0.1)
    backdated = [when for when in written if when is not None]
    assert (len(written), len(backdated)) == (SIZE, 1)
    assert backdated[0] < time.time() - 1


def test_dead_disk_does_not_hold_up_the_choice_of_who_prints(cluster, monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(output, '_DISK_SECONDS', 0.01)
    monkeypatch.setattr(output.os, 'makedirs', lambda *_, **__: never.wait())
    assert [rank.monitor._writer.claim() for rank in cluster.ranks] == [True, False, False]
    never.set()


@pytest.mark.parametrize(
    ('signalled', 'dies', 'held_for'),
    [([0, 1, 2], False, 0), ([1, 2], False, 1), ([1, 2], True, 4)],
    ids=['the whole job', 'some ranks', 'after a death'],
)
def test_sigterm_is_deferred_only_while_a_save_may_follow(
    signalled, dies, held_for, cluster, monkeypatch
):
    """The first rank's monitor is late with its news, as on a busy machine."""
    survivor, started = cluster.ranks[1], time.time()
    cluster.advance(1, tick=0.1)
    cluster.now = 0
    monkeypatch.setattr(server.time, 'time', lambda: started + cluster.now)
    monkeypatch.setattr('mmddp_guard.monitor.coordinator.Coordinator._act', lambda *_: None)
    for number in signalled:
        file = cluster.ranks[number].dumps['SIGTERM']
        os.write(file, b'stack')
        os.utime(file, (started, started))
    if dies:
        cluster.ranks[0].process.kill()
        cluster.ranks[0].process.wait()
        cluster.frozen = {0}
        cluster.advance(0.5, tick=0.1)
        cluster.frozen = set()
    while m.AllowSigterm not in survivor.received and cluster.now < 10:
        cluster.advance(0.1, tick=0.1)
    assert held_for <= round(cluster.now, 1) <= held_for + 0.5


def test_survivors_of_one_terminated_rank_get_time_to_save(cluster, monkeypatch):
    monkeypatch.setattr(server.time, 'time', lambda: cluster.now)
    monkeypatch.setattr('mmddp_guard.monitor.coordinator.Coordinator._act', lambda *_: None)
    survivor, *_, terminated = cluster.ranks
    cluster.advance(1, tick=0.1)
    for rank in reversed(cluster.ranks):
        os.write(rank.dumps['SIGTERM'], b'stack')
        os.utime(rank.dumps['SIGTERM'], (cluster.now, cluster.now))
        if rank is terminated:
            rank.process.kill()
            rank.process.wait()
            cluster.advance(0.3, tick=0.1)
    cluster.advance(3, tick=0.1)
    assert m.AllowSigterm not in survivor.received
