"""Notices ranks that are handed the same samples, as by a sampler that is not distributed."""

from __future__ import annotations

from typing import Hashable, Mapping

from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.wording import name_ranks

_STEPS = 3


class Twins:
    """A mark stands for a rank's batch. One that never changes says nothing about the data."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[Hashable, ...]] = {}
        self._has_warned = False

    def warning(self, marks: Mapping[int, Hashable]) -> str:
        if self._has_warned or len(marks) < 2:
            return ''
        self._marks = {r: (*self._marks.get(r, ()), mark)[-_STEPS:] for r, mark in marks.items()}
        twins = places.grouped(self._marks, lambda latest: latest)[-1]
        if len(twins) < 2 or len(set(self._marks[twins[0]])) < _STEPS:
            return ''
        self._has_warned = True
        return (
            f'mmddp_guard: {name_ranks(twins)} got the same samples {_STEPS} steps in a row, so '
            'they only repeat each other. Use a distributed sampler, and shard an iterable data '
            'set by rank.'
        )
