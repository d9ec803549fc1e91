"""The last round of a step: each rank makes its report, and gets those of the others."""

from __future__ import annotations

import collections
import math
from typing import Callable, Mapping, NamedTuple, Sequence, SupportsFloat

import torch
from torch import Tensor

from mmddp_guard.backend import has_own_data
from mmddp_guard.comm.channel import Channel
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.errors import failsafe
from mmddp_guard.loss_values import TOTAL, Value
from mmddp_guard.state import Updates, Weights
from mmddp_guard.step.decide import BadBackward, Gradients, Report
from mmddp_guard.step.host_copy import PendingValues
from mmddp_guard.step.losses import Exchange, LossExchange
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.stop import Stopper

Reports = Mapping[int, Report]

_MOST_BACKWARDS = 256
_ROUNDS_IN_A_STEP = 256
_NOT_REDUCED = 'no reduction came before this update, so the other ranks may make none'
_TOO_LATE = 'the other ranks had gone on to their update'


class LocalGradient(NamedTuple):
    """The sum of the last gradient that a backward gave this rank, before the average.

    A NaN from backward nearly always reaches that parameter, so it shows which rank made one.
    """

    total: SupportsFloat
    cause: Cause  # what a total that is not finite proves


class _Loss(NamedTuple):
    """A loss of this rank. A part, as from a user's parser, counts until a total replaces it."""

    total: SupportsFloat
    parts: Mapping[str, Value]
    is_part: bool


class _Backward(NamedTuple):
    step: StepRecord
    reductions: int
    losses: tuple[_Loss, ...]
    exchange: Exchange | None
    gradient: LocalGradient | None


class ReportExchange:
    """Keeps each backward's loss on its way to the host, and reads them all for the next report.

    A loss counts only once a backward has followed it, since a loop may skip a NaN by itself.

    Args:
        on_bad_step: With 'warn', a report has only what the GPU has computed by then.
    """

    def __init__(
        self,
        weights: Weights,
        updates: Updates,
        channel: Channel,
        losses: LossExchange,
        stopper: Stopper,
        on_bad_step: str,
    ) -> None:
        self._weights, self._updates, self._channel = weights, updates, channel
        self._losses, self._stopper, self._on_bad_step = losses, stopper, on_bad_step
        self._unused_losses: tuple[_Loss, ...] = ()
        self._latest_exchange: Exchange | None = None
        self._backwards: collections.deque[_Backward] = collections.deque(maxlen=_MOST_BACKWARDS)
        self._overflows: dict[int | None, int] = {}  # by optimizer; None is another scaler's
        self.round_number = self._reported_round = 0  # of the latest reduction, on every rank
        self._recent_from = 0  # the round in which the backwards of that reduction ran
        self._after_backward = TimedExchange[Report](channel, 'backward report')
        # Two objects for one topic, as one rank alone may have an auxiliary optimizer.
        self._before_update = TimedExchange[Report](channel, 'report')
        self._before_auxiliary_update = TimedExchange[Report](channel, 'report')
        self._confirmation = TimedExchange[bool](channel, 'still before the update')
        self._at_end = TimedExchange[Report](channel, 'last report')

    @property
    def has_unreported_backwards(self) -> bool:
        return bool(self._backwards)

    def begin_step(self) -> None:
        self._unused_losses, self._latest_exchange = (), None

    def forget(self) -> None:
        """Forget every backward since the last report, as after a drop."""
        self.begin_step()
        self._backwards.clear()
        self._reported_round = self.round_number

    def note_loss(self, total: Value, parts: Mapping[str, Value], is_part: bool) -> None:
        if torch.is_grad_enabled():
            parts = {k: v.detach() if isinstance(v, Tensor) else v for k, v in parts.items()}
            pending = PendingValues(total) if isinstance(total, Tensor) else total
            totals = (loss for loss in self._unused_losses if not loss.is_part)
            self._unused_losses = (*totals, _Loss(pending, parts, is_part))

    def note_exchange(self, exchange: Exchange) -> None:
        self._latest_exchange = exchange

    def note_backward(
        self, step: StepRecord, roots: Sequence[Tensor], gradient: LocalGradient | None
    ) -> None:
        """Note a backward. Its root stands for the loss in a step that has parsed none."""
        losses, self._unused_losses = self._unused_losses, ()
        if not losses and self._latest_exchange is None and not self._updates.is_scaled:
            scalars = (root for root in roots if has_own_data(root) and root.numel() == 1)
            losses = tuple(
                _Loss(PendingValues(s), {}, True) for s in scalars if s.is_floating_point()
            )
        exchange = self._latest_exchange
        self._backwards.append(_Backward(step, self.round_number, losses, exchange, gradient))

    def note_reduction(self, step: StepRecord) -> None:
        self._recent_from = self.round_number
        self.round_number = max(self.round_number + 1, step.run * _ROUNDS_IN_A_STEP)

    def with_all_ranks(self, obstacle_to_drop: str) -> Reports:
        """Exchange reports after backward. Every rank must call it."""
        report = self._make_report(Gradients.UNCHECKED, None, obstacle_to_drop)
        answers = self._after_backward.exchange_without_limit(report, 'to finish backward')
        return answers.by_rank() if answers.differ or report.has_nan else self._alone(report)

    def after_reduction(self) -> Reports:
        """Exchange reports after a reduction whose update the guard may never see."""
        report = self._make_report(Gradients.UNCHECKED, None, '')
        return self._exchange(self._after_backward, report)

    def before_update(
        self,
        gradients: Gradients,
        optimizer: object,
        obstacle_to_drop: str,
        digest: Callable[[], int],
    ) -> Reports:
        """Exchange reports before the first optimizer step that follows a reduction.

        Before any other optimizer step the ranks may be at different places, so nothing is sent.
        """
        is_first, self._reported_round = (
            self._reported_round != self.round_number,
            self.round_number,
        )
        if not is_first and self._channel.peers:
            obstacle = obstacle_to_drop or _NOT_REDUCED
            return self._alone(self._make_report(gradients, id(optimizer), obstacle))
        report = self._make_report(gradients, id(optimizer), obstacle_to_drop)
        if self._channel.peers:
            report = report._replace(digest=digest())
        if self._updates.includes(optimizer):
            reports = self._exchange(self._before_update, report)
        else:
            reports = self._exchange(self._before_auxiliary_update, report)
        may_drop = any(r.has_nan or r.gradients is not gradients for r in reports.values())
        if may_drop and self._on_bad_step == 'skip':
            # The wait for a report is limited, so a rank may have updated without this one's.
            answers = self._confirmation.exchange(self.round_number, True, is_patient=True)
            if not answers.are_complete:
                return {**reports, self._channel.rank: report._replace(obstacle_to_drop=_TOO_LATE)}
        return reports

    def at_end(self) -> Reports:
        """Exchange reports of the backward passes that no update has followed."""
        if not self._backwards and self._on_bad_step != 'warn':
            return {}
        for backward in self._backwards:
            for loss in backward.losses:
                float(loss.total)  # at the end, also 'warn' may wait for the GPU
        return self._exchange(self._at_end, self._make_report(Gradients.UNCHECKED, None, ''))

    def _alone(self, report: Report) -> Reports:
        return {self._channel.rank: report}

    def _exchange(self, exchange: TimedExchange[Report], report: Report) -> Reports:
        """Return all ranks' reports, or only this rank's if it is healthy and all are equal."""
        is_patient = report.has_nan and self._on_bad_step != 'warn'
        answers = exchange.exchange(self.round_number, report, is_patient)
        return answers.by_rank() if answers.differ or report.has_nan else self._alone(report)

    def _make_report(self, gradients: Gradients, optimizer: int | None, obstacle: str) -> Report:
        if self._on_bad_step == 'warn':
            self._losses.collect_arrived()
            backwards = self._take_computed_backwards()
        else:
            self._losses.collect()
            backwards = list(self._backwards)
            self._backwards.clear()
        bad = [(backward, found) for backward in backwards for found in _judge(backward)]
        is_scaled = self._updates.is_scaled
        overflows = self._count_overflows(gradients, optimizer, is_scaled and bool(bad))
        report = Report(gradients, None, None, (), (), is_scaled, overflows, obstacle)
        self._stopper.keep_batch(bad[0][0].step.batch if bad else None)
        if bad:
            backward, first = bad[0]
            recent = (found for _, found in bad if found.reductions >= self._recent_from)
            exchange = backward.exchange
            missing = () if exchange is None else exchange.missing_keys(self._channel.rank)
            report = report._replace(
                first_bad=first, recent_bad=next(recent, None), missing_keys=missing[:100]
            )
        if report.has_nan and self._on_bad_step != 'warn':
            report = report._replace(bad_weights=self._bad_weights())
        return report

    def _take_computed_backwards(self) -> list[_Backward]:
        taken = []
        while self._backwards and _has_arrived(self._backwards[0]):
            taken.append(self._backwards.popleft())
        return taken

    def _count_overflows(self, gradients: Gradients, optimizer: int | None, has_nan: bool) -> int:
        """Return how many updates in a row the scaler has skipped, or 0 if it makes this one."""
        if gradients is Gradients.OVERFLOW or (has_nan and gradients is Gradients.UNCHECKED):
            self._overflows[optimizer] = self._overflows.get(optimizer, 0) + 1
            return self._overflows[optimizer]
        if optimizer is not None:
            self._overflows.pop(optimizer, None)
            self._overflows.pop(None, None)
        return 0

    @failsafe('weights that are not finite may go unnoticed', lambda _: ())
    def _bad_weights(self) -> tuple[str, ...]:
        return tuple(self._weights.diverged_parameters()[:1000])


def _has_arrived(backward: _Backward) -> bool:
    values = [loss.total for loss in backward.losses]
    if backward.gradient is not None:
        values.append(backward.gradient.total)
    return all(value.has_arrived for value in values if isinstance(value, PendingValues))


def _judge(backward: _Backward) -> list[BadBackward]:
    """Return what was bad in this backward, as a list with one entry or none."""
    gradient, step = backward.gradient, backward.step
    cause = None if gradient is None or math.isfinite(gradient.total) else gradient.cause
    is_in_gradients = cause is not None
    for loss in backward.losses:
        if not math.isfinite(loss.total):
            values = {**loss.parts, TOTAL: loss.total}
            cause = nonfinite.loss_cause({key: float(value) for key, value in values.items()})
            break
    if cause is None:
        return []
    return [BadBackward(cause, step.number, step.label, backward.reductions, is_in_gradients)]
