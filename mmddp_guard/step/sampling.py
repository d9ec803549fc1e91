"""Warns if the ranks divide the data wrongly. No rank waits: the first one reads what has come."""

from __future__ import annotations

import functools
import struct
import zlib
from typing import Callable, Mapping, Sequence

from mmddp_guard.bitmask import mask_of, numbers_in
from mmddp_guard.comm.channel import Channel, by_rank
from mmddp_guard.diagnosis import sampling
from mmddp_guard.diagnosis.sampling import DuplicateBatches, EpochStart, Overlaps
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec
from mmddp_guard.state import Progress
from mmddp_guard.step.batches import Epoch, Loaded

_EPOCHS, _SAMPLES = 'epochs', 'samples'
_MOST_RANKS, _MOST_SAMPLES, _MOST_STEPS, _STEPS_TO_WAIT = 8, 4096, 2048, 64
_STOCK_SAMPLERS = ('torch.', 'mmengine.', 'mmdet.', 'mmseg.')
_UNCHECKED = 'mistakes in sampling go unmentioned'


class SamplingCheck:
    """The first ranks send hashes of their first samples, and all send how each epoch begins."""

    def __init__(self, channel: Channel, progress: Progress, warn: Callable[[str], None]) -> None:
        self._channel, self._progress, self._warn = channel, progress, warn
        ranks = numbers_in(channel.peers | 1 << channel.rank)
        self._first, self._compared = ranks[0], ranks[:_MOST_RANKS]
        self.wants_samples = channel.rank in self._compared and len(ranks) > 1
        self._overlaps, self._sent, self._steps = Overlaps(), 0, 0
        self._unread: dict[int, dict[int, Sequence[int]]] = {}  # by step, and by rank
        self._equal_losses, self._equal_samples = DuplicateBatches(), DuplicateBatches()
        self._may_repeat = False
        self._starts: dict[int, EpochStart] = {}
        self._told: set[object] = set()
        self._epoch: Epoch | None = None
        self._hashes: list[int] = []
        self._first_names: list[str] = []
        self._images_in_epoch = 0

    @failsafe(_UNCHECKED)
    def begin_forward(self, epoch: Epoch | None, loaded: Loaded) -> None:
        self._hashes = loaded.hashes
        if epoch is None or epoch is self._epoch:
            return
        names = [name for name, _ in self._progress.batch.images]
        if self._epoch is not None and self._repeats_order(self._epoch, epoch, names):
            self._say_once(sampling.SAME_ORDER, sampling.SAME_ORDER)
        self._epoch, self._first_names, self._images_in_epoch = epoch, names, 0
        self._may_repeat |= epoch.repeats_samples
        start, channel = _start_of(epoch, self._progress.steps_run), self._channel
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

    @failsafe(_UNCHECKED)
    def end_step(self, has_trained: bool) -> None:
        channel, images = self._channel, self._progress.batch.images * has_trained
        self._images_in_epoch += len(images)
        if self.wants_samples and channel.peers:
            own = [zlib.crc32(ascii(name).encode()) for name, _ in images] or self._hashes
            self._sent, self._steps, self._hashes = self._sent + len(own), self._steps + 1, []
            has_none = not self._sent and self._steps >= 3
            is_enough = self._sent >= _MOST_SAMPLES or self._steps >= _MOST_STEPS
            self.wants_samples = not (has_none or is_enough)
            if channel.rank == self._first:
                self._unread.setdefault(self._steps, {})[channel.rank] = own
                self._compare_samples()
            else:
                data = struct.pack(f'!{len(own) + 1}I', self._steps, *own)
                channel.post(_SAMPLES, data, 1 << self._first, number=self._steps)
        if self._starts and channel.peers:
            self._compare_starts()

    def note_losses(self, hashes: Mapping[int, int]) -> None:
        """Ranks with equal losses only repeat each other, whatever is known of their samples."""
        self._say_once('overlap', self._equal_losses.warning(hashes))

    def _compare_samples(self) -> None:
        channel, unread = self._channel, self._unread
        poll = functools.partial(
            channel.collect_within, 0, _SAMPLES, lambda _: False, mask_of(self._compared[1:])
        )
        for replies in iter(poll, []):
            for rank, data in by_rank(replies).items():
                number, *own = struct.unpack(f'!{len(data) // 4}I', data)
                unread.setdefault(number, {})[rank] = own
        for number in sorted(unread):
            if len(unread[number]) == len(self._compared) and not self._may_repeat:
                step = unread.pop(number)
                batches = {rank: tuple(own) for rank, own in step.items() if own}
                self._say_once('overlap', self._equal_samples.warning(batches))
                self._say_once('overlap', self._overlaps.add_step(step))
            elif number < self._steps - _STEPS_TO_WAIT:  # a dropped step has cost a message
                del unread[number]

    def _compare_starts(self) -> None:
        channel, starts = self._channel, self._starts
        run, read = starts[channel.rank].run, functools.partial(codec.loads, EpochStart)
        missing = channel.peers & ~mask_of(starts)
        for reply in channel.collect_within(0, _EPOCHS, lambda d: read(d).run < run, missing):
            start = read(reply.payload)
            starts.update(dict.fromkeys(numbers_in(reply.senders * (start.run == run)), start))
        if not channel.peers & ~mask_of(starts):
            self._say_once('lengths', sampling.unequal_lengths(starts))
            self._say_once('overlap', sampling.unequal_seeds(starts))
        elif self._progress.steps_run < run + _STEPS_TO_WAIT:
            return
        self._starts = {}

    def _say_once(self, subject: str, text: str) -> None:
        if text and subject not in self._told:
            self._told.add(subject)
            self._warn(text)


def _shuffles(epoch: Epoch) -> bool:
    has_numbers = all(type(number) is int for number in epoch.state)
    sampler = epoch.sampler
    return has_numbers and hasattr(sampler, 'set_epoch') and getattr(sampler, 'shuffle', 0) is True


def _is_stock(sampler: object) -> bool:
    """Its order then follows from its seed and its epoch."""
    return str(type(sampler).__iter__.__module__).startswith(_STOCK_SAMPLERS)  # type: ignore[attr-defined]


def _start_of(epoch: Epoch, run: int) -> EpochStart:
    sampler = epoch.sampler
    replicas = getattr(sampler, 'num_replicas', getattr(sampler, 'world_size', 1))
    if not (_shuffles(epoch) and _is_stock(sampler) and replicas > 1):
        return EpochStart(run, epoch.batches)
    shard = len(sampler.dataset), replicas, sampler.rank
    return EpochStart(run, epoch.batches, shard, sum(epoch.state))  # type: ignore[arg-type]
