"""Tells whether two starts of a job have met the same fault, so that a third would too."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple, Sequence

from mmddp_guard.records import store
from mmddp_guard.records.codec import Json
from mmddp_guard.records.schema import Phase

_OUTSIDE_A_STEP = [phase.name.lower() for phase in Phase if not phase.in_step]


class _Fault(NamedTuple):
    """Holds what two verdicts must share to be the same fault.

    Attributes:
        ends: How each culprit ended: the type of its exception, its signal, or its exit status.
    """

    kind: str
    step: int
    ends: frozenset[str]


def _fault_in(verdict: Json) -> _Fault | None:
    """Return the fault of a verdict, or None for one that another start may well not meet."""
    ends = set()
    for facts in verdict['ranks'] if verdict['kind'] == 'crash' else ():
        if facts['rank'] in verdict['culprits']:
            exception, death = facts.get('exception') or {}, facts.get('death') or {}
            name = exception.get('headline', '').partition(':')[0]
            if not name and not verdict['step']:  # killed before it had begun to train
                return None
            # Which rank raises first is chance. Kills of different ranks are different kills.
            how = death.get('signal') or death.get('status')
            is_after_step = facts.get('phase') in _OUTSIDE_A_STEP  # which is progress
            ends.add(name or f'{facts["rank"]} {how} {is_after_step}')
    return _Fault(verdict['kind'], verdict['step'] or 0, frozenset(ends))


def repeated_verdict(runs: Sequence[Path]) -> Json | None:
    """Return the verdict of the last of these run folders, if the one before had the same fault."""
    try:
        before, last = (json.loads((run / store.VERDICT).read_bytes()) for run in runs[-2:])
        fault = _fault_in(last)
        return dict(last) if fault is not None and fault == _fault_in(before) else None
    except (OSError, ValueError, KeyError, TypeError):  # fewer than two starts have a verdict
        return None
