"""How a data loader fetches a batch of a map-style data set, in the rank or in a worker."""

from __future__ import annotations

import functools
import importlib.machinery
import inspect
import operator
import sys
import traceback
from types import FrameType
from typing import Any, Callable, Iterator, List

from torch._utils import ExceptionWrapper
from torch.utils.data import Subset, dataloader
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from mmddp_guard.patching import Patches

_EXTRA_TASK = -1  # torch numbers its own tasks from 0
_WORKER_MODULE = 'torch.utils.data._utils.worker'
_HAS_GETITEMS = '__getitems__' in inspect.unwrap(_MapDatasetFetcher.fetch).__code__.co_names


class FollowedIndices(List[Any]):
    """A batch's indices, which tell how far a loop over them has come."""

    _rest: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        self._rest = super().__iter__()
        return self._rest

    @property
    def position(self) -> int:
        return len(self) - operator.length_hint(self._rest) - 1


def reads_one_by_one(fetcher: Any) -> bool:
    """Return whether torch's own loop goes over the indices, and reads a sample for each."""
    dataset = fetcher.dataset
    if type(dataset) is Subset:
        dataset = dataset.dataset
    # A proxy's __getattr__ may lead to a __getitems__. Asking it would run the user's code.
    may_read_batches = _HAS_GETITEMS and (
        any(getattr(type(dataset), name, None) for name in ('__getitems__', '__getattr__'))
        or '__getitems__' in getattr(dataset, '__dict__', ())
    )
    return bool(fetcher.auto_collation) and not may_read_batches


def is_batch_of_indices(fetcher: Any, key: object) -> bool:
    """Return whether ``key`` lists a batch's samples. With ``batch_size=None`` it may be one."""
    return bool(fetcher.auto_collation) or type(key) is list


def frames_in_dataset(error: BaseException) -> list[FrameType]:
    """Return the error's frames from torch's fetch on. After collating began, none."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for depth, frame in enumerate(frames):
        if frame.f_globals.get('__name__') == 'torch.utils.data._utils.fetch':
            return [] if 'data' in frame.f_locals else frames[depth:]
    return []


Amend = Callable[[BaseException], object]


class _WorkerError(ExceptionWrapper):
    """Brings a worker's error to the rank as torch does, and adds to it there."""

    prepare: Callable[[BaseException], Amend | None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        error = sys.exc_info()[1]
        self._amend = None if error is None else _WorkerError.prepare(error)

    def reraise(self) -> Any:
        try:
            super().reraise()
        except Exception as error:
            if self._amend is not None:
                self._amend(error)
            raise


def amend_errors_of_this_worker(
    patches: Patches, prepare: Callable[[BaseException], Amend | None]
) -> None:
    """Call ``prepare(error)`` in this worker. The rank calls its result with its own exception."""
    patches.set(_WorkerError, 'prepare', prepare)
    patches.set(sys.modules[_WORKER_MODULE], 'ExceptionWrapper', _WorkerError)


def has_workers(iterator: object) -> bool:
    return type(iterator) is dataloader._MultiProcessingDataLoaderIter


def has_forked_workers(iterator: Any) -> bool:
    return all(worker._popen.method == 'fork' for worker in iterator._workers)


def can_be_imported() -> bool:
    """Return whether a worker that is not forked finds this package. It has only ``sys.path``."""
    return importlib.machinery.PathFinder.find_spec(__name__.partition('.')[0]) is not None


def can_fetch_again(iterator: object) -> bool:
    """Return whether this is one of torch's own iterators. Others keep their tasks differently."""
    return has_workers(iterator) or type(iterator) is dataloader._SingleProcessDataLoaderIter


def fetch_again(iterator: Any, worker: int | None, key: object) -> object:
    """Fetch one more batch, in this worker or in the rank. The planned batches stay as they are."""
    if worker is None:
        planned, iterator._sampler_iter = iterator._sampler_iter, iter([key])
        try:
            return iterator._next_data()
        finally:
            iterator._sampler_iter = planned
    iterator._index_queues[worker].put((_EXTRA_TASK, key))
    task, data = iterator._get_data()
    while task != _EXTRA_TASK:  # a prefetched batch, which torch takes from there in its turn
        iterator._tasks_outstanding -= 1
        iterator._task_info[task] += (data,)
        task, data = iterator._get_data()
    if isinstance(data, ExceptionWrapper):
        data.reraise()
    return data


def count_as_yielded(iterator: Any) -> None:
    iterator._num_yielded += 1


def index_sampler_of(iterator: Any) -> object:
    """Return the sampler of the iterator's batches, which is the same in each epoch."""
    return iterator._index_sampler


def run_in_workers(iterator: Any, function: Callable[[], object]) -> None:
    """Have each running worker call ``function`` as it unpickles its next task."""

    def put_once(queue: Any, task: object) -> None:
        del queue.put
        queue.put(_TaskAfterCall(function, task))

    for queue in iterator._index_queues:
        queue.put = functools.partial(put_once, queue)


class _TaskAfterCall:
    def __init__(self, function: Callable[[], object], task: object) -> None:
        self._arguments = function, task

    def __reduce__(self) -> tuple[Any, ...]:
        return _call_and_return, self._arguments


def _call_and_return(function: Callable[[], object], task: object) -> object:
    function()
    return task
