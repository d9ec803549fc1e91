"""Warns if the ranks divide the data wrongly. No rank waits: the first one reads what has come."""

from __future__ import annotations

from typing import Iterator

from torch.utils import data

from mmddp_guard import backend, samples
from mmddp_guard.bitmask import lowest, mask_of, numbers_in
from mmddp_guard.checks import datasets, loops
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.diagnosis import sampling
from mmddp_guard.diagnosis.sampling import EpochStart, Shard
from mmddp_guard.records import codec
from mmddp_guard.step.batches import Epoch, Forward
from mmddp_guard.step.listener import Advice, Result
from mmddp_guard.step.record import StepRecord

_TOPIC = 'epochs'
_STEPS_TO_WAIT = 64
_STOCK_SAMPLERS = ('torch.', 'mmengine.', 'mmdet.', 'mmseg.')


class SamplingCheck(Check):
    """As an epoch begins, each rank tells the first what its sampler and its data set are."""

    lost = 'mistakes in sampling go unmentioned'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._channel, self._first = context.channel, lowest(context.channel.everyone)
        self._starts: dict[int, EpochStart] = {}
        self._epoch: Epoch | None = None
        self._described: set[tuple[int, int]] = set()  # the data sets, by identity and length
        self._first_names: list[str] = []
        self._images_in_epoch = 0

    def on_forward(self, step: StepRecord, first: Forward | None) -> Iterator[Result]:
        epoch, channel = first and first.epoch, self._channel
        if not (first and epoch) or epoch is self._epoch:
            return
        names = [name for name, _ in step.batch.images]
        if self._epoch is not None and self._repeats_order(self._epoch, epoch, names):
            yield Advice(sampling.SAME_ORDER, 'same order')
        self._epoch, self._first_names, self._images_in_epoch = epoch, names, 0
        if not channel.peers:
            return
        start = self._describe(step, epoch, first.arguments)
        if channel.rank == self._first:
            self._starts = {channel.rank: start}
        else:
            channel.post(_TOPIC, codec.dumps(start), 1 << self._first, number=start.run)

    def _repeats_order(self, earlier: Epoch, epoch: Epoch, names: list[str]) -> bool:
        sampler = epoch.loader.sampler
        is_same = sampler is earlier.loader.sampler and epoch.state == earlier.state
        if not (is_same and earlier.steps > 1 and _shuffles(epoch)):
            return False
        if not (backend.has_plain_length(sampler) and len(sampler) > max(len(names), 3)):
            return False
        # Without a loader, only the count shows that it was this sampler that fed the steps.
        if not epoch.fetched and abs(self._images_in_epoch - len(sampler)) >= len(names):
            return False
        return names == self._first_names if names else _is_stock(sampler)

    def _describe(self, step: StepRecord, epoch: Epoch, arguments: backend.Arguments) -> EpochStart:
        loader, shard, contents = epoch.loader, _shard_of(epoch), None
        if shard is not None and loader.dataset is not None:
            key = id(loader.dataset), shard.length
            if key not in self._described:
                self._described.add(key)
                contents = datasets.describe(loader.dataset, shard.length)
        is_counted = loader.batches > 0 and loops.runs_to_the_end(epoch.caller, epoch.line)
        is_whole = len(step.batch.images) == loader.batch_size
        for _, tensor in samples.tensors_by_key(arguments, depth=4):
            is_whole = tensor.dim() > 0 and len(tensor) == loader.batch_size
            break
        trains_on_all = loader.batch_size > 0 and is_whole and epoch.used == 1
        batches = loader.batches if is_counted else None
        return EpochStart(step.run, batches, shard, trains_on_all, contents, epoch.first_batch)

    def end_step(self, step: StepRecord) -> Iterator[Result]:
        channel, starts = self._channel, self._starts
        self._images_in_epoch += len(step.batch.images if step.has_forward else ())
        if not (starts and channel.peers):
            return
        run = starts[channel.rank].run
        for reply in channel.collect_round(0, _TOPIC, run, channel.peers & ~mask_of(starts)):
            start = codec.loads(EpochStart, reply.payload)
            starts.update(dict.fromkeys(numbers_in(reply.senders), start))
        is_complete = not channel.peers & ~mask_of(starts)
        if is_complete or step.run >= run + _STEPS_TO_WAIT:
            self._starts = {}
        if is_complete:
            for topic, text in sampling.find_mistakes(dict(sorted(starts.items()))):
                yield Advice(text, topic)


def _shuffles(epoch: Epoch) -> bool:
    has_numbers = all(type(number) is int for number in epoch.state)
    sampler = epoch.loader.sampler
    is_on = samples.attributes_of(sampler).get('shuffle') is True
    return has_numbers and is_on and hasattr(type(sampler), 'set_epoch')


def _is_stock(sampler: object) -> bool:
    """Return whether the sampler is a stock one, whose order follows from its seed and epoch."""
    iterate = getattr(type(sampler), '__iter__', None)
    return str(getattr(iterate, '__module__', '')).startswith(_STOCK_SAMPLERS)


def _shard_of(epoch: Epoch) -> Shard | None:
    """Return which indices the epoch's sampler gives, if that is known."""
    sampler = epoch.loader.sampler
    given = samples.attributes_of(sampler)
    dataset = given.get('dataset', given.get('data_source'))
    if not _is_stock(sampler) or dataset is None:  # a stock sampler asks for the length itself
        return None
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        is_drawn = given.get('replacement') or given.get('_num_samples') is not None
        return None if is_drawn else Shard(len(dataset))
    replicas, rank = given.get('num_replicas', given.get('world_size')), given.get('rank')
    if type(replicas) is not int or type(rank) is not int:
        return None
    seed = given.get('seed', 0) + given['epoch'] if _shuffles(epoch) else None
    return Shard(len(dataset), replicas, rank, seed)
