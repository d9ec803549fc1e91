"""Catches collectives that completed although they did not belong together."""

from __future__ import annotations

import collections
import logging
from typing import Mapping, NoReturn, Sequence

from mmddp_guard import backend
from mmddp_guard.bitmask import Mask, lowest
from mmddp_guard.comm.channel import Channel
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import digests
from mmddp_guard.diagnosis.digests import CollectiveDigest, swapped
from mmddp_guard.diagnosis.places import describe_site
from mmddp_guard.errors import DisagreementError, failsafe
from mmddp_guard.records.schema import Site
from mmddp_guard.step.messages import CallSites, LateCollectives
from mmddp_guard.tracing.recorder import Launch, Recorder
from mmddp_guard.wording import indented

_DIGESTS, _SITES, _LATE = 'collectives', 'call sites', 'late collectives'
_FIX = 'Make every rank call the same collectives with the same arguments, in the same order.'
_MOST_CLEARED = 1024
_UNCHECKED = 'collectives that do not fit may go unnoticed'
_SUSPECT = (
    'mmddp_guard: ranks ran these two collectives in opposite orders. That is right if one stands '
    'in for the other. If they carry different quantities, those were mixed. Training goes on.'
)


class CollectiveCheck:
    """Compares digests of the ranks' collectives, before the optimizer can use a wrong result.

    Without a ``recorder`` it knows of no collective, and still sends what the peers expect.

    Attributes:
        fit: The collectives since the latest reduction are known to have matched the peers'.
    """

    def __init__(self, channel: Channel, recorder: Recorder | None) -> None:
        self._channel, self._recorder = channel, recorder
        self._pending: tuple[Mapping[str, CollectiveDigest], bytes, str] | None = None
        self._cleared: set[int] = set()  # the same on all ranks, as they all see all digests
        self._calls_at_reduction: dict[str, int] | None = None
        self._unconfirmed: dict[str, collections.deque[bytes]] = {}
        self._late: dict[str, TimedExchange[LateCollectives]] = {}
        self._has_warned, self.fit = False, True

    def post(
        self, local: Mapping[str, CollectiveDigest] | None = None, whole_lane: str = ''
    ) -> None:
        """Send the step's digests. In ``whole_lane`` all ranks are equally far, and vote next."""
        self.check()
        if local is None:
            local = {} if self._recorder is None else self._recorder.digests()
        data = digests.encode(local)
        self._pending = local, data, whole_lane
        self._channel.post(_DIGESTS, data, more_follows=bool(whole_lane))

    @failsafe(_UNCHECKED)
    def check(self) -> None:
        if self._pending is None:
            return
        (local, data, whole_lane), self._pending = self._pending, None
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
            local, {site for pair in pairs for order in pair for site in order}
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
                text = [_SUSPECT, *(line for site in lines[:2] for line in site)]
                logging.getLogger('mmddp_guard').warning(indented(text))
                return

    def _share_sites(
        self, local: Mapping[str, CollectiveDigest], wanted: set[int]
    ) -> dict[int, Site]:
        known = {d: site for t in local.values() for d, site in t.legend.items() if d in wanted}
        everyones = self._channel.all_gather(_SITES, CallSites(known), 'to compare calls')
        return {d: site for theirs in everyones.values() for d, site in theirs.by_digest.items()}

    def note_reduction(self) -> None:
        if self._recorder is not None:
            self._calls_at_reduction, self.fit = self._recorder.calls(), True

    @failsafe(_UNCHECKED)
    def check_since_reduction(self) -> None:
        """Compare the collectives that came between backward and the update, such as a norm's.

        Only a step that has some pays for this. A correct peer may make its call after its own
        update, and then sends nothing. So the wait is limited, and proves nothing when it runs out.
        """
        recorder, earlier, self._calls_at_reduction = self._recorder, self._calls_at_reduction, None
        if recorder is None or earlier is None or earlier == recorder.calls():
            return
        self.fit = False
        now = sorted(recorder.digests(keep=True).items())
        late = [(lane, digest) for lane, digest in now if digest.calls != earlier.get(lane, 0)]
        answered = [self._check_late(lane, recorder.members(lane), digest) for lane, digest in late]
        self.fit = all(answered)

    def _check_late(self, lane: str, members: Mask, digest: CollectiveDigest) -> bool:
        """Stop the job if a peer's calls in this group differ. Return whether all have answered."""
        if lane not in self._late:
            self._late[lane] = TimedExchange(self._channel, f'{_LATE} {lane}')
        sites = tuple(digest.legend[site] for site in digest.sites)
        ours = LateCollectives(digest.digest, digest.windows, sites)
        answers = self._late[lane].exchange(digest.calls, ours, members=members)
        for theirs in answers.by_rank().values() if answers.differ else ():
            if theirs.digest != ours.digest:
                self._fail('their collectives did not fit')
            for window in set(ours.windows) if theirs.windows == ours.windows else ():
                first, second = (
                    [site for site, its in zip(order, ours.windows) if its == window]
                    for order in (sites, theirs.sites)
                )
                if first != second and swapped(first, second):
                    self._fail('their collectives were swapped')
        return answers.are_complete

    def compare_launch(self, launch: Launch) -> None:
        """Compare this collective with the peers' before it is launched, for ``lockstep``.

        An asynchronous call is announced, and compared with the next one that blocks. Waiting at
        its launch could deadlock a correct program.
        """
        if not launch.is_compared:
            return
        blocks = not backend.caller_asked_for_async() if launch.blocks is None else launch.blocks
        channel, topic, digest = self._channel, f'lockstep {launch.entry.lane.name}', launch.digest
        peers = channel.peers & launch.entry.lane.members
        sent = self._unconfirmed.setdefault(topic, collections.deque())
        sent.append(b'' if digest is None else str(digest).encode())
        channel.post(topic, sent[-1], peers)
        while digest is not None and sent and (blocks or channel.has_arrived(topic, peers)):
            replies = channel.collect(topic, 'to reach the same collective', peers)
            if len({sent.popleft(), *(reply.payload for reply in replies)} - {b''}) > 1:
                self._fail('their next collectives do not fit')

    def forget(self) -> None:
        """Forget the collectives of a dropped step."""
        self._pending = self._calls_at_reduction = None
        self._unconfirmed.clear()
