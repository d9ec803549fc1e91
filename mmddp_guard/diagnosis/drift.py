"""Compares the ranks' weights by their checksums, and looks for the reason that they differ."""

from __future__ import annotations

import math
from typing import Hashable, Mapping, NamedTuple, Sequence, Tuple

from mmddp_guard.diagnosis import places
from mmddp_guard.records.schema import Finding
from mmddp_guard.wording import by_module, counted, name_ranks

REDUCED, UNREDUCED, FROZEN = 'reduced', 'unreduced', 'frozen'
_RTOL = 1e-5
_STEPS = 3


class WeightSummary(NamedTuple):
    """One rank's parameter checksums and optimizer state.

    Attributes:
        parameters: by name, the checksum of its bytes, the sum of its magnitudes, and its role.
        hardware: ranks on which this differs may round an update differently.
        settings: the optimizer's, such as the learning rate.
        local_updates: optimizer steps without a gradient all-reduce before them.
    """

    parameters: Mapping[str, Tuple[int, float, str]]
    hardware: str = ''
    settings: Sequence[str] = ()
    updates: int = 0
    local_updates: int = 0


def differing(ranks: Mapping[int, WeightSummary]) -> list[str]:
    names = dict.fromkeys(name for own in ranks.values() for name in own.parameters)
    return [
        name
        for name in names
        if len({tuple(own.parameters.get(name, ())[:1]) for own in ranks.values()}) > 1
    ]


def harmless_reason(
    ranks: Mapping[int, WeightSummary], names: Sequence[str], is_local_sgd: bool = False
) -> str:
    """Why these differences may be harmless, if they may."""
    if is_local_sgd:
        return 'The job does its own averaging, as local SGD does, so this may be meant.'
    rows = [[own.parameters.get(name) for own in ranks.values()] for name in names]
    trained = [row for row in rows if any(part and part[2] != FROZEN for part in row)]
    if not trained:
        return 'They are frozen, so this may be meant.'
    sums = [[part[1] if part else math.nan for part in row] for row in trained]
    is_close = all(math.isclose(one, row[0], rel_tol=_RTOL) for row in sums for one in row)
    if is_close and len({own.hardware for own in ranks.values()}) > 1:
        return 'They differ only by rounding, and the ranks run on different hardware.'
    return ''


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
        ranks, lambda own: tuple(own.parameters.get(name, (None,))[0] for name in names)
    )
    has_majority = 2 * len(groups[-1]) > len(ranks)
    culprits = tuple(sorted(rank for group in groups[:-1] for rank in group)) * has_majority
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
    if any(name not in own.parameters for name in names for own in ranks.values()):
        return ['Some ranks lack these parameters.'], 'build the same model on every rank.'
    if any(first.parameters[name][2] == UNREDUCED for name in names):
        return ['DDP does not average their gradients: they were frozen or absent at the wrap.'], (
            'create or unfreeze them before the DDP wrap, or wrap the model again afterwards.'
        )
    if len({own.updates for own in ranks.values()}) > 1:
        lines = {rank: [f'made {counted(own.updates, "update")}'] for rank, own in ranks.items()}
        return places.sides(lines), 'call optimizer.step() on every rank or on none.'
    common = set(first.settings).intersection(*(own.settings for own in ranks.values()))
    odd = {rank: [s for s in own.settings if s not in common][:3] for rank, own in ranks.items()}
    if any(odd.values()):
        lines = {rank: [f'has {", ".join(own) or "no such setting"}'] for rank, own in odd.items()}
        return places.sides(lines), (
            'give the optimizer the same settings on every rank: step the scheduler everywhere, '
            'and with the same metric.'
        )
    if any(own.local_updates for own in ranks.values()):
        return ['The optimizer stepped on gradients that DDP had not averaged.'], (
            'run the forward through the DDP wrapper, not through model.module, and leave '
            'no_sync() before the last backward of an update.'
        )
    return [], (
        'look for code that changes weights or gradients on some ranks only, or by local data: '
        'loading or initialising after the DDP wrap, clipping by a local value, a hook on rank 0.'
    )


class DuplicateBatches:
    """Finds ranks that load the same batches. A constant batch hash proves nothing."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[Hashable, ...]] = {}
        self._has_warned = False

    def warning(self, hashes: Mapping[int, Hashable]) -> str:
        """``hashes`` may be empty for a step in which all differ."""
        if self._has_warned or len(hashes) < 2:
            self._recent = {}
            return ''
        self._recent = {r: (*self._recent.get(r, ()), new)[-_STEPS:] for r, new in hashes.items()}
        equal = places.grouped(self._recent, lambda latest: latest)[-1]
        if len(equal) < 2 or len(set(self._recent[equal[0]])) < _STEPS:
            return ''
        self._has_warned = True
        return (
            f'mmddp_guard: {name_ranks(equal)} got the same samples {_STEPS} steps in a row, so '
            'they only repeat each other. Use a distributed sampler, and shard an iterable data '
            'set by rank.'
        )
