"""A round of messages in which a correct rank may take no part, so that the wait is limited."""

from __future__ import annotations

from typing import Generic, Sequence, TypeVar

from mmddp_guard.bitmask import Mask
from mmddp_guard.comm.channel import Channel, by_rank
from mmddp_guard.comm.link import Message
from mmddp_guard.records import codec

_T = TypeVar('_T')
SECONDS, PATIENT_SECONDS = 2.0, 10.0
_FREE_MISSES = 3


class Answers(Generic[_T]):
    """The values of one round, this rank's included.

    Attributes:
        are_complete: Every rank that was asked has answered.
        differ: Some rank's value is not this rank's.
    """

    def __init__(
        self, rank: int, value: _T, payload: bytes, messages: Sequence[Message], asked: Mask
    ) -> None:
        self._rank, self._value, self._messages = rank, value, messages
        self.are_complete = sum(message.senders for message in messages) == asked
        self.differ = any(message.payload != payload for message in messages)

    def by_rank(self) -> dict[int, _T]:
        """Return the values in the order of ranks. That takes time for each rank."""
        payloads = by_rank(self._messages)
        decoded = {data: codec.loads(type(self._value), data) for data in set(payloads.values())}
        values = {rank: decoded[data] for rank, data in payloads.items()}
        return dict(sorted({**values, self._rank: self._value}.items()))


class TimedExchange(Generic[_T]):
    """Sends a value in each round, and waits a short time for the other ranks' values.

    A rank may never answer, as when only rank 0 steps its optimizer. So after three rounds in a
    row without all answers, only every second, fourth, eighth... round waits. Each round still
    sends, and compares what has come, and one complete round ends that.
    """

    def __init__(self, channel: Channel, topic: str, seconds: float | None = None) -> None:
        self._channel, self._topic, self._usual_seconds = channel, topic, seconds
        self._misses = 0

    def exchange(
        self, number: int, value: _T, is_patient: bool = False, members: Mask = -1
    ) -> Answers[_T]:
        """Return the values of round ``number``, which must grow and be equal on all ranks.

        Args:
            is_patient: This rank has found a fault, so it waits longer, and in every round.
            members: The ranks that take part. By default all do.
        """
        payload = self._post(number, value, members)
        return self._collect(number, value, payload, is_patient, members)

    def tell(self, number: int, value: _T, members: Mask = -1) -> None:
        """Send this rank's value, and wait for none."""
        self._post(number, value, members)
        self._channel.collect_round(0, self._topic, number, 0)  # which drops what has come

    def listen(self, number: int, value: _T, members: Mask) -> Answers[_T]:
        """Wait for these ranks' values, and send none."""
        return self._collect(number, value, codec.dumps(value), False, members)

    def _post(self, number: int, value: _T, members: Mask) -> bytes:
        peers = self._channel.peers & members
        payload = codec.dumps(value) if peers else b''
        if peers:
            self._channel.post(self._topic, payload, peers, number=number)
        return payload

    def _collect(
        self, number: int, value: _T, payload: bytes, is_patient: bool, members: Mask
    ) -> Answers[_T]:
        peers, seconds = self._channel.peers & members, self._seconds(is_patient)
        messages = self._channel.collect_round(seconds, self._topic, number, peers)
        answers = Answers(self._channel.rank, value, payload, messages, peers)
        self._misses = 0 if answers.are_complete else self._misses + 1
        return answers

    def exchange_without_limit(self, value: _T, goal: str) -> Answers[_T]:
        """Return every rank's value, where all ranks are known to send one."""
        channel, payload = self._channel, codec.dumps(value)
        channel.post(self._topic, payload)
        messages = channel.collect(self._topic, goal)
        return Answers(channel.rank, value, payload, messages, channel.peers)

    def _seconds(self, is_patient: bool) -> float:
        if is_patient:
            return PATIENT_SECONDS
        is_power_of_two = self._misses & (self._misses - 1) == 0
        if self._misses > _FREE_MISSES and not is_power_of_two:
            return 0
        return self._usual_seconds or SECONDS
