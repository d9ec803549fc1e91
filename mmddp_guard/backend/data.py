"""The iterators of data loaders, and the generators of random numbers."""

from __future__ import annotations

import contextlib
import dis
import math
import multiprocessing
import random
import sys
from typing import Any, Mapping, NamedTuple

import torch

from mmddp_guard.backend.accelerator import Accelerator

_ITERATING = ('list', 'tuple', 'set', 'sorted', 'iter', 'next', 'sum')


def is_before_first_batch(iterator: Any) -> bool:
    """Return whether the iterator has yielded no batch in this epoch.

    With persistent workers, one iterator serves every epoch.
    """
    return not iterator._num_yielded


def dataset_of(iterator: Any) -> object:
    return getattr(iterator, '_dataset', None)


def awaited_worker(iterator: Any) -> int | None:
    """Return the number of the worker whose batch the iterator yields next."""
    task = getattr(iterator, '_task_info', {}).get(getattr(iterator, '_rcvd_idx', None))
    return None if task is None else int(task[0])


def forks_workers(loader: Any) -> bool:
    context = loader.multiprocessing_context or multiprocessing
    default = multiprocessing.get_all_start_methods()[0]
    return (context.get_start_method(allow_none=True) or default) == 'fork'


class LoaderParts(NamedTuple):
    """What a data loader is made of.

    Attributes:
        sampler: The one that gives single indices.
        batches: -1 if that is not known.
        batch_size: 0 unless torch's own ``BatchSampler`` passes all those indices on.
    """

    sampler: Any
    dataset: object = None
    batches: int = -1
    batch_size: int = 0


def loader_parts(iterator: Any) -> LoaderParts:
    samplers = [iterator._index_sampler]
    while 'sampler' in getattr(samplers[-1], '__dict__', ()):
        samplers.append(samplers[-1].sampler)
    dataset, batches = iterator._dataset, -1
    with contextlib.suppress(Exception):  # an iterable data set need not know
        if isinstance(dataset, torch.utils.data.IterableDataset):
            batches = _batches_in(iterator) if has_plain_length(dataset) else -1
        elif all(map(has_plain_length, samplers)):
            batches = len(samplers[0])
    is_plain = len(samplers) == 2 and type(samplers[0]) is torch.utils.data.BatchSampler
    return LoaderParts(samplers[-1], dataset, batches, samplers[0].batch_size if is_plain else 0)


def has_plain_length(sized: object) -> bool:
    """Return whether ``len()`` is safe to call on this object.

    A ``__len__`` that iterates, or calls a method, may draw random numbers or never end.
    """
    code = getattr(type(sized).__len__, '__code__', None)  # type: ignore[attr-defined]
    if code is None:
        return True
    has_loop = any(instruction.opname == 'GET_ITER' for instruction in dis.get_instructions(code))
    calls = (
        name in _ITERATING or callable(getattr(type(sized), name, 0)) for name in code.co_names
    )
    return not (has_loop or any(calls))


def _batches_in(iterator: Any) -> int:
    size = getattr(iterator._index_sampler, 'batch_size', 1)
    rounding = math.floor if iterator._drop_last else math.ceil
    return int(rounding(len(iterator._dataset) / size))


def random_state(accelerator: Accelerator) -> dict[str, object]:
    numpy = sys.modules.get('numpy')
    return {
        'python': random.getstate(),
        'numpy': None if numpy is None else numpy.random.get_state(),
        'torch': torch.get_rng_state(),
        'device': accelerator.random_state(),
    }


def set_random_state(state: Mapping[str, Any], accelerator: Accelerator) -> None:
    random.setstate(state['python'])
    torch.set_rng_state(state['torch'])
    if state['numpy'] is not None:
        sys.modules['numpy'].random.set_state(state['numpy'])
    if state['device'] is not None:
        accelerator.set_random_state(state['device'])
