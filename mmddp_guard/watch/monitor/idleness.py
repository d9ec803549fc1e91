"""For how long a process has done next to nothing. Pure logic."""

from __future__ import annotations

from mmddp_guard.watch.monitor.proc import Usage

_IDLE_CPU = 0.02
_CPU_RESOLUTION = 0.02  # the kernel counts in ticks
_POLLING_BYTES_PER_SECOND = 256  # reading a lock file's few bytes over and over is no work
_MOST_SAMPLES = 1000


class Idleness:
    def __init__(self) -> None:
        self._samples: list[tuple[float, Usage]] = []

    def clear(self) -> None:
        self._samples.clear()

    def add(self, clock: float, usage: Usage) -> None:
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
            cpu, read, written = (abs(new - old) for new, old in zip(last, first))
            is_calm = cpu <= _IDLE_CPU * length + _CPU_RESOLUTION
            if is_calm and not written and read <= _POLLING_BYTES_PER_SECOND * length:
                return length
        return 0
