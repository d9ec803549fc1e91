"""Which updates a dropped step spoils, when gradients are accumulated over a window of steps."""

from __future__ import annotations

import collections


class Window:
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
    def is_pristine(self) -> bool:
        """No step has left anything in the gradients or the buffers since the last update."""
        return self._steps == (self._dropped_at or 0)

    @property
    def is_surely_spoilt(self) -> bool:
        return self._dropped_at is not None and self._drop_closed_it is False

    def begin_step(self) -> None:
        if self._drop_closed_it:
            self._open()
        self._steps += 1

    def leave_out_step(self) -> None:
        """It had no backward, as in a validation."""
        self._steps = max(self._steps - 1, 0)

    def restart(self) -> None:
        """The open step has turned out to be the first of a window."""
        self._open()
        self._steps = 1

    def drop(self, closes: bool | None) -> None:
        self._dropped_at, self._drop_closed_it = self._steps, closes

    def close(self) -> bool:
        """An update is due. Returns whether it may take place."""
        steps, dropped_at, closed_it = self._steps, self._dropped_at, self._drop_closed_it
        self._open()
        if dropped_at is None:
            self._sizes[steps] += bool(steps)
            return True
        since = steps - dropped_at
        if not since or closed_it is not None:
            return False
        usual = max(+self._sizes, key=lambda size: (self._sizes[size], size), default=0)
        if not usual:
            return dropped_at % since == 0
        return since >= usual or dropped_at % usual == 0

    def _open(self) -> None:
        self._steps, self._dropped_at, self._drop_closed_it = 0, None, None
