"""Small messages between ranks, over sockets of their own.

Nothing here touches a process group or a GPU, so it cannot disturb the order of collectives.
Every rank talks to every other directly: a posted message arrives whatever its sender does next.
"""

from __future__ import annotations

import collections
import contextlib
import os
import select
import socket
import struct
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, NoReturn, Sequence

from mmddp_guard.diagnosis.wording import name_ranks
from mmddp_guard.errors import GuardError, LostPeerError, StepDropped
from mmddp_guard.step.patience import Patience

if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object

_HEADER = struct.Struct('!HI')  # the lengths of the topic and of the payload
_FLUSH_SECONDS = 10
_UNREMARKABLE_WAIT = 0.05
MAX_PAYLOAD = 16 * 2**20
GAVE_UP = 'gave up'  # a rank's last message of a step that failed


class Witness(Protocol):
    """Is told what a channel does. Messages are numbered from 0, for each topic and sender."""

    def posted(self, topic: str) -> None: ...

    def waiting(self, topic: str, goal: str, numbers: Mapping[int, int]) -> None: ...

    def waited(self) -> None: ...

    def spent(self, seconds: float) -> None:
        """In any wait, however short."""

    def failed(self, error: GuardError) -> None:
        """May take a moment, and may end the process."""


class _Link:
    """The connection to one peer."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.inbox: dict[str, collections.deque[bytes]] = collections.defaultdict(collections.deque)
        self.arrived: collections.Counter[str] = collections.Counter()
        self.arrived_by_giving_up: collections.deque[dict[str, int]] = collections.deque()
        self.ended = False
        self._received = bytearray()
        self._unsent = bytearray()
        self._send_lock = threading.Lock()
        self._flusher: threading.Thread | None = None

    def send(self, frame: bytes) -> None:
        """Never blocks: the peer may be in a collective, waiting for us rather than reading."""
        with self._send_lock:
            self._unsent += frame
            if self._flusher is None and not self._send_some():
                self._flusher = threading.Thread(target=self._flush, daemon=True)
                self._flusher.start()

    def _send_some(self) -> bool:
        try:
            del self._unsent[: self.connection.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # a peer that is gone is an error only once we need its answer
        return not self._unsent

    def _flush(self) -> None:
        while True:
            _ready([self.connection.fileno()], 1, to_write=True)
            with self._send_lock:
                if self._send_some():
                    self._flusher = None
                    return

    def receive(self) -> None:
        """Move what has arrived into the inbox."""
        try:
            data = self.connection.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b''
        self.ended = not data
        received = self._received
        received += data
        while len(received) >= _HEADER.size:
            topic_size, payload_size = _HEADER.unpack_from(received)
            start = _HEADER.size + topic_size
            if payload_size > MAX_PAYLOAD:
                self.ended = True
            if self.ended or len(received) < start + payload_size:
                return
            topic = received[_HEADER.size : start].decode()
            self.inbox[topic].append(bytes(received[start : start + payload_size]))
            self.arrived[topic] += 1
            if topic == GAVE_UP:
                self.arrived_by_giving_up.append(dict(self.arrived))
            del received[: start + payload_size]

    def take_of_this_step(self, topic: str) -> list[bytes]:
        """The messages that have come, up to the peer's giving up."""
        inbox, cuts = self.inbox[topic], self.arrived_by_giving_up
        later = self.arrived[topic] - cuts[0].get(topic, 0) if cuts else 0
        return [inbox.popleft() for _ in range(len(inbox) - later)]

    def close(self, deadline: float) -> None:
        flusher = self._flusher
        if flusher is not None:
            flusher.join(max(deadline - time.monotonic(), 0))
        self.connection.close()


class Channel:
    """Messages by topic, in order for each topic and peer. Without peers it does nothing."""

    def __init__(self, connections: Mapping[int, socket.socket], patience: Patience) -> None:
        self.rank = patience.rank
        self.peers = sorted(connections)
        self._links = {peer: _Link(connections[peer]) for peer in self.peers}
        self.witness: Witness | None = None
        self.patience = patience
        self._receive_lock = threading.Lock()
        self._is_closed = False
        _channels.add(self)

    def post(self, topic: str, payload: bytes, peers: Sequence[int] | None = None) -> None:
        """Send to all peers, or to some. Does not block, and any thread may call it."""
        if len(payload) > MAX_PAYLOAD:
            raise GuardError(
                f"rank {self.rank}'s {topic} take {len(payload)} bytes, and the limit for one "
                f'step is {MAX_PAYLOAD}. Return fewer or shorter loss keys.'
            )
        name = topic.encode()
        frame = _HEADER.pack(len(name), len(payload)) + name + payload
        for peer in self.peers if peers is None else peers:
            self._links[peer].send(frame)
        if self.witness is not None:
            self.witness.posted(topic)

    def collect(
        self, topic: str, goal: str, peers: Sequence[int] | None = None
    ) -> dict[int, bytes]:
        """Wait for each peer's next message. ``goal`` ends the sentence "waited for rank 1 ..."."""
        links = self._links if peers is None else {peer: self._links[peer] for peer in peers}
        with self._receive_lock:
            for link in links.values():
                if not link.inbox[topic]:
                    link.receive()

            def missing() -> list[int]:
                absent = [peer for peer, link in links.items() if not link.inbox[topic]]
                if any(links[peer].inbox[GAVE_UP] for peer in absent):
                    raise StepDropped
                return absent

            if missing():
                self._await(topic, goal, missing)
            return {peer: link.inbox[topic].popleft() for peer, link in links.items()}

    def collect_within(
        self,
        seconds: float,
        topic: str,
        is_stale: Callable[[bytes], bool],
        peers: Sequence[int] | None = None,
    ) -> dict[int, bytes]:
        """The next message that is not stale, from each peer that sends one in time."""
        deadline = time.monotonic() + seconds
        while True:
            self.discard(topic, is_stale)
            with self._receive_lock:
                links = self._links if peers is None else {p: self._links[p] for p in peers}
                absent = [
                    peer
                    for peer, link in links.items()
                    if not (link.inbox[topic] or link.ended or link.inbox[GAVE_UP])
                ]
                if not absent or time.monotonic() >= deadline:
                    return {
                        p: it.inbox[topic].popleft() for p, it in links.items() if it.inbox[topic]
                    }
                self._receive(absent, deadline - time.monotonic())

    def take_any(self, topics: Sequence[str], peers: Sequence[int]) -> list[tuple[int, str, bytes]]:
        """Wait for some peer's message of a failed step, and return all there are, by topic."""
        taken: list[tuple[int, str, bytes]] = []

        def missing() -> list[int]:
            for peer in peers:
                link = self._links[peer]
                for topic in topics:
                    taken.extend((peer, topic, data) for data in link.take_of_this_step(topic))
            return [] if taken else list(peers)

        with self._receive_lock:
            self._await(GAVE_UP, 'to leave the failed step', missing)
        return taken

    def forget_failed_step(self) -> None:
        """Once every peer has given up. What they have sent since belongs to the next step."""
        with self._receive_lock:
            for link in self._links.values():
                for topic in list(link.inbox):
                    link.take_of_this_step(topic)
                link.arrived_by_giving_up.popleft()

    def listen(self, topic: str) -> Iterator[bytes]:
        """Each message as it comes, for a thread that has this channel to itself."""
        while not self._is_closed and not all(link.ended for link in self._links.values()):
            with contextlib.suppress(OSError, ValueError):  # closed meanwhile
                self._receive([p for p, link in self._links.items() if not link.ended], 60)
            for link in self._links.values():
                while link.inbox[topic]:
                    yield link.inbox[topic].popleft()

    def stop_listening(self) -> None:
        """Closing alone would not wake the thread."""
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.connection.shutdown(socket.SHUT_RD)

    def _receive(self, peers: Sequence[int], seconds: float) -> bool:
        links = {self._links[peer].connection.fileno(): self._links[peer] for peer in peers}
        ready = _ready(list(links), max(seconds, 0))
        for descriptor in ready:
            links[descriptor].receive()
        return bool(ready)

    def _await(self, topic: str, goal: str, missing: Callable[[], list[int]]) -> None:
        links, witness, told, started = self._links, self.witness, False, time.perf_counter()
        try:
            for seconds in self.patience.slices(missing, goal, warns=witness is None):
                absent = missing()
                gone = [peer for peer in absent if links[peer].ended]
                ready = self._receive(absent, seconds if told else min(seconds, _UNREMARKABLE_WAIT))
                if witness is not None and not told and (gone or not ready):
                    witness.waiting(topic, goal, {p: links[p].arrived[topic] for p in absent})
                told = told or bool(gone) or not ready
                if gone:
                    raise LostPeerError(
                        f'{name_ranks(gone)} ended, left the loop or lost the connection while '
                        f'rank {self.rank} waited for it {goal}. Look for an error in the output '
                        f'of {name_ranks(gone)}, and check that all ranks have as many batches.'
                    )
        except LostPeerError as error:
            self.fail(error)
        except StepDropped:
            if witness is not None:
                witness.waited()
            raise
        if witness is not None:
            witness.spent(time.perf_counter() - started)
            if told:
                witness.waited()

    def has_arrived(self, topic: str, peers: Sequence[int]) -> bool:
        """Whether ``collect`` would return at once."""
        with self._receive_lock:
            for peer in peers:
                if not self._links[peer].inbox[topic]:
                    self._links[peer].receive()
            return all(self._links[peer].inbox[topic] for peer in peers)

    def severed(self) -> list[int]:
        """The peers that have hung up. Reads nothing, so any thread may ask at any time."""
        poller, peers = select.poll(), {}
        for peer, link in self._links.items():
            if link.connection.fileno() >= 0:
                peers[link.connection.fileno()] = peer
                poller.register(link.connection, getattr(select, 'POLLRDHUP', 0))
        return [peers[descriptor] for descriptor, _ in poller.poll(0)]

    def fail(self, error: GuardError) -> NoReturn:
        """The ranks cannot go on together. Raises, once the monitors have had their say."""
        if self.witness is not None:
            self.witness.failed(error)
        raise error

    def discard(self, topic: str, is_stale: Callable[[bytes], bool]) -> None:
        """Drop the oldest messages that have arrived and that nobody will ask for."""
        with self._receive_lock:
            for link in self._links.values():
                inbox = link.inbox[topic]
                while inbox and is_stale(inbox[0]):
                    inbox.popleft()

    def close(self) -> None:
        self._is_closed, deadline = True, time.monotonic() + _FLUSH_SECONDS
        for link in self._links.values():
            link.close(deadline)


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_in_child() -> None:
    """A data loader's worker would keep a dead rank's sockets open, and hide its death."""
    for channel in _channels:
        for link in channel._links.values():
            with contextlib.suppress(OSError):
                link.connection.close()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_close_in_child)


def _ready(descriptors: list[int], seconds: float, to_write: bool = False) -> list[int]:
    """Not ``selectors``, whose set-up costs more than the wait."""
    if not hasattr(select, 'poll'):  # Windows
        wanted: Any = ([], descriptors) if to_write else (descriptors, [])
        return list(select.select(wanted[0], wanted[1], [], seconds)[to_write])
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLOUT if to_write else select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(1000 * seconds)]
