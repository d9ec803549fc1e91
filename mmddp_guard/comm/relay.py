"""Carries a large job's messages through a tree: within each node first, then between nodes.

A message goes up to the first rank, and from there down to its receivers. On the way up it waits
for the others of its round, and those with equal payloads become one. So a rank's work in a
healthy step does not grow with the job. No message waits for long, so one that has been posted
still arrives whatever the other ranks do.
"""

from __future__ import annotations

import math
import selectors
import socket
import threading
import time
from typing import Hashable, Mapping, NamedTuple, Tuple

from mmddp_guard.bitmask import Mask, mask_of
from mmddp_guard.comm.connection import frame
from mmddp_guard.comm.link import DISABLED, ENDED, FLUSH_SECONDS, NO_VOTES, Link, Message
from mmddp_guard.errors import report_bug

MOST_DIRECT = 8  # up to this many ranks, each is connected to each, and no relay runs
HOLD_SECONDS = 0.1
_CHILDREN = 4  # within a node, and as many again between nodes
_MOST_ROUNDS = 1024
_Round = Tuple[int, str, Mask]  # its number, topic and receivers


def parents_in_tree(nodes: Mapping[int, Hashable]) -> dict[int, int]:
    """Return the parent of every rank but the first.

    ``nodes`` is equal for the ranks of one node.
    """
    by_node: dict[Hashable, list[int]] = {}
    for rank in sorted(nodes):
        by_node.setdefault(nodes[rank], []).append(rank)
    firsts = [ranks[0] for ranks in by_node.values()]
    return {
        rank: ranks[place // _CHILDREN]
        for ranks in (*by_node.values(), firsts)
        for place, rank in enumerate(ranks[1:])
    }


def link_to_tree(
    rank: int, parents: Mapping[int, int], sockets: Mapping[int, socket.socket]
) -> tuple[Link, Relay | None]:
    """Return this rank's one link: to its parent, or to a relay of its own if it has children."""
    everyone = mask_of([*parents, *parents.values()])
    below = {other: 1 << other for other in (*parents, *parents.values())}
    for child in sorted(parents, reverse=True):  # a parent has a lower rank than its children
        below[parents[child]] |= below[child]
    parent = Link(sockets[parents[rank]], parents[rank], everyone) if rank in parents else None
    children = [Link(sockets[r], r, below[r]) for r in sockets if parents.get(r) == rank]
    if parent is not None and not children:
        return parent, None
    ours, theirs = socket.socketpair()
    return Link(ours, rank, everyone), Relay(Link(theirs, rank, 1 << rank), parent, children)


class _Held(NamedTuple):
    until: float
    by_payload: dict[bytes, Message]


class Relay:
    """Passes messages up and down the tree, in a thread.

    It runs until its own rank has closed its link and the news has come back down.
    That rank's last message reaches its children only by way of the first rank.
    """

    def __init__(self, rank_link: Link, parent: Link | None, children: list[Link]) -> None:
        self._rank_link, self._parent, self._children = rank_link, parent, [*children, rank_link]
        self.links = [*children, *filter(None, [parent])]
        self._expected = sum(link.reach for link in self._children)
        self._everyone = self._expected if parent is None else parent.reach
        self._seen: dict[_Round, Mask] = {}
        self._held: dict[_Round, _Held] = {}
        self._ends_at = math.inf
        self.thread = threading.Thread(target=self._run, name='mmddp_guard relay', daemon=True)
        self.thread.start()

    def _run(self) -> None:
        links = [self._rank_link, *self.links]
        try:
            with selectors.DefaultSelector() as selector:
                for link in links:
                    selector.register(link, selectors.EVENT_READ, link)
                while time.monotonic() < self._ends_at:
                    self._serve(selector)
        except Exception as error:
            report_bug('only hangs and crashes are still caught', error)
            for topic in (DISABLED, NO_VOTES):
                last = Message(topic, 0, self._everyone, self._everyone, is_urgent=True)
                for link in links:
                    link.send(last.encode())
        deadline = time.monotonic() + FLUSH_SECONDS
        for link in links:
            link.close_by(deadline)

    def _serve(self, selector: selectors.BaseSelector) -> None:
        oldest = next(iter(self._held), None)
        until = min(self._ends_at, math.inf if oldest is None else self._held[oldest].until)
        if oldest is not None and until <= time.monotonic():
            self._release(oldest)
        for key, _ in selector.select(None if until == math.inf else until - time.monotonic()):
            link = key.data
            for topic, data in link.receive():
                message = Message.decode(topic, data)
                if link is self._parent:
                    self._send_down(message, frame(topic, data))
                    if topic == ENDED and int(message.payload) == self._rank_link.rank:
                        self._ends_at = 0
                else:
                    self._combine(message)
            if link.ended:
                selector.unregister(link)
                self._note_end(link)
        for link in (*self.links, self._rank_link):  # its own rank last, which may then leave
            if link.backlog:
                link.send(b'')

    def _combine(self, message: Message) -> None:
        if message.is_urgent:  # it must not overtake its sender's earlier ones
            self._release_all()
            return self._send_up(message)
        key = message.round, message.topic, message.receivers
        seen = self._seen.pop(key, 0)
        if seen & message.senders:
            self._release(key)
        held = self._held.get(key)
        if held is None:
            held = self._held[key] = _Held(time.monotonic() + HOLD_SECONDS, {})
        same = held.by_payload.get(message.payload)
        held.by_payload[message.payload] = message if same is None else same.combined_with(message)
        seen |= message.senders
        if not self._expected & message.receivers & ~seen:
            return self._release(key)
        self._seen[key] = seen
        if len(self._seen) > _MOST_ROUNDS:
            del self._seen[next(iter(self._seen))]
        return None

    def _release(self, last: _Round) -> None:
        """Send a round up with the earlier ones of its topic, to keep each sender's order."""
        for key in sorted(key for key in self._held if key[1] == last[1] and key <= last):
            for message in self._held.pop(key).by_payload.values():
                self._send_up(message)

    def _release_all(self) -> None:
        while self._held:
            self._release(max(self._held))

    def _send_up(self, message: Message) -> None:
        if self._parent is not None:
            self._parent.send_later(message.encode())
        else:
            self._send_down(message, message.encode())

    def _send_down(self, message: Message, data: bytes) -> None:
        for link in self._children:
            if link.reach & message.receivers:
                link.send_later(data)

    def _note_end(self, link: Link) -> None:
        ranks = (
            sum(child.reach for child in self._children) if link is self._rank_link else link.reach
        )
        news = Message(ENDED, 0, ranks, self._everyone, b'%d' % link.rank, is_urgent=True)
        if link is self._parent:
            self._send_down(news, news.encode())
        else:
            self._expected &= ~link.reach
            self._combine(news)
        if self._rank_link.ended:
            has_parent = self._parent is not None and not self._parent.ended
            linger = FLUSH_SECONDS if has_parent else 0
            self._ends_at = min(self._ends_at, time.monotonic() + linger)
