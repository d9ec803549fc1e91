"""Puts a guard's own messages in the journal, so that a wait for one is seen like any other."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from mmddp_guard.diagnosis.records import Awaiting
from mmddp_guard.errors import GuardError
from mmddp_guard.watch.journal import Note
from mmddp_guard.watch.tracks import Track
from mmddp_guard.watch.watch import Watch


class ChannelWitness:
    """``name`` tells this guard's channel from another's, and is the same on every rank."""

    def __init__(self, watch: Watch, name: str, ranks: Sequence[int], group: Any) -> None:
        self._watch, self._name, self._ranks, self._group = watch, name, ranks, group
        self._tracks: dict[str, Track | None] = {}

    def _track(self, topic: str) -> Track | None:
        if topic not in self._tracks:
            name = f'{self._name}: {topic}'
            self._tracks[topic] = self._watch.recorder.track(name, self._ranks, self._group)
        return self._tracks[topic]

    def posted(self, topic: str) -> None:
        track = self._track(topic)
        if track is not None:
            self._watch.journal.count(track.index)

    def waiting(self, topic: str, goal: str, numbers: Mapping[int, int]) -> None:
        recorder, track = self._watch.recorder, self._track(topic)
        if track is not None and (recorder.in_backward or recorder.on_trainer()):
            recorder.count_unseen()
            needs = tuple(numbers.items())[:1024]
            note = Awaiting(track.name, goal, needs, recorder.sites.here().site)
            self._watch.journal.write(Note.AWAITING, note)

    def waited(self) -> None:
        self._watch.journal.write(Note.AWAITING, None)

    def spent(self, seconds: float) -> None:
        recorder = self._watch.recorder
        if recorder.in_backward or recorder.on_trainer():
            recorder.journal.waited += seconds

    def failed(self, error: GuardError) -> None:
        self._watch.report(error)
