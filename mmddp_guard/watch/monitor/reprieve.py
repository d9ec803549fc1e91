"""When a SIGTERM that the rank has put off takes effect. Pure logic.

torchrun, srun, mpirun and mp.spawn end all ranks a moment after one has died, which would leave
none to save the run.
"""

from __future__ import annotations

import math

_NEWS_SECONDS = 0.1  # for the news of a peer's death to arrive
_USUAL_SECONDS = 0.15  # longer, so that a job that is ended as a whole does not hold itself up
_VERDICT_SECONDS = 4.0
_KILL_SECONDS = 1.0


class Reprieve:
    """A rank that has a verdict is not asked about: the leader ends it."""

    def __init__(self) -> None:
        self.peer_died_at = math.inf

    def is_over(self, signalled_at: float, now: float) -> bool:
        return now >= self._end(signalled_at)

    def is_ignored(self, signalled_at: float, now: float) -> bool:
        """The rank needs the GIL to obey."""
        return now >= self._end(signalled_at) + _KILL_SECONDS

    def _end(self, signalled_at: float) -> float:
        expects_verdict = self.peer_died_at <= signalled_at + _NEWS_SECONDS
        return signalled_at + (_VERDICT_SECONDS if expects_verdict else _USUAL_SECONDS)
