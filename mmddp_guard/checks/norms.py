"""Warns if a validation runs on BatchNorm statistics that differ between ranks."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Tuple

import torch
from torch import nn

from mmddp_guard import backend
from mmddp_guard.bitmask import mask_of, numbers_in
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.comm.timed import TimedExchange
from mmddp_guard.diagnosis import drift
from mmddp_guard.step.listener import Advice, Result
from mmddp_guard.step.record import StepRecord

_MOST_RANKS, _MOST_CHANNELS = 8, 2048


class _Statistics(NamedTuple):
    """The running mean and variance of some of BatchNorm's channels."""

    channels: Tuple[Tuple[float, float], ...]


class NormStatisticsCheck(Check):
    """The first ranks send their statistics to the very first, which alone waits."""

    lost = "differences in BatchNorm's statistics go unmentioned"

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._exchange = TimedExchange[_Statistics](context.channel, 'norm statistics')

    def before_validation(self, step: StepRecord) -> Iterator[Result]:
        channel = self.context.channel
        first, *others = numbers_in(channel.everyone)[:_MOST_RANKS]
        local = self._statistics() if others and channel.rank in (first, *others) else None
        if local is None:
            return
        if channel.rank != first:
            self._exchange.tell(step.run, local, members=mask_of([first]))
            return
        answers = self._exchange.listen(step.run, local, mask_of(others)).by_rank()
        warning = drift.norm_warning({rank: theirs.channels for rank, theirs in answers.items()})
        if warning:
            yield Advice(warning, 'norm statistics')

    def _statistics(self) -> _Statistics | None:
        """Return some channels of each BatchNorm that trains, unless DDP broadcasts them."""
        weights = self.context.weights
        parts = [] if weights.ddp is None else backend.ddp_parts(weights.ddp)
        layers = [
            layer
            for layer in weights.module.modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
            and not isinstance(layer, nn.SyncBatchNorm)
            and backend.has_own_data(layer.running_mean)
            and bool(layer.num_batches_tracked)
        ]
        if not (layers and parts) or backend.broadcasts_buffers(parts[0]):
            return None
        count = max(_MOST_CHANNELS // len(layers), 1)
        pairs = [torch.stack([layer.running_mean, layer.running_var], 1) for layer in layers]  # type: ignore[list-item]
        rows = torch.cat([pair[:count].float() for pair in pairs]).tolist()
        return _Statistics(tuple(map(tuple, rows)))
