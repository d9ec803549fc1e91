"""A SIGTERM to one rank, as its monitor sees it."""

from __future__ import annotations

import signal
import time

from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor.proc import RankProcess

REPEAT_SECONDS = 1.0  # Slurm and torchrun each send the same SIGTERM
_CTRL_C_SECONDS = 2.0
_OBEY_SECONDS = 1.0
_STEPS_TO_FORGET = 2


class SigtermWatch:
    """Follows the SIGTERMs that a rank gets. Each of them writes to one of the rank's dump files.

    Attributes:
        has_handler: The program handles the signal. Otherwise it has no effect until ``end_rank``.
    """

    def __init__(self, process: RankProcess, has_handler: bool) -> None:
        self._process, self.has_handler = process, has_handler
        self._first_at: float | None = None
        self._resumed_after: int | None = None

    def describe(self, beat: m.Heartbeat) -> m.Heartbeat:
        """Add the rank's signals to its heartbeat."""
        latest, ctrl_c = map(self._process.signalled_at, ('SIGTERM', 'SIGINT'))
        if self._first_at is None:
            self._first_at = latest
        is_repeated = (latest or 0) - (self._first_at or 0) > REPEAT_SECONDS
        is_interrupted = ctrl_c is not None and time.time() - ctrl_c < _CTRL_C_SECONDS
        return beat._replace(
            got_sigterm=latest is not None,
            has_handler=self.has_handler,
            must_end=is_interrupted or (is_repeated and not self.has_handler),
            got_ctrl_c=is_interrupted,
        )

    def note_resumed(self, steps_run: int) -> None:
        self._resumed_after = steps_run

    def forget_if_trained_on(self, steps_run: int) -> bool:
        """Forget a handled signal once the program trains on, so that a later crash is one."""
        if self._resumed_after is None or steps_run < self._resumed_after + _STEPS_TO_FORGET:
            return False
        self._process.clear_dump('SIGTERM')
        self._first_at = self._resumed_after = None
        return True

    def end_rank(self, rank: m.MessageConnection) -> None:
        """Let SIGTERM take effect, also on a rank that has not got one yet."""
        process = self._process
        process.scan()
        if process.signalled_at('SIGTERM') is None:
            process.send(signal.SIGTERM)
        if self.has_handler:
            rank.post(m.Resume())
            return
        rank.post(m.AllowSigterm())
        deadline = time.monotonic() + _OBEY_SECONDS
        while process.death is None and time.monotonic() < deadline:
            time.sleep(0.005)
            process.check()
        process.kill_for_sigterm()  # the rank needs the GIL to obey
        process.kill_workers()
