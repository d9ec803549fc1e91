"""What the coordinator does after SIGTERM: it stops all ranks at one step, and has one save."""

from __future__ import annotations

import enum
from typing import Mapping

from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor.saving import SaveCoordinator, Send
from mmddp_guard.records.schema import Finding

_NEWS_SECONDS = 1.0  # for the news of a peer's death to arrive, also on a busy machine
_VERDICT_SECONDS = 4.0
_ANSWER_SECONDS = 1.5
_BETWEEN_STEPS_SECONDS = 2.0  # longer than that, the ranks validate or have yet to start
# torchrun kills its ranks 30 s after SIGTERM, and most of that time is for saving.
STEP_SECONDS = 5.0
_HANDLER_SECONDS = 20.0
HURRIED = 'a second signal has ended the job at once'
_RUNS_ON = (
    "the program's own handler has let it run on, and no rank began a step within "
    f'{_HANDLER_SECONDS:.0f} s'
)

Heartbeats = Mapping[int, m.Heartbeat]


def seconds_to_wait(beats: Heartbeats, has_fault: bool) -> float:
    """Return how long after the first SIGTERM the job is terminated, unless a verdict comes first.

    torchrun, srun, mpirun and mp.spawn send SIGTERM to all ranks a moment after one has died.
    That is a crash, and needs its verdict.
    """
    if any(beat.must_end for beat in beats.values()):
        return 0
    if has_fault:
        return _VERDICT_SECONDS
    return 0 if all(beat.got_sigterm for beat in beats.values()) else _NEWS_SECONDS


class _Stage(enum.Enum):
    ASKING = enum.auto()  # for each rank's step
    PAUSING = enum.auto()
    SAVING = enum.auto()


class Termination:
    """Pauses all ranks at the beginning of the same step, and then runs a ``SaveCoordinator``.

    Attributes:
        ends_job: A rank without a handler of the program's has got the signal.
        step: The last step that the ranks were to finish.
        saving: It is None until the ranks have paused, or have failed to.
    """

    def __init__(self, beats: Heartbeats, send: Send) -> None:
        self.saving: SaveCoordinator | None = None
        self.ends_job, self.step = False, 0
        self._send, self._stage = send, _Stage.ASKING
        self._age = self._in_step_at = 0.0
        self._latest: dict[int, int] = {}
        self._paused_at: dict[int, int] = {}
        for rank in beats:
            send(rank, m.Pause())

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, m.LatestStep):
            self._latest[rank] = message.step
        elif isinstance(message, m.Paused):
            self._paused_at[rank] = message.step
        elif self.saving is not None:
            self.saving.handle(rank, message)

    def is_over(self, seconds: float, beats: Heartbeats) -> bool:
        self._age += seconds
        if any(beat.got_sigterm and not beat.has_handler for beat in beats.values()):
            self.ends_job = True
        if any(beat.in_step for beat in beats.values()):
            self._in_step_at = self._age
        # When a rank dies, its launcher sends the others another SIGTERM. That is not the user's.
        has_lost_a_rank = any(beat.dead for beat in beats.values())
        if any(beat.got_ctrl_c if has_lost_a_rank else beat.must_end for beat in beats.values()):
            self._give_up(HURRIED)
        elif self._stage is _Stage.ASKING:
            self._choose_step(beats)
        elif self._stage is _Stage.PAUSING:
            self._await_the_ranks(beats)
        return self.saving is not None and self.saving.is_over(seconds, beats)

    def _choose_step(self, beats: Heartbeats) -> None:
        have_answered = all(rank in self._latest or beat.dead for rank, beat in beats.items())
        if have_answered or self._age >= _ANSWER_SECONDS:
            self._stage, self.step = _Stage.PAUSING, max(self._latest.values(), default=0)
            for rank in beats:
                self._send(rank, m.PauseAt(self.step + 1))

    def _await_the_ranks(self, beats: Heartbeats) -> None:
        left = {rank for rank, beat in beats.items() if beat.urgent}
        still = left.union(rank for rank in beats if self._paused_at.get(rank, 0) > self.step)
        # A rank that has left keeps the others from finishing their step.
        is_settled = all(rank in still or (left and beat.waiting) for rank, beat in beats.items())
        if self.ends_job:
            is_between = self._age - self._in_step_at >= _BETWEEN_STEPS_SECONDS
            if is_settled or is_between or self._age >= STEP_SECONDS:
                self._save(m.TERMINATED, set(beats))
        elif is_settled or self._age >= _HANDLER_SECONDS:
            # Saving beside a training thread that runs on could change the run.
            self._save(m.HANDLED, still)
            if not still:
                self._give_up(_RUNS_ON)

    def _save(self, kind: str, ranks: set[int]) -> SaveCoordinator:
        self._stage = _Stage.SAVING
        self.saving = SaveCoordinator(Finding(kind, (), self.step, ''), sorted(ranks), self._send)
        return self.saving

    def _give_up(self, obstacle: str) -> None:
        (self.saving or self._save(m.TERMINATED, set())).give_up(obstacle)
