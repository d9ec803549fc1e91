"""Finds the file of a sample that has failed to load. Nothing here runs for a healthy sample."""

from __future__ import annotations

import bisect
import contextlib
import io
import operator
import os
import pathlib
import re
import traceback
from types import FrameType
from typing import Any, Iterator, Sequence

from torch.utils.data import Subset

from mmddp_guard.records.stacks import is_ours

_LOOKS_LIKE_A_PATH = re.compile(r'.*/.*\.[A-Za-z][A-Za-z0-9]{1,4}')
_NOT_DATA = ('.py', '.pyc', '.so')
_LISTS = 'samples imgs im_files images files paths image_paths img_paths image_files'.split()
_MOST_FILES, _DEEPEST = 3, 8


def named_by_error(error: BaseException, frames: Sequence[FrameType]) -> list[str]:
    """Return the file that the failing code was reading, or the few that it may have been.

    With Mosaic or a refetch, that is not the file of the batch's index.
    """
    cause: BaseException | None = error
    for _ in range(_DEEPEST):
        if isinstance(cause, OSError) and isinstance(cause.filename, (str, bytes, os.PathLike)):
            return [os.fsdecode(cause.filename)]
        if cause is None or cause.__cause__ is None:
            break
        cause = cause.__cause__
        frames = [*frames, *(frame for frame, _ in traceback.walk_tb(cause.__traceback__))]
    for frame in reversed(frames):
        files = [] if is_ours(frame.f_code.co_filename) else _files_in(frame)
        if files:
            return ([path for path in files if path in str(error)] or files)[:_MOST_FILES]
    return []


def _files_in(frame: FrameType) -> list[str]:
    """Return the files in a frame's variables, and in a dict under keys that its code has."""
    values = list(frame.f_locals.values())
    keys = [key for key in frame.f_code.co_consts if isinstance(key, str)]
    tables = [value for value in values if type(value) is dict]
    values += [table[key] for table in tables for key in keys if key in table]
    return list(dict.fromkeys(filter(None, map(_path_in, values))))


def _path_in(value: Any) -> str:
    if issubclass(type(value), (io.BufferedReader, io.TextIOWrapper)):
        value = getattr(value, 'name', None)
    elif type(value).__module__.startswith('PIL.'):  # which decodes long after open()
        value = getattr(value, 'filename', None)
    if not issubclass(type(value), (str, pathlib.PurePath)):
        return ''
    path = str(value)
    if len(path) > 1024 or not path.isprintable() or path.endswith(_NOT_DATA):
        return ''
    is_missing_file = _LOOKS_LIKE_A_PATH.fullmatch(path) and ': ' not in path
    return path if is_missing_file or os.path.isfile(path) else ''


def listed_by(dataset: Any, index: Any) -> str:
    """Return the file that a data set lists for this index, or '' if that is not known."""
    with contextlib.suppress(Exception):  # the data set's own code may fail in any way
        for _ in range(_DEEPEST):
            path = next(filter(None, _listed_paths(dataset, operator.index(index))), '')
            if path:
                return path
            dataset, index = _unwrapped(dataset, operator.index(index))
    return ''


def _listed_paths(dataset: Any, index: int) -> Iterator[str]:
    attributes = vars(dataset)
    if hasattr(type(dataset), 'get_data_info'):  # MMEngine's, and its wrappers'
        yield _path_in(dataset.get_data_info(index).get('img_path'))
    for table, prefix in (('data_infos', 'img_prefix'), ('img_infos', 'img_dir')):  # MMCV 1.x
        if table in attributes:
            yield os.path.join(attributes.get(prefix) or '', attributes[table][index]['filename'])
    for table in _LISTS:
        entries = attributes.get(table)
        if isinstance(entries, (list, tuple)) and len(entries) == len(dataset):
            entry = entries[index]
            yield _path_in(entry[0] if isinstance(entry, (list, tuple)) else entry)


def _unwrapped(dataset: Any, index: int) -> tuple[Any, Any]:
    """Return the data set behind a stock wrapper, and the index there. Otherwise return None."""
    attributes = vars(dataset)
    if isinstance(dataset, Subset):
        return dataset.dataset, dataset.indices[index]
    if 'cumulative_sizes' in attributes:
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part]
    if 'repeat_indices' in attributes:
        return dataset.dataset, dataset.repeat_indices[index]
    if type(dataset).__name__ in ('RepeatDataset', 'MultiImageMixDataset'):
        return dataset.dataset, index % len(dataset.dataset)
    return None, 0
