"""Gathers the ranks' records when something looks wrong, and decides for the whole job."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from mmddp_guard.diagnosis import codec, salvage, stragglers, verdict
from mmddp_guard.diagnosis.judge import Judgement, judge
from mmddp_guard.diagnosis.records import (
    INTERRUPTED,
    SILENT_AFTER,
    Absence,
    Absences,
    Finding,
    Job,
    Record,
)
from mmddp_guard.diagnosis.stall import Delay
from mmddp_guard.diagnosis.wording import name_ranks
from mmddp_guard.watch.monitor.salvage import Salvage
from mmddp_guard.watch.wire import Message, Wire

PLAIN, PROBING, FINAL = range(3)  # how deep a look goes

_LOOK_SECONDS = 1.5  # then it goes ahead without those that have not answered
_STARTING_SECONDS = 10.0
_LINGER_SECONDS = 2.0
_STRANDED_SECONDS = 3.0
_PUBLISH_SECONDS = 5.0


class _Member:
    def __init__(self, wire: Wire, clock: float) -> None:
        self.wire, self.heard_at = wire, clock
        self.pulse: Message = {}
        self.record: Record | None = None
        self.answered = -1
        self.left_at = math.inf
        self.released = self.published = False


class Leader:
    """Healthy ranks send only a pulse, so the cost does not grow with their collectives.

    Attributes:
        unheard: ranks that are absent although they were never members.
    """

    def __init__(self, job: Job, expected: int) -> None:
        self.job = job
        self.members: dict[int, _Member] = {}
        self.unheard: Absences = {}
        self._expected = expected
        self._clock = self._looked_at = self._beaten_at = 0.0
        self._look, self._depth = 0, -1  # a depth of -1: no look is open
        self._pulses_looked_at: Any = None
        self._suspected_at = self._stranded_at = self._published_at = math.inf
        self._next_warning, self._waited, self._told_timeout = job.warn_after, 0.0, False
        self._complaints: set[str] = set()
        self._paces: dict[int, Any] = {}
        self._is_over = self._told_death = False
        self._finding: Finding | None = None  # published, and no checkpoint has been asked for
        self._salvage: Salvage | None = None

    def admit(self, rank: int, wire: Wire) -> None:
        self.members[rank] = _Member(wire, self._clock)

    def tick(self, seconds: float) -> None:
        self._clock += seconds
        for rank, member in self.members.items():
            member.wire.flush()
            for message in member.wire.receive():
                try:
                    self._hear(rank, member, message)
                except codec.MALFORMED:
                    member.wire.ended = True
        if self._is_over:
            return
        if self._clock - self._beaten_at >= 1:
            self._beaten_at = self._clock
            self._tell_all({'type': 'beat'})
        if self._salvage is not None:
            self._follow_salvage(self._salvage, seconds)
        elif self._published_at < math.inf:
            self._stop_once_published()
        elif self._depth >= 0:
            self._conclude_look()
        elif self._is_look_due():
            self._open_look(PROBING if self._needs_probing() else PLAIN)

    def _hear(self, rank: int, member: _Member, message: Message) -> None:
        member.heard_at = self._clock
        if message['type'] == 'pulse':
            member.pulse = message
            if message.get('dead') and not self._told_death:
                self._told_death = True
                self._tell_all({'type': 'peer died'})
        elif message['type'] in ('offered', 'saved') and self._salvage is not None:
            self._salvage.hear(rank, message)
        elif message['type'] == 'report':
            if 'rows' in message:
                member.record = codec.record_from_rows(message['rows'])
            elif member.record is not None:
                seen = codec.observation(message['seen'])
                member.record = dataclasses.replace(member.record, seen=seen)
            member.answered = message['look']
        elif message['type'] == 'published':
            member.published = True
        elif message['type'] == 'complaint':
            self._warn_once(message['subject'], str(message['text']))
        elif message['type'] == 'pace' and 'straggler' not in self._complaints:
            self._paces[rank] = codec.timings(message['rows'])
            if len(self._paces) == self._expected:
                paces, self._paces = self._paces, {}
                straggler = stragglers.find(paces, bool(message['ahead']))
                if straggler is not None:
                    self._warn_once('straggler', f'mmddp_guard: {straggler.describe()}')

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._complaints:
            self._complaints.add(subject)
            self._tell_all({'type': 'warn', 'text': text, 'names_folder': False})

    def _tell_all(self, message: Message) -> None:
        for member in self.members.values():
            member.wire.send(message)

    def _reachable(self) -> dict[int, _Member]:
        return {
            rank: member
            for rank, member in self.members.items()
            if not member.wire.ended and self._clock - member.heard_at < SILENT_AFTER
        }

    def _pulses(self) -> list[Message]:
        return [member.pulse for member in self._reachable().values()]

    def _is_look_due(self) -> bool:
        pulses, since = self._pulses(), self._clock - self._looked_at
        attention = any(pulse.get('attention') for pulse in pulses)
        waiting = any(pulse.get('waiting') for pulse in pulses)
        if not (attention or waiting or all(pulse.get('overdue') for pulse in pulses)):
            self._suspected_at = math.inf
            self._warn(None)
            return False
        if self._suspected_at < math.inf or (pulses != self._pulses_looked_at and attention):
            return since >= 0.05 or self._suspected_at == math.inf
        pause = 0.1 if pulses != self._pulses_looked_at else min(max(self._waited / 10, 0.2), 1)
        return since >= pause

    def _needs_probing(self) -> bool:
        is_incomplete = self.unheard or len(self._reachable()) < len(self.members)
        return bool(is_incomplete) or any(pulse.get('overdue') for pulse in self._pulses())

    def _open_look(self, depth: int, wake: bool = False) -> None:
        self._look, self._depth = self._look + 1, depth
        self._looked_at, self._pulses_looked_at = self._clock, self._pulses()
        for member in self._reachable().values():
            member.wire.send({'type': 'look', 'look': self._look, 'depth': depth, 'wake': wake})

    def _conclude_look(self) -> None:
        reachable = self._reachable()
        is_complete = all(member.answered == self._look for member in reachable.values())
        if len(self.members) < self._expected and self._clock < _STARTING_SECONDS:
            self._depth = -1  # a monitor that is still starting may have the crucial record
            return
        if not is_complete and self._clock - self._looked_at < _LOOK_SECONDS:
            return
        records: dict[int, Record] = {}
        absences = dict(self.unheard)
        for rank, member in self.members.items():
            is_settled = member.record is not None and member.record.has_left
            if member.record is not None and (member.answered == self._look or is_settled):
                records[rank] = member.record
            else:
                absences[rank] = Absence(member.wire.ended, self._clock - member.heard_at)
        depth, self._depth = self._depth, -1
        if not is_complete and self._suspected_at == math.inf:
            self._suspected_at = self._clock  # one more try, as on a machine that is overloaded
            return
        self._act(judge(records, absences, self.job), records, depth)

    def _act(self, judgement: Judgement, records: dict[int, Record], depth: int) -> None:
        finding = judgement.verdict
        if finding is None:
            self._suspected_at = math.inf
            self._warn(judgement.delay, depth)
            self._end_stranded(judgement.stranded)
            self._release(records)
            return
        self._suspected_at = min(self._suspected_at, self._clock)
        if depth < FINAL and self._clock - self._suspected_at < _time_to_settle(finding):
            return
        if depth < FINAL and finding.kind != 'crash':
            self._open_look(FINAL, wake=finding.kind == 'stall')
        else:
            self._publish(finding, records)

    def _warn(self, delay: Delay | None, depth: int = PLAIN) -> None:
        waited = 0.0 if delay is None else delay.waited
        if waited < self._waited / 2:
            self._next_warning, self._told_timeout = self.job.warn_after, False
        self._waited = waited
        if delay is None:
            return
        is_urgent = delay.near_timeout and not self._told_timeout
        if waited < self._next_warning and not is_urgent:
            return
        if depth == PLAIN:
            self._open_look(PROBING)
            return
        self._next_warning = max(self._next_warning, 2 * waited)
        self._told_timeout = delay.near_timeout
        text = verdict.render(delay.finding, 'The job goes on waiting.')
        self._tell_all({'type': 'warn', 'text': text, 'names_folder': True})

    def _end_stranded(self, ranks: tuple[int, ...]) -> None:
        self._stranded_at = min(self._stranded_at, self._clock) if ranks else math.inf
        if self._clock - self._stranded_at >= _STRANDED_SECONDS:
            self._stranded_at = math.inf
            text = f'mmddp_guard: ending {name_ranks(ranks)}, left waiting by an interrupted rank.'
            self._tell_all({'type': 'warn', 'text': text, 'names_folder': False})
            for rank in ranks:
                self.members[rank].wire.send({'type': 'end'})

    def _release(self, records: dict[int, Record]) -> None:
        """A rank that leaves is held for a moment: it must exit non-zero if others miss it."""
        present = {rank: member for rank, member in self.members.items() if not member.wire.ended}
        if all(rank in records and records[rank].has_left for rank in present):
            self._is_over = True
            self._tell_all({'type': 'release', 'final': True})
            return
        is_training = any(pulse.get('in_step') for pulse in self._pulses())
        for rank, member in present.items():
            ending = records[rank].ending if rank in records else None
            if ending is not None and not member.released:
                member.left_at = min(member.left_at, self._clock)
                is_free = not is_training or records[rank].unordered or self._stranded_at < math.inf
                if ending.how == INTERRUPTED or (
                    is_free and self._clock - member.left_at >= _LINGER_SECONDS
                ):
                    member.released = True
                    member.wire.send({'type': 'release', 'final': False})

    def _publish(self, finding: Finding, records: dict[int, Record]) -> None:
        text = verdict.render(finding, verdict.stopping(self.job))
        document = verdict.as_json(finding, text, self.job, records)
        self._published_at, self._finding = self._clock, None if self.job.starting else finding
        # One monitor on each node speaks. The others get the little that they need.
        speakers: dict[str, int] = {}
        for rank in sorted(self._reachable()):
            speakers.setdefault(self.job.nodes[rank], rank)
        for rank, member in self.members.items():
            speaks = rank in speakers.values()
            own = document if speaks else {**document, 'ranks': []}
            member.wire.send({'type': 'verdict', 'verdict': own, 'speaks': speaks})

    def _stop_once_published(self) -> None:
        """No rank exits before, since its launcher would end the others and report in our place."""
        is_done = all(member.published for member in self._reachable().values())
        if not is_done and self._clock - self._published_at < _PUBLISH_SECONDS:
            return
        finding, self._finding = self._finding, None
        if finding is None:
            self._is_over = True
            self._tell_all({'type': 'stop'})
        else:
            self._salvage = Salvage(
                finding, self._reachable(), lambda rank, it: self.members[rank].wire.send(it)
            )

    def _follow_salvage(self, attempt: Salvage, seconds: float) -> None:
        if not attempt.is_over(seconds, self._reachable()):
            return
        self._salvage, outcome, nodes = None, attempt.outcome, self.job.nodes
        if outcome is not None:
            node = nodes.get(-1 if outcome.rank is None else outcome.rank, '')
            account = salvage.as_json(outcome, node if len(set(nodes.values())) > 1 else '')
            self._published_at = self._clock
            for member in self.members.values():
                member.published = False
            self._tell_all({'type': 'checkpoint', 'checkpoint': account})


def _time_to_settle(finding: Finding) -> float:
    if finding.provisional:
        return 0.3 if finding.culprits else 0.8
    # Ranks that are killed together die within moments of each other.
    return 0.05 if finding.kind == 'crash' else 0
