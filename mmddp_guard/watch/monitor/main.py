"""The monitor's loop: it serves its rank, the leader, and the copy of the journal on disk."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import time
from typing import Any

from mmddp_guard.diagnosis import codec
from mmddp_guard.diagnosis.records import SILENT_AFTER, Absence, Record, State
from mmddp_guard.diagnosis.waits import SETTLED_AFTER
from mmddp_guard.watch.monitor.door import Door
from mmddp_guard.watch.monitor.leader import FINAL, PLAIN, Leader
from mmddp_guard.watch.monitor.lookout import Lookout
from mmddp_guard.watch.monitor.outlets import Outlets, write_error_file
from mmddp_guard.watch.monitor.reprieve import Reprieve
from mmddp_guard.watch.wire import Message, Wire

_TICK = 0.1
_LONGEST_TICK = 0.5  # a longer gap means that the whole job was suspended
_ANSWER_SECONDS = 0.25
_SAVE_EVERY = 2.0
_EXIT_SECONDS = 0.4
_RAISING_EXIT_SECONDS = 1.5


def main(descriptor: int, rank_pid: int) -> None:
    """``rank_pid`` is there for whoever reads ``ps``."""
    if os.fork():  # a rank may wait until it has no child left
        os._exit(0)
    # A scheduler signals every process of a job. We stay to record the end, and then leave.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    rank = Wire(socket.socket(fileno=descriptor))
    messages: list[Message] = []
    while not messages and not rank.ended:
        _await([rank], None)
        messages = rank.receive()
    if messages:
        Monitor(rank, messages[0]).run(messages[1:])
        rank.send({'type': 'bye'})
    os._exit(0)  # past threads that a dead disk holds


def _await(sources: list[Any], seconds: float | None) -> None:
    poller = select.poll()
    for source in sources:
        if not getattr(source, 'ended', False):
            poller.register(
                source, select.POLLIN | select.POLLOUT * getattr(source, 'has_backlog', 0)
            )
    poller.poll(None if seconds is None else 1000 * seconds)


class _Uplink:
    """The way to a leader, and what that leader has been told."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.pulse: Message = {}
        self.progress: int | None = None
        self.pulsed_at = self.heard_at = 0.0
        self.look: tuple[Message, float] | None = None  # with the time by which to answer


class Monitor:
    """One monitor leads. Any that loses it leads itself, so a lost first node is named too."""

    def __init__(self, rank: Wire, brief: Message) -> None:
        self._rank, self._number, self._first = rank, brief['rank'], brief['leader']
        self._job = job = codec.job(brief['job'])
        self._lookout = Lookout(brief, job, rank)
        self._outlets = Outlets(brief, job, self._lookout.timings)
        self._paced_at, self._paced_step = 0.0, 0
        self._clock = self._surveyed_at = self._saved_at = 0.0
        self._saved: Any = None
        self._has_verdict = self._is_done = self._told_death = self._told_disk = False
        self._reprieve = Reprieve() if brief['defers_sigterm'] else None
        self._asker: _Uplink | None = None  # whom the rank owes an answer about a checkpoint
        self._may_save = True

        link = None if brief['link'] is None else socket.socket(fileno=brief['link'])
        leads = self._number == self._first
        self._leader = Leader(job, len(job.nodes) if leads and link else 1)
        ours, theirs = socket.socketpair()
        self._leader.admit(self._number, Wire(theirs))
        self._own = _Uplink(Wire(ours))
        self._remote = _Uplink(Wire(link)) if link and not leads else None
        self._door = None
        if link and leads:
            others = set(job.nodes) - {self._number}
            self._door = Door(link, brief['token'], others, lambda t: self._complain('door', t))

    def run(self, early: list[Message]) -> None:
        last = time.monotonic()
        self._lookout.process.survey()
        while not self._is_done:
            now = time.monotonic()
            seconds, last = min(now - last, _LONGEST_TICK), now
            self._clock += seconds
            self._serve_rank(early)
            early = []
            self._lookout.tick(seconds)
            self._keep_house()
            if self._remote is not None:
                self._serve(self._remote)
            sources: list[Any] = [self._rank, *filter(None, [self._remote and self._remote.wire])]
            if self._leads():
                for rank, wire in self._door.admit(self._clock) if self._door else ():
                    self._leader.admit(rank, wire)
                self._leader.tick(seconds)
                self._serve(self._own)
                sources += [self._own.wire, *(m.wire for m in self._leader.members.values())]
                sources += self._door.sockets() if self._door else []
            if not self._is_done:
                is_urgent = self._has_verdict or self._own.pulse.get('attention')
                _await(sources, _TICK / 4 if is_urgent else _TICK)
        self._flush()

    def _leads(self) -> bool:
        remote = self._remote
        if remote is None:
            return True
        silent_for = self._clock - remote.heard_at
        if not remote.wire.ended and silent_for < SILENT_AFTER:
            return False
        if remote.wire.ended and self._has_verdict:
            self._stop_rank()
        if remote.wire.ended and self._job.starting:
            self._is_done = True
        nodes, absence = self._job.nodes, Absence(remote.wire.ended, silent_for)
        beside_it = [rank for rank in nodes if nodes[rank] == nodes[self._first]]
        self._leader.unheard = {rank: absence for rank in beside_it if rank != self._number}
        return True

    def _serve_rank(self, early: list[Message]) -> None:
        was_open = not self._rank.ended
        self._rank.flush()
        for message in [*early, *self._rank.receive()]:
            if message['type'] == 'probed':
                self._lookout.take_answer(message)
            elif message['type'] == 'job':
                self._job = self._job._replace(**message['changes'])
                self._leader.job = self._outlets.job = self._job
            elif message['type'] in ('offered', 'saved'):
                self._answer(message)
            elif message['type'] == 'quit':
                self._is_done = True
        if was_open and self._rank.ended:
            self._lookout.process.check(hung_up=True)

    def _answer(self, message: Message) -> None:
        asker, self._asker = self._asker, None
        if asker is not None:
            asker.wire.send(message)

    def _mind_sigterm(self, reprieve: Reprieve) -> None:
        process, now = self._lookout.process, time.time()
        signalled_at = process.signalled_at('SIGTERM')
        if signalled_at is not None and reprieve.is_ignored(signalled_at, now):
            process.kill_for_sigterm()
        elif signalled_at is not None and reprieve.is_over(signalled_at, now):
            self._rank.send({'type': 'terminate'})

    def _keep_house(self) -> None:
        lookout, seen = self._lookout, self._lookout.seen
        if self._reprieve is not None and not self._has_verdict and seen.death is None:
            self._mind_sigterm(self._reprieve)
        cannot_answer = seen.death is not None or seen.stopped or seen.holds_gil
        if self._asker is not None and (cannot_answer or not self._may_save):
            failure = {'obstacle': f'rank {self._number} ended while it was saving'}
            self._answer({'type': 'saved', 'outcome': failure})
        if seen.death is not None and not self._told_death:
            self._on_death()
        if self._clock - self._surveyed_at >= 1:
            self._surveyed_at = self._clock
            lookout.process.survey()
            if lookout.ignores_ctrl_c():
                self._end_rank()
        if self._outlets.disk_error and not self._told_disk:
            self._told_disk = True
            self._complain('disk', self._outlets.disk_error)
        # Sooner when the rank has just come to rest, which is how a hang begins.
        state = (lookout.progress, seen.death, seen.stack) if seen.quiet >= SETTLED_AFTER else None
        pause = _SAVE_EVERY / 4 if state != self._saved else _SAVE_EVERY
        is_due = self._clock - self._saved_at >= pause or not self._saved_at
        if is_due:
            record = lookout.glimpse()
            if self._outlets.save(record):
                self._saved, self._saved_at = state, self._clock or 1e-9
            self._send_pace(record)

    def _send_pace(self, record: Record) -> None:
        """Less often in a large job, so that the leader's load stays the same."""
        is_due = self._clock - self._paced_at >= max(_SAVE_EVERY, len(self._job.nodes) / 4)
        if is_due and record.step != self._paced_step:
            self._paced_at, self._paced_step = self._clock, record.step
            runs_ahead = any(entry.state is State.QUEUED for entry in record.entries)
            self._send({'type': 'pace', 'rows': self._lookout.timings(), 'ahead': runs_ahead})

    def _on_death(self) -> None:
        self._told_death = True
        record = self._lookout.record()
        death = record.seen.death
        is_news = not (self._job.starting or self._has_verdict)
        if record.ending is None and death is not None and is_news:
            if record.seen.signalled_at is None:  # torchrun reads this before any verdict is out
                how = death.signal or 'a signal or an exit in compiled code'
                write_error_file(f'rank {self._number} was ended by {how}: see the verdict above.')
            self._lookout.process.clear_away()
        self._saved_at = 0

    def _complain(self, subject: str, text: str) -> None:
        self._send({'type': 'complaint', 'subject': subject, 'text': text})

    def _send(self, message: Message) -> None:
        uplink = self._own if self._remote is None or self._remote.wire.ended else self._remote
        uplink.wire.send(message)

    def _serve(self, uplink: _Uplink) -> None:
        uplink.wire.flush()
        for message in uplink.wire.receive():
            uplink.heard_at = self._clock
            self._obey(uplink, message)
        pulse = self._lookout.pulse()
        if pulse != uplink.pulse or self._clock - uplink.pulsed_at >= 1:
            uplink.pulse, uplink.pulsed_at = pulse, self._clock
            uplink.wire.send(pulse)
        if uplink.look is not None:
            look, deadline = uplink.look
            if look['depth'] == PLAIN or not self._lookout.awaits_answer or self._clock >= deadline:
                uplink.look = None
                self._report(uplink, look)

    def _report(self, uplink: _Uplink, look: Message) -> None:
        lookout = self._lookout
        # First, since a stopped rank has to be woken for its stack, and then moves on.
        record, progress = lookout.record(), lookout.progress
        if look['depth'] != PLAIN:
            lookout.insist(before_the_end=look['wake'])
            seen = lookout.seen
            record.seen = record.seen._replace(
                stack=seen.stack, holds_gil=seen.holds_gil, device_pending=seen.device_pending
            )
        report: Message = {'type': 'report', 'look': look['look']}
        if progress == uplink.progress and record.seen.quiet > 0 and look['depth'] != FINAL:
            report['seen'] = codec.plain(record.seen)
        else:
            report['rows'] = codec.record_rows(record)
        uplink.progress = progress if record.seen.quiet > 0 else None
        uplink.wire.send(report)

    def _obey(self, uplink: _Uplink, message: Message) -> None:
        kind, lookout = message['type'], self._lookout
        is_alone = uplink is self._own and self._remote is not None
        if kind == 'look':
            uplink.look = message, self._clock + _ANSWER_SECONDS
            if message['depth'] != PLAIN:
                lookout.ask(device=True)
        elif kind == 'warn':
            nodes = self._job.nodes
            speaks = self._number == min(r for r in nodes if nodes[r] == nodes[self._number])
            record = lookout.record() if message['names_folder'] else None
            self._outlets.warn(message['text'], speaks, record)
        elif kind == 'verdict' and not self._has_verdict:
            self._has_verdict = True
            speaks = self._outlets.claim() if is_alone else message['speaks']
            self._may_save = speaks or not is_alone
            lookout.process.survey()
            self._outlets.publish(message['verdict'], speaks, lookout.record())
            uplink.wire.send({'type': 'published'})
        elif kind in ('offer', 'save'):
            self._asker = uplink
            if self._may_save:
                self._rank.send(message)
        elif kind == 'checkpoint':
            self._outlets.add_checkpoint(message['checkpoint'])
            uplink.wire.send({'type': 'published'})
        elif kind == 'peer died' and self._reprieve is not None:
            self._reprieve.peer_died_at = min(self._reprieve.peer_died_at, time.time())
        elif kind == 'stop':
            self._flush()
            self._stop_rank()
        elif kind == 'end':
            self._end_rank()
        elif kind == 'release':
            if message['final']:
                self._outlets.save(lookout.record(), wait=True)
                self._is_done = True
                if self._outlets.disk_error and not self._told_disk:  # in a very short run
                    self._outlets.warn(self._outlets.disk_error, self._number == self._first, None)
            self._rank.send(message)

    def _stop_rank(self) -> None:
        self._end_rank()
        self._is_done = True

    def _end_rank(self) -> None:
        process, record = self._lookout.process, self._lookout.record()
        process.survey()
        self._rank.send({'type': 'stop'})
        will_raise = bool(record.objection or record.finding) or record.ending is not None
        deadline = time.monotonic() + (_RAISING_EXIT_SECONDS if will_raise else _EXIT_SECONDS)
        while process.death is None and time.monotonic() < deadline and not record.seen.stopped:
            time.sleep(0.005)
            process.check()
        process.send(signal.SIGKILL)
        self._told_death = True
        process.clear_away()

    def _flush(self) -> None:
        """The leader's last words must be out before it turns to its own rank."""
        wires = [member.wire for member in self._leader.members.values()]
        deadline = time.monotonic() + 1
        while any(wire.has_backlog for wire in wires) and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                _await([wire for wire in wires if wire.has_backlog], _TICK)
            for wire in wires:
                wire.flush()
