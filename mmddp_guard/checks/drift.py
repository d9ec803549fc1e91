"""Compares the ranks' weights, and stops the job if they have drifted apart."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Optional

from mmddp_guard.backend import tensors
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.checks.weight_summary import WeightSummarizer, judge_difference
from mmddp_guard.diagnosis import drift
from mmddp_guard.errors import failsafe
from mmddp_guard.step.listener import Advice, Result, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.wording import by_module, indented

_GOAL = 'to compare its weights'
_LOCAL_SGD = 'The job does its own averaging, as local SGD does, so this may be meant.'
_MAX_NORM = (
    'mmddp_guard: with max_norm, each rank changes these weights by itself, so they are left out '
    'of the comparison between ranks:'
)


class _Fingerprint(NamedTuple):
    """A rank's checksum, and whether the program averages the weights in some way of its own."""

    checksum: Optional[int]
    may_differ: bool


class DriftCheck(Check):
    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._equal_at: int | None = None
        self._noted: tuple[int | None, drift.WeightSummary] | None = None
        self._summarizer = WeightSummarizer(context)

    def note_weights(self, step: StepRecord) -> Results:
        if self.context.channel.peers and self.context.weights.are_replicated:
            self._noted = self._checksum(), self._summarizer.summary()
        return None

    def compare_weights(self, step: StepRecord) -> Iterator[Result]:
        weights, channel = self.context.weights, self.context.channel
        noted, self._noted = self._noted, None
        if not (channel.peers and weights.are_replicated):
            return
        if weights.local_by_design:
            yield Advice(indented([_MAX_NORM, *by_module(weights.local_by_design, 6)]), 'max_norm')
        local = _Fingerprint(noted[0] if noted else self._checksum(), self._summarizer.may_differ)
        answers = channel.all_gather('weights', local, _GOAL).values()
        checksums = {answer.checksum for answer in answers}
        if len(checksums) > 1 and None not in checksums:
            summary = noted[1] if noted else self._summarizer.summary()
            ranks = channel.all_gather('drift', summary, _GOAL)
            excuse = _LOCAL_SGD if any(answer.may_differ for answer in answers) else ''
            yield from judge_difference(ranks, step, self._equal_at, excuse)
        self._equal_at = step.number

    @failsafe('drift goes unnoticed')
    def _checksum(self) -> int | None:
        if self._summarizer.has_let_nan_through:
            return None
        return tensors.fingerprint(self.context.weights.shared())
