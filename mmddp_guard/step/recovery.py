"""Brings all ranks out of a failed step together.

A rank that has failed sounds an alarm. Its peers may be blocked in a collective by then, so a
thread of each answers: with the collectives that its rank has launched in this step, and from then
on with each new one. The failed rank joins them all. The peers go on until they need one of its
messages, and give up there. A healthy step sends nothing.
"""

from __future__ import annotations

import collections
import json
import threading
from typing import TYPE_CHECKING, Any

from mmddp_guard.step.channel import GAVE_UP, Channel

if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object

_ALARM, _LAUNCHES = 'alarm', 'launches'
_MOST_LAUNCHES = 2**14


class Mirror(Protocol):
    def describe(self, launch: Any) -> Any:
        """The launch in JSON's types."""

    def would_block(self, description: Any) -> bool:
        """Whether joining it waits for all ranks."""

    def join(self, description: Any) -> None:
        """Launch this rank's part, unless it has none or has done so. Raises if that is unsafe."""


class Recovery:
    """``alarms`` is a channel of its own, so that the thread sleeps through healthy steps."""

    def __init__(self, channel: Channel, alarms: Channel, mirror: Mirror) -> None:
        self._channel, self._alarms, self._mirror = channel, alarms, mirror
        self._lock = threading.RLock()
        self._untold: collections.deque[Any] = collections.deque(maxlen=_MOST_LAUNCHES)
        self._rounds = self._alarmed_for = 0
        if alarms.peers:
            threading.Thread(target=self._listen, name='mmddp_guard', daemon=True).start()

    def begin_step(self) -> None:
        with self._lock:
            self._untold.clear()

    def note(self, launch: Any) -> None:
        """Called before each launch, by whichever thread makes it."""
        with self._lock:
            self._untold.append(launch)
            if self._alarmed_for > self._rounds:
                self._tell()

    def _listen(self) -> None:
        for payload in self._alarms.listen(_ALARM):
            with self._lock:
                self._alarmed_for = max(self._alarmed_for, int(payload))
                if self._alarmed_for > self._rounds:
                    self._tell()

    def _tell(self) -> None:
        launches = [self._mirror.describe(launch) for launch in self._untold]
        self._untold.clear()
        if launches:
            self._channel.post(_LAUNCHES, json.dumps(launches).encode())

    def give_up(self, report: Any) -> None:
        """This rank launches nothing more of its own. ``report`` goes to all."""
        with self._lock:
            self._tell()
            self._rounds += 1
            self._alarms.post(_ALARM, str(self._rounds).encode())
            self._channel.post(GAVE_UP, json.dumps(report).encode())

    def catch_up(self, reports: dict[int, Any]) -> None:
        """Join the peers' collectives until all have given up, and fill in their ``reports``."""
        channel, mirror = self._channel, self._mirror
        queues: dict[int, collections.deque[Any]] = {p: collections.deque() for p in channel.peers}
        while True:
            for queue in queues.values():
                while queue and not mirror.would_block(queue[0]):
                    mirror.join(queue.popleft())
            # A peer that has not come as far may need this rank for something else first.
            behind = [peer for peer, queue in queues.items() if not queue and peer not in reports]
            if behind:
                self._receive(behind, queues, reports)
            elif any(queues.values()):
                mirror.join(next(filter(None, queues.values())).popleft())
            else:
                return

    def _receive(self, peers: list[int], queues: dict[int, Any], reports: dict[int, Any]) -> None:
        for peer, topic, payload in self._channel.take_any([_LAUNCHES, GAVE_UP], peers):
            if topic == GAVE_UP:
                reports[peer] = json.loads(payload)
            else:
                queues[peer] += json.loads(payload)

    def close(self) -> None:
        self._alarms.stop_listening()
        self._alarms.close()
