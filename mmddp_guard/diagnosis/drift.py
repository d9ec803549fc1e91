"""Compares the ranks' weights by their checksums, and looks for the reason that they differ."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple, Optional, Sequence, Tuple

from mmddp_guard.diagnosis import places
from mmddp_guard.records.schema import Finding
from mmddp_guard.wording import by_module, counted, name_ranks

REDUCED, UNREDUCED, FROZEN = 'reduced', 'unreduced', 'frozen'
_LARGEST_ROUNDING = 0.02  # as a share of a parameter's norm, which matters in 16 bits


class ParameterSummary(NamedTuple):
    """Describes one parameter on one rank.

    Attributes:
        sums: of its values, dealt out in turn. Two ranks' are about as far apart as their values.
        precision: the ``eps`` of its dtype.
    """

    checksum: int
    role: str
    size: int = 0
    norm: float = 0.0
    sums: Tuple[float, ...] = ()
    precision: float = 0.0


class WeightSummary(NamedTuple):
    """Holds one rank's parameter checksums and optimizer state.

    Attributes:
        hardware: ranks on which this differs may round an update differently.
        settings: the optimizer's, such as the learning rate.
        local_updates: optimizer steps without a gradient all-reduce before them.
    """

    parameters: Mapping[str, ParameterSummary]
    hardware: str = ''
    settings: Sequence[str] = ()
    updates: int = 0
    local_updates: int = 0


def differing(ranks: Mapping[int, WeightSummary]) -> list[str]:
    names = dict.fromkeys(name for summary in ranks.values() for name in summary.parameters)
    return [
        name
        for name in names
        if len({tuple(summary.parameters.get(name, ())[:1]) for summary in ranks.values()}) > 1
    ]


def with_common_parameters(ranks: Mapping[int, WeightSummary]) -> dict[int, WeightSummary]:
    """Return the summaries without the parameters that some rank has left out."""
    return {
        rank: summary._replace(
            parameters={
                name: part
                for name, part in summary.parameters.items()
                if all(name in other.parameters for other in ranks.values())
            }
        )
        for rank, summary in ranks.items()
    }


def harmless_reason(ranks: Mapping[int, WeightSummary], names: Sequence[str]) -> str:
    """Return why these differences may be harmless, if they may."""
    rows = [[summary.parameters.get(name) for summary in ranks.values()] for name in names]
    trained = [row for row in rows if any(part and part.role != FROZEN for part in row)]
    if not trained:
        return 'They are frozen, so this may be meant.'
    first = ranks[min(ranks)]
    squares = sum(part.norm**2 for part in first.parameters.values() if part.role != FROZEN)
    size = sum(part.size for part in first.parameters.values() if part.role != FROZEN)
    usual = math.sqrt(squares / max(size, 1))
    if all(_is_rounding(row[0], other, usual, first.updates) for row in trained for other in row):
        return 'They differ only by rounding, so training goes on. A larger gap will stop it.'
    return ''


def _is_rounding(
    one: ParameterSummary | None, other: ParameterSummary | None, usual: float, updates: int
) -> bool:
    """Return whether rounding, a little in each update, explains the gap between two ranks.

    A parameter near zero is rounded together with larger values, so ``usual`` ones count for it.
    """
    if one is None or other is None or not one.size or one.size != other.size:
        return False
    gap = math.sqrt(sum((a - b) ** 2 for a, b in zip(one.sums, other.sums)))
    scale = max(one.norm, usual * math.sqrt(one.size))
    allowed = min(4 * one.precision * math.sqrt(updates + 1), _LARGEST_ROUNDING) * scale
    return gap <= allowed and abs(one.norm - other.norm) <= allowed


def describe(names: Sequence[str]) -> list[str]:
    return [f'{counted(len(names), "parameter")}, the first of them in:', *by_module(names, 6)]


def explain(
    ranks: Mapping[int, WeightSummary],
    names: Sequence[str],
    step: int,
    when: str,
    last_equal: int | None,
) -> Finding:
    groups = places.grouped(
        ranks, lambda summary: tuple(summary.parameters.get(name, (None,))[0] for name in names)
    )
    culprits = places.minority(groups)
    if culprits:
        who = f'{name_ranks(culprits)} drifted from {name_ranks(groups[-1])}'
    else:
        who = "the ranks' weights have drifted apart"
    since = [] if last_equal is None else [f'They were last seen equal after step {last_equal}.']
    cause, fix = _likely_cause(ranks, names)
    return Finding('drift', culprits, step, f'{who} {when}', [describe(names), since, cause], fix)


def _likely_cause(
    ranks: Mapping[int, WeightSummary], names: Sequence[str]
) -> tuple[list[str], str]:
    first = ranks[min(ranks)]
    if any(name not in summary.parameters for name in names for summary in ranks.values()):
        return ['Some ranks lack these parameters.'], 'build the same model on every rank.'
    if any(first.parameters[name].role == UNREDUCED for name in names):
        return ['DDP does not average their gradients: they were frozen or absent at the wrap.'], (
            'wrap the model in DDP again after you unfreeze, add, replace or cast a parameter.'
        )
    if len({summary.updates for summary in ranks.values()}) > 1:
        lines = {
            rank: [f'made {counted(summary.updates, "update")}'] for rank, summary in ranks.items()
        }
        return places.sides(lines), 'call optimizer.step() on every rank or on none.'
    common = set(first.settings).intersection(*(summary.settings for summary in ranks.values()))
    odd = {
        rank: [s for s in summary.settings if s not in common][:3]
        for rank, summary in ranks.items()
    }
    if any(odd.values()):
        lines = {
            rank: [f'has {", ".join(settings) or "no such setting"}']
            for rank, settings in odd.items()
        }
        return places.sides(lines), (
            'give the optimizer the same settings on every rank: step the scheduler everywhere, '
            'and with the same metric.'
        )
    if any(summary.local_updates for summary in ranks.values()):
        return ['The optimizer stepped on gradients that DDP had not averaged.'], (
            'run the forward through the DDP wrapper, not through model.module, and leave '
            'no_sync() before the last backward of an update.'
        )
    return [], (
        'the guard has not seen the cause. Look for code that changes weights or gradients on some '
        'ranks only, or by local data: loading or initialising after the DDP wrap, clipping by a '
        'local value, a hook on rank 0.'
    )


class Settings(NamedTuple):
    """Holds what decides an update, besides the gradients.

    Attributes:
        rates: the learning rate of each group that has reduced parameters, by a name for it.
        start, has_state: the steps before this run, and whether the optimizer remembers any. They
            are given only for a rank's first update.
    """

    rates: Mapping[str, float]
    scale: Optional[float] = None
    start: Optional[int] = None
    has_state: bool = False


_RESUME_FIX = (
    'resume every rank from the same checkpoint. Without a shared disk, copy it to every node.'
)


def compare_settings(ranks: Mapping[int, Settings], step: int, when: str) -> Finding | None:
    first, everyones = ranks[min(ranks)], ranks.values()
    shared = (name for name in first.rates if all(name in settings.rates for settings in everyones))
    group = next(
        (n for n in shared if _differ([settings.rates[n] for settings in everyones])), None
    )
    starts = {rank: given.start for rank, given in ranks.items() if given.start is not None}
    is_first_update = len(starts) == len(ranks)
    if is_first_update and len(set(starts.values())) > 1:
        what, fix = 'start from different iterations', _RESUME_FIX
        lines = {rank: f'had done {counted(start, "step")}' for rank, start in starts.items()}
    elif is_first_update and len({settings.has_state for settings in everyones}) > 1:
        what, fix = 'start from different iterations', _RESUME_FIX
        lines = {
            rank: 'has an optimizer with a state' if settings.has_state else 'has a fresh optimizer'
            for rank, settings in ranks.items()
        }
    elif group is not None:
        what = 'have different learning rates'
        lines = {
            rank: f'has lr = {settings.rates[group]:.9g} in {group}'
            for rank, settings in ranks.items()
        }
        fix = (
            'step the scheduler on every rank, and with the same metric: all-reduce a validation '
            'loss first. If only some ranks have resumed, resume all.'
        )
    elif _differ([settings.scale for settings in everyones if settings.scale is not None]):
        what = 'have different loss scales'
        lines = {rank: f'has a scale of {settings.scale}' for rank, settings in ranks.items()}
        fix = 'create the GradScaler alike on every rank, and load its state on every rank.'
    else:
        return None
    culprits = places.minority(places.grouped(lines, str))
    evidence = places.sides({rank: [line] for rank, line in lines.items()})
    note = ['This update would have made their weights differ, so it was not made.']
    summary = f'the ranks {what} {when}'
    return Finding('drift', culprits, step, summary, [evidence, note], fix)


def _differ(values: Sequence[float]) -> bool:
    """Return whether the values differ by more than rounding, as of a cosine on another CPU."""
    return any(abs(value - values[0]) > 1e-9 * abs(values[0]) for value in values)


_NORM_DISTANCE = 0.3  # in standard deviations


def norm_warning(ranks: Mapping[int, Sequence[Sequence[float]]]) -> str:
    """Return a warning if the ranks' BatchNorm statistics are far apart.

    ``ranks`` has each rank's running mean and variance of the same channels.
    """

    def distance(rank: int) -> float:
        squares = [
            (mean - other) ** 2 / (max(variance, 0) + 1e-5)
            + math.log((max(spread, 0) + 1e-5) / (max(variance, 0) + 1e-5)) ** 2 / 4
            for (mean, variance), (other, spread) in zip(ranks[min(ranks)], ranks[rank])
        ]
        return math.sqrt(sum(squares) / max(len(squares), 1))

    furthest = max(ranks, key=distance)
    if not distance(furthest) > _NORM_DISTANCE:
        return ''
    return (
        f"mmddp_guard: rank {furthest}'s BatchNorm statistics are {distance(furthest):.2f} "
        f"standard deviations from rank {min(ranks)}'s, so this validation does not measure the "
        "checkpoint. Add dict(type='SyncBuffersHook') to custom_hooks."
    )
