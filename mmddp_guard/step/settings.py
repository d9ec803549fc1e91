"""Stops ahead of an update that the ranks would make with different learning rates or scales."""

from __future__ import annotations

import functools
import operator
import struct
from typing import Collection

from mmddp_guard import backend
from mmddp_guard.comm.channel import Channel, by_rank
from mmddp_guard.diagnosis import drift
from mmddp_guard.diagnosis.drift import Settings
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec
from mmddp_guard.recovery.stop import Stopper
from mmddp_guard.state import TrainingState

DIGEST = struct.Struct('!q?')  # a hash, and whether this rank sets its rates after backward
_TOPIC = 'settings'
_SECONDS, _MOST_MISSED = 2.0, 3
_UNCHECKED = 'different learning rates are noticed only as drift'
_rate_of = operator.methodcaller('get', 'lr', 0.0)


class SettingsCheck:
    """Each vote carries a hash. The values are compared only where that leaves a doubt.

    That is at the first update, after hashes that differ, and if a loop sets them after backward.
    """

    def __init__(
        self, state: TrainingState, channel: Channel, stopper: Stopper, counts_steps: bool
    ) -> None:
        self._weights, self._updates, self._progress = state
        self._channel, self._stopper, self._counts_steps = channel, stopper, counts_steps
        self._groups: dict[str, dict[str, object]] = {}
        self._layout: list[int] = []
        self._voted: int | None = None
        self._number = self._missed = 0
        self._is_due = self._differ = self._sets_late = False
        self._is_first = True

    def _hash(self) -> int:
        """Of numbers alone, whose hashes are the same in every process."""
        lists = [getattr(own, 'param_groups', ()) for own in self._updates.optimizers]
        layout = [*map(id, lists), *map(len, lists)]
        if layout != self._layout:
            self._layout, self._groups = layout, self._weights.reduced_groups()
        rates = tuple(map(_rate_of, self._groups.values()))
        if not {float, int}.issuperset(map(type, rates)):
            rates = tuple(self._rates().values())
        return hash((rates, backend.scale_marks(self._updates.scaler), self._updates.given_scale))

    def _rates(self) -> dict[str, float]:
        """Not those that are tensors on a GPU."""
        given = ((name, _rate_of(group)) for name, group in self._groups.items())
        return {name: float(own or 0) for name, own in given if not backend.is_on_device(own)}

    @failsafe(_UNCHECKED, lambda _: DIGEST.pack(0, False))
    def digest(self) -> bytes:
        self._voted = self._hash()
        return DIGEST.pack(self._voted, self._sets_late)

    def note_digests(self, everyones: Collection[bytes]) -> None:
        self._number += 1
        hashes, set_late = zip(*map(DIGEST.unpack, everyones))
        self._differ = len(set(hashes)) > 1
        self._is_due = self._is_first or self._differ or any(set_late)

    @failsafe(_UNCHECKED)
    def before_update(self) -> None:
        """A peer may have a reason not to update, so the wait is limited."""
        voted, self._voted, channel = self._voted, None, self._channel
        if voted is None or not channel.peers:
            return
        self._sets_late |= voted != self._hash()
        if not self._is_due or self._missed >= _MOST_MISSED or self._weights.has_own_reduction:
            return
        own, read = self._settings(), functools.partial(codec.loads, Settings)
        self._is_first = False
        channel.post(_TOPIC, codec.dumps(own), number=own.number)
        replies = channel.collect_within(_SECONDS, _TOPIC, lambda d: read(d).number < own.number)
        self._missed = 0 if sum(r.senders for r in replies) == channel.peers else self._missed + 1
        known = {reply.payload: read(reply.payload) for reply in replies}
        if all(theirs == own for theirs in known.values()):
            return
        ranks = {r: known[d] for r, d in by_rank(replies).items() if known[d].number == own.number}
        progress = self._progress
        finding = drift.compare_settings(
            {channel.rank: own, **ranks}, progress.steps, progress.when
        )
        if finding is not None:
            self._stopper.saver.has_equal_weights = True
            self._stopper.stop(finding)

    def _settings(self) -> Settings:
        progress, scaler = self._progress, self._updates.scaler
        own = Settings(self._number, self._rates())
        if not self._is_first:
            reads_scale = scaler is not None and self._differ  # which waits for the GPU
            return own._replace(scale=float(scaler.get_scale()) if reads_scale else None)  # type: ignore[union-attr]
        return own._replace(
            scale=backend.first_scale(scaler),
            start=(progress.steps - progress.steps_run) * self._counts_steps,
            has_state=any(getattr(each, 'state', None) for each in self._updates.optimizers[:1]),
        )
