"""Lets the job's monitors in, and nobody else."""

from __future__ import annotations

import hmac
import socket
from typing import Callable, Collection

from mmddp_guard.watch.wire import HELLO, Wire

_HELLO_SECONDS = 10
_MOST_STRANGERS = 64


class Door:
    """Listens until all ranks have come. A caller gets to send one greeting of fixed size."""

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        ranks: Collection[int],
        complain: Callable[[str], None],
    ) -> None:
        listener.setblocking(False)
        self._listener, self._token, self._complain = listener, token.encode(), complain
        self._expected = set(ranks)
        self._callers: dict[socket.socket, tuple[float, bytes, str]] = {}

    def sockets(self) -> list[socket.socket]:
        return [self._listener, *self._callers] if self._expected else []

    def admit(self, clock: float) -> list[tuple[int, Wire]]:
        if not self._expected:
            self._listener.close()
            return []
        admitted = []
        while True:
            admitted += [
                pair for caller in list(self._callers) for pair in self._hear(caller, clock)
            ]
            if not self._expected or not self._accept(clock):
                break
        if not self._expected:
            self._listener.close()
            for caller in list(self._callers):
                self._turn_away(caller)
        return admitted

    def _accept(self, clock: float) -> bool:
        try:
            caller, address = self._listener.accept()
        except OSError:
            return False
        caller.setblocking(False)
        self._callers[caller] = clock, b'', str(address[0])
        if len(self._callers) > len(self._expected) + _MOST_STRANGERS:
            self._turn_away(next(iter(self._callers)))
        return True

    def _hear(self, caller: socket.socket, clock: float) -> list[tuple[int, Wire]]:
        since, hello, address = self._callers[caller]
        try:
            part = caller.recv(HELLO.size - len(hello))
        except BlockingIOError:
            if clock - since > _HELLO_SECONDS:
                self._turn_away(caller)
            return []
        except OSError:
            part = b''
        hello += part
        self._callers[caller] = since, hello, address
        if part and len(hello) < HELLO.size:
            return []
        token, rank = HELLO.unpack(hello) if part else (b'', -1)
        if not (hmac.compare_digest(token, self._token) and rank in self._expected):
            self._turn_away(caller)
            return []
        del self._callers[caller]
        self._expected.remove(rank)
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return [(rank, Wire(caller))]

    def _turn_away(self, caller: socket.socket) -> None:
        *_, address = self._callers.pop(caller)
        caller.close()
        self._complain(
            f'mmddp_guard: refused a connection from {address}, which is not part of this job.'
        )
