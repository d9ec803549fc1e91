"""This rank's count of the calls in one lane of the journal."""

from __future__ import annotations

import collections
import operator
from typing import Any, Callable, Sequence

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.tally import Tally
from mmddp_guard.watch.sites import KnownSite

_TALLIED_SITES = 4096
_digest_of, _site_of = operator.attrgetter('digest'), operator.attrgetter('site')


class Track:
    """This rank's side of a lane.

    Attributes:
        sites: those since the last ``Recorder.tally``.
        launches: torch's own count of the group's collectives, as last seen.
        has_pairs: this rank has sent or received in the group, which some versions of torch count.
        unseen: a digest of the positions of those that Python did not launch.
    """

    def __init__(self, name: str, index: int, ranks: Sequence[int], is_group: bool) -> None:
        self.name, self.index, self.ranks, self.is_group = name, index, ranks, is_group
        self.loose = self.launching = self.has_pairs = False
        self.calls = self.digest = self.digest_before = self.launches = self.unseen = 0
        self.group: Callable[[], Any] = lambda: None
        self.sites: collections.deque[tuple[int, KnownSite]] = collections.deque(
            maxlen=_TALLIED_SITES
        )

    @property
    def tallied_name(self) -> str:
        """Ranks whose unseen collectives stand in other places cannot be compared."""
        return f'{self.name} {self.unseen:x}' if self.unseen else self.name

    def new_launches(self) -> int:
        """By torch's count, since the last call of this."""
        group, earlier = self.group(), self.launches
        if group is not None:
            self.launches = torch_compat.launch_count(group) or earlier
        return self.launches - earlier

    def add_unseen(self, count: int) -> None:
        self.unseen = hash((self.unseen, self.calls, count))
        self.calls += count

    def tally(self) -> Tally:
        windows, sites = zip(*self.sites) if self.sites else ((), ())
        digests = tuple(map(_digest_of, sites))
        return Tally(
            self.calls,
            self.digest,
            tuple([window & 0xFFFFFFFF for window in windows]),
            digests,
            dict(zip(digests, map(_site_of, sites))),
        )
