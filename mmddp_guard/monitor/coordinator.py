"""Gathers the ranks' records when something looks wrong, and decides for the whole job."""

from __future__ import annotations

import dataclasses
import math

from mmddp_guard.diagnosis import stragglers, verdict
from mmddp_guard.diagnosis.judge import Judgement, judge
from mmddp_guard.diagnosis.waits import Delay
from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor import termination
from mmddp_guard.monitor.messages import Detail, MessageConnection
from mmddp_guard.monitor.saving import SaveCoordinator
from mmddp_guard.monitor.termination import Termination
from mmddp_guard.records import codec
from mmddp_guard.records.schema import (
    INTERRUPTED,
    SILENT_AFTER,
    Absence,
    Absences,
    Finding,
    Job,
    Record,
    SaveResult,
    Timing,
)
from mmddp_guard.wording import name_ranks

_REPORT_SECONDS = 1.5  # then it goes ahead without those that have not answered
_STARTING_SECONDS = 10.0
_LINGER_SECONDS = 2.0
_LEFT_WAITING_SECONDS = 3.0
_PUBLISH_SECONDS = 5.0


class _Member:
    def __init__(self, connection: MessageConnection, clock: float) -> None:
        self.connection, self.heard_at = connection, clock
        self.heartbeat = m.Heartbeat()
        self.record: Record | None = None
        self.answered = -1
        self.left_at = math.inf
        self.released = self.published = False
        self.has_new_sigterm = False  # which no termination has dealt with


class Coordinator:
    """Gathers the ranks' records when something looks wrong, and decides for the whole job.

    Healthy ranks send only a heartbeat, so the cost does not grow with their collectives.

    It knows no clock but the seconds that ``tick`` is given.

    Attributes:
        unheard: ranks that are absent although they were never members.
    """

    def __init__(self, job: Job, expected: int) -> None:
        self.unheard: Absences = {}
        self._job, self._expected = job, expected
        self._members: dict[int, _Member] = {}
        self._clock = self._requested_at = self._pinged_at = 0.0
        self._request = 0
        self._detail: Detail | None = None  # of the request that is open
        self._heartbeats_at_request: list[m.Heartbeat] = []
        self._suspected_at = self._left_waiting_at = self._published_at = math.inf
        self._next_warning, self._waited, self._told_timeout = job.warn_after, 0.0, False
        self._warned: set[str] = set()
        self._timings: dict[int, tuple[Timing, ...]] = {}
        self._is_over = False
        self._finding: Finding | None = None  # published, and no checkpoint has been asked for
        self._saving: SaveCoordinator | None = None
        self._sigterm_at = math.inf
        self._termination: Termination | None = None

    def add(self, rank: int, connection: MessageConnection) -> None:
        self._members[rank] = _Member(connection, self._clock)

    def connections(self) -> list[MessageConnection]:
        return [member.connection for member in self._members.values()]

    def tick(self, seconds: float) -> None:
        self._clock += seconds
        for rank, member in self._members.items():
            for message in member.connection.messages():
                try:
                    self._handle(rank, member, message)
                except codec.MALFORMED:
                    member.connection.ended = True
        if self._is_over:
            return
        if self._clock - self._pinged_at >= 1:
            self._pinged_at = self._clock
            self._tell_all(m.Ping())
        if self._termination is not None:
            self._follow_termination(self._termination, seconds)
        elif self._saving is not None:
            self._follow_saving(self._saving, seconds)
        elif self._published_at < math.inf:
            self._stop_once_published()
        elif self._yields_to_sigterm():
            self._detail = None
        elif self._detail is not None:
            self._judge_reports(self._detail)
        elif self._is_request_due():
            self._request_reports(Detail.PROBE if self._needs_probing() else Detail.JOURNAL)

    def _handle(self, rank: int, member: _Member, message: object) -> None:
        member.heard_at = self._clock
        if isinstance(message, m.Heartbeat):
            if message.got_sigterm and not member.heartbeat.got_sigterm:
                member.has_new_sigterm = True
                self._sigterm_at = min(self._sigterm_at, self._clock)
            member.heartbeat = message
        elif isinstance(message, m.Report):
            if message.seen is None:
                member.record = codec.record_from_rows(message.rows)
            elif member.record is not None:
                member.record = dataclasses.replace(member.record, seen=message.seen)
            member.answered = message.request
        elif isinstance(message, m.Published):
            member.published = True
        elif isinstance(message, m.WarnOnce):
            self._warn_once(*message)
        elif isinstance(message, m.StepTimes) and 'straggler' not in self._warned:
            self._timings[rank] = message.timings
            if len(self._timings) == self._expected:
                timings, self._timings = self._timings, {}
                straggler = stragglers.find(timings, message.host_runs_ahead)
                if straggler is not None:
                    self._warn_once('straggler', f'mmddp_guard: {straggler.describe()}')
        elif self._termination is not None:
            self._termination.handle(rank, message)
        elif self._saving is not None:
            self._saving.handle(rank, message)

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._tell_all(m.Warn(text))

    def _tell(self, rank: int, message: object) -> None:
        self._members[rank].connection.post(message)

    def _tell_all(self, message: object) -> None:
        for rank in self._members:
            self._tell(rank, message)

    def _reachable(self) -> dict[int, _Member]:
        return {
            rank: member
            for rank, member in self._members.items()
            if not member.connection.ended and self._clock - member.heard_at < SILENT_AFTER
        }

    def _heartbeats(self) -> list[m.Heartbeat]:
        return [member.heartbeat for member in self._reachable().values()]

    def _is_request_due(self) -> bool:
        beats, since = self._heartbeats(), self._clock - self._requested_at
        is_urgent, has_changed = any(b.urgent for b in beats), beats != self._heartbeats_at_request
        if not (is_urgent or any(b.waiting for b in beats) or all(b.overdue for b in beats)):
            self._suspected_at = math.inf
            self._warn(None)
            return False
        if self._suspected_at < math.inf or (has_changed and is_urgent):
            return since >= 0.05 or self._suspected_at == math.inf
        return since >= (0.1 if has_changed else min(max(self._waited / 10, 0.2), 1))

    def _needs_probing(self) -> bool:
        is_incomplete = self.unheard or len(self._reachable()) < len(self._members)
        beats = self._heartbeats()
        # At start-up, only a GPU shows whether it still waits for a rank that has failed.
        may_be_left_waiting = self._job.starting and any(beat.failed for beat in beats)
        return bool(is_incomplete) or may_be_left_waiting or any(beat.overdue for beat in beats)

    def _request_reports(self, detail: Detail, wake: bool = False) -> None:
        self._request, self._detail = self._request + 1, detail
        self._requested_at, self._heartbeats_at_request = self._clock, self._heartbeats()
        for rank in self._reachable():
            self._tell(rank, m.ReportRequest(self._request, detail, wake))

    def _judge_reports(self, detail: Detail) -> None:
        is_complete = all(member.answered == self._request for member in self._reachable().values())
        if len(self._members) < self._expected and self._clock < _STARTING_SECONDS:
            self._detail = None  # a monitor that is still starting may have the crucial record
            return
        if not is_complete and self._clock - self._requested_at < _REPORT_SECONDS:
            return
        records: dict[int, Record] = {}
        absences = dict(self.unheard)
        for rank, member in self._members.items():
            is_settled = member.record is not None and member.record.has_left
            if member.record is not None and (member.answered == self._request or is_settled):
                records[rank] = member.record
            else:
                absences[rank] = Absence(member.connection.ended, self._clock - member.heard_at)
        self._detail = None
        if not is_complete and self._suspected_at == math.inf:
            self._suspected_at = self._clock  # one more try, as on a machine that is overloaded
            return
        self._act(judge(records, absences, self._job), records, detail)

    def _act(self, judgement: Judgement, records: dict[int, Record], detail: Detail) -> None:
        finding = judgement.verdict
        if finding is None:
            self._suspected_at = math.inf
            self._warn(judgement.delay, detail)
            self._kill_left_waiting(judgement.left_waiting)
            self._release(records)
            return
        self._suspected_at = min(self._suspected_at, self._clock)
        if detail < Detail.FINAL and self._clock - self._suspected_at < _time_to_settle(finding):
            return
        if detail < Detail.FINAL and finding.kind != 'crash':
            self._request_reports(Detail.FINAL, wake=finding.kind == 'stall')
        else:
            self._publish(finding, records)

    def _warn(self, delay: Delay | None, detail: Detail = Detail.JOURNAL) -> None:
        waited = 0.0 if delay is None else delay.waited
        if waited < self._waited / 2:
            self._next_warning, self._told_timeout = self._job.warn_after, False
        self._waited = waited
        if delay is None:
            return
        is_urgent = delay.near_timeout and not self._told_timeout
        if waited < self._next_warning and not is_urgent:
            return
        if detail is Detail.JOURNAL:
            self._request_reports(Detail.PROBE)
            return
        self._next_warning = max(self._next_warning, 2 * waited)
        self._told_timeout = delay.near_timeout
        text = verdict.render(delay.finding, 'The job goes on waiting.')
        self._tell_all(m.Warn(text, names_folder=True))

    def _kill_left_waiting(self, ranks: tuple[int, ...]) -> None:
        self._left_waiting_at = min(self._left_waiting_at, self._clock) if ranks else math.inf
        if self._clock - self._left_waiting_at >= _LEFT_WAITING_SECONDS:
            self._left_waiting_at = math.inf
            text = f'mmddp_guard: ending {name_ranks(ranks)}, left waiting by an interrupted rank.'
            self._tell_all(m.Warn(text))
            for rank in ranks:
                self._tell(rank, m.KillRank())

    def _release(self, records: dict[int, Record]) -> None:
        """Let the ranks that have ended exit.

        A rank that leaves is held for a moment: it must exit non-zero if others miss it.
        """
        present = {
            rank: member for rank, member in self._members.items() if not member.connection.ended
        }
        if all(rank in records and records[rank].has_left for rank in present):
            self._is_over = True
            self._tell_all(m.Release(final=True))
            return
        is_training = any(beat.in_step for beat in self._heartbeats())
        for rank, member in present.items():
            ending = records[rank].ending if rank in records else None
            if ending is not None and not member.released:
                member.left_at = min(member.left_at, self._clock)
                is_free = (
                    not is_training or records[rank].unordered or self._left_waiting_at < math.inf
                )
                if ending.how == INTERRUPTED or (
                    is_free and self._clock - member.left_at >= _LINGER_SECONDS
                ):
                    member.released = True
                    self._tell(rank, m.Release(final=False))

    def _publish(self, finding: Finding, records: dict[int, Record]) -> None:
        text = verdict.render(finding, verdict.stopping(self._job))
        document = verdict.as_json(finding, text, self._job, records)
        self._published_at, self._finding = self._clock, None if self._job.starting else finding
        printers = self._printers()  # the others get the little that they need
        for rank, member in self._members.items():
            prints = rank in printers
            rank_document = document if prints else {**document, 'ranks': []}
            member.connection.post(m.Verdict(rank_document, prints))

    def _printers(self) -> list[int]:
        """Return the one rank on each node whose monitor prints."""
        printers: dict[str, int] = {}
        for rank in sorted(self._reachable()):
            printers.setdefault(self._job.nodes[rank], rank)
        return list(printers.values())

    def _await_publishing(self) -> None:
        self._published_at = self._clock
        for member in self._members.values():
            member.published = False

    def _is_published(self) -> bool:
        is_done = all(member.published for member in self._reachable().values())
        return is_done or self._clock - self._published_at >= _PUBLISH_SECONDS

    def _stop_once_published(self) -> None:
        """Save or stop the job once every monitor has published the verdict.

        No rank exits before, since its launcher would end the others and report in our place.
        """
        if not self._is_published():
            return
        finding, self._finding = self._finding, None
        if finding is None:
            self._is_over = True
            self._tell_all(m.Stop())
        else:
            self._saving = SaveCoordinator(finding, self._reachable(), self._tell)

    def _follow_saving(self, attempt: SaveCoordinator, seconds: float) -> None:
        if any(beat.must_end for beat in self._heartbeats()):
            attempt.give_up(termination.HURRIED)
        if not attempt.is_over(seconds, self._reachable()):
            return
        self._saving, outcome = None, attempt.outcome
        if outcome is not None:
            document = verdict.checkpoint_as_json(outcome, self._node_of(outcome), attempt.replay)
            self._await_publishing()
            self._tell_all(m.CheckpointResult(document))

    def _node_of(self, outcome: SaveResult | None) -> str:
        """Return the node that has the file, if the job has several."""
        nodes = self._job.nodes
        if outcome is None or outcome.rank is None or len(set(nodes.values())) == 1:
            return ''
        return nodes[outcome.rank]

    def _yields_to_sigterm(self) -> bool:
        """Begin the termination if it is due, and return whether SIGTERM suspends judging.

        Only a fault from before the signal still gets a verdict.
        """
        if self._sigterm_at == math.inf:
            return False
        beats = {rank: member.heartbeat for rank, member in self._reachable().items()}
        is_incomplete = bool(self.unheard) or len(beats) < self._expected
        has_fault = (
            is_incomplete
            or self._suspected_at < math.inf
            or any(beat.failed for beat in beats.values())
        )
        if self._clock - self._sigterm_at < termination.seconds_to_wait(beats, has_fault):
            return not has_fault
        self._termination = Termination(beats, self._tell)
        return True

    def _follow_termination(self, attempt: Termination, seconds: float) -> None:
        if self._published_at == math.inf:
            beats = {rank: member.heartbeat for rank, member in self._reachable().items()}
            if attempt.is_over(seconds, beats):
                self._publish_termination(attempt)
        elif self._is_published():
            self._is_over, self._termination = attempt.ends_job, None
            self._sigterm_at = self._published_at = self._suspected_at = math.inf
            for member in self._members.values():
                member.has_new_sigterm = False
            self._tell_all(m.Terminate() if attempt.ends_job else m.Resume())

    def _publish_termination(self, attempt: Termination) -> None:
        signalled = [rank for rank, member in self._members.items() if member.has_new_sigterm]
        who = 'the job' if len(signalled) == len(self._job.nodes) else name_ranks(signalled)
        outcome = attempt.saving.outcome if attempt.saving is not None else None
        text = verdict.after_sigterm(who, outcome, self._node_of(outcome))
        printers = self._printers()
        step = attempt.step if outcome is None or outcome.step is None else outcome.step
        self._await_publishing()
        for rank in self._members:
            self._tell(rank, m.SigtermResult(text, step, rank in printers, rank in printers[:1]))


def _time_to_settle(finding: Finding) -> float:
    if finding.provisional:
        return 0.3 if finding.culprits else 0.8
    # Ranks that are killed together die within moments of each other.
    return 0.05 if finding.kind == 'crash' else 0
