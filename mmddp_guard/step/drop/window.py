"""Finds the accumulation windows, since a drop costs the whole window."""

from __future__ import annotations

import collections


class AccumulationWindow:
    """Counts the steps between two updates.

    A plain loop does not say whether the dropped step would have ended its window. That is then
    worked out at the next update, from the usual length of the windows so far.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._sizes: collections.Counter[int] = collections.Counter()
        self._dropped_at: int | None = None
        self._drop_closed_it: bool | None = None

    @property
    def is_empty(self) -> bool:
        """Whether no step since the last update has changed the gradients or the buffers."""
        return self._steps == (self._dropped_at or 0)

    @property
    def is_dropped(self) -> bool:
        return self._dropped_at is not None and self._drop_closed_it is False

    def begin_step(self) -> None:
        if self._drop_closed_it:
            self._open()
        self._steps += 1

    def leave_out_step(self) -> None:
        """Leave out the latest step, which had no backward, as in a validation."""
        self._steps = max(self._steps - 1, 0)

    def restart(self) -> None:
        """Make the open step the first of a window."""
        self._open()
        self._steps = 1

    def drop(self, closes: bool | None) -> None:
        self._dropped_at, self._drop_closed_it = self._steps, closes

    def close(self) -> bool:
        """End the window at an update, and return whether that update may take place."""
        steps, dropped_at, closed_it = self._steps, self._dropped_at, self._drop_closed_it
        self._open()
        if dropped_at is None:
            if steps:
                self._sizes[steps] += 1
            return True
        since = steps - dropped_at
        if not since or closed_it is not None:
            return False
        usual = max(self._sizes, key=lambda size: (self._sizes[size], size), default=0)
        if not usual:
            return dropped_at % since == 0
        return since >= usual or dropped_at % usual == 0

    def _open(self) -> None:
        self._steps, self._dropped_at, self._drop_closed_it = 0, None, None
