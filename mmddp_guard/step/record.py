"""Where training stands: the record of the latest step, and the counts of the whole run."""

from __future__ import annotations

import enum
from typing import NamedTuple

from mmddp_guard.records.schema import Batch


class StepPhase(enum.Enum):
    """How far a step has come. A step with several passes goes through the first four again."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()  # also while the guard itself runs autograd, to finish a reduction
    ACCUMULATED = enum.auto()  # the gradients are still this rank's alone, as under no_sync
    AGREED = enum.auto()  # all ranks have come this far, and none waits for another any more
    UPDATING = enum.auto()
    UPDATED = enum.auto()
    # Both are rolled back, and any optimizer is refused until the next step.
    DROPPED = enum.auto()  # before any update was asked for; the accumulation window may go on
    UPDATE_SKIPPED = enum.auto()  # at the update, so the accumulation window has ended too


class StepRecord(NamedTuple):
    """What is known of one step. Only the controller replaces it, and all others read it.

    Attributes:
        number: The step's number, as messages show it.
        run: Its place among the steps that began under this guard.
        is_open: The step has not ended. A loop may also train between two steps.
        backward_is_latest: No backward of another model has come since this model's.
        ends_window: Whether the step has an update, if the host knows that.
        obstacle_to_drop: Why the host could not leave the step just now, if so.
    """

    number: int = 0
    run: int = 0
    batch: Batch = Batch(0)
    is_open: bool = False
    phase: StepPhase = StepPhase.FORWARD
    has_forward: bool = False
    has_backward: bool = False
    has_updated: bool = False
    backward_is_latest: bool = False
    in_dropped_window: bool = False
    ends_window: bool | None = None
    obstacle_to_drop: str = ''

    def following(self, detail: str) -> StepRecord:
        """Return the record with which the next step begins."""
        number = self.number + 1
        return StepRecord(number, self.run + 1, Batch(number, str(detail)[:200]), is_open=True)

    @property
    def was_rolled_back(self) -> bool:
        return self.phase is StepPhase.DROPPED or self.phase is StepPhase.UPDATE_SKIPPED

    @property
    def is_dropped(self) -> bool:
        return self.was_rolled_back or self.in_dropped_window

    @property
    def label(self) -> str:
        detail = self.batch.detail
        return f'step {self.number} ({detail})' if detail else f'step {self.number}'

    @property
    def batch_label(self) -> str:
        return self.label if self.is_open else f'a batch after step {self.number}'

    @property
    def when(self) -> str:
        return f'{"at" if self.is_open else "after"} {self.label}'


class LatestUpdate(NamedTuple):
    """The latest optimizer step. Several optimizers in one training step count as one update.

    Attributes:
        total: The number of updates so far.
        unaveraged: How many of those used gradients that no reduction had averaged.
        has_local_gradients: A backward had come since the last reduction.
        is_verified: The collectives between backward and this update are known to have matched.
    """

    step: int = 0
    total: int = 0
    unaveraged: int = 0
    is_averaged: bool = True
    has_local_gradients: bool = False
    is_verified: bool = True

    def following(
        self, step: int, is_averaged: bool, has_local_gradients: bool, is_verified: bool
    ) -> LatestUpdate:
        """Return the record after a further optimizer step."""
        if step and step == self.step:
            return self._replace(has_local_gradients=has_local_gradients, is_verified=is_verified)
        unaveraged = self.unaveraged if is_averaged else self.unaveraged + 1
        return LatestUpdate(
            step, self.total + 1, unaveraged, is_averaged, has_local_gradients, is_verified
        )


class Progress:
    """Holds the latest records for the parts and threads that the controller does not call."""

    def __init__(self) -> None:
        self.step = StepRecord()
        self.update = LatestUpdate()
