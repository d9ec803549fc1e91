"""Why a step was dropped, how that is reported, and how often it may happen."""

from __future__ import annotations

import collections
from typing import Mapping, NamedTuple, Optional

from mmddp_guard.diagnosis import damaged, front_ends, known_errors, places
from mmddp_guard.errors import OUT_OF_MEMORY
from mmddp_guard.records import codec
from mmddp_guard.records.codec import Json
from mmddp_guard.records.schema import Batch, Failure, Finding, Record
from mmddp_guard.wording import counted, indented, name_ranks

DROPS_FORMAT = 1
MOST_IN_A_ROW = 10
MOST_RECENT, RECENT_STEPS = 20, 200

LOSS, GRADIENT, MEMORY, EXCEPTION = 'nonfinite loss', 'nonfinite gradient', 'memory', 'exception'
_MANY_BAD_STEPS = 'so many bad steps point to the model, the learning rate or the data set.'


class Cause(NamedTuple):
    """Says why one rank's step was bad. ``what`` ends a sentence that starts with the rank."""

    kind: str
    what: str
    failure: Optional[Failure] = None

    @property
    def without_message(self) -> str:
        return self.what if self.failure is None else f'raised {self.failure.type_name}'


def with_skip_advice(finding: Finding, can_skip: bool, front_end: str) -> Finding:
    fix, setting = finding.fix, front_ends.setting(front_end, 'on_bad_step', 'skip')
    if finding.skip_helps and fix == damaged.FIX:  # which needs no step to be dropped
        fix += f' To train on past such files in the training data, {setting}.'
    elif finding.skip_helps and can_skip:
        fix += f' To drop such steps and train on, {setting}.'
    return finding._replace(fix=fix, skip_helps=False)


def cause_of(failure: Failure) -> Cause:
    kind = MEMORY if OUT_OF_MEMORY.search(failure.headline) else EXCEPTION
    return Cause(kind, f'raised {failure.headline}', failure)


class Drop(NamedTuple):
    """Describes a dropped step.

    ``batches`` has every rank's, and ``causes`` only the failing ranks'.
    """

    step: int
    causes: Mapping[int, Cause]
    batches: Mapping[int, Batch]

    @property
    def kinds(self) -> set[tuple[str, str]]:
        """Return the kinds of cause in this step.

        An exception of another type, or from another line, is another kind.
        """
        return {
            (cause.kind, f'{cause.failure.type_name} {cause.failure.site.frames[:1]}')
            if cause.failure
            else (cause.kind, '')
            for cause in self.causes.values()
        }

    def describe(self, label: str, in_full: bool) -> str:
        failures = [cause.failure for cause in self.causes.values() if cause.failure]
        records = {rank: Record(rank, batches=(batch,)) for rank, batch in self.batches.items()}
        lines = [
            f'mmddp_guard: dropped {label} on every rank. Training goes on.',
            *places.sides({rank: [cause.what] for rank, cause in self.causes.items()}),
            *places.describe_batches(records, self.causes, self.step),
        ]
        if in_full:
            for traceback in list(dict.fromkeys(f.traceback for f in failures))[:2]:
                lines += traceback.rstrip().split('\n')
        return indented(lines)

    def rows(self) -> list[Json]:
        """Return a row for each failing rank, for the file of dropped steps."""
        return [
            {
                'format': DROPS_FORMAT,
                'step': self.step,
                'detail': self.batches[rank].detail,
                'rank': rank,
                'kind': cause.kind,
                'cause': cause.what,
                'stack': codec.in_format_1(cause.failure.site.frames) if cause.failure else [],
                'images': [
                    {'path': path, 'ground_truth': truth}
                    for path, truth in self.batches[rank].images
                ],
            }
            for rank, cause in sorted(self.causes.items())
        ]


class DropLimit:
    """Limits how often steps may be dropped.

    Steps that fail often mean a fault in the run, and dropping them would only hide it.
    """

    def __init__(self) -> None:
        self._recent: collections.deque[int] = collections.deque(maxlen=MOST_RECENT)

    def spend(self, steps_run: int) -> str:
        """Count a bad step. Returns what is exceeded, if anything."""
        recent = self._recent
        recent.append(steps_run)
        if len(recent) >= MOST_IN_A_ROW and steps_run - recent[-MOST_IN_A_ROW] < MOST_IN_A_ROW:
            return f'{MOST_IN_A_ROW} steps in a row were bad'
        if len(recent) == MOST_RECENT and steps_run - recent[0] < RECENT_STEPS:
            return f'{MOST_RECENT} of the last {steps_run - recent[0] + 1} steps were bad'
        return ''


def _evidence(causes: Mapping[int, Cause]) -> list[list[str]]:
    failures = [cause.failure for _, cause in sorted(causes.items()) if cause.failure]
    lines = {
        rank: [cause.what, *(places.describe_site(cause.failure.site) if cause.failure else [])]
        for rank, cause in causes.items()
    }
    return [places.sides(lines), *(f.traceback.rstrip().split('\n')[-24:] for f in failures[:1])]


def _kind(causes: Mapping[int, Cause]) -> str:
    return 'crash' if any(cause.failure for cause in causes.values()) else 'nonfinite'


def over_budget(drop: Drop, label: str, exceeded: str, path: str) -> Finding:
    where = f' The dropped steps are listed in {path}' if path else ''
    return Finding(
        _kind(drop.causes),
        tuple(sorted(drop.causes)),
        drop.step,
        f'{exceeded}, the last at {label}, which is too many to drop',
        _evidence(drop.causes),
        (_known_fix(drop.causes) or _MANY_BAD_STEPS) + where,
    )


def never_updated(step: int, dropped: int, causes: Mapping[int, Cause]) -> Finding:
    return Finding(
        _kind(causes),
        tuple(sorted(causes)),
        step,
        f'the job ended without a single update, after it had dropped {counted(dropped, "step")}',
        _evidence(causes),
        _known_fix(causes) or 'remove the cause above. Dropping steps only hides it.',
    )


def _known_fix(causes: Mapping[int, Cause]) -> str:
    rows = (known_errors.find(cause.failure) for cause in causes.values() if cause.failure)
    return next((row.fix for row in rows if row is not None), '')


def cannot_drop(step: int, label: str, causes: Mapping[int, Cause], reason: str) -> Finding:
    what = next(iter(causes.values())).without_message
    return Finding(
        _kind(causes),
        tuple(sorted(causes)),
        step,
        f'{name_ranks(causes)} {what} at {label}, and the step cannot be dropped',
        [*_evidence(causes), [f'Dropping it is not safe: {reason}.']],
        _known_fix(causes) or 'remove the cause above, and resume.',
    )
