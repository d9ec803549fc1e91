"""The coordinator's part in an emergency checkpoint: which rank saves, and for how long."""

from __future__ import annotations

from typing import Callable, Collection

from mmddp_guard.comm.connection import MAX_PAYLOAD
from mmddp_guard.diagnosis import verdict
from mmddp_guard.monitor import messages as m
from mmddp_guard.records.schema import Finding, SaveOffer, SaveResult

_OFFER_SECONDS = 8.0
# torchrun kills its ranks 30 s after it has asked them to end.
_SAVE_SECONDS = 20.0
_ROOM_FOR_STATES = MAX_PAYLOAD - 2**20


class SaveCoordinator:
    """Asks every rank for its state, and then tells one of them to save.

    Attributes:
        outcome: set once it is over, unless no rank has a place to save to.
    """

    def __init__(
        self, finding: Finding, ranks: Collection[int], send: Callable[[int, object], None]
    ) -> None:
        self.outcome: SaveResult | None = None
        self._culprits, self._send = finding.culprits, send
        # No rank is stuck then. The culprit stores its batch, and may have an update to undo.
        self._awaits_all = finding.kind in ('nonfinite', 'crash')
        self._offers: dict[int, SaveOffer] = {}
        self._unanswered, self._saver, self._age = set(ranks), -1, 0.0
        self._shards: dict[int, tuple[str, int, str]] = {}
        self._states: dict[int, str] | None = None  # while the monitors send them
        batches, weights = verdict.ranks_to_capture(finding, ranks)
        about = finding.kind, finding.step, finding.summary
        for rank in ranks:
            send(rank, m.OfferRequest(*about, rank in batches, rank in weights))

    def handle(self, rank: int, message: m.Offered | m.Saved | m.RankState) -> None:
        if isinstance(message, m.RankState):
            if self._states is not None:
                self._states[rank] = message.data
            return
        self._unanswered.discard(rank)
        if isinstance(message, m.Offered) and message.offer is not None:
            self._offers[rank] = message.offer
            if message.offer.shard is not None:
                self._awaits_all = True
        elif isinstance(message, m.Saved) and rank == self._saver:
            result = message.result
            failed = verdict.no_checkpoint(self._offers, result.obstacle)
            self.outcome = failed if result.obstacle else result._replace(rank=rank)

    @property
    def replay(self) -> str:
        return next((offer.replay for offer in self._offers.values() if offer.replay), '')

    def is_over(self, seconds: float, reachable: Collection[int]) -> bool:
        self._age += seconds
        self._unanswered.intersection_update(reachable)
        if self.outcome is not None:
            return True
        if self._states is not None and set(reachable).issubset(self._states):
            states, self._states = _that_fit(self._states), None
            self._send(self._saver, m.SaveRequest(self._shards, states))
        if self._saver >= 0:
            if self._age >= _SAVE_SECONDS or self._saver not in reachable:
                obstacle = f'rank {self._saver} did not finish saving within {_SAVE_SECONDS:.0f} s'
                self.outcome = verdict.no_checkpoint(self._offers, obstacle)
            return self.outcome is not None
        # A culprit may be stuck. It is waited for only if there is nobody else.
        has_bystander = not self._awaits_all and set(self._offers).difference(self._culprits)
        is_heard = has_bystander and self._unanswered.issubset(self._culprits)
        if self._unanswered and not is_heard and self._age < _OFFER_SECONDS:
            return False
        if not self._offers and not self._unanswered:
            return True
        choice = verdict.choose_saver(self._offers, self._culprits)
        if isinstance(choice, str):
            self.outcome = verdict.no_checkpoint(self._offers, choice)
            return True
        step = self._offers[choice].step
        self._shards = {
            r: offer.shard
            for r, offer in self._offers.items()
            if offer.shard and offer.step == step
        }
        self._saver = min(self._shards, default=choice)  # the shards are served to the first rank
        self._states = {}
        for rank in reachable:
            self._send(rank, m.RankStateRequest(step))
        return False


def _that_fit(states: dict[int, str]) -> dict[int, str]:
    if sum(map(len, states.values())) > _ROOM_FOR_STATES:
        return {}
    return {rank: data for rank, data in states.items() if data}
