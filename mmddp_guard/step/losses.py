"""The first round of a step: after forward, each rank sends its losses to the others."""

from __future__ import annotations

import collections
import math
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from typing import Callable, NamedTuple

import torch

from mmddp_guard.bitmask import lowest, numbers_in
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis.repairs import Kind, Repair, key_repairs
from mmddp_guard.errors import DisagreementError, GuardError, is_the_jobs
from mmddp_guard.loss_values import TOTAL
from mmddp_guard.step.host_copy import HostCopier
from mmddp_guard.step.log_vars import LogVars
from mmddp_guard.step.messages import Losses, reduce_over_ranks
from mmddp_guard.step.record import StepRecord
from mmddp_guard.wording import name_ranks

_MOST_PENDING = 64
_TOPIC = 'losses'


class Exchange:
    """One round of losses, or only of keys.

    Attributes:
        place: Equal on ranks that are at the same point of training.
        losses: Every rank's. It is empty until they have come.
    """

    def __init__(self, log_vars: LogVars, step: StepRecord, place: int, are_losses: bool) -> None:
        self.log_vars, self.step, self.place = log_vars, step, place
        self.is_training = are_losses and step.is_open and torch.is_grad_enabled()
        self.losses: list[Losses] = []

    def keys_by_rank(self) -> dict[int, tuple[str, ...]]:
        return {rank: group.keys for group in self.losses for rank in numbers_in(group.ranks)}

    def missing_keys(self, rank: int) -> tuple[str, ...]:
        """Return the loss keys that another rank had and this one lacked."""
        present = self.keys_by_rank().get(rank, ())
        keys = dict.fromkeys(key for group in self.losses for key in group.keys if TOTAL in key)
        return tuple(key for key in keys if key not in present)

    def nonfinite_values(self) -> dict[int, dict[str, float]]:
        """Return the values that are not finite, by rank and key."""
        return {
            rank: {key: value for key, value in zip(group.keys, group.nonfinite) if value}
            for group in self.losses
            if group.nonfinite
            for rank in numbers_in(group.ranks)
        }

    def repairs(self) -> list[Repair]:
        without_graph = (group.ranks for group in self.losses if group.lacks_graph)
        repairs = [Repair(Kind.NO_LOSS, r) for ranks in without_graph for r in numbers_in(ranks)]
        if any(group.keys != self.losses[0].keys for group in self.losses):
            repairs += key_repairs(self.keys_by_rank())
        return repairs


class _Pending(NamedTuple):
    exchange: Exchange
    sent: Future[None]


class LossExchange:
    """``send`` posts this rank's values, and ``collect`` waits for those of the others.

    A message leaves without further help from the training thread. That is why one rank can
    read its ``log_vars`` while its peers are blocked in backward.

    Args:
        on_arrival: Gets each exchange once it is complete, on the thread that collects it.
    """

    def __init__(self, channel: Channel, on_arrival: Callable[[Exchange], None]) -> None:
        self._channel, self._on_arrival, self._copier = channel, on_arrival, HostCopier()
        self._pending: collections.deque[_Pending] = collections.deque()
        self._failure: GuardError | None = None
        self._lock = threading.RLock()  # a logging thread may be the one that reads log_vars
        self._send_lock, self._attempt = threading.Lock(), 0

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    @property
    def awaited_steps(self) -> list[StepRecord]:
        return [pending.exchange.step for pending in tuple(self._pending)]

    def send(self, exchange: Exchange, lacks_graph: bool = False) -> None:
        """Send this rank's values as soon as the GPU has computed them, and return at once."""
        local, attempt, channel = exchange.log_vars.local, self._attempt, self._channel
        keys = tuple(local)

        def post(floats: list[float]) -> None:
            losses = Losses(1 << channel.rank, exchange.place, lacks_graph, keys, tuple(floats))
            with self._send_lock:
                if attempt == self._attempt:
                    channel.post(_TOPIC, losses.encode(), sums=losses.sums)

        with self._lock:
            if len(self._pending) >= _MOST_PENDING or (self._pending and not exchange.step.is_open):
                self.collect(self._pending[0].exchange.step.run)
            sent = self._copier.read(list(local.values()), post)
            if sent.done():
                sent.result()  # raise now, before peers wait for a message that never left
            else:
                sent.add_done_callback(self._release_peers)
            self._pending.append(_Pending(exchange, sent))

    def _release_peers(self, sent: Future[None]) -> None:
        """Tell the peers of a bug in the sending thread. This rank may be blocked in backward."""
        error = sent.exception()
        if error is not None and not is_the_jobs(error):
            self._channel.announce_disabled()

    def collect(self, up_to: float = math.inf) -> None:
        """Wait for the losses of the first ``up_to`` steps, and fill their ``log_vars``."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            while self._pending and self._pending[0].exchange.step.run <= up_to:
                self._finish_oldest()

    def collect_arrived(self) -> None:
        """Fill the ``log_vars`` for which all ranks' losses are there. It waits for nothing."""
        with self._lock:
            while self._pending and self._failure is None and self._pending[0].sent.done():
                if not self._channel.has_arrived(_TOPIC, self._channel.everyone):
                    return
                self._finish_oldest()

    def _finish_oldest(self) -> None:
        exchange, sent = self._pending[0]
        try:
            sent.result()
            self._gather(exchange)
        except GuardError as error:
            self._failure = error  # later messages would pair up wrongly
            raise
        self._pending.popleft()
        means = reduce_over_ranks(exchange.losses)
        if TOTAL in means:
            means[TOTAL] = means.pop(TOTAL)
        exchange.log_vars.fill(means)
        self._on_arrival(exchange)

    def _gather(self, exchange: Exchange) -> None:
        channel = self._channel
        messages = channel.collect(_TOPIC, 'to parse its losses', channel.everyone)
        messages.sort(key=lambda message: lowest(message.senders))
        losses = [Losses.decode(m.senders, m.payload, m.sums or ()) for m in messages]
        elsewhere = sum(group.ranks for group in losses if group.place != exchange.place)
        if elsewhere:
            error = DisagreementError(
                f'rank {channel.rank} and {name_ranks(numbers_in(elsewhere))} are out of step',
                'For each batch, every rank must run the model, call parse_losses and call '
                'backward() equally often, in validation too. A rank without a loss lets its model '
                'return None or no key, rather than skip a call.',
            )
            channel.fail(error)
        exchange.losses = losses

    def abandon(self) -> None:
        """Forget the open exchanges. What has not been sent yet never will be."""
        with self._lock, self._send_lock:
            self._attempt += 1
            while self._pending:
                self._pending.pop().exchange.log_vars.fill({})

    def close(self, seconds: float) -> None:
        """Finish sending and relaying within this time, as a peer may have yet to read its logs."""
        deadline, channel = time.monotonic() + seconds, self._channel
        while self._pending and self._failure is None:
            sent = self._pending.popleft().sent
            futures.wait([sent], max(deadline - time.monotonic(), 0))
            if channel.relay is not None:
                channel.collect_within(deadline - time.monotonic(), _TOPIC)
        self._copier.close()
