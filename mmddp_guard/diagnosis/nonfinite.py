"""Words for NaN and infinity: in a loss, in the gradients, or in the weights."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.drops import LOSS, Cause
from mmddp_guard.diagnosis.records import TOTAL, Finding
from mmddp_guard.diagnosis.wording import at_most, by_module, name_ranks

# A scale that starts at 2**32 has been halved to below 1e-5 by then.
MOST_OVERFLOWS = 50

_LOWER_THE_RATE = 'lower the learning rate, lengthen the warm-up, or clip the gradients'


def loss_cause(values: Mapping[str, float], missing: Sequence[str] = ()) -> Cause | None:
    """What is wrong with one rank's losses. Only the total reaches the gradients."""
    if math.isfinite(values.get(TOTAL, 0)):
        return None
    parts = [k for k in values if TOTAL in k and k != TOTAL and not math.isfinite(values[k])]
    what = ', '.join(at_most([f'{key} = {values[key]}' for key in parts or [TOTAL]], 6, 'keys'))
    lacks = f', and no value for {", ".join(at_most(missing, 6, "keys"))}' if missing else ''
    return Cause(LOSS, f'had {what}{lacks}')


def in_step(step: int, label: str, causes: Mapping[int, Cause], size: int) -> Finding:
    subject = 'loss' if any(cause.kind == LOSS for cause in causes.values()) else 'gradient'
    notes = ['SyncBN and other collectives spread one NaN to all ranks.'] * (
        len(causes) == size > 1
    )
    return Finding(
        'nonfinite',
        tuple(sorted(causes)),
        step,
        f'{name_ranks(causes)} had a non-finite {subject} at {label}',
        [places.sides({rank: [cause.what] for rank, cause in causes.items()}), notes],
        'look in this batch for boxes without area and for wrong labels. If it is sound, '
        f"{_LOWER_THE_RATE}. To drop such steps and train on, set on_bad_step='skip'.",
    )


def in_weights(step: int, when: str, names: Sequence[str]) -> Finding:
    return Finding(
        'nonfinite',
        (),
        step,
        f'the weights are no longer finite {when}',
        [
            ['An earlier update had a finite loss, and left NaN or infinity in:'],
            by_module(names, 6),
        ],
        'that takes a non-finite gradient, as from sqrt or log at zero, or too large a step. '
        f"on_bad_step='skip' checks every step's gradients. Otherwise {_LOWER_THE_RATE}.",
    )


def no_recovery(step: int, label: str, causes: Mapping[int, Cause]) -> Finding:
    lines = places.sides({rank: [cause.what] for rank, cause in causes.items()})
    return Finding(
        'nonfinite',
        tuple(sorted(causes)),
        step,
        f'the loss scaler no longer recovers: {MOST_OVERFLOWS} steps in a row were not finite, '
        f'up to {label}',
        [lines or ['The losses are finite, and the gradients are not, at any scale.']],
        f'compute the loss in float32, or use bfloat16. Otherwise {_LOWER_THE_RATE}.',
    )
