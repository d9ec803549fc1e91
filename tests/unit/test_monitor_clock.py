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
from mmddp_guard.monitor import output, proc, server, sigterm
from mmddp_guard.monitor.proc import FATAL, REQUESTS, STACKS
from mmddp_guard.records import codec, history, rank_states, ring
from mmddp_guard.records.schema import (
    CLOSED,
    Call,
    Ending,
    Job,
    Phase,
    SaveOffer,
    SaveResult,
    Site,
    State,
)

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
                self.connection.post(m.SavingThread(1))
            elif isinstance(message, m.Pause):
                self.connection.post(m.LatestStep(self.journal.step))
            elif isinstance(message, m.PauseAt):
                self.paused_at = message.step
                self.connection.post(m.Paused(message.step))

    def signal(self, when):
        os.write(self.dumps['SIGTERM'], b'stack')
        os.utime(self.dumps['SIGTERM'], (when, when))

    def kill(self):
        self.process.kill()
        self.process.wait()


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
    monkeypatch.setattr(sigterm, '_OBEY_SECONDS', 0)
    monkeypatch.setattr(server, '_DISK_SECONDS', 300)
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


def test_save_without_progress_holds_the_job_up_for_twenty_seconds(cluster):
    for number, rank in enumerate(cluster.ranks):
        rank.wait_in(size=2 + (number == 1))
        rank.offer = SaveOffer(step=7)
    cluster.advance(19, tick=0.1)
    assert [m.SaveRequest in rank.received for rank in cluster.ranks] == [True, False, False]
    assert cluster.stopped == [False] * SIZE
    cluster.advance(6, tick=0.1)
    assert 'on rank 0 made no progress for 20 s' in cluster.verdict['checkpoint']['text']
    assert cluster.stopped == [True] * SIZE


@pytest.mark.parametrize(
    ('counter', 'waits_for_disk', 'goes_on'),
    [
        ('written', False, True),
        ('page_faults', False, True),
        ('wakeups', True, True),
        ('wakeups', False, False),
        ('ticks', False, False),
    ],
    ids=['writing', 'copying', 'fsync', 'polling', 'spinning'],
)
def test_save_goes_on_while_it_makes_progress(
    counter, waits_for_disk, goes_on, cluster, monkeypatch
):
    def work(*_):
        return proc.ThreadWork(waits_for_disk=waits_for_disk, **{counter: cluster.now})

    monkeypatch.setattr(proc, 'thread_work', work)
    for number, rank in enumerate(cluster.ranks):
        rank.wait_in(size=2 + (number == 1))
        rank.offer = SaveOffer(step=7)
    cluster.advance(120)
    assert cluster.stopped == [not goes_on] * SIZE
    assert ('made no progress' in cluster.output) != goes_on


def test_line_says_why_when_no_rank_can_save(cluster):
    for number, rank in enumerate(cluster.ranks):
        rank.wait_in(size=2 + (number == 1))
        rank.answer = lambda: None
    while cluster.verdict is None:
        cluster.advance(0.1, tick=0.1)
    for rank in cluster.ranks:
        rank.kill()
    cluster.advance(3, tick=0.1)
    assert cluster.output.count('no emergency checkpoint: no rank could answer') == 1


def test_saver_gets_the_state_of_each_rank_and_of_a_dead_one(cluster):
    for number, rank in enumerate(cluster.ranks):
        rank.offer = SaveOffer(step=7)
        for step in (6, 7, 8) if number != 1 else (6,):
            rank.states.keep(step, f'{number} at {step}'.encode())
    cluster.ranks[2].kill()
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


def advance_until_saving(cluster):
    """Return the seconds that passed until the ranks were told to pause."""
    for rank in cluster.ranks:
        rank.offer = SaveOffer(step=7)
    started = cluster.now
    while m.Pause not in cluster.ranks[0].received and cluster.now < started + 10:
        cluster.advance(0.1, tick=0.1)
    waited = round(cluster.now - started, 1)
    cluster.advance(3, tick=0.1)
    return waited


@pytest.mark.parametrize(
    ('signalled', 'frozen', 'held_for', 'who'),
    [([0, 1, 2], [], 0, 'the job'), ([1, 2], [], 1, 'ranks 1,2'), ([0, 1], [2], 4, 'ranks 0,1')],
    ids=['the whole job', 'some ranks', 'with a silent peer'],
)
def test_sigterm_saves_and_terminates(signalled, frozen, held_for, who, cluster, tmp_path):
    cluster.ranks[1].journal.begin_step(7)
    cluster.advance(1, tick=0.1)
    cluster.frozen = set(frozen)
    cluster.advance(4, tick=0.1)
    for number in signalled:
        cluster.ranks[number].signal(1000)
    assert held_for <= advance_until_saving(cluster) <= held_for + 0.5
    ranks = [rank for number, rank in enumerate(cluster.ranks) if number not in frozen]
    assert {rank.paused_at for rank in ranks} == {8}
    assert [rank.process.poll() for rank in ranks] == [None] * len(ranks)
    ranks[0].connection.post(m.Saved(SaveResult('file', 'command', 7)))
    cluster.advance(1, tick=0.1)
    assert all(rank.process.wait(60) for rank in ranks)
    assert cluster.output.strip() == (
        f'mmddp_guard: {who} got SIGTERM. Saved step 7 to file\n  Resume with: command'
    )
    (event,) = history.read(next(tmp_path.glob('mmddp_guard/*')))
    assert (event.kind, event.step, cluster.verdict) == (history.TERMINATED, 7, None)


def test_sigterm_after_a_death_is_a_crash(cluster):
    """The dead rank's monitor is late with its news, as on a busy machine."""
    *survivors, dead = cluster.ranks
    cluster.advance(1, tick=0.1)
    dead.kill()
    cluster.frozen = {2}
    for rank in survivors:
        rank.signal(time.time())
    cluster.advance(0.5, tick=0.1)
    cluster.frozen = set()
    advance_until_saving(cluster)
    assert (cluster.verdict['kind'], cluster.verdict['culprits']) == ('crash', [2])
    assert m.SaveRequest in survivors[0].received
    assert not {m.Pause, m.AllowSigterm}.intersection(survivors[0].received)


@pytest.mark.parametrize(('later', 'ends'), [(0.5, False), (1.5, True)])
def test_second_sigterm_ends_the_job_unless_it_is_the_launchers_copy(later, ends, cluster):
    cluster.advance(1, tick=0.1)
    for rank in cluster.ranks:
        rank.signal(1000)
    advance_until_saving(cluster)
    cluster.ranks[1].signal(1000 + later)
    cluster.advance(1, tick=0.1)
    assert [rank.monitor.is_done for rank in cluster.ranks] == [ends] * SIZE
    assert ('No emergency checkpoint: a second signal' in cluster.output) == ends


def test_program_that_runs_on_without_steps_is_not_saved_and_is_judged_again(cluster):
    for rank in cluster.ranks:
        rank.connection.post(m.HandlerChanged(False))
        rank.answer = lambda rank=rank: rank.received.extend(map(type, rank.connection.messages()))
        rank.signal(1000)
    cluster.advance(25)
    assert 'no rank began a step within 20 s' in cluster.output
    assert all(m.Resume in r.received and m.OfferRequest not in r.received for r in cluster.ranks)
    for number, rank in enumerate(cluster.ranks):
        rank.wait_in(size=2 + (number == 1))
    cluster.advance(5, tick=0.1)
    assert cluster.verdict['kind'] == 'mismatch'
