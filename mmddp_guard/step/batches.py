"""Tells which batch and which epoch a step has, from its forward and the program's data loaders."""

from __future__ import annotations

import collections
import sys
import threading
import traceback
import weakref
from types import CodeType
from typing import Callable, NamedTuple, Sequence

from mmddp_guard import backend, samples
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import Batch
from mmddp_guard.records.stacks import is_ours
from mmddp_guard.samples import Image
from mmddp_guard.tracing.steps import StepTracer

_MOST_AHEAD = 2
_UNNAMED = "a verdict may lack the batch's images"


class Epoch:
    """Describes one pass through a loader, or through a sampler that the program iterates itself.

    Attributes:
        state: the sampler's seed and epoch.
        steps: those that it has fed.
        caller, line: the code that asked for the first batch, and its line.
        first_batch: a checksum of that batch, or 0.
    """

    def __init__(self, loader: backend.LoaderParts) -> None:
        self.loader, self.steps, attributes = loader, 0, samples.attributes_of(loader.sampler)
        self.state = attributes.get('seed', 0), attributes.get('epoch')
        self.recent: collections.deque[list[Image]] = collections.deque(maxlen=_MOST_AHEAD + 1)
        self.fetched = self.used = self.ahead = 0
        self.is_over = False
        self.caller: CodeType | None = None
        self.line = self.first_batch = 0


class Forward(NamedTuple):
    """A step's first forward: the epoch that it belongs to, and the model's arguments."""

    epoch: Epoch | None
    arguments: backend.Arguments


class BatchTracker:
    """Names the step's samples, for a verdict."""

    def __init__(self, trace: StepTracer, patches: Patches) -> None:
        self._trace, self._loaders = trace, LoaderTracker(patches)

    def name(self, batch: Batch, images: Sequence[Image], ends_epoch: bool = False) -> Batch:
        """Return the batch with these images, and write it to the journal."""
        batch = batch._replace(images=tuple(images), ends_epoch=ends_epoch)
        self._trace.describe_batch(batch)
        return batch

    @failsafe(_UNNAMED, lambda _, batch, __: batch)
    def name_from(self, batch: Batch, content: object) -> Batch:
        return self.name(batch, samples.images_in(content))

    @failsafe(_UNNAMED, lambda _, batch, __: (None, batch))
    def find(
        self, batch: Batch, find_arguments: Callable[[], backend.Arguments | None]
    ) -> tuple[Forward | None, Batch]:
        """Find the step's epoch and images at its first forward, unless the host has named them."""
        epoch, loaded = self._loaders.take()
        args, kwargs = find_arguments() or ((), {})
        if not batch.images:
            given = samples.images_in([*args, kwargs])
            # The loader's are the same, or else this step has a batch from elsewhere.
            is_same = not given or given[0][0] in (name for name, _ in loaded[:1])
            is_last = epoch is not None and epoch.used == epoch.loader.batches
            if given or loaded or is_last:
                batch = self.name(batch, loaded if is_same else given, batch.ends_epoch or is_last)
        return Forward(epoch, (args, kwargs)), batch


class LoaderTracker:
    """Follows the data loaders, to tell which batch each step has.

    A prefetcher fetches a batch or two ahead of the step. How many shows at the first step.
    """

    def __init__(self, patches: Patches) -> None:
        self._thread = threading.get_ident()
        self._epochs: weakref.WeakKeyDictionary[object, Epoch] = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[object] | None = None
        self._training: Epoch | None = None
        self._sampled: Epoch | None = None
        TorchEvents.next_batch.subscribe(patches, Order.STEP, self._on_next)
        TorchEvents.sampler_iter.listen(patches, Order.STEP, self._on_sampler)

    def _on_sampler(self, call: TorchCall) -> None:
        self._sampled = Epoch(backend.LoaderParts(call.args[0]))

    def _on_next(self, proceed: Proceed, call: TorchCall) -> object:
        epoch = self._epoch_of(call.args[0]) if threading.get_ident() == self._thread else None
        if epoch is None:
            return proceed(call)
        try:
            batch = proceed(call)
        except StopIteration:
            epoch.is_over = True
            raise
        finally:
            self._sampled = None  # it was the loader's
        epoch.fetched += 1
        epoch.recent.append(self._read(epoch, batch))
        return batch

    @failsafe(_UNNAMED)
    def _epoch_of(self, iterator: object) -> Epoch | None:
        if iterator not in self._epochs or backend.is_before_first_batch(iterator):
            epoch = self._epochs[iterator] = Epoch(backend.loader_parts(iterator))
            stack = traceback.walk_stack(sys._getframe(1))
            places = ((frame.f_code, line) for frame, line in stack)
            epoch.caller, epoch.line = next(p for p in places if not is_ours(p[0].co_filename))
        self._latest = weakref.ref(iterator)
        return self._epochs[iterator]

    @failsafe(_UNNAMED, lambda *_: [])
    def _read(self, epoch: Epoch, batch: object) -> list[Image]:
        images = samples.images_in(batch)
        if epoch.fetched == 1:
            epoch.first_batch = samples.checksum_of(batch, images)
        return images

    def take(self) -> tuple[Epoch | None, list[Image]]:
        """Return the step's epoch and batch. Call it once in a step, at its first forward."""
        self._thread = threading.get_ident()
        iterator = self._latest and self._latest()
        latest = None if iterator is None else self._epochs.get(iterator)
        if latest is not None and not (latest.is_over and not latest.steps):  # a validation's
            self._training = latest
        elif self._sampled is not None:
            self._training, self._sampled = self._sampled, None
        epoch = self._training
        if epoch is None:
            return None, []
        if not epoch.steps and epoch.fetched <= _MOST_AHEAD + 1:
            codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
            is_direct = any(code is epoch.caller for code in codes)  # so it has skipped those
            epoch.ahead = 0 if is_direct else max(epoch.fetched - 1, 0)
        epoch.steps += 1
        if epoch.used < epoch.fetched:
            epoch.used = max(epoch.used + 1, epoch.fetched - epoch.ahead)
            return epoch, epoch.recent[epoch.used - epoch.fetched - 1]
        return epoch, []
