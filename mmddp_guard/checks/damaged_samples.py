"""With ``on_bad_step='skip'``, replaces a training sample that fails to load, and lists it once.

The rank still gets a whole batch, so the other ranks have nothing to agree on.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from typing import Any, Iterator, NamedTuple, NoReturn, Sequence, Sized

import torch

from mmddp_guard import backend, samples
from mmddp_guard.backend import fetching
from mmddp_guard.backend.events import Backward, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.bitmask import lowest
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.diagnosis import damaged
from mmddp_guard.diagnosis.damaged import Damage, Skipped, Tally
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec, history
from mmddp_guard.step.batches import Forward
from mmddp_guard.step.listener import Advice, Result
from mmddp_guard.step.record import StepRecord
from mmddp_guard.tracing import damage as tracing
from mmddp_guard.tracing import workers

_TOPIC = 'damaged'
_REFUSED = '_mmddp_guard_is_refused'


class _Failure(NamedTuple):
    error: Exception
    damage: Damage

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        """Return the error with its sample. Raise it if it is about none."""
        damage = tracing.of(error)
        if damage is None or _REFUSED in vars(error):
            raise error
        return cls(error, damage)

    def release(self) -> None:
        """Drop the traceback. Its frames would keep the iterator and its workers in a cycle."""
        self.error.__traceback__ = None

    def refuse(self, reason: str) -> NoReturn:
        vars(self.error)[_REFUSED] = True  # for a second model's guard
        tracing.add_note(self.error, damaged.refusal(reason))
        raise self.error


class _Loader:
    """What is known of one data loader, over all its epochs.

    Attributes:
        trains: The model has been trained between two of its batches.
        training: The rank's counts of backward passes and of updates, at the latest fetch.
        doubtful: A failure that was skipped before the loader was known to train.
    """

    def __init__(self) -> None:
        self.trains = False
        self.batches = self.batch_size = 0
        self.training = 0, 0
        self.doubtful: _Failure | None = None
        self.tally: Tally | None = None


class DamagedSampleCheck(Check):
    lost = 'skipped samples are not listed'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._skips = context.options.on_bad_step == 'skip'
        self._loaders: weakref.WeakKeyDictionary[object, _Loader] = weakref.WeakKeyDictionary()
        self._backwards = 0
        self._met: set[str] = set()
        self._listed: set[str] = set()
        self._unsent: collections.deque[Skipped] = collections.deque()
        self._sent: list[tuple[int, Skipped]] = []  # with the step's count
        self._arrived: list[Skipped] = []
        workers.install(context.patches)  # one process alone has no tracer, which does that too
        if self._skips:
            TorchEvents.next_batch.subscribe(context.patches, Order.TRACER, self._on_next)
            TorchEvents.backward.listen(context.patches, Order.TRACER, self._count_backward)

    def _count_backward(self, _: Backward) -> None:
        if self.context.weights.module.training:  # an adversarial evaluation has them too
            self._backwards += 1

    def _on_next(self, proceed: Proceed, call: TorchCall) -> object:
        iterator = call.args[0]
        loader = self._follow(iterator)
        if loader is None:
            return proceed(call)
        try:
            return proceed(call)
        except StopIteration:
            failure, loader.doubtful = loader.doubtful, None
            if failure is None:
                raise
            reason = damaged.NOT_TRAINING  # it was a validation after all, and its metric is next
        except Exception as error:
            failure = _Failure.of(error)
            reason = self._obstacle(iterator, loader)
        if reason:
            failure.refuse(reason)
        if not loader.trains:
            loader.doubtful = loader.doubtful or failure
        batch, replaced = _read_with_replacements(iterator, loader, failure)
        fetching.count_as_yielded(iterator)
        for damage in replaced:
            if damage.identity not in self._met:
                self._met.add(damage.identity)
                self._unsent.append(Skipped.of(damage, self.context.channel.rank))
        return batch

    @failsafe('a sample that fails to load stops the job')
    def _follow(self, iterator: object) -> _Loader | None:
        """Return the iterator's loader, and note whether its last batch was trained on."""
        sampler = fetching.index_sampler_of(iterator)
        if type(sampler).__hash__ is not object.__hash__ or not type(sampler).__weakrefoffset__:
            sampler = iterator  # a plain list, say
        loader = self._loaders.get(sampler)
        if loader is None:
            loader = self._loaders[sampler] = _Loader()
        workers.adopt(iterator)
        is_in_epoch = loader.batches > 0 and not backend.is_before_first_batch(iterator)
        training = self._backwards, self.context.progress.update.total
        if is_in_epoch and training != loader.training:
            loader.trains, loader.doubtful = True, None
        loader.batches, loader.training = loader.batches + 1, training
        return loader

    def _obstacle(self, iterator: object, loader: _Loader) -> str:
        if not fetching.can_fetch_again(iterator):
            return damaged.OTHER_LOADER
        # Before its first step, a training loader can be told only by the modes.
        may_train = torch.is_grad_enabled() and self.context.weights.module.training
        return '' if loader.trains or may_train else damaged.NOT_TRAINING

    # The first rank lists each file, since a shuffle takes it to another rank in each epoch.

    def on_forward(self, step: StepRecord, first: Forward | None) -> None:
        self._send(step)

    def after_drop(self, step: StepRecord, causes: object, error: object) -> None:
        """Send the latest ones again, because a dropped step discards all unread messages."""
        self._unsent.extend(skipped for run, skipped in self._sent if run >= step.run - 1)
        self._sent = []

    def end_step(self, step: StepRecord) -> Iterator[Result]:
        if not self._skips:
            return
        self._send(step)
        channel = self.context.channel
        while channel.peers and channel.rank == lowest(channel.everyone):
            messages = channel.collect_within(0, _TOPIC)
            if not messages:
                break
            self._arrived += [codec.loads(Skipped, message.payload) for message in messages]
        while self._arrived:
            skipped = self._arrived.pop(0)
            if skipped.identity not in self._listed:
                self._listed.add(skipped.identity)
                self.context.history.add(history.DAMAGED, step.number, skipped.path, skipped.text)
                yield Advice(skipped.describe(is_first=len(self._listed) == 1))

    def finish_run(self, step: StepRecord) -> Iterator[Result]:
        return self.end_step(step)

    def _send(self, step: StepRecord) -> None:
        channel = self.context.channel
        while self._unsent:
            skipped, first = self._unsent.popleft(), lowest(channel.everyone)
            if channel.rank == first:
                self._arrived.append(skipped)
            else:
                channel.post(_TOPIC, codec.dumps(skipped), 1 << first, is_urgent=True)
                self._sent.append((step.run, skipped))


def _read_with_replacements(
    iterator: object, loader: _Loader, failure: _Failure
) -> tuple[object, list[Damage]]:
    """Return the batch with other samples in the damaged ones' places, and the damaged ones.

    Earlier epochs have no say in the choice, so a resumed job makes the same one.
    """
    planned, population = failure.damage.indices, _population(iterator)
    indices, replaced = list(planned), []
    attempts: collections.Counter[int | None] = collections.Counter()
    tally = loader.tally = loader.tally or Tally(len(population))
    loader.batch_size = max(loader.batch_size, len(planned))  # an epoch's last may be smaller
    while True:
        if failure.damage.position is None:
            failure = _narrowed(iterator, failure)
        damage, position = failure.damage, failure.damage.position
        if position is not None:
            reason = tally.add(damage, loader.batches * loader.batch_size + position)
            others = damaged.replacements(planned, position, population)
            if reason or not others:
                failure.refuse(reason or damaged.NO_REPLACEMENT)
            # A sample is tried again in the end, since with Mosaic another one's file may fail.
            indices[position] = others[attempts[position] % len(others)]
            replaced.append(damage)
        attempts[position] += 1
        if attempts[position] > damaged.MOST_ATTEMPTS:
            failure.refuse(damaged.NO_REPLACEMENT)
        failure.release()
        try:
            key = indices if damage.is_batch else indices[0]
            return fetching.fetch_again(iterator, damage.worker, key), replaced
        except Exception as error:
            failure = _Failure.of(error)


def _narrowed(iterator: object, failure: _Failure) -> _Failure:
    """Find the sample by bisection, where the data set reads a whole batch in one call.

    Each trial is filled up to the batch's size, which a collate function may count on.
    """
    indices, worker = failure.damage.indices, failure.damage.worker

    def trial(positions: range) -> _Failure | None:
        filled = itertools.islice(itertools.cycle(positions), len(indices))
        try:
            fetching.fetch_again(iterator, worker, [indices[position] for position in filled])
        except Exception as error:
            return _Failure.of(error)
        return None

    suspects = range(len(indices))
    while len(suspects) > 1:
        half = len(suspects) // 2
        in_first_half = trial(suspects[:half])
        if in_first_half is None:
            suspects = suspects[half:]
        else:
            suspects = suspects[:half]
            in_first_half.release()
    alone = trial(suspects)
    if alone is None:  # the error has passed, or needs several samples
        return failure
    failure.release()
    return alone._replace(damage=alone.damage._replace(indices=indices, position=suspects[0]))


def _population(iterator: object) -> Sequence[int]:
    """Return the indices that the sampler may draw. A ``SubsetRandomSampler`` holds some out."""
    parts: Any = backend.loader_parts(iterator)
    listed = samples.attributes_of(parts.sampler).get('indices', samples.items_of(parts.sampler))
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # no numbers, no length
        is_listed = isinstance(listed, Sized) and len(listed) > 0  # InfiniteSampler's is endless
        return list(map(int, listed)) if is_listed else range(len(parts.dataset))
    return ()
