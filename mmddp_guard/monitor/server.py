"""A monitor's loop: it serves its rank and the coordinator, and copies the journal to disk."""

from __future__ import annotations

import base64
import math
import os
import signal
import socket
import threading
import time
from typing import Callable, Iterable

from mmddp_guard.comm.connection import Acceptor, Connection, wait_for
from mmddp_guard.diagnosis.waits import SETTLED_AFTER
from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor import unfinished
from mmddp_guard.monitor.coordinator import Coordinator
from mmddp_guard.monitor.messages import Detail, MessageConnection
from mmddp_guard.monitor.observer import RankObserver
from mmddp_guard.monitor.output import VerdictWriter, write_error_file
from mmddp_guard.monitor.saving import SavingProgress
from mmddp_guard.monitor.sigterm import SigtermWatch
from mmddp_guard.records import codec, history
from mmddp_guard.records.schema import SILENT_AFTER, Absence, Record, SaveResult, State

_TICK = 0.1
_LONGEST_TICK = 0.5  # a longer gap means that the whole job was suspended
_ANSWER_SECONDS = 0.25
_SAVE_EVERY = 2.0
_EXIT_SECONDS = 0.4
_RAISING_EXIT_SECONDS = 1.5
_DISK_SECONDS = 1.0


def main(descriptor: int, rank_pid: int) -> None:
    """Run a monitor process. ``rank_pid`` is there for whoever reads ``ps``."""
    if os.fork():  # a rank may wait until it has no child left
        os._exit(0)
    # A scheduler signals every process of a job. We stay to record the end, and then leave.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    rank = MessageConnection(socket.socket(fileno=descriptor))
    messages: list[object] = []
    while not messages and not rank.ended:
        _wait([rank], None)
        messages = rank.messages()
    if messages and isinstance(messages[0], m.Config):
        Monitor(rank, messages[0]).run(messages[1:])
        rank.post(m.Goodbye())
    os._exit(0)  # past threads that a dead disk holds


def _wait(
    connections: Iterable[Connection], seconds: float | None, sockets: Iterable[socket.socket] = ()
) -> None:
    live = [connection for connection in connections if not connection.ended]
    wait_for([*live, *sockets], seconds, [connection for connection in live if connection.backlog])


def _use_disk(action: Callable[[], object]) -> None:
    """Run ``action``, but do not wait long for it: a network mount can block for good."""
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(_DISK_SECONDS)


class _Uplink:
    """Holds the connection to a coordinator, and what that coordinator has been told."""

    def __init__(self, link: socket.socket) -> None:
        self.connection = MessageConnection(link)
        self.heartbeat = m.Heartbeat()
        self.progress: int | None = None
        self.sent_at, self.heard_at = -math.inf, 0.0
        self.request: tuple[m.ReportRequest, float] | None = None  # with its deadline


class Monitor:
    """Watches one rank, and serves the coordinator.

    One monitor coordinates. Any that loses it does so itself, so a lost first node is named.
    """

    def __init__(self, rank: MessageConnection, config: m.Config) -> None:
        self._rank, self._number, self._first = rank, config.rank, config.coordinator
        self._job = job = config.job
        self._observer = RankObserver(config, rank)
        self._writer = VerdictWriter(config, self._observer.timings)
        self._times_sent_at, self._times_sent_for = 0.0, 0
        self._clock = self._scanned_at = self._saved_at = 0.0
        self._saved: object = None
        self._has_verdict = self.is_done = self._told_death = self._told_disk = False
        self._sigterm = SigtermWatch(self._observer.process, not config.defers_sigterm)
        self._history = history.History(config.work_dir, config.run, config.rank)
        self._pauser: _Uplink | None = None  # who has paused the rank after a SIGTERM
        self._saving: SavingProgress | None = None
        self._unfinished = ''
        self._terminated_after: int | None = None  # a step for the history, if the job does end
        self._asker: _Uplink | None = None  # whom the rank owes an answer about a checkpoint
        self._may_save = True

        link, is_first = socket.socket(fileno=config.link), self._number == self._first
        self._coordinator = Coordinator(job, len(job.nodes) if is_first else 1)
        ours, theirs = socket.socketpair()
        self._coordinator.add(self._number, MessageConnection(theirs))
        self._local = _Uplink(ours)
        self._remote = None if is_first else _Uplink(link)
        self._acceptor: Acceptor | None = None
        if is_first:
            others = set(job.nodes) - {self._number}
            self._acceptor = Acceptor(
                link, config.token, others, lambda text: self._send(m.WarnOnce('stranger', text))
            )

    def run(self, early: list[object]) -> None:
        """Run the loop until the monitor is done.

        ``early`` came from the rank together with the config.
        """
        self._observer.process.scan()
        last = time.monotonic()
        while not self.is_done:
            now = time.monotonic()
            connections = self.tick(now - last, early)
            last, early = now, []
            if not self.is_done:
                is_busy = self._has_verdict or self._pauser or self._local.heartbeat.urgent
                pause = _TICK / 4 if is_busy else _TICK
                _wait(connections, pause, self._acceptor.sockets() if self._acceptor else ())
        self._flush()
        self._remove_unfinished()

    def tick(self, seconds: float, early: Iterable[object] = ()) -> list[MessageConnection]:
        """Do one round of work, and return the connections to wait for.

        Every timeout counts these seconds.
        """
        seconds, connections = min(seconds, _LONGEST_TICK), [self._rank]
        self._clock += seconds
        self._serve_rank(early)
        self._observer.tick(seconds)
        self._check_rank()
        self._copy_journal()
        if self._remote is not None:
            self._serve(self._remote)
            connections.append(self._remote.connection)
        if self._coordinates():
            for rank, link in self._acceptor.accept(self._clock).items() if self._acceptor else ():
                self._coordinator.add(rank, MessageConnection(link))
            self._coordinator.tick(seconds)
            self._serve(self._local)
            connections += [self._local.connection, *self._coordinator.connections()]
        return connections

    def _coordinates(self) -> bool:
        remote = self._remote
        if remote is None:
            return True
        has_ended, silent_for = remote.connection.ended, self._clock - remote.heard_at
        if not has_ended and silent_for < SILENT_AFTER:
            return False
        if has_ended and self._has_verdict:
            self._kill_rank()
        if has_ended and (self._has_verdict or self._job.starting):
            self.is_done = True
        nodes, absence = self._job.nodes, Absence(has_ended, silent_for)
        beside_it = [rank for rank in nodes if nodes[rank] == nodes[self._first]]
        self._coordinator.unheard = {rank: absence for rank in beside_it if rank != self._number}
        return True

    def _serve_rank(self, early: Iterable[object]) -> None:
        was_open = not self._rank.ended
        for message in [*early, *self._rank.messages()]:
            if isinstance(message, m.ProbeReply):
                self._observer.take_reply(message)
            elif isinstance(message, (m.Offered, m.Saved)):
                self._answer(message)
            elif isinstance(message, (m.LatestStep, m.Paused)) and self._pauser is not None:
                self._pauser.connection.post(message)
            elif isinstance(message, m.HandlerChanged):
                self._sigterm.has_handler = not message.defers_sigterm
            elif isinstance(message, m.SavingThread):
                pid = self._observer.process.pid
                self._saving = SavingProgress(pid, message.thread, self._clock)
            elif isinstance(message, m.Writing):
                self._unfinished = message.path
            elif isinstance(message, m.Quit):
                self.is_done = True
        if was_open and self._rank.ended:
            self._observer.process.check(hung_up=True)

    def _answer(self, message: m.Offered | m.Saved) -> None:
        asker, self._asker = self._asker, None
        if asker is not None:
            asker.connection.post(message)

    def _check_rank(self) -> None:
        observer, seen = self._observer, self._observer.seen
        if self._sigterm.forget_if_trained_on(observer.steps_run):
            self._terminated_after = None
        if self._terminated_after is not None and observer.has_left:
            self._record_termination()
        cannot_answer = seen.death is not None or seen.stopped or seen.holds_gil
        if self._asker is not None and (cannot_answer or not self._may_save):
            obstacle = f'rank {self._number} ended while it was saving'
            self._answer(m.Saved(SaveResult(obstacle=obstacle)))
        if seen.death is not None and not self._told_death:
            self._on_death()
        if self._clock - self._scanned_at >= 1:
            self._scanned_at = self._clock
            observer.process.scan()
            self._report_progress()
            if observer.ignores_ctrl_c():
                self._kill_rank()

    def _report_progress(self) -> None:
        asker, saving = self._asker, self._saving
        if asker is not None and saving is not None and saving.has_advanced(self._clock):
            asker.connection.post(m.SaveProgress())

    def _record_termination(self) -> None:
        step, self._terminated_after = self._terminated_after, None
        if step is not None:
            _use_disk(lambda: self._history.add(history.TERMINATED, step))

    def _remove_unfinished(self) -> None:
        path, self._unfinished = self._unfinished, ''
        if path:
            _use_disk(lambda: unfinished.remove(path))

    def _on_death(self) -> None:
        self._told_death = True
        record = self._observer.record()
        death = record.seen.death
        is_news = not (self._job.starting or self._has_verdict)
        if record.ending is None and death is not None and is_news:
            if record.seen.signalled_at is None:  # torchrun reads this before any verdict is out
                how = death.signal or 'a signal or an exit in compiled code'
                write_error_file(f'rank {self._number} was ended by {how}: see the verdict above.')
            self._observer.process.kill_workers()
        self._remove_unfinished()
        self._saved_at = 0

    def _copy_journal(self) -> None:
        observer, seen = self._observer, self._observer.seen
        if self._writer.disk_error and not self._told_disk:
            self._told_disk = True
            self._send(m.WarnOnce('disk', self._writer.disk_error))
        # Sooner when the rank has just come to rest, which is how a hang begins.
        state = (observer.progress, seen.death, seen.stack) if seen.quiet >= SETTLED_AFTER else None
        pause = _SAVE_EVERY / 4 if state != self._saved else _SAVE_EVERY
        if self._clock - self._saved_at >= pause or not self._saved_at:
            record = observer.recent_record()
            if self._writer.save(record):
                self._saved, self._saved_at = state, self._clock or 1e-9
            self._send_step_times(record)

    def _send_step_times(self, record: Record) -> None:
        """Send the step times to the coordinator.

        That happens less often in a large job, so that the coordinator's load stays the same.
        """
        is_due = self._clock - self._times_sent_at >= max(_SAVE_EVERY, len(self._job.nodes) / 4)
        if is_due and record.step != self._times_sent_for:
            self._times_sent_at, self._times_sent_for = self._clock, record.step
            runs_ahead = any(entry.state is State.QUEUED for entry in record.entries)
            self._send(m.StepTimes(self._observer.timings(), runs_ahead))

    def _send(self, message: object) -> None:
        remote = self._remote
        uplink = self._local if remote is None or remote.connection.ended else remote
        uplink.connection.post(message)

    def _serve(self, uplink: _Uplink) -> None:
        for message in uplink.connection.messages():
            uplink.heard_at = self._clock
            self._handle(uplink, message)
        heartbeat = self._sigterm.describe(self._observer.heartbeat())
        if heartbeat != uplink.heartbeat or self._clock - uplink.sent_at >= 1:
            uplink.heartbeat, uplink.sent_at = heartbeat, self._clock
            uplink.connection.post(heartbeat)
        if uplink.request is not None:
            request, deadline = uplink.request
            is_ready = request.detail is Detail.JOURNAL or not self._observer.awaits_reply
            if is_ready or self._clock >= deadline:
                uplink.request = None
                self._report(uplink, request)

    def _report(self, uplink: _Uplink, request: m.ReportRequest) -> None:
        observer = self._observer
        # First, since a stopped rank has to be woken for its stack, and then moves on.
        record, progress = observer.record(), observer.progress
        if request.detail is not Detail.JOURNAL:
            observer.dump_stack(is_last_chance=request.wake)
            seen = observer.seen
            record.seen = record.seen._replace(
                stack=seen.stack, holds_gil=seen.holds_gil, device_pending=seen.device_pending
            )
        is_unchanged = progress == uplink.progress and record.seen.quiet > 0
        if is_unchanged and request.detail is not Detail.FINAL:
            uplink.connection.post(m.Report(request.number, seen=record.seen))
        else:
            uplink.connection.post(m.Report(request.number, tuple(codec.record_rows(record))))
        uplink.progress = progress if record.seen.quiet > 0 else None

    def _handle(self, uplink: _Uplink, message: object) -> None:
        observer, writer, nodes = self._observer, self._writer, self._job.nodes
        is_alone = uplink is self._local and self._remote is not None  # the coordinator is lost
        if isinstance(message, m.ReportRequest):
            uplink.request = message, self._clock + _ANSWER_SECONDS
            if message.detail is not Detail.JOURNAL:
                observer.probe(device=True)
        elif isinstance(message, m.Warn):
            is_first = self._number == min(r for r in nodes if nodes[r] == nodes[self._number])
            prints = is_first or is_alone
            writer.warn(message.text, prints, observer.record() if message.names_folder else None)
        elif isinstance(message, m.Verdict) and not self._has_verdict:
            self._has_verdict = True
            prints = writer.claim() if is_alone else message.prints
            self._may_save = prints or not is_alone
            observer.process.scan()
            writer.publish(message.document, prints, observer.record())
            uplink.connection.post(m.Published())
        elif isinstance(message, (m.OfferRequest, m.SaveRequest)):
            self._asker = uplink
            if self._may_save:
                self._rank.post(message)
        elif isinstance(message, m.RankStateRequest):
            data = observer.rank_state(message.step)
            uplink.connection.post(m.RankState(base64.b64encode(data).decode()))
        elif isinstance(message, m.CheckpointResult):
            writer.add_checkpoint(message.document)
            uplink.connection.post(m.Published())
        elif isinstance(message, m.Ping) and (self._has_verdict or self._pauser is not None):
            self._rank.post(message)
        elif isinstance(message, (m.Pause, m.PauseAt, m.SigtermResult, m.Resume, m.Terminate)):
            self._handle_termination(uplink, message, is_alone)
        elif isinstance(message, m.Stop):
            self._flush()
            self._kill_rank()
            self.is_done = True
        elif isinstance(message, m.KillRank):
            self._kill_rank()
        elif isinstance(message, m.Release):
            if message.final:
                writer.save(observer.record(), wait=True)
                self.is_done = True
                if writer.disk_error and not self._told_disk:  # in a very short run
                    writer.warn(writer.disk_error, self._number == self._first, None)
            self._rank.post(message)

    def _handle_termination(self, uplink: _Uplink, message: object, is_alone: bool) -> None:
        observer, writer = self._observer, self._writer
        if isinstance(message, m.Pause):
            self._pauser, self._may_save = uplink, not is_alone or writer.claim()
            observer.process.scan()
            self._rank.post(message)
        elif isinstance(message, m.PauseAt):
            self._rank.post(message)
        elif isinstance(message, m.SigtermResult):
            writer.warn(message.text, message.prints and self._may_save, None)
            if message.records and self._may_save:
                self._terminated_after = message.step
            uplink.connection.post(m.Published())
        elif isinstance(message, m.Resume):
            self._pauser = self._asker = None
            self._sigterm.note_resumed(observer.steps_run)
            self._rank.post(message)
        else:
            self._flush()
            self._record_termination()
            self._sigterm.end_rank(self._rank)
            writer.save(observer.record(), wait=True)
            self._told_death = self.is_done = True

    def _kill_rank(self) -> None:
        """Kill the rank and its workers, after a moment in which it may exit by itself."""
        process, record = self._observer.process, self._observer.record()
        process.scan()
        self._rank.post(m.Stop())
        will_raise = bool(record.objection or record.finding) or record.ending is not None
        deadline = time.monotonic() + (_RAISING_EXIT_SECONDS if will_raise else _EXIT_SECONDS)
        while process.death is None and time.monotonic() < deadline and not record.seen.stopped:
            time.sleep(0.005)
            process.check()
        process.kill()
        self._told_death = True
        process.kill_workers()

    def _flush(self) -> None:
        """Send the coordinator's last messages.

        They must be out before it turns to its own rank.
        """
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            unsent = [
                connection for connection in self._coordinator.connections() if connection.backlog
            ]
            if not unsent:
                return
            wait_for((), _TICK, unsent)
            for connection in unsent:
                connection.flush()
