"""Finds updates on gradients that nothing has averaged, and proves that they part the ranks."""

from __future__ import annotations

import functools
from typing import Callable, Iterable

from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis import drift
from mmddp_guard.diagnosis.drift import Unaveraged
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec
from mmddp_guard.recovery.stop import Stopper
from mmddp_guard.state import TrainingState
from mmddp_guard.step.messages import AfterUpdate
from mmddp_guard.wording import indented

_TOPIC = 'after update'
_SECONDS, _MOST_UPDATES = 2.0, 32
_UNCHECKED = 'gradients that were not averaged are noticed only as drift'


class UnaveragedCheck:
    """A loop may average its gradients itself, so only different weights are proof.

    They are compared after the 1st, 2nd, 4th, ... update in doubt, and never in a usual run.

    Attributes:
        found: the first such update, unless the weights may have been averaged since.
    """

    def __init__(
        self, state: TrainingState, channel: Channel, stopper: Stopper, warn: Callable[[str], None]
    ) -> None:
        self._weights, self._updates, self._progress = state
        self._channel, self._stopper, self._warn = channel, stopper, warn
        self.found: Unaveraged | None = None
        self.has_seen_forward = self._has_warned = self._has_missed = False
        self._number = self._doubts = self._optimizers = 0
        self._unreduced: dict[str, Tensor] = {}
        self._unreduced_at_first = 0
        self._sent: dict[int, tuple[AfterUpdate, Unaveraged | None]] = {}

    @failsafe(_UNCHECKED)
    def before_update(self) -> None:
        self._notice_averaging()
        if self._optimizers != len(self._updates.optimizers) and self._channel.peers:
            self._optimizers = len(self._updates.optimizers)
            self._unreduced = self._weights.unreduced_parameters()
            self._unreduced_at_first = backend.fingerprint(self._unreduced.items())

    @failsafe(_UNCHECKED)
    def after_update(self, has_local_gradients: bool) -> None:
        went_through_ddp, self.has_seen_forward = self.has_seen_forward, False
        self._number += 1
        is_local = has_local_gradients and not self._has_warned
        has_unreduced = bool(self._unreduced) and self._number <= _MOST_UPDATES
        if not (is_local or has_unreduced) or not self._channel.peers:
            return
        self._doubts += 1
        if self._doubts & (self._doubts - 1) or self._weights.has_own_reduction:
            return
        weights = self._weights
        own = AfterUpdate(
            self._number,
            weights.accelerator.name(),
            weights.fingerprint(only_reduced=True) if is_local else 0,
            self._unreduced_at_first,
            backend.fingerprint(self._unreduced.items()),
        )
        cause = Unaveraged(self._progress.label, went_through_ddp) if is_local else None
        self._sent[own.number] = own, cause
        self._channel.post(_TOPIC, codec.dumps(own), number=own.number)
        self._compare(0 if self._has_missed else _SECONDS)

    def _compare(self, seconds: float) -> None:
        """One rank may be training alone, so the wait is limited. Late answers count too."""
        channel, read = self._channel, functools.partial(codec.loads, AfterUpdate)
        replies = channel.collect_within(seconds, _TOPIC, lambda _: False)
        self._has_missed |= sum(reply.senders for reply in replies) != channel.peers
        for theirs in map(read, {reply.payload for reply in replies}):
            own, cause = self._sent.get(theirs.number, (None, None))
            if own is None or own.hardware != theirs.hardware:  # which may round differently
                continue
            if cause and theirs.reduced not in (0, own.reduced) and not self._has_warned:
                self.found, self._has_warned = cause, True
                self._say(cause.warning())
            were_equal = own.unreduced_at_first == theirs.unreduced_at_first
            if self._unreduced and were_equal and own.unreduced != theirs.unreduced:
                named = self._unreduced.items()
                names = [name for name, each in named if each.grad is not None]
                self._say(drift.describe_unreduced(names or list(self._unreduced)))
                self._unreduced = {}

    def _say(self, lines: list[str]) -> None:
        self._warn(indented(lines))

    def _notice_averaging(self) -> None:
        if self.found is not None and self._stopper.saver.have_weights_changed():
            self.found = None

    def note_collective(self, tensors: Iterable[Tensor]) -> None:
        """A broadcast of the weights leaves the sender's as they were."""
        own = [p for p in self._weights.module.parameters() if backend.has_own_data(p)]
        addresses, size = set(map(Tensor.data_ptr, own)), sum(map(Tensor.numel, own))
        for tensor in filter(backend.has_own_data, tensors):
            if tensor.data_ptr() in addresses or tensor.numel() >= size:
                self.found = None

    @failsafe(_UNCHECKED)
    def stop_if_apart(self) -> None:
        """Before a save, and at the end. Needs no other rank."""
        if self._sent and not self._has_warned and self._channel.peers:
            self._compare(0)
        self._notice_averaging()
        if self.found is not None:
            self._stopper.stop(self.found.finding(self._progress.steps, self._progress.when))
