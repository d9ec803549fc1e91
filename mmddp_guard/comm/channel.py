"""Small messages between ranks, over sockets of their own.

Nothing here touches a process group or a GPU, so it cannot disturb the order of collectives.
Every rank talks to every other directly: a posted message arrives whatever its sender does next.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import select
import socket
import threading
import time
import weakref
from typing import Callable, Iterator, Mapping, NamedTuple, NoReturn, Sequence, TypeVar

from mmddp_guard.comm.connection import MAX_PAYLOAD, Connection, frame, wait_for
from mmddp_guard.errors import GuardError, LostPeerError, PeerDisabled, Protocol, StepDropped
from mmddp_guard.records import codec
from mmddp_guard.wording import name_ranks

GAVE_UP = 'gave up'  # a rank's last message of a step that failed
VOTES = 'votes'
_DISABLED, _NO_VOTES = 'disabled', 'no votes'  # its last messages after a bug in its guard
_FLUSH_SECONDS = 10
_UNREMARKABLE_WAIT = 0.05
_LONGEST_SLICE = 1.0
_Message = TypeVar('_Message')
# Not the host's logger, which hides warnings on every rank but the first.
_logger = logging.getLogger('mmddp_guard')


class ChannelTracer(Protocol):
    """Records what a channel does. Messages are numbered from 0, for each topic and sender."""

    def posted(self, topic: str) -> None: ...

    def waiting(self, topic: str, goal: str, numbers: Mapping[int, int]) -> None: ...

    def waited(self) -> None: ...

    def spent(self, seconds: float) -> None:
        """In any wait, however short."""

    def failed(self, error: GuardError) -> None:
        """May take a moment, and may end the process."""


class _Link(Connection):
    """The connection to one peer, with its messages sorted by topic."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__(link)
        self.inbox: dict[str, collections.deque[bytes]] = collections.defaultdict(collections.deque)
        self.arrived: collections.Counter[str] = collections.Counter()
        self.arrived_by_giving_up: collections.deque[dict[str, int]] = collections.deque()
        self.flusher: threading.Thread | None = None

    def send(self, data: bytes) -> None:
        """The peer may be in a collective, waiting for us, so a thread sends what does not fit."""
        with self._send_lock:
            super().send(data)
            if self._unsent and self.flusher is None:
                self.flusher = threading.Thread(
                    target=self._flush_all, name='mmddp_guard send', daemon=True
                )
                self.flusher.start()

    def _flush_all(self) -> None:
        while True:
            wait_for((), 1, [self])
            with self._send_lock:
                self.flush()
                if not self._unsent:
                    self.flusher = None
                    return

    def fill_inbox(self) -> None:
        for topic, payload in self.receive():
            self.inbox[topic].append(payload)
            self.arrived[topic] += 1
            if topic == GAVE_UP:
                self.arrived_by_giving_up.append(dict(self.arrived))

    def take_of_this_step(self, topic: str) -> list[bytes]:
        """The messages that have come, up to the peer's giving up."""
        inbox, cuts = self.inbox[topic], self.arrived_by_giving_up
        later = self.arrived[topic] - cuts[0].get(topic, 0) if cuts else 0
        return [inbox.popleft() for _ in range(len(inbox) - later)]


class Channel:
    """Messages by topic, in order for each topic and peer. Without peers it does nothing."""

    def __init__(
        self,
        connections: Mapping[int, socket.socket],
        policy: WaitPolicy,
        tracer: ChannelTracer | None = None,
    ) -> None:
        self.rank, self.peers = policy.rank, sorted(connections)
        self._links = self._all_links = {peer: _Link(connections[peer]) for peer in self.peers}
        self._policy, self._tracer = policy, tracer
        self._receive_lock = threading.Lock()
        self._is_closed = self._is_disabled = False
        _channels.add(self)

    @property
    def is_suspended(self) -> bool:
        return self._links is not self._all_links

    def suspend(self) -> None:
        """Until ``resume``, behave as if there were no peers."""
        self._links, self.peers = {}, []

    def resume(self) -> None:
        self._links, self.peers = self._all_links, sorted(self._all_links)

    def announce_disabled(self, stops_voting: bool = False) -> None:
        """A peer that waits for this rank gets ``PeerDisabled``, unless a vote is still to come."""
        self._is_disabled = True
        for link in self._all_links.values():
            link.send(frame(_DISABLED, b'') + frame(_NO_VOTES, b'') * stops_voting)

    def post(self, topic: str, payload: bytes, peers: Sequence[int] | None = None) -> None:
        """Send to all peers, or to some. Does not block, and any thread may call it."""
        if len(payload) > MAX_PAYLOAD:
            raise GuardError(
                f"rank {self.rank}'s {topic} take {len(payload)} bytes, and the limit for one "
                f'step is {MAX_PAYLOAD}. Return fewer or shorter loss keys.'
            )
        data = frame(topic, payload)
        for peer in self.peers if peers is None else peers:
            self._all_links[peer].send(data)
        if self._tracer is not None and self._links:
            self._tracer.posted(topic)

    def all_gather(self, topic: str, own: _Message, goal: str) -> dict[int, _Message]:
        """Every rank's message, in the order of ranks. All must call it, with the same type."""
        data = codec.dumps(own)
        self.post(topic, data)
        replies = {self.rank: data, **self.collect(topic, goal)}
        return {rank: codec.loads(type(own), replies[rank]) for rank in sorted(replies)}

    def collect(
        self, topic: str, goal: str, peers: Sequence[int] | None = None
    ) -> dict[int, bytes]:
        """Wait for each peer's next message. ``goal`` ends the sentence "waited for rank 1 ..."."""
        links = self._links if peers is None else {peer: self._links[peer] for peer in peers}
        with self._receive_lock:
            for link in links.values():
                if not link.inbox[topic]:
                    link.fill_inbox()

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
                    if not (link.ended or any(link.inbox[t] for t in (topic, GAVE_UP, _DISABLED)))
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
                link.socket.shutdown(socket.SHUT_RD)

    def _receive(self, peers: Sequence[int], seconds: float) -> bool:
        links = {self._links[peer].fileno(): self._links[peer] for peer in peers}
        ready = wait_for(links.values(), max(seconds, 0))
        for descriptor in ready:
            links[descriptor].fill_inbox()
        return bool(ready)

    def _await(self, topic: str, goal: str, missing: Callable[[], list[int]]) -> None:
        links, tracer, told, started = self._links, self._tracer, False, time.perf_counter()
        try:
            for seconds in self._policy.slices(missing, goal, warns=tracer is None):
                absent = missing()
                if self._is_disabled and topic != VOTES:  # what it waits for may never be sent
                    raise PeerDisabled
                if any(
                    links[peer].inbox[_NO_VOTES if topic == VOTES else _DISABLED] for peer in absent
                ):
                    raise PeerDisabled
                gone = [peer for peer in absent if links[peer].ended]
                ready = self._receive(absent, seconds if told else min(seconds, _UNREMARKABLE_WAIT))
                if tracer is not None and not told and (gone or not ready):
                    tracer.waiting(topic, goal, {p: links[p].arrived[topic] for p in absent})
                told = told or bool(gone) or not ready
                if gone:
                    raise LostPeerError(
                        f'{name_ranks(gone)} ended, left the loop or lost the connection while '
                        f'rank {self.rank} waited for it {goal}. Look for an error in the output '
                        f'of {name_ranks(gone)}, and check that all ranks have as many batches.'
                    )
        except LostPeerError as error:
            self.fail(error)
        except (StepDropped, PeerDisabled):
            if tracer is not None:
                tracer.waited()
            raise
        if tracer is not None:
            tracer.spent(time.perf_counter() - started)
            if told:
                tracer.waited()

    def has_arrived(self, topic: str, peers: Sequence[int]) -> bool:
        """Whether ``collect`` would return at once."""
        with self._receive_lock:
            for peer in peers:
                if not self._links[peer].inbox[topic]:
                    self._links[peer].fill_inbox()
            return all(self._links[peer].inbox[topic] for peer in peers)

    def severed(self) -> list[int]:
        """The peers that have hung up. Reads nothing, so any thread may ask at any time."""
        poller, peers = select.poll(), {}
        for peer, link in self._all_links.items():
            if link.fileno() >= 0:
                peers[link.fileno()] = peer
                poller.register(link, getattr(select, 'POLLRDHUP', 0))
        return [peers[descriptor] for descriptor, _ in poller.poll(0)]

    def fail(self, error: GuardError) -> NoReturn:
        """The ranks cannot go on together. Raises, once the monitors have given their verdict."""
        try:
            if self._tracer is not None:
                self._tracer.failed(error)
        except Exception as bug:  # which must not let the job go on
            raise error from bug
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
        for link in self._all_links.values():
            flusher = link.flusher
            if flusher is not None:
                flusher.join(max(deadline - time.monotonic(), 0))
            link.close()


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_in_child() -> None:
    """A data loader's worker would keep a dead rank's sockets open, and hide its death."""
    for channel in _channels:
        for link in channel._all_links.values():
            with contextlib.suppress(OSError):
                link.socket.close()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_close_in_child)


class WaitPolicy(NamedTuple):
    """``limit`` is the process group's timeout: we wait as long as a collective would.

    While ``is_extended()``, the monitors end a wait instead.
    """

    rank: int
    warn_after: float
    limit: float | None
    is_extended: Callable[[], bool] = bool

    def slices(
        self, missing: Callable[[], Sequence[int]], goal: str, warns: bool = True
    ) -> Iterator[float]:
        """Yield seconds for which the caller may block, until no rank is missing."""
        waited, next_warning = 0.0, self.warn_after if warns else float('inf')
        length = min(_LONGEST_SLICE, self.warn_after)
        while True:
            ranks = missing()
            if not ranks:
                return
            overdue = self.limit is not None and waited >= self.limit and not self.is_extended()
            if overdue or waited >= next_warning:
                text = f'rank {self.rank} has waited {waited:.0f} s for {name_ranks(ranks)} {goal}.'
                if overdue:
                    raise LostPeerError(
                        f"{text} That is the process group's timeout. If the wait is expected, "
                        'raise the timeout given to init_process_group.'
                    )
                _logger.warning('mmddp_guard: %s', text)
                next_warning *= 2
            started = time.monotonic()
            yield length
            # Capped, so that the time for which a whole job was suspended does not count.
            waited += min(time.monotonic() - started, 2 * _LONGEST_SLICE)
