"""Small messages between ranks, over sockets of their own.

Nothing here touches a process group or a GPU, so it cannot disturb the order of collectives.
A posted message arrives whatever its sender does next. In a small job it goes straight to each
peer, and in a large one through ``relay``, which combines equal ones.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import select
import socket
import threading
import time
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, NoReturn, Sequence, TypeVar

from mmddp_guard.bitmask import Counts, Mask, mask_of, numbers_in, size_of
from mmddp_guard.comm import relay
from mmddp_guard.comm.connection import MAX_PAYLOAD, wait_for
from mmddp_guard.comm.link import DISABLED, ENDED, FLUSH_SECONDS, NO_VOTES, Link, Message
from mmddp_guard.errors import GuardError, LostPeerError, PeerDisabled, Protocol, StepDropped
from mmddp_guard.records import codec
from mmddp_guard.wording import name_ranks

GAVE_UP = 'gave up'  # a rank's last message of a step that failed
VOTES = 'votes'
# A longer wait is put on record. That takes time for each absent rank, so large jobs wait longer.
_UNREMARKABLE_WAIT, _UNREMARKABLE_RELAYED_WAIT = 0.05, 0.5
_LONGEST_SLICE = 1.0
_ROUNDS = 2**40  # between two failed steps
_T = TypeVar('_T')
# Not the host's logger, which hides warnings on every rank but the first.
_logger = logging.getLogger('mmddp_guard')


class ChannelTracer(Protocol):
    """Records what a channel does. Messages are numbered from 0, for each topic and sender."""

    def posted(self, topic: str) -> None: ...

    def waiting(self, topic: str, goal: str, numbers: Mapping[int, int]) -> None: ...

    def waited(self) -> None: ...

    def spent(self, seconds: float) -> None:
        """Record the seconds spent in any wait, however short."""

    def failed(self, error: GuardError) -> None:
        """Record the error. This may take a moment, and may end the process."""


def by_rank(messages: Iterable[Message]) -> dict[int, bytes]:
    """Return each sender's payload.

    This takes time for each sender, so a healthy step does without it.
    """
    return {rank: message.payload for message in messages for rank in numbers_in(message.senders)}


class Channel:
    """Carries messages by topic, in order for each topic and peer. Without peers it sends nothing.

    Args:
        connections: To every peer, or with ``parents`` to this rank's neighbours in that tree.

    Attributes:
        peers: The other ranks, or none while the channel is suspended.
    """

    def __init__(
        self,
        connections: Mapping[int, socket.socket],
        policy: WaitPolicy,
        parents: Mapping[int, int] | None = None,
    ) -> None:
        self.rank, self._rank_mask, self._policy = policy.rank, 1 << policy.rank, policy
        self.tracer: ChannelTracer | None = None
        self.relay: relay.Relay | None = None
        self._is_relayed = bool(parents)
        if parents:
            link, self.relay = relay.link_to_tree(self.rank, parents, connections)
            self._links = [link]
        else:
            self._links = [Link(connections[r], r, 1 << r) for r in sorted(connections)]
        self.peers = self._all_peers = sum(link.reach for link in self._links) & ~self._rank_mask
        self._inbox: dict[str, list[Message]] = collections.defaultdict(list)
        self._arrived: dict[str, Counts] = collections.defaultdict(Counts)
        self._local_sums: collections.deque[Message] = collections.deque()
        self._posted: collections.Counter[str] = collections.Counter()
        self._cut_off: dict[int, Mask] = {}  # by the rank whose connection has ended
        self._given_up = self._forgotten = 0  # failed steps
        self._receive_lock = threading.Lock()
        self._is_closed = self._is_disabled = False

    @property
    def everyone(self) -> Mask:
        return self.peers | 1 << self.rank

    @property
    def size(self) -> int:
        return size_of(self.everyone)

    @property
    def is_suspended(self) -> bool:
        return self.peers != self._all_peers

    def suspend(self) -> None:
        """Until ``resume``, behave as if there were no peers."""
        self.peers = 0

    def resume(self) -> None:
        self.peers = self._all_peers

    def announce_disabled(self, stops_voting: bool = False) -> None:
        """Tell the peers that this rank's guard is disabled.

        A peer that waits for this rank gets ``PeerDisabled``, unless a vote is still to come.
        """
        self._is_disabled = True
        for topic in [DISABLED, NO_VOTES] if stops_voting else [DISABLED]:
            for link in self._links:
                link.send(
                    Message(topic, 0, self._rank_mask, self._all_peers, is_urgent=True).encode()
                )

    def post(
        self,
        topic: str,
        payload: bytes,
        peers: Mask | None = None,
        *,
        number: int | None = None,
        sums: tuple[float, ...] | None = None,
        is_urgent: bool = False,
        more_follows: bool = False,
    ) -> None:
        """Send to all peers, or to some. Does not block, and any thread may call it.

        Args:
            number: Names the round, in a topic in which the ranks may not post equally often.
            sums, is_urgent: See ``Message``.
            more_follows: It leaves with the next message to these peers.
        """
        size = len(payload) + 8 * len(sums or ())
        if size > MAX_PAYLOAD:
            raise GuardError(
                f"rank {self.rank}'s {topic} take {size} bytes, and the limit for one "
                f'step is {MAX_PAYLOAD}. Return fewer or shorter loss keys.'
            )
        peers = self.peers if peers is None else peers
        if peers:
            self._posted[topic] += 1
        number = self._given_up * _ROUNDS + (self._posted[topic] if number is None else number)
        receivers = peers | self._rank_mask
        message = Message(topic, number, self._rank_mask, receivers, payload, sums, is_urgent)
        if sums is not None and not (self._is_relayed and peers):
            self._local_sums.append(message)
        data = message.encode() if peers else b''
        for link in self._links:
            if link.reach & peers:
                (link.send_later if more_follows else link.send)(data)
        if self.tracer is not None and self.peers:
            self.tracer.posted(topic)

    def all_gather(self, topic: str, message: _T, goal: str) -> dict[int, _T]:
        """Return every rank's message, in the order of ranks.

        All must call it, with the same type.
        """
        data = codec.dumps(message)
        self.post(topic, data)
        replies = {self.rank: data, **by_rank(self.collect(topic, goal))}
        values = {data: codec.loads(type(message), data) for data in set(replies.values())}
        return {rank: values[replies[rank]] for rank in sorted(replies)}

    def collect(self, topic: str, goal: str, senders: Mask | None = None) -> list[Message]:
        """Wait for the next message of each peer, or of these ranks.

        ``goal`` ends the sentence "waited for rank 1 ...".
        """
        wanted = self.peers if senders is None else senders

        def missing() -> Mask:
            absent = wanted & ~self._senders_of(topic)
            if absent & self._senders_of(GAVE_UP):
                raise StepDropped
            return absent

        with self._receive_lock:
            if self._read_absent(topic, wanted) and missing():
                self._await(topic, goal, missing)
            return self._take(topic, wanted)

    def collect_within(
        self, seconds: float, topic: str, peers: Mask | None = None
    ) -> list[Message]:
        """Return the next message of each peer that sends one in time."""
        wanted = self.peers if peers is None else peers
        with self._receive_lock:
            self._await_within(seconds, topic, wanted, 0)
            return self._take(topic, wanted)

    def collect_round(self, seconds: float, topic: str, number: int, peers: Mask) -> list[Message]:
        """Return the messages of this round that come in time, and drop those of earlier rounds."""
        number += self._given_up * _ROUNDS
        with self._receive_lock:
            self._await_within(seconds, topic, peers, number)
            inbox = self._inbox[topic]
            self._inbox[topic] = [message for message in inbox if message.round > number]
        return [message for message in inbox if message.round == number]

    def _await_within(self, seconds: float, topic: str, wanted: Mask, first_round: int) -> None:
        """Wait until each wanted rank has sent this round or a later one, or will send nothing."""
        started, has_read = time.monotonic(), False
        while True:
            self._inbox[topic] = [m for m in self._inbox[topic] if m.round >= first_round]
            absent = wanted & ~self._unreachable
            for news in (topic, GAVE_UP, DISABLED):
                absent &= ~self._senders_of(news)
            left = started + seconds - time.monotonic()
            if not absent or (has_read and left <= 0):
                break
            has_read = True
            self._receive(absent, left)
        if self.tracer is not None and seconds and has_read:
            self.tracer.spent(time.monotonic() - started)

    def has_arrived(self, topic: str, senders: Mask) -> bool:
        """Return whether ``collect`` would return at once."""
        with self._receive_lock:
            return not self._read_absent(topic, senders)

    def discard(self, topic: str, is_stale: Callable[[bytes], bool]) -> None:
        """Drop the messages that have arrived and that nobody will ask for."""
        with self._receive_lock:
            self._inbox[topic] = [
                message for message in self._inbox[topic] if not is_stale(message.payload)
            ]

    # A failed step.

    def give_up(self, report: bytes) -> None:
        """Tell the peers that this rank gives up the step.

        What this rank posts from now on belongs to the next step.
        """
        self.post(GAVE_UP, report, is_urgent=True)
        self._given_up += 1
        self._posted.clear()

    def take_any(self, topics: Sequence[str], peers: Sequence[int]) -> list[tuple[int, str, bytes]]:
        """Wait for some peer's message of a failed step, and return all there are, by topic."""
        taken: list[tuple[int, str, bytes]] = []
        wanted = mask_of(peers)

        def missing() -> Mask:
            for topic in topics:
                kept = []
                for message in self._inbox[topic]:
                    if message.senders & wanted and self._is_of_failed_step(message):
                        taken.extend(
                            (r, topic, message.payload) for r in numbers_in(message.senders)
                        )
                    else:
                        kept.append(message)
                self._inbox[topic] = kept
            return 0 if taken else wanted

        with self._receive_lock:
            self._await(GAVE_UP, 'to leave the failed step', missing)
        return taken

    def forget_failed_step(self) -> None:
        """Drop the failed step's messages, once every peer has given up.

        What they have sent since belongs to the next step.
        """
        with self._receive_lock:
            self._local_sums.clear()
            for topic in set(self._inbox) - {DISABLED, NO_VOTES}:
                self._inbox[topic] = [
                    m for m in self._inbox[topic] if not self._is_of_failed_step(m)
                ]
            self._forgotten += 1

    def _is_of_failed_step(self, message: Message) -> bool:
        return message.round // _ROUNDS <= self._forgotten

    def listen(self, topic: str) -> Iterator[bytes]:
        """Yield each message as it comes, for a thread that has this channel to itself."""
        while not self._is_closed and not all(link.ended for link in self._links):
            with contextlib.suppress(OSError, ValueError):  # closed meanwhile
                self._receive(self._all_peers, 60)
            for message in self._inbox.pop(topic, ()):
                yield message.payload

    def stop_listening(self) -> None:
        """Wake the thread in ``listen`` by shutting the sockets for reading.

        Closing alone would not wake the thread.
        """
        for link in self._links:
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_RD)

    # Receiving. All of it runs under the lock.

    def _senders_of(self, topic: str) -> Mask:
        senders = 0
        for message in self._inbox[topic]:
            senders |= message.senders
        return senders

    @property
    def _unreachable(self) -> Mask:
        ranks = 0
        for behind in self._cut_off.values():
            ranks |= behind
        return ranks

    def _take(self, topic: str, wanted: Mask) -> list[Message]:
        """Take the oldest message of each of these senders."""
        taken, kept = [], []
        for message in self._inbox[topic]:
            part = message.senders & wanted
            wanted ^= part
            if part == message.senders:
                taken.append(message)
            elif part:
                taken.append(message._replace(senders=part))
                kept.append(message._replace(senders=message.senders ^ part))
            else:
                kept.append(message)
        self._inbox[topic] = kept
        return taken

    def _read_absent(self, topic: str, wanted: Mask) -> Mask:
        """Read without waiting, and return the ranks whose message has still not come."""
        while self._local_sums:
            message = self._local_sums.popleft()
            self._inbox[message.topic].append(message)
        absent = wanted & ~self._senders_of(topic)
        for link in self._links if absent else ():
            if link.reach & absent:
                self._read(link)
        return absent and absent & ~self._senders_of(topic)

    def _read(self, link: Link) -> None:
        for topic, data in link.receive():
            message = Message.decode(topic, data)
            if message.sums is None and message.senders & self._rank_mask:
                message = message._replace(senders=message.senders ^ self._rank_mask)
            if topic == ENDED:
                self._cut_off[int(message.payload)] = message.senders
            elif message.senders:
                self._arrived[topic].add(message.senders)
                # A rank's own message of a failed step can come back after that step.
                if message.sums is None or message.round // _ROUNDS >= self._forgotten:
                    self._inbox[topic].append(message)
        if link.ended:
            self._cut_off[link.rank] = link.reach

    def _receive(self, senders: Mask, seconds: float) -> bool:
        links = {
            link.fileno(): link for link in self._links if link.reach & senders and not link.ended
        }
        ready = wait_for(links.values(), max(seconds, 0))
        for descriptor in ready:
            self._read(links[descriptor])
        return bool(ready)

    def _await(self, topic: str, goal: str, missing: Callable[[], Mask]) -> None:
        tracer, told, started = self.tracer, False, time.perf_counter()
        usual = _UNREMARKABLE_RELAYED_WAIT if self._is_relayed else _UNREMARKABLE_WAIT
        try:
            for seconds in self._policy.slices(missing, goal, warns=tracer is None):
                absent = missing()
                if self._is_disabled and topic != VOTES:  # what it waits for may never be sent
                    raise PeerDisabled
                if absent & self._senders_of(NO_VOTES if topic == VOTES else DISABLED):
                    raise PeerDisabled
                gone = [rank for rank, behind in self._cut_off.items() if behind & absent]
                is_long = not gone and not self._receive(
                    absent, seconds if told else min(seconds, usual)
                )
                if tracer is not None and not told and (gone or is_long):
                    arrived, peers = self._arrived[topic], numbers_in(absent & ~self._rank_mask)
                    tracer.waiting(topic, goal, {peer: arrived[peer] for peer in peers})
                told = told or bool(gone) or is_long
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

    def severed(self) -> list[int]:
        """Return the neighbours that have hung up.

        Reads nothing, so any thread may ask at any time.
        """
        poller, ranks = select.poll(), {}
        for link in self._links if self.relay is None else self.relay.links:
            if link.fileno() >= 0:
                ranks[link.fileno()] = link.rank
                poller.register(link, getattr(select, 'POLLRDHUP', 0))
        return [ranks[descriptor] for descriptor, _ in poller.poll(0)]

    def fail(self, error: GuardError) -> NoReturn:
        """Raise ``error`` once the monitors have given their verdict.

        The ranks cannot go on together.
        """
        try:
            if self.tracer is not None:
                self.tracer.failed(error)
        except Exception as bug:  # which must not let the job go on
            raise error from bug
        raise error

    def close(self) -> None:
        self._is_closed, deadline = True, time.monotonic() + FLUSH_SECONDS
        for link in self._links:
            link.close_by(deadline)
            self._cut_off[link.rank] = link.reach
        if self.relay is not None:
            self.relay.thread.join(FLUSH_SECONDS)


class WaitPolicy(NamedTuple):
    """Decides how long a rank waits for its peers, and when it warns.

    ``limit`` is the process group's timeout: we wait as long as a collective would.
    While ``is_extended()``, the monitors end a wait instead.
    """

    rank: int
    warn_after: float
    limit: float | None
    is_extended: Callable[[], bool] = bool

    def slices(self, missing: Callable[[], Mask], goal: str, warns: bool = True) -> Iterator[float]:
        """Yield seconds for which the caller may block, until no rank is missing."""
        waited, next_warning = 0.0, self.warn_after if warns else float('inf')
        length = min(_LONGEST_SLICE, self.warn_after)
        while True:
            ranks = missing()
            if not ranks:
                return
            overdue = self.limit is not None and waited >= self.limit and not self.is_extended()
            if overdue or waited >= next_warning:
                whom = name_ranks(numbers_in(ranks))
                text = f'rank {self.rank} has waited {waited:.0f} s for {whom} {goal}.'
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
