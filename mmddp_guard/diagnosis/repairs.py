"""What counts as a repair, and how it is reported."""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Sequence

from mmddp_guard.wording import at_most, by_module, counted, name_ranks, printable


class Kind(enum.Enum):
    """Lists the kinds of repair, by their names in the end-of-run summary."""

    MISSING_KEYS = 'missing keys'
    KEY_ORDER = 'keys in another order'
    NO_LOSS = 'no loss to differentiate'
    UNUSED_PARAMETERS = 'unused parameters'
    SYNCED_BRANCH = 'SyncBN outside the loss'


class Repair(NamedTuple):
    """Describes one rank's part in a repair.

    ``names`` are keys or parameters, depending on the kind.
    """

    kind: Kind
    rank: int
    names: tuple[str, ...] = ()


_WHAT = {
    Kind.MISSING_KEYS: 'had no value for',
    Kind.KEY_ORDER: 'had the keys in another order:',
    Kind.NO_LOSS: 'had no loss with a graph',
    Kind.UNUSED_PARAMETERS: 'left these parameters without a gradient:',
    Kind.SYNCED_BRANCH: "ran a synchronised layer (SyncBN) that fed only other ranks' losses",
}
_ABOUT_PARAMETERS = (Kind.UNUSED_PARAMETERS, Kind.SYNCED_BRANCH)
_INDENT = '\n      '


def key_repairs(keys: Mapping[int, Sequence[str]]) -> list[Repair]:
    """Return how the ranks' keys differ.

    Orders are compared with the rank that has the most keys.
    """
    every_key = list(dict.fromkeys(key for rank in sorted(keys) for key in keys[rank]))
    reference = max((keys[rank] for rank in sorted(keys)), key=len)
    repairs = []
    for rank, rank_keys in sorted(keys.items()):
        shared = set(rank_keys).intersection(reference)
        if len(rank_keys) < len(every_key):
            present = set(rank_keys)
            missing = tuple(key for key in every_key if key not in present)
            repairs.append(Repair(Kind.MISSING_KEYS, rank, missing))
        if [key for key in rank_keys if key in shared] != [
            key for key in reference if key in shared
        ]:
            repairs.append(Repair(Kind.KEY_ORDER, rank, tuple(rank_keys)))
    return repairs


def describe_step(step: str, repairs: Sequence[Repair], exact: bool) -> str:
    """Describe all repairs of one step, with identical ranks grouped."""
    outcome = 'Training goes on with exact gradients.' if exact else 'Its gradients are unguarded.'
    lines = [f'mmddp_guard: repaired {step if exact else "the logs of " + step}. {outcome}']
    for kind in Kind:
        ranks_by_names: dict[tuple[str, ...], set[int]] = {}
        for repair in repairs:
            if repair.kind is kind:
                ranks_by_names.setdefault(repair.names, set()).add(repair.rank)
        findings = [_finding(kind, ranks, names) for names, ranks in ranks_by_names.items()]
        lines += at_most(findings, 4, 'groups of ranks')
    lines.append('Later repairs of these kinds are only counted.')
    return '\n  '.join(lines)


def _finding(kind: Kind, ranks: set[int], names: tuple[str, ...]) -> str:
    text = f'{name_ranks(ranks)} {_WHAT[kind]}'
    if not names:
        return text
    if kind in _ABOUT_PARAMETERS:
        return _INDENT.join([text, *by_module(names)])
    return f'{text} {", ".join(at_most([printable(name) for name in names], 20, "keys"))}'


def describe_run(steps: int, repaired: int, counts: Mapping[Kind, int]) -> str:
    """Return the end-of-run summary."""
    text = f'mmddp_guard: repaired {repaired} of {counted(steps, "step")}'
    details = ', '.join(f'{kind.value}: {counts[kind]}' for kind in Kind if counts.get(kind))
    return f'{text} ({details}).' if details else f'{text}.'


def describe_never_used(parameters: Sequence[str], steps: int) -> str:
    return _INDENT.join(
        [
            f'mmddp_guard: no rank has used {counted(len(parameters), "parameter")} in '
            f'{counted(steps, "step")}. That is usually a bug: add the missing loss, remove the '
            'module, or freeze it with requires_grad_(False).',
            *by_module(parameters),
        ]
    )
