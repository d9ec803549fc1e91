"""Findings for NaN and infinity: in a loss, in the gradients, or in the weights."""

from __future__ import annotations

import math
from typing import Collection, Mapping, Sequence

from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.drops import GRADIENT, LOSS, Cause
from mmddp_guard.records.schema import TOTAL, Call, Finding, Site
from mmddp_guard.wording import at_most, by_module, name_ranks

# A scale that starts at 2**32 has been halved to below 1e-5 by then.
MOST_OVERFLOWS = 50
MAYBE_AVERAGED = Cause(
    GRADIENT,
    'had gradients that are not finite. With gradient_as_bucket_view, any may be the source',
)
FROM_A_FINITE_LOSS = Cause(GRADIENT, 'had gradients that are not finite, from a finite loss')
AFTER_BACKWARD = Cause(GRADIENT, 'had gradients that became NaN or infinite after backward')
AT_THE_UPDATE = Cause(GRADIENT, 'had gradients that are not finite just before the update')
IN_A_SHARD = Cause(GRADIENT, 'had a shard of the gradients that is not finite, from any rank')

_LOWER_LR = 'lower the learning rate, lengthen the warm-up, or clip the gradients'


def loss_cause(values: Mapping[str, float]) -> Cause | None:
    """Return what is wrong with one rank's losses. Only the total reaches the gradients."""
    if math.isfinite(values.get(TOTAL, 0)):
        return None
    parts = [k for k in values if TOTAL in k and k != TOTAL and not math.isfinite(values[k])]
    what = ', '.join(at_most([f'{key} = {values[key]}' for key in parts or [TOTAL]], 6, 'keys'))
    return Cause(LOSS, f'had {what}')


def with_missing_keys(cause: Cause, missing: Sequence[str]) -> Cause:
    """Add the loss keys that the rank lacked, since a missing key can be the symptom of a NaN."""
    keys = ', '.join(at_most(missing, 6, 'keys'))
    if cause.kind == LOSS:
        return cause._replace(what=f'{cause.what}, and no value for {keys}')
    return cause._replace(what=f'had no value for {keys}, and the gradients are not finite')


def in_step(step: int, label: str, causes: Mapping[int, Cause], size: int) -> Finding:
    in_loss = any(cause.kind == LOSS for cause in causes.values())
    quantity = 'loss' if in_loss else 'gradient'
    on_all_ranks = len(causes) == size > 1
    notes = ['SyncBN and other collectives spread one NaN to all ranks.'] if on_all_ranks else []
    fix = f'If the batch is sound, {_LOWER_LR}.'
    if not in_loss:
        fix = (
            f'Also look for sqrt, log, pow or a norm at zero, whose gradients are not finite. {fix}'
        )
    return Finding(
        'nonfinite',
        () if {MAYBE_AVERAGED, IN_A_SHARD}.intersection(causes.values()) else tuple(sorted(causes)),
        step,
        f'{name_ranks(causes)} had a non-finite {quantity} at {label}',
        [places.sides({rank: [cause.what] for rank, cause in causes.items()}), notes],
        fix,
        skip_helps=True,
        blames_batch=True,
    )


def what_to_look_for(have_ground_truth: Collection[bool | None]) -> str:
    """Return the first sentence of the fix, from what is known of the batch's images."""
    if set(have_ground_truth) == {False}:
        return (
            'the batch has no ground truth, so look for a mean over no objects, or a division by '
            'their number. Divide by max(count, 1).'
        )
    if True in have_ground_truth:
        return 'look in this batch for boxes without area and for wrong labels.'
    return 'look in this batch for inputs or targets that are empty, extreme or not finite.'


def through_collective(finding: Finding, call: Call, site: Site, ranks: Sequence[int]) -> Finding:
    """Add to the finding that the NaN may have come through this collective.

    The rank whose loss shows a NaN need not be the one that made it.
    """
    others = [rank for rank in ranks if rank not in finding.culprits]
    source = f', from {name_ranks(others)}' if others else ''
    lines = [
        f'The result of this {places.describe_call(call)} is not finite. The NaN may have come '
        f'through it{source}:',
        *places.describe_site(site),
    ]
    return finding._replace(
        culprits=(),
        paragraphs=[*finding.paragraphs, lines],
        fix='check what each rank passes to this call. The mean of no rows, as on a batch without '
        'boxes, is NaN: reduce a sum and a count instead.',
        skip_helps=False,
        blames_batch=False,
    )


def in_weights(
    step: int, when: str, names: Sequence[str], culprits: tuple[int, ...] = ()
) -> Finding:
    whose = f' on {name_ranks(culprits)}' if culprits else ''
    return Finding(
        'nonfinite',
        culprits,
        step,
        f'the weights are no longer finite{whose} {when}',
        [
            ['These hold NaN or infinity:'],
            by_module(names, 6),
        ],
        'look for code that writes to these weights on that side only.'
        if culprits
        else f'look for code that writes to these weights. If there is none, {_LOWER_LR}.',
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
        f'compute the loss in float32, or use bfloat16. Otherwise {_LOWER_LR}.',
    )
