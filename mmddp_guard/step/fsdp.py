"""Gradient repair for FSDP2, whose reduce-scatter leaves out the parameters without a gradient."""

from __future__ import annotations

import collections
import contextlib
from typing import Iterator

from torch import nn

from mmddp_guard import backend
from mmddp_guard.backend import FsdpUnit
from mmddp_guard.bitmask import mask_of, numbers_in
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.errors import DisagreementError
from mmddp_guard.records.schema import FSDP_FIX
from mmddp_guard.tracing.recorder import Recorder

_TOPIC = 'fsdp units'


class FsdpRepair:
    """Before each unit's reduce-scatter, a rank tells which of its parameters have a gradient.

    Only a rank that lacks some waits for the peers. It gives zeros to those that any peer has, so a
    parameter that no rank used keeps its ``.grad``, and a healthy step sends what stock does.

    Attributes:
        has_run: the running backward has reached this model.
    """

    def __init__(self, root: nn.Module, channel: Channel, recorder: Recorder | None) -> None:
        self.names = backend.fsdp_units(root)
        self.can_reset, self.has_run = backend.can_reset_fsdp(root), False
        self._root, self._channel, self._recorder = root, channel, recorder
        self._numbers = {unit: number for number, unit in enumerate(self.names)}
        self._unanswered: collections.deque[tuple[FsdpUnit, int]] = collections.deque()
        self._unused: dict[int, list[str]] = {}

    def _label(self, unit: FsdpUnit) -> str:
        return self.names[unit] or type(self._root).__name__

    @contextlib.contextmanager
    def naming_collectives(self, unit: FsdpUnit) -> Iterator[None]:
        """Two units of one size would otherwise pair up unnoticed."""
        is_ours = self._recorder is not None and unit in self.names
        with self._recorder.in_unit(self._label(unit)) if is_ours else contextlib.ExitStack():  # type: ignore[union-attr]
            yield

    def before_reduce_scatter(self, unit: FsdpUnit) -> None:
        self.has_run |= unit in self.names
        present = backend.unit_gradients(unit) if unit in self.names else {}
        own = mask_of(index for index in present if present[index])
        # A unit that runs twice comes here without gradients too. The root comes once.
        if not (own or (present and not self.names[unit])):
            return
        self._channel.post(_TOPIC, b'%x %x' % (self._numbers[unit], own))
        self._unanswered.append((unit, own))
        if not all(present.values()):
            for index in numbers_in(self._hear_peers() & ~own):
                backend.give_zero_gradient(unit, index)

    def _hear_peers(self) -> int:
        """Returns the parameters of the latest unit that have a gradient on any rank."""
        channel, used = self._channel, 0
        while self._unanswered:
            unit, used = self._unanswered.popleft()
            masks = [(1 << channel.rank, used)]
            for reply in channel.collect(_TOPIC, f'to reduce the FSDP unit {self._label(unit)}'):
                number, mask = (int(word, 16) for word in reply.payload.split())
                if number != self._numbers[unit]:
                    other = self._label(list(self.names)[number])
                    reason = f'they reduced different FSDP units, {self._label(unit)} and {other}'
                    channel.fail(DisagreementError(reason, FSDP_FIX))
                masks.append((reply.senders, mask))
                used |= mask
            for ranks, mask in masks:
                names = [backend.unit_parameter_name(unit, at) for at in numbers_in(used & ~mask)]
                for rank in numbers_in(ranks) if names else ():
                    self._unused.setdefault(rank, []).extend(names)
        return used

    def end_backward(self) -> list[Repair]:
        self.has_run = False
        self._hear_peers()
        unused, self._unused = self._unused, {}
        return [Repair(Kind.UNUSED_PARAMETERS, r, tuple(unused[r])) for r in sorted(unused)]

    def reset(self) -> None:
        """After a failed step."""
        self._unanswered.clear()
        self._unused, self.has_run = {}, False
        backend.reset_fsdp(self._root, list(self.names))
