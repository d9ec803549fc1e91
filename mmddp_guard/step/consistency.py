"""Catches collectives that completed although they did not belong together."""

from __future__ import annotations

import collections
import functools
import logging
from typing import Mapping, NoReturn, Sequence

from mmddp_guard import backend
from mmddp_guard.bitmask import Mask, lowest
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis import digests
from mmddp_guard.diagnosis.digests import CollectiveDigest, swapped
from mmddp_guard.diagnosis.places import describe_site
from mmddp_guard.errors import DisagreementError, failsafe
from mmddp_guard.records import codec
from mmddp_guard.records.schema import Site
from mmddp_guard.step.messages import CallSites, LateCollectives
from mmddp_guard.tracing.recorder import Launch, Recorder
from mmddp_guard.wording import indented

_DIGESTS, _SITES, _LATE = 'collectives', 'call sites', 'late collectives'
_LATE_SECONDS, _MOST_MISSED = 2.0, 3
_FIX = 'Make every rank call the same collectives with the same arguments, in the same order.'
_MOST_CLEARED = 1024
_UNCHECKED = 'collectives that do not fit may go unnoticed'
_SUSPECT = (
    'mmddp_guard: ranks ran these two collectives in opposite orders. That is right if one stands '
    'in for the other. If they carry different quantities, those were mixed. Training goes on.'
)


class ConsistencyCheck:
    """Compares digests of the ranks' collectives, before the optimizer can use a wrong result.

    Without a ``recorder`` it knows of no collective, and still sends what the peers expect.
    """

    def __init__(self, channel: Channel, recorder: Recorder | None, lockstep: bool) -> None:
        self._channel, self._recorder, self._lockstep = channel, recorder, lockstep
        self._pending: tuple[Mapping[str, CollectiveDigest], bytes, str] | None = None
        self._cleared: set[int] = set()  # the same on all ranks, as they all see all digests
        self._calls_at_reduction: dict[str, int] | None = None
        self._unconfirmed: dict[str, collections.deque[bytes]] = {}
        self._has_warned, self._fits, self._missed = False, True, 0

    def post(self, own: Mapping[str, CollectiveDigest] | None = None, whole_lane: str = '') -> None:
        """Once in a step. In ``whole_lane`` all ranks have come equally far, and vote next."""
        self.check()
        if own is None:
            own = {} if self._recorder is None else self._recorder.digests()
        data = digests.encode(own)
        self._pending = own, data, whole_lane
        self._channel.post(_DIGESTS, data, more_follows=bool(whole_lane))

    @failsafe(_UNCHECKED)
    def check(self) -> None:
        if self._pending is None:
            return
        (own, data, whole_lane), self._pending = self._pending, None
        replies = self._channel.collect(_DIGESTS, 'to finish backward')
        if all(reply.payload == data for reply in replies):
            return
        # By the first rank of each digest, so that all ranks look at the same ones.
        firsts = {data: self._channel.rank}
        for reply in replies:
            firsts[reply.payload] = min(lowest(reply.senders), firsts.get(reply.payload, 2**31))
        by_rank = {rank: digests.decode(payload) for payload, rank in firsts.items()}
        if digests.calls_differ(by_rank, whole_lane):
            self._fail('their collectives did not fit')
        pairs = [p for p in digests.differing_orders(by_rank) if hash(p) not in self._cleared]
        if not pairs:
            return
        legend = self._share_sites(
            own, {site for pair in pairs for order in pair for site in order}
        )
        if any(digests.is_swap(pair, legend) for pair in pairs):
            self._fail('their collectives were swapped')
        self._mention_suspects(pairs, legend)
        if len(self._cleared) > _MOST_CLEARED:
            self._cleared.clear()
        self._cleared.update(map(hash, pairs))

    def _fail(self, reason: str) -> NoReturn:
        self._channel.fail(DisagreementError(reason, _FIX))

    def _mention_suspects(
        self, pairs: Sequence[Sequence[Sequence[int]]], legend: Mapping[int, Site]
    ) -> None:
        channel = self._channel
        for pair in () if self._has_warned or channel.rank > lowest(channel.peers) else pairs:
            ours, theirs = ([legend[digest] for digest in order] for order in pair)
            lines = [describe_site(ours[at], 0) for at in swapped(ours, theirs, or_suspected=True)]
            if lines:
                self._has_warned = True
                text = [_SUSPECT, *(line for own in lines[:2] for line in own)]
                logging.getLogger('mmddp_guard').warning(indented(text))
                return

    def _share_sites(
        self, own: Mapping[str, CollectiveDigest], wanted: set[int]
    ) -> dict[int, Site]:
        known = {d: site for t in own.values() for d, site in t.legend.items() if d in wanted}
        everyones = self._channel.all_gather(_SITES, CallSites(known), 'to compare calls')
        return {d: site for theirs in everyones.values() for d, site in theirs.by_digest.items()}

    def note_reduction(self) -> None:
        if self._recorder is not None:
            self._calls_at_reduction, self._fits = self._recorder.calls(), True

    @failsafe(_UNCHECKED, lambda _: False)
    def check_since_reduction(self) -> bool:
        """Returns whether the collectives since then, such as a norm's, are known to fit.

        Only a step that has some pays for this. A correct peer may make its call after its own
        update, and then sends nothing. So the wait is limited, and proves nothing when it runs out.
        """
        recorder, earlier, self._calls_at_reduction = self._recorder, self._calls_at_reduction, None
        if recorder is not None and earlier is not None and earlier != recorder.calls():
            now = sorted(recorder.digests(keep=True).items())
            late = [(lane, own) for lane, own in now if own.calls != earlier.get(lane, 0)]
            fits = [self._check_late(lane, recorder.members(lane), own) for lane, own in late]
            self._fits = all(fits)
        return self._fits

    def _check_late(self, lane: str, members: Mask, digest: CollectiveDigest) -> bool:
        if self._missed >= _MOST_MISSED:
            return False
        channel, topic = self._channel, f'{_LATE} {lane}'
        peers = channel.peers & members
        sites = tuple(digest.legend[site] for site in digest.sites)
        own = LateCollectives(digest.calls, digest.digest, digest.windows, sites)
        channel.post(topic, codec.dumps(own), peers, number=own.calls)
        read = functools.partial(codec.loads, LateCollectives)
        replies = channel.collect_within(
            _LATE_SECONDS, topic, lambda data: read(data).calls < own.calls, peers
        )
        self._missed = 0 if sum(own.senders for own in replies) == peers else self._missed + 1
        for theirs in map(read, {reply.payload for reply in replies}):
            if theirs.calls == own.calls and theirs.digest != own.digest:
                self._fail('their collectives did not fit')
            is_comparable = (theirs.calls, theirs.windows) == (own.calls, own.windows)
            for window in set(own.windows) if is_comparable and theirs.sites != sites else ():
                ours, other = (
                    [site for site, its in zip(order, own.windows) if its == window]
                    for order in (sites, theirs.sites)
                )
                if swapped(ours, other):
                    self._fail('their collectives were swapped')
        return not self._missed

    def before_launch(self, launch: Launch) -> None:
        """With ``lockstep``, compare this collective with the peers'.

        An asynchronous call is announced, and compared with the next one that blocks. Waiting at
        its launch could deadlock a correct program.
        """
        if not (self._lockstep and launch.is_compared):
            return
        blocks = not backend.caller_asked_for_async() if launch.blocks is None else launch.blocks
        channel, topic, digest = self._channel, f'lockstep {launch.entry.lane.name}', launch.digest
        peers = channel.peers & launch.entry.lane.members
        own = self._unconfirmed.setdefault(topic, collections.deque())
        own.append(b'' if digest is None else str(digest).encode())
        channel.post(topic, own[-1], peers)
        while digest is not None and own and (blocks or channel.has_arrived(topic, peers)):
            replies = channel.collect(topic, 'to reach the same collective', peers)
            if len({own.popleft(), *(reply.payload for reply in replies)} - {b''}) > 1:
                self._fail('their next collectives do not fit')

    def forget(self) -> None:
        """After a dropped step."""
        self._pending = self._calls_at_reduction = None
        self._unconfirmed.clear()
