"""Finds ranks that keep the others waiting step after step."""

from __future__ import annotations

import math
import statistics
from typing import Mapping, NamedTuple, Sequence

from mmddp_guard.records.schema import Timing
from mmddp_guard.wording import counted, name_ranks

_MIN_STEPS = 12
_MIN_SHARE, _MIN_SECONDS, _MIN_PER_STEP = 0.15, 1.0, 0.01
_STANDARD_ERRORS = 4  # high, as every rank is tested again and again
_OUTLIERS = 0.05  # the longest steps, such as those after an evaluation


class Straggler(NamedTuple):
    """Describes ranks that keep the others waiting.

    ``share`` is the part of the job's time that the slowest of the ``ranks`` costs.
    """

    ranks: tuple[int, ...]
    share: float
    seconds_per_step: float
    in_loading: bool
    steps: int

    def describe(self) -> str:
        verb = 'keeps' if len(self.ranks) == 1 else 'keep'
        where = (
            'between steps, in data loading. Look at its storage, workers and hooks'
            if self.in_loading
            else 'in compute. Look at its GPU, and at the sizes of its samples'
        )
        return (
            f'{name_ranks(self.ranks)} {verb} the others waiting: {self.seconds_per_step:.2f} s a '
            f'step over {counted(self.steps, "step")}, or {self.share:.0%} of the time. '
            f'This straggler loses it {where}.'
        )


def find(timings: Mapping[int, Sequence[Timing]], runs_ahead: bool = False) -> Straggler | None:
    """Find the ranks that keep the others waiting, if any.

    With ``runs_ahead``, as on GPUs, some waits inside a step cannot be told from work.
    """
    ranks = sorted(timings)
    by_step = [{timing.step: timing for timing in timings[rank]} for rank in ranks]
    steps = sorted(set.intersection(*map(set, by_step))) if len(ranks) > 1 else []
    rows = sorted(
        ([rank_timings[step] for rank_timings in by_step] for step in steps[1:]), key=_step_time
    )
    rows = rows[: len(rows) - math.ceil(_OUTLIERS * len(rows))]
    if len(rows) < _MIN_STEPS:
        return None
    step_time = sum(map(_step_time, rows)) / len(rows)
    gaps = [[timing.gap - timing.gap_waited for timing in row] for row in rows]
    work = [
        [g + t.inside - t.inside_waited for g, t in zip(gap_row, row)]
        for gap_row, row in zip(gaps, rows)
    ]
    costs, slow_loaders = {}, []
    for rank, in_gaps, in_all in zip(ranks, _delays(gaps), _delays(work)):
        cost = max(_significant_mean(in_all), _significant_mean(in_gaps) if runs_ahead else 0)
        if cost >= max(_MIN_SHARE * step_time, _MIN_PER_STEP, _MIN_SECONDS / len(rows)):
            costs[rank] = cost
            if sum(in_gaps) / len(rows) >= cost / 2:
                slow_loaders.append(rank)
    if not costs:
        return None
    cost = max(costs.values())
    in_loading = any(costs[rank] == cost for rank in slow_loaders)
    return Straggler(tuple(costs), min(cost / step_time, 1), cost, in_loading, len(rows))


def _step_time(row: Sequence[Timing]) -> float:
    return statistics.median(timing.gap + timing.inside for timing in row) or 1e-9


def _delays(rows: Sequence[Sequence[float]]) -> list[list[float]]:
    """Return the delays by rank and step.

    Skewed noise lifts all ranks above the median: that bias is subtracted.
    """
    by_rank = list(zip(*map(_excess, rows)))
    usual = max(statistics.median(sum(excesses) / len(excesses) for excesses in by_rank), 0)
    return [[value - usual for value in excesses] for excesses in by_rank]


def _excess(values: Sequence[float]) -> list[float]:
    """Return each value's excess over the other ranks' median.

    With a median, two slow ranks do not hide each other.
    """
    ordered, others = sorted(values), len(values) - 1
    middle = (others - 1) // 2, others // 2
    return [
        value - sum(ordered[at + 1 if ordered[at] >= value else at] for at in middle) / 2
        for value in values
    ]


def _significant_mean(values: Sequence[float]) -> float:
    """Return the mean if it is statistically significant, or else zero."""
    mean = sum(values) / len(values)
    error = math.sqrt(sum((value - mean) ** 2 for value in values)) / (len(values) - 1)
    return mean if mean > _STANDARD_ERRORS * error else 0
