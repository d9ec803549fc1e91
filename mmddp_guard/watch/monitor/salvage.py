"""The leader's part in the emergency checkpoint: who saves, and for how long all wait."""

from __future__ import annotations

from typing import Callable, Collection

from mmddp_guard.diagnosis import codec, salvage
from mmddp_guard.diagnosis.records import Finding
from mmddp_guard.diagnosis.salvage import Offer, Outcome
from mmddp_guard.watch.wire import Message

_OFFER_SECONDS = 8.0
# torchrun kills its ranks 30 s after it has asked them to end.
DEADLINE = 20.0


class Salvage:
    """Asks every rank for its state, and then tells one of them to save.

    Attributes:
        outcome: set once it is over, unless no rank has a place to save to.
    """

    def __init__(
        self, finding: Finding, ranks: Collection[int], send: Callable[[int, Message], None]
    ) -> None:
        self.outcome: Outcome | None = None
        self._culprits, self._send = finding.culprits, send
        self._offers: dict[int, Offer] = {}
        self._silent, self._saver, self._age = set(ranks), -1, 0.0
        for rank in ranks:
            send(rank, {'type': 'offer', 'kind': finding.kind})

    def hear(self, rank: int, message: Message) -> None:
        self._silent.discard(rank)
        if message['type'] == 'offered' and message['offer'] is not None:
            self._offers[rank] = codec.offer(message['offer'])
        elif message['type'] == 'saved' and rank == self._saver:
            outcome = codec.outcome(message['outcome'])
            failed = salvage.fallback(self._offers, outcome.obstacle)
            self.outcome = failed if outcome.obstacle else outcome._replace(rank=rank)

    def is_over(self, seconds: float, reachable: Collection[int]) -> bool:
        self._age += seconds
        self._silent.intersection_update(reachable)
        if self.outcome is not None:
            return True
        if self._saver >= 0:
            if self._age >= DEADLINE or self._saver not in reachable:
                obstacle = f'rank {self._saver} did not finish saving within {DEADLINE:.0f} s'
                self.outcome = salvage.fallback(self._offers, obstacle)
            return self.outcome is not None
        # A culprit may be stuck. It is waited for only if there is nobody else.
        has_bystander = set(self._offers).difference(self._culprits)
        is_heard = has_bystander and self._silent.issubset(self._culprits)
        if self._silent and not is_heard and self._age < _OFFER_SECONDS:
            return False
        if not self._offers and not self._silent:
            return True
        choice = salvage.choose(self._offers, self._culprits)
        if isinstance(choice, str):
            self.outcome = salvage.fallback(self._offers, choice)
            return True
        self._saver = choice
        self._send(choice, {'type': 'save'})
        return False
