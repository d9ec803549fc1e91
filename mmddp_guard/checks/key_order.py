"""Warns if a loop all-reduces a dict's values in another order on some ranks."""

from __future__ import annotations

import collections
import zlib
from typing import Dict, Iterator, NamedTuple, Tuple

from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import places
from mmddp_guard.records.schema import Site
from mmddp_guard.step.listener import Advice, Result, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.wording import at_most, indented

_SECONDS_AT_THE_END = 0.5


class _Keys(NamedTuple):
    """The keys for which each line has all-reduced, by the digest of the line's stack."""

    by_site: Dict[int, Tuple[str, ...]]


class KeyOrderCheck(Check):
    """Each rank's report carries a hash of the keys. The keys follow if those differ.

    A key is read from a variable of the loop, which is why this is no verdict.
    """

    lost = 'a dict that is reduced in another order goes unmentioned'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._exchange = TimedExchange[_Keys](context.channel, 'keys')
        self._at_end = TimedExchange[_Keys](context.channel, 'last keys', _SECONDS_AT_THE_END)
        self._keys: dict[int, tuple[str, ...]] = {}
        self._sites: dict[int, Site] = {}

    def digest(self) -> int:
        summed = None if self.context.recorder is None else self.context.recorder.keys.summed
        self._keys, self._sites = {}, {}
        while summed:
            key, site = summed.popleft()
            self._keys[site.digest] = (*self._keys.get(site.digest, ()), key)
            self._sites[site.digest] = site.site
        return zlib.crc32(ascii(self._keys).encode())

    def on_unequal_digests(self, step: StepRecord, round_number: int) -> Results:
        return self._compare(self._exchange, round_number)

    def finish_run(self, step: StepRecord) -> Results:
        self.digest()  # as for the metrics of a last evaluation
        return self._compare(self._at_end, 0) if self._keys else None

    def _compare(self, exchange: TimedExchange[_Keys], number: int) -> Iterator[Result]:
        answers = exchange.exchange(number, _Keys(self._keys))
        everyones = answers.by_rank() if answers.differ else {}
        for digest, keys in self._keys.items():
            orders = {rank: theirs.by_site.get(digest, ()) for rank, theirs in everyones.items()}
            counts = collections.Counter(keys)
            if any(o != keys and collections.Counter(o) == counts for o in orders.values()):
                yield Advice(_describe(orders, self._sites[digest]), f'order of keys {digest}')


def _describe(orders: dict[int, tuple[str, ...]], site: Site) -> str:
    lines = {r: [f'had {", ".join(at_most(keys, 8, "keys"))}'] for r, keys in orders.items()}
    return indented(
        [
            'mmddp_guard: the ranks all-reduced the same keys in different orders, so values of '
            'different keys were added up.',
            *places.describe_site(site),
            *places.sides(lines),
            'Fix: loop over sorted(keys), or use mmddp_guard.reduce_dict.',
        ]
    )
