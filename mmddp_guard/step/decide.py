"""The commit rule: from what the ranks report, whether a step is committed, dropped or stopped.

It is a pure function. Ranks that have all reports decide alike. A rank has only its own if all are
equal and healthy, or if the others send none in time, as when it alone steps an optimizer.
"""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Optional, Tuple

from mmddp_guard.diagnosis import drops, nonfinite
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.records.schema import Finding
from mmddp_guard.step.record import StepRecord


class Gradients(enum.Enum):
    """What a rank knows of the gradients that its optimizer is about to apply."""

    UNCHECKED = enum.auto()  # the report comes right after backward, or the policy is 'warn'
    FINITE = enum.auto()
    NONFINITE = enum.auto()
    OVERFLOW = enum.auto()  # they are not finite, and GradScaler skips the update


class BadBackward(NamedTuple):
    """A backward in which this rank's loss, or its gradient before the average, was not finite.

    Attributes:
        reductions: The number of reductions before it. A reduction spreads a NaN to all ranks, so
            the lowest number shows where the NaN began.
        is_in_gradients: The gradient was not finite, and not only the loss.
    """

    cause: Cause
    step: int
    label: str
    reductions: int = 0
    is_in_gradients: bool = True


class Report(NamedTuple):
    """What one rank has seen since its last report. Healthy ranks send equal ones.

    Attributes:
        first_bad: The first bad backward. The loop may have cleared its gradients since.
        recent_bad: The first bad backward of those that fed the latest reduction.
        missing_keys: The loss keys that other ranks had and this one lacked.
        bad_weights: The parameters that are not finite already.
        is_scaled: A loss scaler is in use, which skips updates with an overflow.
        overflows: How many updates in a row that scaler has skipped, this one included.
        obstacle_to_drop: Why this rank could not drop the step, if so.
        digest: A hash of what the checks compare between ranks, such as the learning rates.
    """

    gradients: Gradients = Gradients.UNCHECKED
    first_bad: Optional[BadBackward] = None
    recent_bad: Optional[BadBackward] = None
    missing_keys: Tuple[str, ...] = ()
    bad_weights: Tuple[str, ...] = ()
    is_scaled: bool = False
    overflows: int = 0
    obstacle_to_drop: str = ''
    digest: int = 0

    @property
    def has_nan(self) -> bool:
        """Whether the rank has seen a NaN, other than a loss scaler's usual overflow."""
        return self.first_bad is not None or self.gradients is Gradients.NONFINITE


class Policy(NamedTuple):
    """The facts of the job that the rule depends on.

    Attributes:
        on_bad_step: 'stop', 'skip' or 'warn'.
        sees_updates: The guard follows an optimizer, so it can still refuse the update later.
        has_equal_gradients: The reduction gives all ranks the same gradients.
        is_sharded: Each rank holds only a part of the gradients.
    """

    on_bad_step: str
    world_size: int
    sees_updates: bool = True
    has_equal_gradients: bool = True
    is_sharded: bool = False


class Action(enum.Enum):
    COMMIT = enum.auto()
    DROP = enum.auto()
    STOP = enum.auto()


class Excuse(enum.Enum):
    """Why a step is committed although something in it was not finite."""

    SCALER_SKIPS = enum.auto()
    LOOP_HANDLED_IT = enum.auto()
    ONLY_WARNS = enum.auto()


class Decision(NamedTuple):
    """The result of the commit rule.

    Attributes:
        finding: What was not finite, and where. For ``STOP`` it becomes the verdict.
        causes: By rank, what went wrong on the ranks that are blamed.
    """

    action: Action
    finding: Finding | None = None
    causes: Mapping[int, Cause] = {}
    excuse: Excuse | None = None


def decide(step: StepRecord, reports: Mapping[int, Report], policy: Policy) -> Decision:
    """Return what every rank does with the step. ``reports`` has this rank's too."""
    if not any(r.has_nan or r.gradients is Gradients.OVERFLOW for r in reports.values()):
        return Decision(Action.COMMIT)

    is_harmful = _is_harmful(reports, policy)
    number, label, causes = _blame(step, reports, policy, is_harmful)
    finding = nonfinite.in_step(number, label, causes, policy.world_size) if causes else None
    if policy.on_bad_step == 'warn':
        return Decision(Action.COMMIT, finding, causes, Excuse.ONLY_WARNS)

    bad_weights = next((r.bad_weights for r in reports.values() if r.bad_weights), ())
    if bad_weights:  # it is too late to drop anything
        return Decision(Action.STOP, nonfinite.in_weights(step.number, step.when, bad_weights))

    if is_harmful and policy.on_bad_step == 'skip':
        obstacle = next((r.obstacle_to_drop for r in reports.values() if r.obstacle_to_drop), '')
        if obstacle:
            return Decision(Action.STOP, drops.cannot_drop(number, label, causes, obstacle), causes)
        return Decision(Action.DROP, finding, causes)
    if is_harmful:
        return Decision(Action.STOP, finding, causes)

    if any(report.overflows >= nonfinite.MOST_OVERFLOWS for report in reports.values()):
        return Decision(Action.STOP, nonfinite.no_recovery(step.number, step.label, causes), causes)
    if any(report.overflows for report in reports.values()):
        return Decision(Action.COMMIT, finding, causes, Excuse.SCALER_SKIPS)
    return Decision(Action.COMMIT, finding, causes, Excuse.LOOP_HANDLED_IT)


def _is_harmful(reports: Mapping[int, Report], policy: Policy) -> bool:
    """Return whether the step must not reach the weights."""
    gradients = {report.gradients for report in reports.values()}
    if Gradients.NONFINITE in gradients:
        return True
    if policy.has_equal_gradients and gradients >= {Gradients.OVERFLOW, Gradients.FINITE}:
        return True  # only some ranks' scalers would skip the update
    return any(_has_harmful_backward(report, policy) for report in reports.values())


def _has_harmful_backward(report: Report, policy: Policy) -> bool:
    """Return whether a backward was bad, although the gradients look finite or are unchecked."""
    recent = report.recent_bad
    if policy.on_bad_step == 'skip':
        was_cleared_by_the_loop = recent is None and report.gradients is Gradients.FINITE
        return report.first_bad is not None and not was_cleared_by_the_loop

    if recent is None or recent.cause.kind != drops.LOSS or report.is_scaled:
        return False
    if report.gradients is Gradients.UNCHECKED:
        return not policy.sees_updates  # otherwise the check before the update will decide
    # A loop that has mended NaN gradients knows of the NaN. One that never had any does not.
    was_mended_by_the_loop = recent.is_in_gradients
    return not was_mended_by_the_loop


def _blame(
    step: StepRecord, reports: Mapping[int, Report], policy: Policy, is_harmful: bool
) -> tuple[int, str, dict[int, Cause]]:
    """Return the number and the label of the step in which the NaN began, and the ranks' causes."""
    bad = {rank: r.first_bad for rank, r in sorted(reports.items()) if r.first_bad is not None}
    if not bad:
        return step.number, step.label, _blame_for_gradients(reports, policy) if is_harmful else {}

    earliest = min(backward.reductions for backward in bad.values())
    bad = {rank: backward for rank, backward in bad.items() if backward.reductions == earliest}
    # One rank's NaN loss reaches the others' gradients through SyncBN.
    bad = {
        rank: backward for rank, backward in bad.items() if backward.cause.kind == drops.LOSS
    } or bad
    first = min(bad.values(), key=lambda backward: backward.step)
    causes = {rank: backward.cause for rank, backward in bad.items()}
    if list(causes.values()) == [nonfinite.MAYBE_AVERAGED]:  # an average would be on all ranks
        causes = dict.fromkeys(causes, nonfinite.FROM_A_FINITE_LOSS)
    for rank, cause in causes.items():
        if reports[rank].missing_keys:
            causes[rank] = nonfinite.with_missing_keys(cause, reports[rank].missing_keys)
    return first.step, first.label, causes


def _blame_for_gradients(reports: Mapping[int, Report], policy: Policy) -> dict[int, Cause]:
    """Return the causes where no backward was seen to be bad."""
    ranks = sorted(rank for rank, r in reports.items() if r.gradients is not Gradients.FINITE)
    if policy.is_sharded:
        return dict.fromkeys(ranks, nonfinite.IN_A_SHARD)
    if len(ranks) < len(reports):
        return dict.fromkeys(ranks, nonfinite.AFTER_BACKWARD)
    return dict.fromkeys(ranks, nonfinite.AT_THE_UPDATE)
