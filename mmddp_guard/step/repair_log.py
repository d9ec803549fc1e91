"""Says what was repaired: the first of each kind in full, and a count at the end."""

from __future__ import annotations

import collections
import logging
from typing import Sequence

from mmddp_guard.diagnosis import repairs as wording
from mmddp_guard.diagnosis.repairs import Kind, Repair
from mmddp_guard.failsafe import failsafe


class RepairLog:
    """Every rank knows of every repair, so only one of them ``speaks``."""

    def __init__(self, logger: logging.Logger, speaks: bool) -> None:
        self.logger, self.speaks = logger, speaks
        self._this_step: list[Repair] = []
        self._counts: collections.Counter[Kind] = collections.Counter()
        self.repaired_steps = 0
        self.told: list[str] = []
        self._told_never_used = False

    def say(self, level: int, text: str) -> None:
        if self.speaks:
            self.logger.log(level, text)

    def note(self, repairs: Sequence[Repair]) -> None:
        self._this_step += repairs

    def forget_step(self) -> None:
        self._this_step = []

    @failsafe('repairs are not logged')
    def end_step(self, label: str, exact: bool) -> None:
        repairs, self._this_step = self._this_step, []
        if not repairs:
            return
        kinds = {repair.kind for repair in repairs}
        if not kinds.issubset(self._counts):
            self.told.append(wording.describe_step(label, repairs, exact))
            self.say(logging.WARNING, self.told[-1])
        self._counts.update(kinds)
        self.repaired_steps += 1

    def warn_never_used(self, parameters: Sequence[str], steps: int) -> None:
        if parameters and not self._told_never_used:
            self._told_never_used = True
            self.say(logging.WARNING, wording.describe_never_used(parameters, steps))

    @failsafe('repairs are not logged')
    def end_run(self, steps: int) -> None:
        # A warning, so that it shows in a script that has not set up logging.
        level = logging.WARNING if self.repaired_steps else logging.INFO
        steps = max(steps, self.repaired_steps)
        self.say(level, wording.describe_run(steps, self.repaired_steps, self._counts))
