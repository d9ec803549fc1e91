"""Runs the probe, in fresh processes each time: NCCL reads its settings only once."""

from __future__ import annotations

import contextlib
import signal
import tempfile
import time
from pathlib import Path
from typing import Mapping, NamedTuple, Optional, Sequence

from mmddp_guard.children import Child

Changes = Mapping[str, Optional[str]]  # None unsets a variable

PASSED, HUNG, CRASHED, WRONG, UNKNOWN = 'passed', 'hung', 'crashed', 'wrong values', 'did not start'
IMPORT_SECONDS = 120.0
# Counted from the moment that all have imported torch. NCCL takes some seconds to connect.
SECONDS = {'nccl': 30.0, 'gloo': 10.0}


class Trial(NamedTuple):
    """``latency`` is in seconds, and ``bandwidth`` in bytes a second."""

    cards: Sequence[int]
    changes: Changes
    outcome: str
    detail: str = ''
    latency: float | None = None
    bandwidth: float | None = None

    @property
    def passed(self) -> bool:
        return self.outcome == PASSED


def run(backend: str, groups: Sequence[Sequence[int]], changes: Changes) -> list[Trial]:
    """The groups share no card, and run at the same time."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        running = [
            _Group(backend, cards, changes, Path(folder, str(number)), stack)
            for number, cards in enumerate(groups)
        ]
        while not all([group.is_over() for group in running]):
            time.sleep(0.05)
        return [group.trial for group in running if group.trial is not None]


class _Group:
    def __init__(
        self,
        backend: str,
        cards: Sequence[int],
        changes: Changes,
        stem: Path,
        stack: contextlib.ExitStack,
    ) -> None:
        self.trial: Trial | None = None
        self._cards, self._changes, self._seconds = cards, changes, SECONDS[backend]
        self._deadline, self._has_started = time.monotonic() + IMPORT_SECONDS, False
        self._children: list[Child] = []
        for rank, card in enumerate(cards):
            child = Child(
                'doctor.probe:main',
                stem.with_name(f'{stem.name}-{rank}'),
                changes,
                store=str(stem),
                rank=rank,
                size=len(cards),
                card=card if backend == 'nccl' else None,
                seconds=IMPORT_SECONDS + 2 * self._seconds,
            )
            stack.callback(child.kill)
            self._children.append(child)

    def is_over(self) -> bool:
        if self.trial is None:
            self.trial = self._judge()
            for child in self._children if self.trial is not None else ():
                child.kill()
        return self.trial is not None

    def _result(self, outcome: str, detail: str = '', *figures: float) -> Trial:
        return Trial(self._cards, self._changes, outcome, detail, *figures)

    def _judge(self) -> Trial | None:
        # Answers first: a peer's error may only follow from a death.
        answers = [child.answer() for child in self._children]
        for child, answer in zip(self._children, answers):
            status = child.wait(0)
            if status is not None:
                how = signal.Signals(-status).name if -32 < status < 0 else f'status {status}'
                stage = child.answer().get('stage') or answer.get('stage')
                outcome = CRASHED if child.answer() else UNKNOWN
                detail = f'{how} in {stage or "the import of torch"}. {child.last_line()}'
                return self._result(outcome, detail.strip(' .'))
        for key, outcome in (('wrong', WRONG), ('error', CRASHED)):
            for answer in answers:
                if key in answer:
                    return self._result(outcome, 'from ' * (key == 'wrong') + answer[key])
        if all('latency' in answer for answer in answers):
            latency = max(answer['latency'] for answer in answers)
            return self._result(PASSED, '', latency, min(a['bandwidth'] for a in answers))
        if all(answers) and not self._has_started:
            self._deadline, self._has_started = time.monotonic() + self._seconds, True
        if time.monotonic() < self._deadline:
            return None
        if not self._has_started:
            return self._result(UNKNOWN, f'importing torch took over {IMPORT_SECONDS:.0f} s')
        stage = next(answer['stage'] for answer in answers if 'stage' in answer)
        return self._result(HUNG, f'for {self._seconds:.0f} s in {stage}')
