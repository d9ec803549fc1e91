"""What a guard logs: what it covers, its repairs, and at debug level each decision."""

from __future__ import annotations

import collections
import logging
import os
from typing import Sequence

from torch import nn

from mmddp_guard import backend
from mmddp_guard.backend import RepairOff, heartbeat
from mmddp_guard.backend.events import TorchEvents
from mmddp_guard.diagnosis import repairs as wording
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.errors import failsafe
from mmddp_guard.records.ring import Note
from mmddp_guard.step.connect import Setup
from mmddp_guard.step.record import Progress, StepRecord
from mmddp_guard.tracing.recorder import Recorder

WAIT_TIME = 'guard/wait_time'
_LOG_VARIABLE = 'MMDDP_GUARD_LOG'
_UNLOGGED = 'repairs are not logged'
_decisions = logging.getLogger('mmddp_guard.step')


def _configure_debug_log() -> None:
    """Make every rank print its decisions if that is asked for, whatever the host's logging is."""
    value = os.environ.get(_LOG_VARIABLE, '')
    if value.strip().lower() not in ('', 'debug'):
        raise ValueError(f"mmddp_guard: {_LOG_VARIABLE} must be 'debug' or unset, not {value!r}.")
    if value.strip() and not _decisions.handlers:
        _decisions.addHandler(logging.StreamHandler())
        _decisions.setLevel(logging.DEBUG)
        _decisions.propagate = _decisions.disabled = False


class Reporter:
    """Every rank knows of every repair, so only the first one logs.

    The first repair of each kind is told in full, and the others are counted.
    """

    def __init__(self, setup: Setup, progress: Progress, wrapper: nn.Module) -> None:
        _configure_debug_log()
        self._group = backend.group_of(wrapper)
        self._ranks, self._rank = backend.ranks_and_own_rank(self._group)
        self._setup, self._progress, self._wrapper = setup, progress, wrapper
        self._topics: set[str] = set()
        self._unlogged: dict[tuple[int, str], list[Repair]] = {}  # by the step's count and label
        self._kinds: collections.Counter[Kind] = collections.Counter()
        self._told: list[str] = []
        self._repaired = self._dropped = self._stored = 0
        self._stored_counts = 0, 0
        self._read_at: tuple[int, float] = (0, 0.0)

    @property
    def is_first(self) -> bool:
        return self._rank == self._ranks[0]

    def debug(self, text: str, *values: object) -> None:
        """Log one of this rank's decisions."""
        if _decisions.isEnabledFor(logging.DEBUG):
            place = self._rank, self._progress.step.number
            _decisions.debug(f'mmddp_guard: rank %d, step %d: {text}', *place, *values)

    def _say(self, level: int, text: str) -> None:
        if self.is_first:
            self._setup.logger.log(level, text)

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new

    def warn(self, text: str, topic: str = '') -> None:
        """Log a warning, unless an earlier one had this ``topic``."""
        if not topic or self._is_new(topic):
            self._say(logging.WARNING, text)

    def announce(self, repair_off: RepairOff | None, on_bad_step: str) -> None:
        """Say once what is guarded and what is not. ``on_bad_step`` is the policy in force."""
        if not self._is_new('start'):
            return
        size, missing = len(self._ranks), TorchEvents.describe_missing(self._wrapper)
        if missing:
            self.warn(f'mmddp_guard: this version of torch is not fully guarded. {missing}')
        if repair_off is not None:
            self.announce_repair_off(repair_off)
            return
        what = f'guarding losses and gradients, {size} ranks'
        if size == 1:
            what = 'one process, so nothing to synchronise'
        if on_bad_step == 'skip' and not self._setup.host.marks_steps:
            what += '. A step with a NaN is dropped, and an exception stops the job'
        if on_bad_step == 'warn':
            what += '. A NaN is only reported, and reaches the weights'
        self._say(logging.INFO, f'mmddp_guard: {what}.')
        if self._setup.options.on_bad_step == 'skip' and on_bad_step != 'skip':
            self.warn(
                'mmddp_guard: a bad step will stop the job, since not every rank has a monitor '
                "and on_bad_step='skip'."
            )

    def announce_repair_off(self, reason: RepairOff) -> None:
        text = (
            f'mmddp_guard: gradient repair is OFF with {reason.of(self._wrapper)}: unused '
            'parameters fail or hang as they do unguarded.'
        )
        if reason is RepairOff.WINDOWS:
            text += ' Each rank logs its own losses, and a hang gets no verdict.'
        elif reason is RepairOff.JOIN:
            text += ' Each rank logs its own losses.'
        else:
            text += ' Loss keys are still synchronised.'
        if self._setup.options.on_bad_step == 'skip':
            text += ' A bad step cannot be dropped, and stops the job.'
        self.warn(text)

    def announce_heartbeat(self) -> None:
        if heartbeat.may_end_a_wait(self._group):
            self.warn(
                "mmddp_guard: torch's heartbeat monitor may end a wait after 8 minutes, even for a "
                'rank that is still working. If one rank evaluates or saves for longer, set '
                f'{heartbeat.VARIABLE}={heartbeat.EXTENDED_SECONDS}, or start the job with '
                '`mmddp-guard run`.',
                topic='heartbeat',
            )

    def note_repairs(self, repairs: Sequence[Repair], step: StepRecord | None = None) -> None:
        if repairs:
            step = step or self._progress.step
            self._unlogged.setdefault((step.run, step.batch_label), []).extend(repairs)

    def forget_repairs(self, step: StepRecord) -> None:
        self._unlogged.pop((step.run, step.label), None)

    def count_drop(self) -> None:
        self._dropped += 1

    def log_repairs(
        self, awaited: Sequence[StepRecord], is_exact: bool, recorder: Recorder | None
    ) -> None:
        """Log the repairs of the steps that have ended, unless their losses are ``awaited``."""
        incomplete = {(step.run, step.batch_label) for step in awaited} if self._unlogged else ()
        for key in sorted(key for key in self._unlogged if key not in incomplete):
            repairs = self._unlogged.pop(key)
            kinds = {repair.kind for repair in repairs}
            if not kinds.issubset(self._kinds):
                self._told.append(wording.describe_step(key[1], repairs, is_exact))
                self.warn(self._told[-1])
            self._kinds.update(kinds)
            self._repaired += 1
        counts = self._repaired, self._dropped
        if counts != self._stored_counts and recorder is not None:
            self._stored_counts = counts
            recorder.journal.set_counts(*counts)
            if len(self._told) > self._stored and self.is_first:
                self._stored = len(self._told)
                recorder.journal.write(Note.REPAIRS, [text[:1500] for text in self._told])

    def start_clock(self, recorder: Recorder | None) -> None:
        self._read_at = (
            self._progress.step.run,
            0.0 if recorder is None else recorder.journal.waited,
        )

    @failsafe(_UNLOGGED, lambda *_: {})
    def scalars(self, recorder: Recorder | None) -> dict[str, float]:
        steps, waited = self._read_at
        self.start_clock(recorder)
        return {
            'guard/repairs': self._repaired,
            'guard/drops': self._dropped,
            WAIT_TIME: (self._read_at[1] - waited) / max(self._read_at[0] - steps, 1),
        }

    @failsafe(_UNLOGGED)
    def end_run(self) -> None:
        # A warning, so that it shows in a script that has not set up logging.
        level = logging.WARNING if self._repaired else logging.INFO
        steps = max(self._progress.step.run, self._progress.update.total, self._repaired)
        if steps or self._setup.host.marks_steps:
            self._say(level, wording.describe_run(steps, self._repaired, self._kinds))
