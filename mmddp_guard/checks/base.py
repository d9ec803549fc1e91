"""The base class of the checks.

A check overrides some of ``Listener``'s events. Each gets the step's read-only record, and may
yield ``Advice`` for the log, or a ``Finding`` that stops the job::

    class SlowStartCheck(Check):
        lost = 'a slow start goes unmentioned'

        def after_update(self, step):
            if step.run == 100 and self.context.weights.groups()[0]['lr'] == 0:
                yield Advice('mmddp_guard: the learning rate is still 0.')
"""

from __future__ import annotations

from typing import NamedTuple

from mmddp_guard.comm.channel import Channel
from mmddp_guard.options import Options
from mmddp_guard.patching import Patches
from mmddp_guard.records.history import History
from mmddp_guard.state import Updates, Weights
from mmddp_guard.step.listener import Listener
from mmddp_guard.step.record import Progress
from mmddp_guard.tracing.recorder import Recorder


class CheckContext(NamedTuple):
    """What a check may read, and the channel on which it may talk to the other ranks.

    Attributes:
        marks_steps: The loop or the host says where steps begin. Otherwise they are inferred.
        patches: For the check's subscriptions to ``TorchEvents``. They end with the guard.
    """

    options: Options
    marks_steps: bool
    weights: Weights
    updates: Updates
    progress: Progress
    channel: Channel
    recorder: Recorder | None
    patches: Patches
    history: History


class Check(Listener):
    def __init__(self, context: CheckContext) -> None:
        self.context = context
