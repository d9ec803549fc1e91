"""Where training stands."""

from __future__ import annotations

from mmddp_guard.diagnosis.records import Batch


class Progress:
    """Shared by a guard's parts.

    Attributes:
        steps: the latest step's number, as messages show it.
        steps_run: the steps begun under this guard.
        updated_at: the step of the latest update, or 0.
        local_updates: the updates that no reduction of gradients came before.
        is_local: the latest update was one of them.
        fits: the collectives just ahead of the coming update are known to fit the peers'.
        is_verified: that held for the latest update.
    """

    def __init__(self) -> None:
        self.steps = self.steps_run = 0
        self.updates = self.local_updates = self.updated_at = 0
        self.in_step = self.is_local = False
        self.fits = self.is_verified = True
        self.batch = Batch(0)
        self._reductions: int | None = 0

    @property
    def label(self) -> str:
        detail = self.batch.detail
        return f'step {self.steps} ({detail})' if detail else f'step {self.steps}'

    @property
    def when(self) -> str:
        return f'{"at" if self.in_step else "after"} {self.label}'

    def begin_step(self, detail: str) -> None:
        self.steps += 1
        self.steps_run += 1
        self.in_step, self.batch = True, Batch(self.steps, str(detail)[:200])

    def note_update(self, reductions: int | None) -> None:
        """``reductions`` is the count so far, where it is known. A step counts once."""
        if self.updated_at != self.steps or not self.steps:
            self.is_local = reductions is not None and reductions == self._reductions
            self.updates += 1
            self.local_updates += self.is_local
        self.is_verified = self.fits
        self.updated_at, self._reductions = self.steps, reductions
