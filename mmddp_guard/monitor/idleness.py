"""Tells from samples of a rank's CPU use, I/O and stack for how long it has shown no work."""

from __future__ import annotations

from typing import Iterator

from mmddp_guard.monitor.proc import Usage
from mmddp_guard.records.schema import Frame, Site

_IDLE_CPU = 0.02
_CPU_RESOLUTION = 0.02  # the kernel counts in ticks
_POLLING_BYTES_PER_SECOND = 256  # reading a lock file's few bytes over and over is no work
_LOGGING_BYTES_PER_SECOND = 16384  # nor is a log that another thread or a child keeps
_MOST_SAMPLES, _MOST_LINES = 1000, 10000


class Idleness:
    """Each duration is the longest stretch up to the last sample that qualifies on the whole."""

    def __init__(self) -> None:
        self._samples: list[tuple[float, Usage]] = []
        self._lines: set[Frame] = set()
        self._batches = 0
        self._new_line_at = self._received_at = 0.0

    def clear(self) -> None:
        self._samples.clear()
        self._lines.clear()
        self._new_line_at = self._received_at = 0.0

    def add(self, clock: float, usage: Usage, is_receiving: bool = False) -> None:
        """Add a sample of the rank's CPU and I/O use.

        Linux counts no bytes from sockets. But a thread that wakes in ``recv`` has got some.
        """
        if (
            is_receiving
            and self._samples
            and self._samples[-1][1].trainer_wakeups != usage.trainer_wakeups
        ):
            self.clear()
        if len(self._samples) >= _MOST_SAMPLES:
            del self._samples[1::2]
        self._samples.append((clock, usage))

    def note_stack(self, clock: float, stack: Site, batches: int) -> None:
        """Note where the rank is. A further batch from a loader counts as a new line."""
        if batches != self._batches or not self._lines.issuperset(stack.frames):
            self._new_line_at, self._batches = clock, batches
            if len(self._lines) < _MOST_LINES:
                self._lines.update(stack.frames)

    def note_receiving(self, clock: float) -> None:
        """Note that the rank was seen reading from a socket, so it may be moving data."""
        self._received_at = clock

    def idle_seconds(self) -> float:
        stretches = self._without_io(since=0)
        return next((length for length, used in stretches if _is_calm(used.cpu_seconds, length)), 0)

    def seconds_without_io(self) -> float:
        return next((length for length, _ in self._without_io(self._received_at)), 0)

    def spinning_seconds(self) -> float:
        """Return the seconds on known lines. A rank that waits for its children does not spin."""
        for length, used in self._without_io(max(self._received_at, self._new_line_at)):
            return 0 if _is_calm(used.trainer_seconds, length) else length
        return 0

    def _without_io(self, since: float) -> Iterator[tuple[float, Usage]]:
        """Yield each stretch without I/O, the longest first, and what was used in it."""
        for then, first in self._samples:
            now, last = self._samples[-1]
            # A counter falls when a child leaves unreaped, which is activity too.
            used, length = Usage(*(abs(new - old) for new, old in zip(last, first))), now - then
            is_logging_at_most = used.bytes_written <= _LOGGING_BYTES_PER_SECOND * length
            is_polling_at_most = used.bytes_read <= _POLLING_BYTES_PER_SECOND * length
            is_quiet = is_logging_at_most and is_polling_at_most and not used.trainer_wrote
            if is_quiet and then >= since:
                yield length, used


def _is_calm(cpu_seconds: float, length: float) -> bool:
    return cpu_seconds <= _IDLE_CPU * length + _CPU_RESOLUTION
