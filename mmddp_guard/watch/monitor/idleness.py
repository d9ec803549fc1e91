"""For how long a process has done next to nothing. Pure logic."""

from __future__ import annotations

from mmddp_guard.watch.monitor.proc import Usage

_IDLE_CPU = 0.02
_CPU_RESOLUTION = 0.02  # the kernel counts in ticks
_POLLING_BYTES_PER_SECOND = 256  # reading a lock file's few bytes over and over is no work
_LOGGING_BYTES_PER_SECOND = 16384  # nor is a log that another thread or a child keeps
_MOST_SAMPLES = 1000


class Idleness:
    def __init__(self) -> None:
        self._samples: list[tuple[float, Usage]] = []

    def clear(self) -> None:
        self._samples.clear()

    def add(self, clock: float, usage: Usage, is_receiving: bool = False) -> None:
        """Linux counts no bytes from sockets. But a thread that wakes in ``recv`` has got some."""
        if (
            is_receiving
            and self._samples
            and self._samples[-1][1].trainer_wakeups != usage.trainer_wakeups
        ):
            self.clear()
        if len(self._samples) >= _MOST_SAMPLES:
            del self._samples[1::2]
        self._samples.append((clock, usage))

    def seconds(self) -> float:
        """The longest stretch up to the last sample that was idle on the whole."""
        if not self._samples:
            return 0
        now, last = self._samples[-1]
        for then, first in self._samples:
            length = now - then
            # A counter falls when a child leaves unreaped, which is activity too.
            cpu, read, written, trainer_wrote, _ = (abs(new - old) for new, old in zip(last, first))
            is_calm = cpu <= _IDLE_CPU * length + _CPU_RESOLUTION
            is_quiet = not trainer_wrote and written <= _LOGGING_BYTES_PER_SECOND * length
            if is_calm and is_quiet and read <= _POLLING_BYTES_PER_SECOND * length:
                return length
        return 0
