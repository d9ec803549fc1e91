"""Finds out, before an update, whether any rank's loss or gradients are not finite."""

from __future__ import annotations

import collections
import json
import math
from typing import Any, Callable, Mapping, SupportsFloat

import torch
from torch import Tensor

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import drops, nonfinite
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.diagnosis.samples import Twins
from mmddp_guard.diagnosis.wording import name_ranks, printable
from mmddp_guard.failsafe import failsafe
from mmddp_guard.step import tensors
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.loss_values import TOTAL
from mmddp_guard.step.messages import Losses
from mmddp_guard.step.weights import Weights

_TOPIC, _GRADIENTS = 'status', 'gradients'
_BLAME_SECONDS = 3.0
_UNCHECKED = 'a NaN may reach the weights'
_FROM_A_FINITE_LOSS = Cause(drops.GRADIENT, 'had gradients that are not finite, from a finite loss')
_AFTER_BACKWARD = Cause(drops.GRADIENT, 'had gradients that became NaN or infinite after backward')


class _Exchange:
    """One round of losses. Its fields are filled once the peers' values have come."""

    def __init__(self) -> None:
        self.causes: dict[int, Cause] = {}
        self.missing: dict[int, list[str]] = {}
        self.has_total = False


class Numerics:
    """A loss counts once a backward has followed it: a loop may skip a NaN by itself.

    Attributes:
        checks_gradients: on every step, and on each rank before they are averaged.
        clears_gradients: says whether a NaN must be kept from DDP's buckets.
        averages_in_place: early buckets may be averaged by the time that backward ends.
        has_seen_backward: in the latest step.
    """

    def __init__(
        self, weights: Weights, channel: Channel, warn: Callable[[str], None], skips: bool
    ) -> None:
        self.channel, self.checks_gradients = channel, True
        self.clears_gradients: Callable[[], bool] = lambda: False
        self._flags_since_update: collections.deque[list[Tensor]] = collections.deque(maxlen=256)
        self._weights, self._warn, self._always_asks = weights, warn, skips
        self._parsed: list[_Exchange] = []
        self._used: list[_Exchange] = []
        self._own_parsed: Mapping[str, SupportsFloat] | None = None
        self._own_used: collections.deque[Mapping[str, SupportsFloat]] = collections.deque(
            maxlen=256
        )
        self._flags: list[Tensor] | None = None
        self._told: set[str] = set()
        self._twins = Twins()
        self.has_seen_backward = self.averages_in_place = False

    @property
    def device(self) -> torch.device:
        return self._weights.device

    def begin_step(self) -> None:
        self._parsed, self._used, self._own_parsed, self._flags = [], [], None, None
        self.has_seen_backward = False

    def forget(self) -> None:
        self.begin_step()
        self._own_used.clear()
        self._flags_since_update.clear()

    def expect_losses(self, in_step: bool) -> Callable[[Mapping[int, Losses]], None]:
        exchange, is_training = _Exchange(), in_step and torch.is_grad_enabled()
        if is_training:
            self._parsed.append(exchange)
        return lambda losses: self._read(exchange, losses, is_training)

    def note_own(self, values: Mapping[str, SupportsFloat]) -> None:
        """A total that a user's parser made, and that no message has carried."""
        if torch.is_grad_enabled():
            self._own_parsed = {
                key: value.detach() if isinstance(value, Tensor) else value
                for key, value in values.items()
            }

    def drop_own(self) -> None:
        """It was only a part of a total that a message carries."""
        self._own_parsed = None

    def note_backward(self) -> None:
        self.has_seen_backward = True
        self._used += self._parsed
        self._own_used += [] if self._own_parsed is None else [self._own_parsed]
        self._parsed, self._own_parsed = [], None

    @failsafe(_UNCHECKED)
    def note_local_gradients(self) -> None:
        """They are complete, and DDP has yet to write the averages over them."""
        if self.checks_gradients and self._flags is None:
            self._flags = tensors.start_finite_check(self._weights.gradients())
            self._flags_since_update.append(self._flags)
            if self.clears_gradients() and not all(map(bool, self._flags)):
                for gradient in filter(torch_compat.has_own_data, self._weights.gradients()):
                    gradient.zero_()  # type: ignore[union-attr]

    def gradient_causes(self, optimizer: Any) -> dict[int, Cause]:
        """Just before an update. Empty if its gradients are finite, which waits for the device."""
        flags, self._flags_since_update = self._flags_since_update, collections.deque(maxlen=256)
        if self.has_finite_gradients(optimizer):
            return {}
        first = next((at for at, own in enumerate(flags) if not all(map(bool, own))), len(flags))
        # Averaged gradients bring all ranks here, and others may not.
        self.channel.post(_GRADIENTS, str(first).encode())
        replies = self.channel.collect_within(_BLAME_SECONDS, _GRADIENTS, lambda _: False)
        firsts = {self.channel.rank: first, **{peer: int(own) for peer, own in replies.items()}}
        earliest = min(firsts.values())
        ranks = [rank for rank in sorted(firsts) if firsts[rank] == earliest]
        if earliest == len(flags):
            return dict.fromkeys(ranks, _AFTER_BACKWARD)
        is_vague = len(ranks) > 1 and self.averages_in_place
        return dict.fromkeys(ranks, nonfinite.MAYBE_AVERAGED if is_vague else _FROM_A_FINITE_LOSS)

    def causes(self, may_ask: bool, gradients_matter: bool) -> dict[int, Cause]:
        """The same on every rank. All must call it, and with the same arguments."""
        used, self._used = self._used, []
        self._flags = self._flags if gradients_matter else None
        causes = {rank: cause for exchange in used for rank, cause in exchange.causes.items()}
        has_total = any(exchange.has_total for exchange in used)
        # What a user's parser logs may be a mean already, or not be the total at all.
        known = {} if self._own_used else causes
        if self._always_asks:
            return self._ask(self._gradient_cause() if gradients_matter else None, known)
        if causes != known or (may_ask and not has_total):
            return self._ask(None, known)
        if has_total:
            self._own_used.clear()
        missing = {rank: keys for exchange in used for rank, keys in exchange.missing.items()}
        is_suspect = missing and may_ask and gradients_matter and not causes
        if is_suspect and not self.has_finite_gradients():
            return {
                rank: Cause(
                    drops.GRADIENT,
                    f'had no value for {", ".join(keys)}, and the gradients are not finite',
                )
                for rank, keys in missing.items()
            }
        return causes

    @failsafe(_UNCHECKED, lambda *_: True)
    def has_finite_gradients(self, optimizer: Any = None) -> bool:
        return tensors.are_finite(self._weights.gradients(optimizer))

    def _gradient_cause(self) -> Cause | None:
        self.note_local_gradients()
        flags, self._flags = self._flags, None
        if all(map(bool, flags or ())):
            return None
        return _FROM_A_FINITE_LOSS

    def _ask(self, of_gradients: Cause | None, known: Mapping[int, Cause]) -> dict[int, Cause]:
        used = list(self._own_used)
        self._own_used.clear()
        floats = ({key: float(value) for key, value in values.items()} for values in used)
        own = next(filter(None, map(nonfinite.loss_cause, floats)), of_gradients)
        self.channel.post(_TOPIC, b'' if own is None else json.dumps(own).encode())
        replies = self.channel.collect(_TOPIC, 'to finish backward')
        causes = {peer: Cause(*json.loads(reply)) for peer, reply in replies.items() if reply}
        causes.update({} if own is None else {self.channel.rank: own})
        causes.update(known)
        # One rank's NaN loss may have reached the others' gradients.
        of_losses = {rank: cause for rank, cause in causes.items() if cause.kind == drops.LOSS}
        return dict(sorted((of_losses or causes).items()))

    def _read(self, exchange: _Exchange, losses: Mapping[int, Losses], is_training: bool) -> None:
        exchange.has_total = any(TOTAL in own.keys for own in losses.values())
        if len({own.keys for own in losses.values()}) > 1:
            keys = dict.fromkeys(key for rank in sorted(losses) for key in losses[rank].keys)
            for rank, own in losses.items():
                lacking = [key for key in keys if TOTAL in key and key not in own.keys]
                exchange.missing.update({rank: lacking} if lacking else {})
        for rank, own in sorted(losses.items()):
            if not math.isfinite(sum(own.values)):
                values = dict(zip(own.keys, own.values))
                cause = nonfinite.loss_cause(values, exchange.missing.get(rank, ()))
                if cause is not None:
                    exchange.causes[rank] = cause
                if cause is None or not is_training:
                    self._mention(rank, values)
        if is_training:
            warning = self._twins.warning({r: own.batch or own.values for r, own in losses.items()})
            if warning:
                self._warn(warning)

    @failsafe('a logged value that is not finite goes unmentioned')
    def _mention(self, rank: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            if not math.isfinite(value) and key not in self._told and len(self._told) < 100:
                self._told.add(key)
                self._warn(
                    f'mmddp_guard: {name_ranks([rank])} had {printable(key)} = {value}. It feeds '
                    'no gradient, so training goes on. This is said once for each key.'
                )
