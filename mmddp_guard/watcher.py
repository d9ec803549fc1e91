"""Monitors ranks that do not train, as in a distributed test."""

from __future__ import annotations

import logging
import os

from torch import nn

from mmddp_guard import backend
from mmddp_guard.comm.channel import WaitPolicy
from mmddp_guard.monitor import messages as m
from mmddp_guard.options import Options
from mmddp_guard.records.schema import Batch
from mmddp_guard.step.connect import HostSettings, Setup, connect
from mmddp_guard.tracing.steps import StepTracer


class Watcher:
    """Gives verdicts on hangs, crashes and mismatched collectives. Every rank makes one at once.

    It has no steps, so the ranks may have different numbers of batches.

    Args:
        when: It ends a sentence such as "rank 1 raised ValueError", in place of a step.
    """

    def __init__(
        self,
        model: nn.Module,
        when: str,
        work_dir: str | None,
        logger: logging.Logger,
        options: Options,
        timeout_setting: str,
        front_end: str,
    ) -> None:
        group = backend.group_of(model)
        ranks, rank = backend.ranks_and_own_rank(group)
        settings = HostSettings(timeout_setting, marks_steps=False, front_end=front_end)
        setup = Setup(options, settings, work_dir and os.path.abspath(work_dir), logger)
        policy = WaitPolicy(rank, options.warn_after, None)
        peers = connect(group, policy, setup, next(model.parameters()).device, repairs=False)
        self._channel, self._tracer = peers.channel, peers.tracer
        self._trace = StepTracer(peers.tracer)
        if self._tracer is not None:
            self._tracer.attach(self._trace, self._channel, self._offer_nothing)
            self._trace.describe_batch(Batch(0, when))
            if rank == ranks[0]:
                logger.info(f'mmddp_guard: watching {len(ranks)} ranks for hangs and crashes.')

    def _offer_nothing(self, _: object) -> m.Offered:
        return m.Offered(None)

    def gather(self, subject: str, text: str, goal: str) -> dict[int, str]:
        """Do as ``Host.gather``."""
        return self._channel.all_gather(subject, text, goal)

    def close(self, at_exit: bool = False) -> None:
        try:
            if self._tracer is not None:
                self._tracer.detach(self._trace, at_exit)
        finally:
            self._channel.close()
