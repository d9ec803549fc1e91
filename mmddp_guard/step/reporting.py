"""What a guard logs: what it covers, its repairs, and at debug level each decision."""

from __future__ import annotations

import collections
import functools
import logging
import os
from typing import Sequence

from torch.distributed import ProcessGroup

from mmddp_guard import backend
from mmddp_guard.diagnosis import repairs as wording
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.errors import failsafe
from mmddp_guard.records.ring import Note
from mmddp_guard.state import Progress, Step
from mmddp_guard.step.connect import Setup
from mmddp_guard.step.reducer import ReducerDriver
from mmddp_guard.tracing.recorder import Recorder

WAIT_TIME = 'guard/wait_time'
_LOG_VARIABLE = 'MMDDP_GUARD_LOG'
# A run can take days, so the warning about parameters that nobody uses does not wait for its end.
_NAME_UNUSED_AFTER = 200
_UNLOGGED = 'repairs are not logged'
_decisions = logging.getLogger('mmddp_guard.step')


def _configure_debug_log() -> None:
    """Every rank prints, whatever the host has done to ``logging``."""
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

    def __init__(self, setup: Setup, progress: Progress, group: ProcessGroup | None) -> None:
        _configure_debug_log()
        ranks, self._rank = backend.ranks_and_own_rank(group)
        self.is_first = self._rank == ranks[0]
        self._setup, self._progress, self._group = setup, progress, group
        self.warn = functools.partial(self.say, logging.WARNING)
        self._unlogged: dict[tuple[int, str], list[Repair]] = {}  # by the step's count and label
        self._kinds: collections.Counter[Kind] = collections.Counter()
        self._told: list[str] = []
        self._repaired = self._dropped = self._stored = 0
        self._stored_counts, self._named_unused = (0, 0), False
        self._read_at: tuple[int, float] = (0, 0.0)

    def debug(self, text: str, *values: object) -> None:
        """One of this rank's decisions."""
        if _decisions.isEnabledFor(logging.DEBUG):
            place = self._rank, self._progress.steps
            _decisions.debug(f'mmddp_guard: rank %d, step %d: {text}', *place, *values)

    def say(self, level: int, text: str) -> None:
        if self.is_first:
            self._setup.logger.log(level, text)

    def announce(self, obstacle: str | None, skips: bool) -> None:
        size = len(backend.ranks_and_own_rank(self._group)[0])
        if obstacle is not None:
            self.announce_obstacle(obstacle)
            return
        what = f'guarding losses and gradients, {size} ranks'
        what = 'one process, so nothing to synchronise' if size == 1 else what
        if skips and not self._setup.host.marks_steps:
            what += '. A step with a NaN is dropped, and an exception stops the job'
        self.say(logging.INFO, f'mmddp_guard: {what}.')
        if self._setup.options.on_bad_step == 'skip' and not skips:
            self.warn(
                'mmddp_guard: a bad step will stop the job, since not every rank has a monitor '
                "and on_bad_step='skip'."
            )

    def announce_obstacle(self, obstacle: str) -> None:
        logs = 'Loss keys are still synchronised'
        logs = 'Each rank logs its own losses' if obstacle == 'join()' else logs
        skip = ' A bad step cannot be dropped, and stops the job.'
        self.warn(
            f'mmddp_guard: gradient repair is OFF with {obstacle}: unused parameters fail or hang '
            f'as they do unguarded. {logs}.' + skip * (self._setup.options.on_bad_step == 'skip')
        )

    def announce_timeout(self) -> None:
        timeout = backend.group_timeout(self._group)
        if timeout and timeout.is_default and not backend.is_timeout_extended(self._group):
            self.say(
                logging.WARNING if timeout.aborts else logging.INFO,
                f'mmddp_guard: this torch ends a wait after {timeout.seconds:.0f} s, even for a '
                'rank that is still working. If one rank evaluates or saves for longer, raise '
                f'{self._setup.host.timeout_setting}.',
            )

    def note_repairs(self, repairs: Sequence[Repair], step: Step | None = None) -> None:
        if repairs:
            step = step or self._progress.now
            self._unlogged.setdefault((step.run, step.label), []).extend(repairs)

    def forget_step(self) -> None:
        self._unlogged.pop((self._progress.steps_run, self._progress.label), None)

    @failsafe(_UNLOGGED)
    def log_repairs(
        self, awaited: Sequence[Step], obstacle: str | None, dropped: int, recorder: Recorder | None
    ) -> None:
        """Between steps. Those whose losses are still ``awaited`` may yet get more repairs."""
        incomplete = {(step.run, step.label) for step in awaited} if self._unlogged else ()
        for key in sorted(key for key in self._unlogged if key not in incomplete):
            repairs = self._unlogged.pop(key)
            kinds = {repair.kind for repair in repairs}
            if not kinds.issubset(self._kinds):
                self._told.append(wording.describe_step(key[1], repairs, obstacle is None))
                self.warn(self._told[-1])
            self._kinds.update(kinds)
            self._repaired += 1
        self._dropped, counts = dropped, (self._repaired, dropped)
        if counts != self._stored_counts and recorder is not None:
            self._stored_counts = counts
            recorder.journal.set_counts(*counts)
            if len(self._told) > self._stored and self.is_first:
                self._stored = len(self._told)
                recorder.journal.write(Note.REPAIRS, [text[:1500] for text in self._told])

    def start_clock(self, recorder: Recorder | None) -> None:
        self._read_at = (
            self._progress.steps_run,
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

    @property
    def is_time_to_name_unused(self) -> bool:
        return self._progress.steps_run == _NAME_UNUSED_AFTER

    @failsafe('parameters that nobody uses go unmentioned')
    def name_unused(self, reducer: ReducerDriver) -> None:
        parameters = reducer.parameters
        unused = [i for i in reducer.never_reached if parameters.tensors[i].requires_grad]
        if unused and reducer.count and not self._named_unused:
            self._named_unused, steps = True, self._progress.steps_run or reducer.count
            self.warn(wording.describe_never_used(parameters.named(unused), steps))

    @failsafe(_UNLOGGED)
    def end_run(self, reducer: ReducerDriver | None) -> None:
        if reducer is not None:
            self.name_unused(reducer)
        # A warning, so that it shows in a script that has not set up logging.
        level = logging.WARNING if self._repaired else logging.INFO
        steps = max(self._progress.steps_run, self._repaired)
        if steps or self._setup.host.marks_steps:
            self.say(level, wording.describe_run(steps, self._repaired, self._kinds))
