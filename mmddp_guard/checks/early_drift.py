"""Compares the ranks' weights long before ``drift_interval``, and again at the end of the job."""

from __future__ import annotations

import operator
from typing import Dict, Iterator, Mapping, NamedTuple, Optional, Sequence

from mmddp_guard import backend
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.checks.weight_summary import WeightSummarizer, judge_difference
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import drift
from mmddp_guard.step.listener import Result, Results
from mmddp_guard.step.record import StepRecord

_GROWTH = 4
# A rank that ends later still finds this rank's message, so only one that is on its way is awaited.
_SECONDS_AT_THE_END = 0.5
_MAY_BE_LATER = (
    'The job has ended. This is harmless only if one rank edited them after training, or was '
    'interrupted before its last update.'
)
_requires_grad = operator.attrgetter('requires_grad')


class _Weights(NamedTuple):
    """A rank's weights, or None if they cannot be compared.

    ``may_differ`` if the program may average them later, as local SGD does.
    """

    summary: Optional[drift.WeightSummary]
    may_differ: bool = False


class _LastWeights(NamedTuple):
    """A rank's weights at the end, and what shows whether they differed during training.

    Attributes:
        has_updated: An update has followed the last reduction.
        sample: A checksum of the values that were kept at the last update.
        versions: How often each parameter has been edited, other than through ``.data``.
    """

    weights: _Weights
    has_updated: bool
    sample: int
    versions: Dict[str, int]


class EarlyDriftCheck(Check):
    """Compares after steps 1, 4, 16 and so on, and starts anew when other parameters are trained.

    The weights are described as a step begins, and compared after its reduction, which all ranks
    reach together. No wait is unlimited, since the ranks may disagree on when to compare.
    """

    lost = 'drift is noticed only every drift_interval steps'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._summarizer = WeightSummarizer(context)
        self._exchange = TimedExchange[_Weights](context.channel, 'early weights')
        self._at_end = TimedExchange[_LastWeights](
            context.channel, 'last weights', _SECONDS_AT_THE_END
        )
        self._latest = StepRecord()
        self._noted: tuple[StepRecord, drift.WeightSummary | None] | None = None
        self._first_step, self._interval = 0, 1
        self._equal_at: int | None = None
        self._reduced_in = self._updated_after = 0
        self._had_local_gradients = False
        self._held: list[int] = []
        self._unreduced: list[object] = []
        self._ever_trained: set[int] = set()

    @property
    def _applies(self) -> bool:
        return bool(self.context.channel.peers) and self.context.weights.are_replicated

    def begin_step(self, step: StepRecord) -> Results:
        is_due = step.run > self._first_step + self._interval
        if is_due and self._interval < self.context.options.drift_interval and self._applies:
            self._interval *= _GROWTH
            self._noted = self._latest, self._summary(frozenset())
        return None

    def after_reduction(self, step: StepRecord) -> Iterator[Result]:
        self._reduced_in = step.run or self._reduced_in + 1
        if self._noted is not None and step.is_open:
            (noted_after, summary), self._noted = self._noted, None
            answers = self._exchange.exchange(step.run, _Weights(summary, self._may_differ))
            everyones = answers.by_rank() if answers.differ else {}
            ranks = {rank: theirs.summary for rank, theirs in everyones.items() if theirs.summary}
            if not drift.differing(ranks):
                if answers.are_complete and len(ranks) == len(everyones):
                    self._equal_at, self._had_local_gradients = noted_after.number, False
            elif not any(theirs.may_differ for theirs in everyones.values()):
                yield from judge_difference(ranks, noted_after, self._equal_at)

    def after_update(self, step: StepRecord) -> Results:
        self._updated_after = self._reduced_in
        if self.context.progress.update.has_local_gradients:
            self._had_local_gradients = True
        if self._applies and self._trains_others():
            self._first_step, self._interval = step.run - 1, 1
        return None

    def _trains_others(self) -> bool:
        """Return whether the optimizers now train a further parameter that DDP leaves out."""
        held = backend.parameters_in(self.context.weights.groups())
        identities = list(map(id, held))
        if identities != self._held:
            self._held = identities
            self._unreduced = [p for p in held if not self._summarizer.is_reduced(p)]
        trained = set(map(id, filter(_requires_grad, self._unreduced)))
        are_new = not self._ever_trained.issuperset(trained)
        self._ever_trained |= trained
        return are_new

    def end_step(self, step: StepRecord) -> Results:
        self._latest = step
        return None

    def compare_weights(self, step: StepRecord) -> Results:
        self._equal_at, self._had_local_gradients = step.number, False
        return None

    def finish_run(self, step: StepRecord) -> Iterator[Result]:
        """Compare what the last update left. A rank may since have loaded or pruned its weights."""
        if not (self._reduced_in and self._applies):
            return
        marks, shared = self.context.updates.marks, self.context.weights.shared()
        summary = None if any(marks.changed_values()) else self._summary(marks.edited())
        local = _LastWeights(
            _Weights(summary, self._may_differ),
            self._updated_after == self._reduced_in,
            marks.checksum(),
            {name: backend.edit_marks([parameter])[0][0] for name, parameter in shared},
        )
        answers = self._at_end.exchange(self._reduced_in, local)
        everyones = answers.by_rank() if answers.differ else {}
        given = {rank: theirs for rank, theirs in everyones.items() if theirs.weights.summary}
        ranks = drift.with_common_parameters(
            {
                rank: theirs.weights.summary
                for rank, theirs in given.items()
                if theirs.weights.summary
            }
        )
        names = drift.differing(ranks)
        if names and not any(theirs.weights.may_differ for theirs in everyones.values()):
            excuse = '' if _differed_in_training(given, ranks, names) else _MAY_BE_LATER
            yield from judge_difference(ranks, step._replace(is_open=False), self._equal_at, excuse)

    @property
    def _may_differ(self) -> bool:
        return self._had_local_gradients or self._summarizer.may_differ

    def _summary(self, without: frozenset[int]) -> drift.WeightSummary | None:
        return None if self._summarizer.has_let_nan_through else self._summarizer.summary(without)


def _differed_in_training(
    everyones: Mapping[int, _LastWeights],
    ranks: Mapping[int, drift.WeightSummary],
    names: Sequence[str],
) -> bool:
    """Return whether neither an interrupt nor an edit after the last update explains the gap."""
    if len({theirs.has_updated for theirs in everyones.values()}) > 1:
        return False
    marks = {
        (theirs.sample, ranks[rank].updates, *map(theirs.versions.get, names))
        for rank, theirs in everyones.items()
    }
    return len(marks) > 1
