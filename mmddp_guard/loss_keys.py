"""Stops a loop that trains on nothing, because none of its keys contains ``loss``."""

from __future__ import annotations

from typing import Mapping

from torch import Tensor

from mmddp_guard.errors import GuardError
from mmddp_guard.loss_values import TOTAL, Value
from mmddp_guard.wording import printable

# One such batch may have no ground truth, and a metric that happens to have a graph.
MOST_EMPTY_BACKWARDS = 20


class MissingLossKey:
    """Counts each ``backward()`` on an empty total, until a key has contained ``loss``.

    A loop may also parse its values only to log them, and sum them itself. That is not counted.
    """

    def __init__(self) -> None:
        self._has_seen_loss, self._backwards = False, 0

    def note_keys(self, means: Mapping[str, Value]) -> bool:
        """Return whether the backward of these values' total should be counted.

        Raises:
            GuardError: Too many have been counted.
        """
        self._has_seen_loss = self._has_seen_loss or any(TOTAL in key for key in means)
        if self._has_seen_loss:
            return False
        keys = [key for key, mean in means.items() if getattr(mean, 'requires_grad', False)]
        if keys and self._backwards >= MOST_EMPTY_BACKWARDS:
            raise GuardError(
                f'the total loss has been 0 in all {self._backwards} batches so far, because no '
                f'key contains "{TOTAL}". Only such keys are added to the total, so rename '
                f'"{printable(keys[0])}" to "{TOTAL}_{printable(keys[0])}", for example.'
            )
        return bool(keys)

    def count_backward(self, gradient: Tensor) -> None:
        self._backwards += 1
