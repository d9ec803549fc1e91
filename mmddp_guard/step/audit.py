"""Catches collectives that completed although they did not belong together."""

from __future__ import annotations

import collections
import json
import logging
from typing import Any, Mapping, Sequence

from mmddp_guard.diagnosis import codec, tally
from mmddp_guard.diagnosis.places import describe_site
from mmddp_guard.diagnosis.records import Site
from mmddp_guard.diagnosis.swaps import swapped
from mmddp_guard.diagnosis.tally import Tally
from mmddp_guard.diagnosis.wording import printable
from mmddp_guard.errors import DisagreementError
from mmddp_guard.failsafe import failsafe
from mmddp_guard.step.channel import Channel

_TALLIES, _SITES, _LATE = 'collectives', 'call sites', 'late collectives'
_LATE_SECONDS, _MOST_MISSED = 2.0, 3
_FIX = 'Make every rank call the same collectives with the same arguments, in the same order.'
_MOST_CLEARED = 1024
_SUSPECT = (
    'mmddp_guard: ranks ran these two collectives in opposite orders. That is right if one stands '
    'in for the other. If they carry different quantities, those were mixed. Training goes on.'
)


class Audit:
    """Compares the ranks' tallies once in a step, before the optimizer can use a wrong result."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pending: tuple[Mapping[str, Tally], bytes, str] | None = None
        self._cleared: set[int] = set()  # the same on all ranks, as they all see all tallies
        self._has_warned = False

    def post(self, tallies: Mapping[str, Tally], whole_lane: str = '') -> None:
        self.check()
        data = tally.encode(tallies)
        self._pending = tallies, data, whole_lane
        self._channel.post(_TALLIES, data)

    @failsafe('collectives that do not fit may go unnoticed')
    def check(self) -> None:
        if self._pending is None:
            return
        (own, data, whole_lane), self._pending = self._pending, None
        replies = self._channel.collect(_TALLIES, 'to finish backward')
        if all(reply == data for reply in replies.values()):
            return
        tallies = {self._channel.rank: own, **{p: tally.decode(r) for p, r in replies.items()}}
        if tally.calls_differ(tallies, whole_lane):
            self._channel.fail(DisagreementError(f'their collectives did not fit. {_FIX}'))
        pairs = [
            pair for pair in tally.differing_orders(tallies) if hash(pair) not in self._cleared
        ]
        if not pairs:
            return
        legend = self._share_sites(
            own, {site for pair in pairs for order in pair for site in order}
        )
        if any(tally.is_swap(pair, legend) for pair in pairs):
            self._channel.fail(DisagreementError(f'their collectives were swapped. {_FIX}'))
        self._mention_suspects(pairs, legend)
        if len(self._cleared) > _MOST_CLEARED:
            self._cleared.clear()
        self._cleared.update(map(hash, pairs))

    def _mention_suspects(self, pairs: Sequence[Any], legend: Mapping[int, Site]) -> None:
        channel = self._channel
        for pair in () if self._has_warned or channel.rank > min(channel.peers) else pairs:
            ours, theirs = ([legend[digest] for digest in order] for order in pair)
            lines = [describe_site(ours[at], 0) for at in swapped(ours, theirs, or_suspected=True)]
            if lines:
                self._has_warned = True
                text = [_SUSPECT, *(line for own in lines[:2] for line in own)]
                logging.getLogger('mmddp_guard').warning('\n  '.join(map(printable, text)))
                return

    def forget(self) -> None:
        self._pending = None

    def _share_sites(self, own: Mapping[str, Tally], wanted: set[int]) -> dict[int, Site]:
        known = {d: site for t in own.values() for d, site in t.legend.items() if d in wanted}
        data = json.dumps(codec.plain(known)).encode()
        self._channel.post(_SITES, data)
        parts = {self._channel.rank: data, **self._channel.collect(_SITES, 'to compare calls')}
        return {
            int(digest): codec.site(site)
            for rank in sorted(parts)
            for digest, site in json.loads(parts[rank]).items()
        }


class LateAudit:
    """The same for collectives between backward and the update, such as a norm's all-reduce.

    Only a step that has some pays for it. A correct peer may make its call after its own update,
    and then sends nothing. So the wait is limited, and proves nothing when it runs out.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._missed = 0

    def check(self, lane: str, members: Sequence[int], own: Tally) -> bool:
        """Returns whether all members of the lane were heard to agree."""
        if self._missed >= _MOST_MISSED:
            return False
        channel, topic = self._channel, f'{_LATE} {lane}'
        peers = [peer for peer in channel.peers if peer in members]
        sites = codec.plain([own.legend[digest] for digest in own.sites])
        channel.post(topic, json.dumps([own.calls, own.digest, own.windows, sites]).encode(), peers)
        replies = channel.collect_within(
            _LATE_SECONDS, topic, lambda data: json.loads(data)[0] < own.calls, peers
        )
        self._missed = 0 if len(replies) == len(peers) else self._missed + 1
        for calls, digest, windows, theirs in map(json.loads, set(replies.values())):
            if calls == own.calls and digest != own.digest:
                channel.fail(DisagreementError(f'their collectives did not fit. {_FIX}'))
            for window in (
                set(windows) if (calls, windows) == (own.calls, list(own.windows)) else ()
            ):
                ours, other = (
                    [codec.site(site) for site, its in zip(order, windows) if its == window]
                    for order in (sites, theirs)
                )
                if sites != theirs and swapped(ours, other):
                    channel.fail(DisagreementError(f'their collectives were swapped. {_FIX}'))
        return not self._missed


class Lockstep:
    """Compares each collective with the peers' before it is launched.

    An asynchronous call is announced, and compared with the next one that waits. Waiting at its
    launch could deadlock a correct program.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._unconfirmed: dict[str, collections.deque[bytes]] = {}

    def forget(self) -> None:
        self._unconfirmed.clear()

    def __call__(self, lane: str, members: Sequence[int], digest: int | None, waits: bool) -> None:
        channel, topic = self._channel, f'lockstep {lane}'
        peers = [peer for peer in channel.peers if peer in members]
        own = self._unconfirmed.setdefault(lane, collections.deque())
        own.append(b'' if digest is None else str(digest).encode())
        channel.post(topic, own[-1], peers)
        while digest is not None and own and (waits or channel.has_arrived(topic, peers)):
            replies = channel.collect(topic, 'to reach the same collective', peers)
            if len({own.popleft(), *replies.values()} - {b''}) > 1:
                channel.fail(DisagreementError(f'their next collectives do not fit. {_FIX}'))
