"""Continues a pass over a ``DataLoader`` from its middle, without reading the earlier batches.

The sampler is started again from the state in which it began the pass, and its first indices are
left out. Advancing the loader's own iterator would read them, or mix up its workers' turns.
"""

from __future__ import annotations

import itertools
import random
import sys
import weakref
from typing import Any, Callable, Dict, Iterator, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from mmddp_guard.backend import data, fetching, plain
from mmddp_guard.backend.accelerator import Accelerator
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Original, Patches

# Built-in types only. Its keys are 'random', 'samplers', 'generators' and 'draws_base_seed'.
PassStart = Dict[str, Any]

_CPU = Accelerator(torch.device('cpu'))
_starts: weakref.WeakKeyDictionary[Any, PassStart] = weakref.WeakKeyDictionary()
_to_continue: weakref.WeakKeyDictionary[Any, tuple[PassStart, int]] = weakref.WeakKeyDictionary()


def follow(patches: Patches) -> None:
    """Note how each pass over a loader starts, until the patches are undone."""
    patches.wrap(DataLoader, '__iter__', _iterate)


def obstacle(loader: Any) -> str:
    """Return why a pass over this loader cannot be continued, if so."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return f'the data loader is a {type(loader).__name__}'
    if isinstance(loader.dataset, IterableDataset):
        return 'the data set is an IterableDataset'
    return ''


def start_of(loader: Any) -> PassStart | None:
    return _starts.get(loader)


def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


def note_late_start(loader: Any, iterator: Any) -> None:
    """Note that an iterator which was made long ago starts its sampler only now."""
    if not loader.num_workers and not batches_given(iterator):
        _starts[loader] = _describe(loader, draws_base_seed=False)


def continue_next_pass(loader: Any, start: PassStart, batches_done: int) -> None:
    _to_continue[loader] = start, batches_done


def _iterate(original: Original, loader: Any) -> object:
    if loader in _to_continue:
        return _continue(original, loader, *_to_continue.pop(loader))
    _note_start(loader)
    return original(loader)


@failsafe('a resumed run may repeat a part of its epoch')
def _note_start(loader: Any) -> None:
    # Persistent workers keep their iterator, and only a new iterator draws a seed for them.
    _starts[loader] = _describe(loader, getattr(loader, '_iterator', None) is None)


def _samplers(loader: Any) -> list[Any]:
    samplers = [loader._index_sampler]
    while 'sampler' in getattr(samplers[-1], '__dict__', ()):
        samplers.append(samplers[-1].sampler)
    return samplers


def _generators(loader: Any) -> list[torch.Generator]:
    held = (getattr(part, '__dict__', {}).values() for part in (loader, *_samplers(loader)))
    return [value for value in itertools.chain(*held) if type(value) is torch.Generator]


def _describe(loader: Any, draws_base_seed: bool) -> PassStart:
    samplers = []
    for sampler in _samplers(loader):
        fields = getattr(sampler, '__dict__', {})
        # A config without a seed gets a new one at each start.
        names = [name for name in ('seed', 'epoch') if hasattr(fields.get(name), '__index__')]
        samplers.append({name: int(fields[name]) for name in names})
    return {
        'random': plain.random_state(_CPU),
        'samplers': samplers,
        'generators': [plain.bytes_of(generator.get_state()) for generator in _generators(loader)],
        'draws_base_seed': draws_base_seed,
    }


def _return_to(loader: Any, start: PassStart) -> None:
    plain.set_random_state(start['random'], _CPU)
    for sampler, fields in zip(_samplers(loader), start['samplers']):
        getattr(sampler, '__dict__', {}).update(fields)
    for generator, state in zip(_generators(loader), start['generators']):
        generator.set_state(plain.tensor_of(state))


class _RemainingIndices:
    """Stands in for a loader's sampler while its iterator is made."""

    def __init__(self, sampler: Any, batches_done: int, prepare: Callable[[], object]) -> None:
        self.sampler, self._batches_done, self._prepare = sampler, batches_done, prepare
        self._indices: Iterator[object] = iter(())

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> _RemainingIndices:
        self._indices = iter(self.sampler)
        return self

    def __next__(self) -> object:
        self.skip()
        return next(self._indices)

    def skip(self) -> None:
        count, self._batches_done = self._batches_done, 0
        if count:
            self._prepare()
            for _ in itertools.islice(self._indices, count):
                pass


class _ReseedWorker(NamedTuple):
    """Keeps a worker from repeating the draws that it made at the start of the pass."""

    original: Callable[[int], object] | None
    batches_done: int

    def __call__(self, worker_id: int) -> None:
        if self.original is not None:
            self.original(worker_id)
        random.seed(random.getrandbits(32) + self.batches_done)
        torch.default_generator.manual_seed(torch.initial_seed() % 2**32 + (self.batches_done << 8))
        numpy = sys.modules.get('numpy')
        if numpy is not None:
            numpy.random.seed([numpy.random.randint(2**31), self.batches_done])


def _continue(original: Original, loader: Any, start: PassStart, batches_done: int) -> object:
    now, settings = plain.random_state(_CPU), vars(loader)
    _return_to(loader, start)

    def undo_base_seed() -> None:
        if not start['draws_base_seed']:
            _return_to(loader, start)

    sampler = loader._index_sampler
    remaining = _RemainingIndices(sampler, batches_done, undo_base_seed)
    changes: dict[str, object] = {
        'batch_sampler' if loader._auto_collation else 'sampler': remaining
    }
    if data.forks_workers(loader) or fetching.can_be_imported():
        changes['worker_init_fn'] = _ReseedWorker(loader.worker_init_fn, batches_done)
    before = {name: settings[name] for name in changes}
    settings.update(changes)
    try:
        iterator: Any = original(loader)
        remaining.skip()
    finally:
        settings.update(before)
    iterator._index_sampler, iterator._num_yielded = sampler, batches_done
    _starts[loader] = start
    plain.set_random_state(now, _CPU)
    return iterator
