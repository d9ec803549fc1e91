"""Gives every rank the same logged values, from one message."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Callable, Mapping, Sequence

from mmddp_guard.diagnosis.repairs import Kind, Repair, key_repairs
from mmddp_guard.diagnosis.wording import name_ranks
from mmddp_guard.errors import DisagreementError, GuardError
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.host_copy import HostCopier
from mmddp_guard.step.log_vars import LogVars
from mmddp_guard.step.loss_values import TOTAL, Value
from mmddp_guard.step.messages import Losses, mean_over_ranks

_TOPIC = 'losses'
_Reader = Callable[[Mapping[int, Losses]], None]


class LossExchange:
    """``start`` sends this rank's values, and ``finish`` waits for those of the others.

    A message leaves without further help from the training thread. That is why one rank can
    read its ``log_vars`` while its peers are blocked in backward.
    """

    def __init__(self, channel: Channel, report: Callable[[Sequence[Repair]], None]) -> None:
        self._channel, self._report = channel, report
        self._copier = HostCopier()
        self._keys: dict[int, tuple[str, ...]] = dict.fromkeys([channel.rank, *channel.peers], ())
        self._pending: tuple[Future[Losses], LogVars, _Reader] | None = None
        self._failure: GuardError | None = None
        self._lock = threading.RLock()  # a logging thread may be the one that reads
        self._send_lock, self._attempt = threading.Lock(), 0

    def start(
        self,
        values: Mapping[str, Value],
        place: int,
        lacks_graph: bool = False,
        batch: bytes = b'',
        then: _Reader = lambda _: None,
    ) -> LogVars:
        """``then`` is given every rank's values, once they have come."""
        keys, attempt = tuple(values), self._attempt
        with self._lock:
            self.finish()
            previous_keys = self._keys[self._channel.rank]

            def send(floats: list[float]) -> Losses:
                own = Losses(place, lacks_graph, keys, tuple(floats), batch)
                with self._send_lock:
                    if attempt == self._attempt:
                        self._channel.post(_TOPIC, own.encode(previous_keys))
                return own

            sent = self._copier.read(list(values.values()), send)
            if sent.done():
                sent.result()  # raise now, before peers wait for a message that never left
            self._keys[self._channel.rank] = keys
            log_vars = LogVars.pending(self.finish)
            self._pending = sent, log_vars, then
            return log_vars

    def finish(self) -> None:
        """Fill the latest ``log_vars``, if that has not happened yet."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            if self._pending is None:
                return
            sent, log_vars, then = self._pending
            try:
                losses = self._gather(sent.result())
            except GuardError as error:
                self._failure = error  # later messages would pair up wrongly
                raise
            self._pending = None
            means = mean_over_ranks(losses)
            if TOTAL in means:
                means[TOTAL] = means.pop(TOTAL)
            log_vars.fill(means)
            repairs = [Repair(Kind.NO_LOSS, rank) for rank in losses if losses[rank].lacks_graph]
            if len(set(self._keys.values())) > 1:
                repairs += key_repairs(self._keys)
            self._report(repairs)
            then(losses)

    def abandon(self) -> None:
        """The step has failed. What has not been sent yet never will be."""
        with self._lock, self._send_lock:
            self._attempt += 1
            if self._pending is not None:
                self._pending[1].fill({})
            self._pending = None
            self._keys = dict.fromkeys(self._keys, ())

    def keys_by_rank(self) -> dict[int, tuple[str, ...]]:
        """The keys in every rank's latest message."""
        self.finish()
        return dict(self._keys)

    def close(self) -> None:
        self._copier.close()

    def _gather(self, own: Losses) -> dict[int, Losses]:
        losses = {self._channel.rank: own}
        for peer, data in self._channel.collect(_TOPIC, 'to parse its losses').items():
            losses[peer] = Losses.decode(data, self._keys[peer])
            self._keys[peer] = losses[peer].keys
        elsewhere = [rank for rank in losses if losses[rank].place != own.place]
        if elsewhere:
            error = DisagreementError(
                f'rank {self._channel.rank} and {name_ranks(elsewhere)} are out of step. For each '
                'batch, every rank must run the model, call parse_losses and call backward() '
                'equally often, in validation too. A rank without a loss lets its model return '
                'None or no key, rather than skip a call.'
            )
            self._channel.fail(error)
        return losses
