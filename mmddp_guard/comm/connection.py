"""Framed messages over TCP, and the handshake that admits only the job's own processes."""

from __future__ import annotations

import hmac
import secrets
import select
import socket
import struct
import threading
from typing import Callable, Collection, Iterable, NamedTuple

MAX_PAYLOAD = 16 * 2**20
MAX_FRAME = MAX_PAYLOAD + 2**20  # with what the channel adds
_HEADER = struct.Struct('!HI')  # the lengths of the topic and of the payload
_HELLO = struct.Struct('!32sI')  # the listener's token and the caller's rank
_HELLO_SECONDS = 10
_MOST_STRANGERS = 64
_CHUNK = 2**16
_NO_SIGPIPE = getattr(socket, 'MSG_NOSIGNAL', 0)


def is_supported() -> bool:
    """Return whether ranks can exchange messages on this system. On Windows they cannot."""
    return hasattr(select, 'poll')


def frame(topic: str, payload: bytes) -> bytes:
    name = topic.encode()
    return _HEADER.pack(len(name), len(payload)) + name + payload


class Connection:
    """Sends and receives frames without blocking. Any thread may send, and one at a time receive.

    Attributes:
        ended: The other side has hung up, or has sent something that is no frame.
    """

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        self.socket, self.ended = link, False
        self._received, self._unsent = bytearray(), bytearray()
        self._send_lock = threading.RLock()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def backlog(self) -> int:
        """Return the number of bytes that wait for ``flush``."""
        return len(self._unsent)

    def send(self, data: bytes) -> None:
        with self._send_lock:
            self._unsent += data
            self.flush()

    def flush(self) -> None:
        with self._send_lock:
            try:
                while self._unsent:
                    del self._unsent[: self.socket.send(self._unsent, _NO_SIGPIPE)]
            except BlockingIOError:
                pass
            except OSError:
                self._unsent.clear()  # a peer that is gone is an error only once we need its answer

    def receive(self) -> list[tuple[str, bytes]]:
        """Return the topic and the payload of each frame that has arrived in full."""
        received, frames = self._received, []
        while not self.ended and len(received) <= 2 * MAX_FRAME:
            try:
                data = self.socket.recv(_CHUNK)
            except BlockingIOError:
                break
            except OSError:
                data = b''
            self.ended = not data
            received += data
            if len(data) < _CHUNK:
                break
        while len(received) >= _HEADER.size:
            topic_size, size = _HEADER.unpack_from(received)
            start = _HEADER.size + topic_size
            if size > MAX_FRAME:
                self.ended = True
                break
            if len(received) < start + size:
                break
            topic = received[_HEADER.size : start].decode(errors='replace')
            frames.append((topic, bytes(received[start : start + size])))
            del received[: start + size]
        return frames

    def close(self) -> None:
        self.ended = True
        self.socket.close()


def wait_for(
    readable: Iterable[Connection | socket.socket],
    seconds: float | None,
    writable: Iterable[Connection] = (),
) -> list[int]:
    """Wait, and return the descriptors that are ready.

    It avoids ``selectors``, whose set-up costs more than the wait.
    """
    reading, writing = ({link.fileno() for link in side} - {-1} for side in (readable, writable))
    if not hasattr(select, 'poll'):  # Windows
        return [
            descriptor
            for side in select.select(reading, writing, [], seconds)
            for descriptor in side
        ]
    poller = select.poll()
    for descriptor in reading | writing:
        events = select.POLLIN if descriptor in reading else 0
        if descriptor in writing:
            events |= select.POLLOUT
        poller.register(descriptor, events)
    return [
        descriptor for descriptor, _ in poller.poll(None if seconds is None else 1000 * seconds)
    ]


class Endpoint(NamedTuple):
    """Says where a process listens. It is published through the job's store."""

    address: str
    port: int
    token: str


def listen(address: str, callers: int) -> tuple[socket.socket, Endpoint]:
    listener = socket.socket(socket.AF_INET6 if ':' in address else socket.AF_INET)
    try:
        listener.bind((address, 0))
        listener.listen(callers + 16)
    except OSError:
        listener.close()
        raise
    return listener, Endpoint(address, listener.getsockname()[1], secrets.token_hex(16))


def connect(endpoint: Endpoint, rank: int, seconds: float) -> socket.socket:
    """Connect to ``endpoint`` and send the greeting.

    It does not wait for the other side's ``Acceptor``: the kernel takes the call.
    """
    link = _tuned(socket.create_connection((endpoint.address, endpoint.port), seconds))
    link.sendall(_HELLO.pack(endpoint.token.encode(), rank))
    return link


def _tuned(link: socket.socket) -> socket.socket:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return link


class _Caller(NamedTuple):
    address: str
    since: float
    hello: bytearray


class Acceptor:
    """Accepts one connection from each of ``ranks``, and then closes the listener. Never blocks.

    A caller gets to send one greeting of fixed size. Without the token it is refused.
    """

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        ranks: Collection[int],
        warn: Callable[[str], None],
    ) -> None:
        listener.setblocking(False)
        self.missing = set(ranks)
        self._listener, self._token, self._warn = listener, token.encode(), warn
        self._callers: dict[socket.socket, _Caller] = {}

    def sockets(self) -> list[socket.socket]:
        """Return the sockets to wait for before the next ``accept``."""
        return [self._listener, *self._callers] if self.missing else []

    def accept(self, now: float) -> dict[int, socket.socket]:
        """Return the new connections, by rank."""
        accepted: dict[int, socket.socket] = {}
        while self.missing:
            for link in list(self._callers):
                accepted.update(self._read_greeting(link, now))
            if not (self.missing and self._take_call(now)):
                break
        if not self.missing:
            self._listener.close()
            for link in list(self._callers):
                self._refuse(link)
        return accepted

    def _take_call(self, now: float) -> bool:
        try:
            link, address = self._listener.accept()
        except OSError:
            return False
        link.setblocking(False)
        self._callers[link] = _Caller(str(address[0]), now, bytearray())
        if len(self._callers) > len(self.missing) + _MOST_STRANGERS:
            self._refuse(next(iter(self._callers)))
        return True

    def _read_greeting(self, link: socket.socket, now: float) -> dict[int, socket.socket]:
        _, since, hello = self._callers[link]
        try:
            part = link.recv(_HELLO.size - len(hello))
        except BlockingIOError:
            if now - since > _HELLO_SECONDS:
                self._refuse(link)
            return {}
        except OSError:
            part = b''
        hello += part
        if part and len(hello) < _HELLO.size:
            return {}
        token, rank = _HELLO.unpack(hello) if part else (b'', -1)
        if not (hmac.compare_digest(token, self._token) and rank in self.missing):
            self._refuse(link)
            return {}
        del self._callers[link]
        self.missing.remove(rank)
        return {rank: _tuned(link)}

    def _refuse(self, link: socket.socket) -> None:
        address = self._callers.pop(link).address
        link.close()
        self._warn(
            f'mmddp_guard: refused a connection from {address}, which is not part of this job.'
        )
