"""The monitors' part in an emergency checkpoint: which rank saves, and for how long."""

from __future__ import annotations

import math
from typing import Callable, Collection

from mmddp_guard.comm.connection import MAX_PAYLOAD
from mmddp_guard.diagnosis import verdict
from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor import proc
from mmddp_guard.records.schema import Finding, SaveOffer, SaveResult

# These two count from the last sign of progress.
_OFFER_SECONDS = 8.0
_SAVE_SECONDS = 20.0
_COMPUTING_SECONDS = 60.0
_ROOM_FOR_STATES = MAX_PAYLOAD - 2**20

Send = Callable[[int, object], None]


class SaveCoordinator:
    """Asks every rank for its state, and then tells one of them to save.

    Attributes:
        outcome: set once it is over, unless the ranks do not train.
    """

    def __init__(self, finding: Finding, ranks: Collection[int], send: Send) -> None:
        self.outcome: SaveResult | None = None
        self._culprits, self._send = finding.culprits, send
        # No rank is stuck then. The culprit stores its batch, and may have an update to undo.
        self._awaits_all = finding.kind in ('nonfinite', 'crash')
        self._offers: dict[int, SaveOffer] = {}
        self._unanswered, self._saver, self._trains = set(ranks), -1, True
        self._clock = self._progress_at = 0.0
        self._usable_at = math.inf
        self._shards: dict[int, tuple[str, int, str]] = {}
        self._states: dict[int, str] | None = None  # while the monitors send them
        batches, weights = verdict.ranks_to_capture(finding, ranks)
        about = finding.kind, finding.step, finding.summary
        for rank in ranks:
            send(rank, m.OfferRequest(*about, rank in batches, rank in weights))

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, m.SaveProgress) and self._saver in (-1, rank):
            self._progress_at = self._clock
        elif isinstance(message, m.RankState) and self._states is not None:
            self._states[rank] = message.data
        elif isinstance(message, m.Offered):
            self._unanswered.discard(rank)
            self._take_offer(rank, message.offer)
        elif isinstance(message, m.Saved):
            self._unanswered.discard(rank)
            if rank == self._saver:
                self.outcome = verdict.with_last_good(self._offers, message.result, rank)

    def _take_offer(self, rank: int, offer: SaveOffer | None) -> None:
        if offer is None:
            self._trains = False
            return
        self._offers[rank] = offer
        if offer.shard is not None:
            self._awaits_all = True
        elif not offer.obstacle:
            self._usable_at = min(self._usable_at, self._clock)

    @property
    def replay(self) -> str:
        return next((offer.replay for offer in self._offers.values() if offer.replay), '')

    def give_up(self, obstacle: str) -> None:
        if self.outcome is None:
            self.outcome = verdict.no_checkpoint(self._offers, obstacle)

    def is_over(self, seconds: float, reachable: Collection[int]) -> bool:
        self._clock += seconds
        self._unanswered.intersection_update(reachable)
        if self.outcome is None and self._saver >= 0:
            self._follow_saver(reachable)
        elif self.outcome is None and not self._awaits_offers():
            if not self._offers and not self._trains:
                return True
            self._choose_saver(reachable)
        return self.outcome is not None

    def _awaits_offers(self) -> bool:
        # A culprit may be stuck. It is waited for only if there is nobody else.
        has_bystander = not self._awaits_all and set(self._offers).difference(self._culprits)
        if not self._unanswered or (has_bystander and self._unanswered.issubset(self._culprits)):
            return False
        return self._clock - min(self._progress_at, self._usable_at) < _OFFER_SECONDS

    def _choose_saver(self, reachable: Collection[int]) -> None:
        choice = verdict.choose_saver(self._offers, self._culprits)
        if isinstance(choice, str):
            self.give_up(choice)
            return
        step = self._offers[choice].step
        self._shards = {
            r: offer.shard
            for r, offer in self._offers.items()
            if offer.shard and offer.step == step
        }
        self._saver = min(self._shards, default=choice)  # the shards are served to the first rank
        self._states, self._progress_at = {}, self._clock
        for rank in reachable:
            self._send(rank, m.RankStateRequest(step))

    def _follow_saver(self, reachable: Collection[int]) -> None:
        if self._states is not None and set(reachable).issubset(self._states):
            states, self._states = _that_fit(self._states), None
            self._send(self._saver, m.SaveRequest(self._shards, states))
        if self._saver not in reachable:
            self.give_up(f'rank {self._saver} became unreachable while it was saving')
        elif self._clock - self._progress_at >= _SAVE_SECONDS:
            self.give_up(f'saving on rank {self._saver} made no progress for {_SAVE_SECONDS:.0f} s')


def _that_fit(states: dict[int, str]) -> dict[int, str]:
    if sum(map(len, states.values())) > _ROOM_FOR_STATES:
        return {}
    return {rank: data for rank, data in states.items() if data}


class SavingProgress:
    """Tells from outside whether a rank's saving thread gets on."""

    def __init__(self, pid: int, thread: int, clock: float) -> None:
        self._pid, self._thread = pid, thread
        self._earlier = proc.thread_work(pid, thread)
        self._moved_data_at = clock

    def has_advanced(self, clock: float) -> bool:
        """Return whether the thread has done something since the last call."""
        earlier, now = self._earlier, proc.thread_work(self._pid, self._thread)
        self._earlier = now
        # A long fsync writes nothing that is counted, but the disk wakes the thread as it goes.
        is_served = now.waits_for_disk and now.wakeups > earlier.wakeups
        if now.written > earlier.written or now.page_faults > earlier.page_faults or is_served:
            self._moved_data_at = clock
            return True
        # Only for a while, since a thread that waits for a stuck GPU uses a whole core.
        return now.ticks > earlier.ticks and clock - self._moved_data_at < _COMPUTING_SECONDS
