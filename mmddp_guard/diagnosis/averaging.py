"""Says why gradients were not averaged, or why DDP has mixed up tensors."""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Sequence

from mmddp_guard.diagnosis import places
from mmddp_guard.records.schema import Finding, Site
from mmddp_guard.wording import at_most, by_module, counted


class Reason(enum.Enum):
    """Why DDP did not reduce a backward. Each value is the cause and its fix."""

    NO_FORWARD = (
        'No forward had gone through the DDP wrapper.',
        'run the forward through the DDP wrapper, not through model.module or its parts.',
    )
    NO_SYNC = (
        'Its last backward ran under no_sync().',
        'leave no_sync() before the forward of the last micro-batch of an update.',
    )
    SECOND_BACKWARD = (
        'DDP reduces once for each forward, and it had done so before this backward:',
        'add the losses, and call backward() once, on their sum.',
    )


class Unaveraged(NamedTuple):
    """Describes an update that made the ranks' weights differ.

    ``label`` is its step's, and ``site`` is where its last backward was called.
    """

    label: str
    reason: Reason
    site: Site = Site()

    @property
    def _cause(self) -> list[str]:
        return [self.reason.value[0], *places.describe_site(self.site)]

    def warning(self) -> list[str]:
        return [
            f'mmddp_guard: the update at {self.label} used gradients that were not averaged, and '
            "the ranks' weights now differ.",
            *self._cause,
            f'Fix: {self.reason.value[1]}',
            'If you average the weights yourself, as in local SGD, training goes on.',
        ]

    def finding(self, step: int, when: str) -> Finding:
        lines = [f'The update at {self.label} used gradients that were not averaged.', *self._cause]
        summary = f"the ranks' weights have drifted apart {when}"
        return Finding('drift', (), step, summary, [lines], self.reason.value[1])


def describe_unreduced(names: Sequence[str]) -> list[str]:
    return [
        f'mmddp_guard: the optimizer holds {counted(len(names), "parameter")} whose gradients '
        'nothing averages. They were equal on all ranks, and now differ:',
        *(f'    {line}' for line in by_module(names, 6)),
        'Fix: make them part of the model, and trainable, before the DDP wrap.',
    ]


def after_cast(rank: int, step: int, when: str, names: Sequence[str], site: Site) -> Finding:
    """Return the finding for parameters that lost DDP's hooks through the call at ``site``."""
    what = 'cast or moved them after the DDP wrap'
    lines = [f'{what}, through .data or in compiled code']
    if site.frames:
        lines = [what, *places.describe_site(site)]
    lost = f"{counted(len(names), 'parameter')} lost DDP's hooks, the first of them in:"
    return Finding(
        'drift',
        (),
        step,
        f'DDP no longer averages the gradients {when}, because the model was cast or moved',
        [[lost, *by_module(names, 6)], places.sides({rank: lines})],
        'cast or move a copy, as in copy.deepcopy(model.module).half(). Or wrap the model in DDP '
        'again afterwards. Casting it back does not restore the hooks.',
    )


def in_another_order(orders: Mapping[int, Sequence[str]], noun: str) -> Finding | None:
    """Return a finding if a name that all ranks have stands at different positions."""
    positions = {r: {name: at for at, name in enumerate(names)} for r, names in orders.items()}
    moved = {
        name
        for name in orders[min(orders)]
        if all(name in theirs for theirs in positions.values())
        and len({theirs[name] for theirs in positions.values()}) > 1
    }
    if not moved:
        return None
    lines = {
        rank: [f'has {", ".join(at_most([name for name in names if name in moved], 8, noun))}']
        for rank, names in orders.items()
    }
    return Finding(
        'drift',
        places.minority(places.grouped(lines, tuple)),
        0,
        f"the ranks list their model's {noun} in different orders, before the first step",
        [places.sides(lines), ['DDP pairs them by position, so it has mixed up their values.']],
        f'register the {noun} in one order on every rank. If a set or os.listdir() decides the '
        'order, put sorted() around it.',
    )
