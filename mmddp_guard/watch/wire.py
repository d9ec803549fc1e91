"""Messages to and between monitors: one JSON object a line, of bounded size, never pickled."""

from __future__ import annotations

import contextlib
import json
import socket
import struct
from typing import Any, Dict

Message = Dict[str, Any]
LONGEST_MESSAGE = 8 * 2**20
HELLO = struct.Struct('!32sI')  # the job's token and the caller's rank come before any message
_NO_SIGPIPE = getattr(socket, 'MSG_NOSIGNAL', 0)


class Wire:
    """Never blocks. Anything but a well-formed message of bounded size ends it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.ended = False
        self._received, self._unsent = bytearray(), bytearray()

    def fileno(self) -> int:
        return self.connection.fileno()

    @property
    def has_backlog(self) -> bool:
        return bool(self._unsent) and not self.ended

    def send(self, message: Message) -> None:
        if len(self._unsent) < 2 * LONGEST_MESSAGE:  # else the other end has long stopped reading
            self._unsent += json.dumps(message, separators=(',', ':')).encode() + b'\n'
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.connection.send(self._unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()

    def receive(self) -> list[Message]:
        if self.ended:
            return []
        try:
            data = self.connection.recv(2**18)
        except BlockingIOError:
            return []
        except OSError:
            data = b''
        self._received += data
        lines: list[bytearray] = []
        if b'\n' in data:
            *lines, self._received = self._received.split(b'\n')
        messages = []
        with contextlib.suppress(ValueError, RecursionError):
            for line in lines:
                message = json.loads(line)
                if not isinstance(message, dict):
                    break
                messages.append(message)
        self.ended = not data or len(messages) < len(lines) or len(self._received) > LONGEST_MESSAGE
        return messages

    def close(self) -> None:
        self.ended = True
        self.connection.close()
