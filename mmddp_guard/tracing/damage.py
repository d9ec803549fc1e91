"""Finds out which sample a data loader's error is about, and notes that on the exception.

The exception keeps its type. The note is in its traceback, from where a verdict takes it.
"""

from __future__ import annotations

import errno
import functools
import re
import sys
from typing import Any, Sized

from torch.utils.data import get_worker_info

from mmddp_guard.backend import fetching
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.diagnosis import damaged
from mmddp_guard.diagnosis.damaged import Damage
from mmddp_guard.errors import failsafe, is_the_jobs
from mmddp_guard.patching import Patches
from mmddp_guard.tracing import exits, sample_files

_ATTRIBUTE = '_mmddp_guard_damage'
_UNNAMED = 'a sample that fails to load is neither named nor skipped'
_LACK_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)
_LACK_OF_MEMORY = re.compile(r'Insufficient memory|shared memory|Too many open files|</torch_')
_in_worker = Patches()


class SampleNote(Exception):
    """Puts a note into a traceback before Python 3.11. It is never raised."""


def install(patches: Patches) -> None:
    TorchEvents.fetch.subscribe(patches, Order.TRACER, _on_fetch)


@failsafe(_UNNAMED)
def install_in_worker() -> None:
    if not _in_worker.are_applied:
        install(_in_worker)
        fetching.amend_errors_of_this_worker(_in_worker, _amendment)


def of(error: BaseException) -> Damage | None:
    """Return the sample that this error of a loader is about, if it is about one."""
    return vars(error).get(_ATTRIBUTE)


def _on_fetch(proceed: Proceed, call: TorchCall) -> object:
    if len(call.args) != 2 or type(call.args[1]) is fetching.FollowedIndices:
        return proceed(call)
    fetcher, key = call.args
    if type(key) in (list, tuple) and fetching.reads_one_by_one(fetcher):
        key = fetching.FollowedIndices(key)
    try:
        return proceed(TorchCall(call.name, (fetcher, key), call.kwargs))
    except Exception as error:
        _examine(error, fetcher, key)
        raise


@failsafe(_UNNAMED)
def _examine(error: Exception, fetcher: Any, key: Any) -> None:
    frames, is_batch = fetching.frames_in_dataset(error), fetching.is_batch_of_indices(fetcher, key)
    if not frames or not _may_be_the_samples(error) or (is_batch and not isinstance(key, Sized)):
        return
    position = key.position if type(key) is fetching.FollowedIndices else None
    indices = list(key) if is_batch else [key]
    if position is None and len(set(map(repr, indices))) == 1:
        position = 0
    paths = sample_files.named_by_error(error, frames)
    if not paths and position is not None:
        paths = list(filter(None, [sample_files.listed_by(fetcher.dataset, indices[position])]))
    worker = get_worker_info()
    damage = Damage(
        type(fetcher.dataset).__name__,
        indices,
        is_batch,
        position,
        tuple(paths),
        exits.describe(error, 0).headline,
        None if worker is None else worker.id,
    )
    if worker is None:
        _attach(damage, error)
    else:  # the note would become a part of the message that the worker sends
        vars(error)[_ATTRIBUTE] = damage


def _may_be_the_samples(error: Exception) -> bool:
    """Return False for an error that another sample would get just as well."""
    if isinstance(error, (StopIteration, ImportError, NameError)):
        return False
    if isinstance(error, OSError) and error.errno in _LACK_OF_RESOURCES:
        return False
    if _LACK_OF_MEMORY.search(exits.describe(error, 0).headline):
        return False
    return not (is_the_jobs(error) or exits.is_follow_on(error))


def _amendment(error: BaseException) -> fetching.Amend | None:
    damage = of(error)
    return None if damage is None else functools.partial(_attach, damage)


@failsafe(_UNNAMED)
def _attach(damage: Damage, error: BaseException) -> None:
    is_new = of(error) is None
    vars(error)[_ATTRIBUTE] = damage
    if is_new:  # else each subscriber would add the note
        add_note(error, damaged.note(damage, type(error).__name__))


def add_note(error: BaseException, note: str) -> None:
    """Add a line to the traceback of an error for which ``of`` has an answer."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
        return
    message = next(iter(error.args), None)
    if isinstance(message, str) and 'Original Traceback' in message:
        # torch has made this message of a worker's traceback. Its last line stays the cause.
        start, _, cause = message.rstrip().rpartition('\n')
        error.args = (type(message)(f'{start}\n{note}\n{cause}\n'), *error.args[1:])
        return
    while error.__cause__ is not None and error.__cause__ is not error:
        error = error.__cause__
    earlier = SampleNote(note)
    earlier.__context__ = None if error.__suppress_context__ else error.__context__
    error.__context__, error.__suppress_context__ = earlier, False
