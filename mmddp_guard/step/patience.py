"""How long a rank waits for its peers, and what it says meanwhile."""

from __future__ import annotations

import logging
import time
from typing import Callable, Iterator, NamedTuple, Sequence

from mmddp_guard.diagnosis.wording import name_ranks
from mmddp_guard.errors import LostPeerError

# Not the host's logger, which hides warnings on every rank but the first.
_logger = logging.getLogger('mmddp_guard')
_LONGEST_SLICE = 1.0


class Patience(NamedTuple):
    """``limit`` is the process group's timeout: we wait as long as a collective would.

    While ``is_extended()``, the monitors end a wait instead.
    """

    rank: int
    warn_after: float
    limit: float | None
    is_extended: Callable[[], bool] = bool

    def slices(
        self, missing: Callable[[], Sequence[int]], goal: str, warns: bool = True
    ) -> Iterator[float]:
        """Yield seconds for which the caller may block, until no rank is missing."""
        waited, next_warning = 0.0, self.warn_after if warns else float('inf')
        length = min(_LONGEST_SLICE, self.warn_after)
        while True:
            ranks = missing()
            if not ranks:
                return
            overdue = self.limit is not None and waited >= self.limit and not self.is_extended()
            if overdue or waited >= next_warning:
                text = f'rank {self.rank} has waited {waited:.0f} s for {name_ranks(ranks)} {goal}.'
                if overdue:
                    raise LostPeerError(
                        f"{text} That is the process group's timeout. If the wait is expected, "
                        'raise the timeout given to init_process_group.'
                    )
                _logger.warning('mmddp_guard: %s', text)
                next_warning *= 2
            started = time.monotonic()
            yield length
            # Capped, so that the time for which a whole job was suspended does not count.
            waited += min(time.monotonic() - started, 2 * _LONGEST_SLICE)
