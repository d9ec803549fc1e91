"""Stops a job whose ranks list their parameters or buffers in different orders."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Tuple

from mmddp_guard import backend
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.comm import timed
from mmddp_guard.diagnosis import averaging
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec
from mmddp_guard.step.listener import Result
from mmddp_guard.step.record import StepRecord

_TOPIC = 'order of tensors'
_UNCHECKED = 'parameters or buffers in another order go unnoticed'


class _Names(NamedTuple):
    parameters: Tuple[str, ...]
    buffers: Tuple[str, ...]


class TensorOrderCheck(Check):
    """All ranks send their names as the guard is made, and read the others' at the first step."""

    lost = _UNCHECKED

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._sent = self._send() if context.channel.peers else None

    @failsafe(_UNCHECKED)
    def _send(self) -> _Names | None:
        weights = self.context.weights
        if weights.ddp is None or not weights.are_replicated:
            return None
        names = _Names(*map(tuple, backend.paired_by_position(weights.ddp)))
        self.context.channel.post(_TOPIC, codec.dumps(names), number=0)
        return names

    def begin_step(self, step: StepRecord) -> Iterator[Result]:
        channel, (local, self._sent) = self.context.channel, (self._sent, None)
        if local is None:
            return
        messages = channel.collect_round(timed.SECONDS, _TOPIC, 0, channel.peers)
        answers = timed.Answers(channel.rank, local, codec.dumps(local), messages, channel.peers)
        for noun in _Names._fields if answers.differ else ():
            orders = {rank: getattr(names, noun) for rank, names in answers.by_rank().items()}
            finding = averaging.in_another_order(orders, noun)
            if finding is not None:
                yield finding
