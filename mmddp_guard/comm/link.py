"""A message between ranks, and the connection that carries it."""

from __future__ import annotations

import contextlib
import operator
import os
import socket
import struct
import threading
import time
import weakref
from typing import NamedTuple

from mmddp_guard.bitmask import Mask
from mmddp_guard.comm.connection import Connection, frame, wait_for

DISABLED, NO_VOTES = 'disabled', 'no votes'  # a rank's last messages after a bug in its guard
ENDED = 'ended'  # from a relay: the senders are cut off, and the payload is the rank that it lost
FLUSH_SECONDS = 10  # for what is still to be sent when a link closes
_HEADER = struct.Struct('!Q??HI')  # round, two flags, and the sizes of a mask and of the sums


class Message(NamedTuple):
    """Holds what one rank has sent, or several that have sent the same payload in the same round.

    Attributes:
        round: Equal for the messages that belong together. It grows within a topic.
        sums: Added up over the senders. Such a message also comes back to them, so that all ranks
            add in the same order.
        is_urgent: The other ranks may send none of its round, so no relay waits for them.
    """

    topic: str
    round: int
    senders: Mask
    receivers: Mask
    payload: bytes = b''
    sums: tuple[float, ...] | None = None
    is_urgent: bool = False

    def combined_with(self, other: Message) -> Message:
        topic, number, senders, receivers, payload, sums, _ = self
        if sums and other.sums:
            sums = tuple(map(operator.add, sums, other.sums))
        return Message(topic, number, senders | other.senders, receivers, payload, sums)

    def encode(self) -> bytes:
        topic, number, senders, receivers, payload, sums, is_urgent = self
        width, count = (senders | receivers).bit_length() // 8 + 1, len(sums or ())
        parts = (
            _HEADER.pack(number, is_urgent, sums is not None, width, count),
            senders.to_bytes(width, 'little'),
            receivers.to_bytes(width, 'little'),
            struct.pack(f'!{count}d', *sums) if sums else b'',
            payload,
        )
        return frame(topic, b''.join(parts))

    @classmethod
    def decode(cls, topic: str, data: bytes) -> Message:
        number, is_urgent, has_sums, width, count = _HEADER.unpack_from(data)
        at = _HEADER.size + width
        senders = int.from_bytes(data[_HEADER.size : at], 'little')
        receivers = int.from_bytes(data[at : at + width], 'little')
        sums = struct.unpack_from(f'!{count}d', data, at + width) if has_sums else None
        payload = data[at + width + 8 * count :]
        return cls(topic, number, senders, receivers, payload, sums, is_urgent)


class Link(Connection):
    """Connects to ``rank``, through which the ranks in ``reach`` are reached."""

    def __init__(self, link: socket.socket, rank: int, reach: Mask) -> None:
        super().__init__(link)
        self.rank, self.reach = rank, reach
        self._flusher: threading.Thread | None = None
        _links.add(self)

    def send_later(self, data: bytes) -> None:
        """Queue the data for the next ``send``, which saves both sides a system call."""
        with self._send_lock:
            self._unsent += data

    def send(self, data: bytes) -> None:
        """Send the data without blocking.

        The peer may be in a collective, waiting for us, so a thread sends what does not fit.
        """
        with self._send_lock:
            super().send(data)
            if self._unsent and self._flusher is None:
                self._flusher = threading.Thread(
                    target=self._flush_all, name='mmddp_guard send', daemon=True
                )
                self._flusher.start()

    def _flush_all(self) -> None:
        while True:
            wait_for((), 1, [self])
            with self._send_lock:
                self.flush()
                if not self._unsent:
                    self._flusher = None
                    return

    def close_by(self, deadline: float) -> None:
        flusher = self._flusher
        if flusher is not None:
            flusher.join(max(deadline - time.monotonic(), 0))
        self.close()


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _close_in_child() -> None:
    """Close the links in a forked child.

    A data loader's worker would keep a dead rank's sockets open, and hide its death.
    """
    for link in _links:
        with contextlib.suppress(OSError):
            link.socket.close()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_close_in_child)
