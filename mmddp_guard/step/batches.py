"""Tells which batch and which epoch a step has, from its forward and the program's data loaders."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
import threading
import traceback
import weakref
from typing import Any, Callable, NamedTuple, Sequence

from mmddp_guard import backend, samples
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import Batch
from mmddp_guard.records.stacks import is_ours
from mmddp_guard.samples import Image
from mmddp_guard.tracing.steps import StepTracer

_MOST_AHEAD = 2
_REPEATS = re.compile(r'Repeat|Balanced|Weighted|ClassAware|MultiSource|RASampler')
_UNNAMED = "a verdict may lack the batch's images"


class Loaded(NamedTuple):
    images: list[Image]
    hashes: list[int]


class Epoch:
    """Describes one pass through a loader, or through a sampler that the program iterates itself.

    Attributes:
        batches: -1 if that is not known.
        repeats_samples: the sampler or the data set may do so on purpose.
        steps: those that it has fed.
    """

    def __init__(self, sampler: Any, batches: int = -1, dataset: object = None) -> None:
        self.sampler, self.batches, self.steps = sampler, batches, 0
        self.state = getattr(sampler, 'seed', 0), getattr(sampler, 'epoch', None)
        parts = [sampler, dataset, getattr(dataset, '__dict__', {}).get('dataset')]
        self.repeats_samples = getattr(sampler, 'replacement', False) is True or any(
            _REPEATS.search(type(part).__name__) for part in parts
        )
        self.recent: collections.deque[Loaded] = collections.deque(maxlen=_MOST_AHEAD + 1)
        self.fetched = self.used = self.ahead = 0
        self.is_over = False
        self.caller: object = None


class Forward(NamedTuple):
    """A step's first forward: the loader's batch that it is for, and the model's arguments."""

    epoch: Epoch | None
    loaded: Loaded
    arguments: backend.Arguments


class BatchTracker:
    """Names the step's samples, for a verdict."""

    def __init__(self, trace: StepTracer, patches: Patches) -> None:
        self._trace, self.loaders = trace, LoaderTracker(patches)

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
        epoch, loaded = self.loaders.take()
        args, kwargs = find_arguments() or ((), {})
        if not batch.images:
            given = samples.images_in([*args, kwargs])
            # The loader's are the same, or else this step has a batch from elsewhere.
            is_same = not given or given[0][0] in (name for name, _ in loaded.images[:1])
            if given or loaded.images:
                batch = self.name(batch, loaded.images if is_same else given, batch.ends_epoch)
        return Forward(epoch, loaded, (args, kwargs)), batch


class LoaderTracker:
    """Follows the data loaders, to tell which batch each step has.

    A prefetcher fetches a batch or two ahead of the step. How many shows at the first step.

    Attributes:
        wants_hashes: of the content of batches that have no names.
    """

    def __init__(self, patches: Patches) -> None:
        self.wants_hashes = True
        self._thread = threading.get_ident()
        self._epochs: weakref.WeakKeyDictionary[object, Epoch] = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[object] | None = None
        self._training: Epoch | None = None
        self._sampled: Epoch | None = None
        TorchEvents.next_batch.subscribe(patches, Order.STEP, self._on_next)
        TorchEvents.sampler_iter.listen(patches, Order.STEP, self._on_sampler)

    def _on_sampler(self, call: TorchCall) -> None:
        self._sampled = Epoch(call.args[0])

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
        epoch.recent.append(self._read(batch))
        return batch

    @failsafe(_UNNAMED)
    def _epoch_of(self, iterator: object) -> Epoch | None:
        if iterator not in self._epochs or backend.is_before_first_batch(iterator):
            epoch = self._epochs[iterator] = Epoch(*backend.loader_parts(iterator))
            codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
            epoch.caller = next((code for code in codes if not is_ours(code.co_filename)), None)
        self._latest = weakref.ref(iterator)
        return self._epochs[iterator]

    def _read(self, batch: object) -> Loaded:
        with contextlib.suppress(Exception):  # a container of the user's may raise anything
            images = samples.images_in(batch)
            is_hashed = self.wants_hashes and not images
            return Loaded(images, samples.content_hashes(batch) if is_hashed else [])
        return Loaded([], [])

    def take(self) -> tuple[Epoch | None, Loaded]:
        """Return the step's epoch and batch. Call it once in a step, at its first forward."""
        self._thread = threading.get_ident()
        iterator = self._latest and self._latest()
        latest = None if iterator is None else self._epochs.get(iterator)
        if latest is not None and not (latest.is_over and not latest.steps):  # a validation's
            self._training = latest
        elif self._sampled is not None:
            self._training, self._sampled = self._sampled, None
        epoch, loaded = self._training, Loaded([], [])
        if epoch is None:
            return None, loaded
        if not epoch.steps and epoch.fetched <= _MOST_AHEAD + 1:
            codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
            is_direct = any(code is epoch.caller for code in codes)  # so it has skipped those
            epoch.ahead = 0 if is_direct else max(epoch.fetched - 1, 0)
        epoch.steps += 1
        if epoch.used < epoch.fetched:
            epoch.used = max(epoch.used + 1, epoch.fetched - epoch.ahead)
            loaded = epoch.recent[epoch.used - epoch.fetched - 1]
        return epoch, loaded
