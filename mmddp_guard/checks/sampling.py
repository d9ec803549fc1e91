"""Warns if the ranks divide the data wrongly. No rank waits: the first one reads what has come."""

from __future__ import annotations

import struct
import zlib
from typing import Iterator, Sequence

from mmddp_guard.bitmask import mask_of, numbers_in
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.comm.channel import by_rank
from mmddp_guard.diagnosis import sampling
from mmddp_guard.diagnosis.sampling import DuplicateBatches, EpochStart, Overlaps
from mmddp_guard.records import codec
from mmddp_guard.step.batches import Epoch, Forward
from mmddp_guard.step.listener import Advice, Result
from mmddp_guard.step.losses import Exchange
from mmddp_guard.step.record import StepRecord

_EPOCHS, _SAMPLES = 'epochs', 'samples'
_MOST_RANKS, _MOST_SAMPLES, _MOST_STEPS, _STEPS_TO_WAIT = 8, 4096, 2048, 64
_STOCK_SAMPLERS = ('torch.', 'mmengine.', 'mmdet.', 'mmseg.')


class SamplingCheck(Check):
    """The first ranks send hashes of their first samples, and all send how each epoch begins."""

    lost = 'mistakes in sampling go unmentioned'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._channel = channel = context.channel
        ranks = numbers_in(channel.everyone)
        self._first, self._compared = ranks[0], ranks[:_MOST_RANKS]
        context.loaders.wants_hashes = channel.rank in self._compared and len(ranks) > 1
        self._overlaps, self._sent, self._steps = Overlaps(), 0, 0
        self._unread: dict[int, dict[int, Sequence[int]]] = {}  # by step, and by rank
        self._equal_losses, self._equal_samples = DuplicateBatches(), DuplicateBatches()
        self._may_repeat = False
        self._starts: dict[int, EpochStart] = {}
        self._epoch: Epoch | None = None
        self._hashes: list[int] = []
        self._first_names: list[str] = []
        self._images_in_epoch = 0

    def on_forward(self, step: StepRecord, first: Forward | None) -> Iterator[Result]:
        if first is None:
            return
        self._hashes, epoch = first.loaded.hashes, first.epoch
        if epoch is None or epoch is self._epoch:
            return
        names = [name for name, _ in step.batch.images]
        if self._epoch is not None and self._repeats_order(self._epoch, epoch, names):
            yield Advice(sampling.SAME_ORDER, 'same order')
        self._epoch, self._first_names, self._images_in_epoch = epoch, names, 0
        self._may_repeat = self._may_repeat or epoch.repeats_samples
        start, channel = _start_of(epoch, step.run), self._channel
        if channel.rank == self._first:
            self._starts = {channel.rank: start}
        elif channel.peers:
            channel.post(_EPOCHS, codec.dumps(start), 1 << self._first, number=start.run)

    def _repeats_order(self, earlier: Epoch, epoch: Epoch, names: list[str]) -> bool:
        sampler = epoch.sampler
        if not (sampler is earlier.sampler and epoch.state == earlier.state and earlier.steps > 1):
            return False
        if not (_shuffles(epoch) and len(sampler) > max(len(names), 3)):
            return False
        # Without a loader, only the count shows that it was this sampler that fed the steps.
        if not epoch.fetched and abs(self._images_in_epoch - len(sampler)) >= len(names):
            return False
        return names == self._first_names if names else _is_stock(sampler)

    def on_logged_values(self, exchange: Exchange) -> Iterator[Result]:
        """Warn of ranks with equal losses, which only repeat each other."""
        if exchange.is_training:
            yield from _advice('overlap', self._equal_losses.warning(exchange.batch_hashes()))

    def end_step(self, step: StepRecord) -> Iterator[Result]:
        channel, loaders = self._channel, self.context.loaders
        images = step.batch.images if step.has_forward else ()
        self._images_in_epoch += len(images)
        if loaders.wants_hashes and channel.peers:
            hashes = [zlib.crc32(ascii(name).encode()) for name, _ in images] or self._hashes
            self._sent, self._steps, self._hashes = self._sent + len(hashes), self._steps + 1, []
            has_none = not self._sent and self._steps >= 3
            is_enough = self._sent >= _MOST_SAMPLES or self._steps >= _MOST_STEPS
            loaders.wants_hashes = not (has_none or is_enough)
            if channel.rank == self._first:
                self._unread.setdefault(self._steps, {})[channel.rank] = hashes
                yield from self._compare_samples()
            else:
                data = struct.pack(f'!{len(hashes) + 1}I', self._steps, *hashes)
                channel.post(_SAMPLES, data, 1 << self._first, number=self._steps)
        if self._starts and channel.peers:
            yield from self._compare_starts(step)

    def _compare_samples(self) -> Iterator[Advice]:
        unread, others = self._unread, mask_of(self._compared[1:])
        for replies in iter(lambda: self._channel.collect_within(0, _SAMPLES, others), []):
            for rank, data in by_rank(replies).items():
                number, *hashes = struct.unpack(f'!{len(data) // 4}I', data)
                unread.setdefault(number, {})[rank] = hashes
        for number in sorted(unread):
            if len(unread[number]) == len(self._compared) and not self._may_repeat:
                step = unread.pop(number)
                batches = {rank: tuple(batch) for rank, batch in step.items() if batch}
                yield from _advice('overlap', self._equal_samples.warning(batches))
                yield from _advice('overlap', self._overlaps.add_step(step))
            elif number < self._steps - _STEPS_TO_WAIT:  # a dropped step has cost a message
                del unread[number]

    def _compare_starts(self, step: StepRecord) -> Iterator[Advice]:
        channel, starts = self._channel, self._starts
        run = starts[channel.rank].run
        for reply in channel.collect_round(0, _EPOCHS, run, channel.peers & ~mask_of(starts)):
            start = codec.loads(EpochStart, reply.payload)
            starts.update(dict.fromkeys(numbers_in(reply.senders), start))
        is_complete = not channel.peers & ~mask_of(starts)
        if is_complete or step.run >= run + _STEPS_TO_WAIT:
            self._starts = {}
        if is_complete:
            yield from _advice('lengths', sampling.unequal_lengths(starts))
            yield from _advice('overlap', sampling.unequal_seeds(starts))


def _advice(topic: str, text: str) -> list[Advice]:
    return [Advice(text, topic)] if text else []


def _shuffles(epoch: Epoch) -> bool:
    has_numbers = all(type(number) is int for number in epoch.state)
    sampler = epoch.sampler
    return has_numbers and hasattr(sampler, 'set_epoch') and getattr(sampler, 'shuffle', 0) is True


def _is_stock(sampler: object) -> bool:
    """Return whether the sampler is a stock one, whose order follows from its seed and epoch."""
    return str(type(sampler).__iter__.__module__).startswith(_STOCK_SAMPLERS)  # type: ignore[attr-defined]


def _start_of(epoch: Epoch, run: int) -> EpochStart:
    sampler = epoch.sampler
    replicas = getattr(sampler, 'num_replicas', getattr(sampler, 'world_size', 1))
    if not (_shuffles(epoch) and _is_stock(sampler) and replicas > 1):
        return EpochStart(run, epoch.batches)
    shard = len(sampler.dataset), replicas, sampler.rank
    return EpochStart(run, epoch.batches, shard, sum(epoch.state))  # type: ignore[arg-type]
