"""Describes what a data set holds, from its attributes. It loads no sample."""

from __future__ import annotations

import math
import re
import zlib
from typing import Any, Iterator, Sequence

from torch import Tensor
from torch.utils.data import Subset

from mmddp_guard import backend, samples
from mmddp_guard.diagnosis.sampling import Contents
from mmddp_guard.samples import is_a

_DEEPEST, _SAMPLED_ROWS = 4, 64
_MOST_NAMES, _MOST_ROW_VALUES = 2**21, 2**20
# Code that names one of these may give another sample on each rank, for the same index.
_BY_RANK = re.compile(r'rank|environ|world_size|shard|^dist$', re.IGNORECASE)
_FILE_IN_PICKLE = re.compile(rb'[\w./-]{1,255}\.(?:jpe?g|png|bmp|tiff?|webp)', re.IGNORECASE)


def describe(dataset: Any, length: int) -> Contents:
    settings, tables, names, indices = [], [], [], []
    has_table = depends_on_rank = False
    for part in _parts(dataset, _DEEPEST):
        attributes = dict(samples.attributes_of(part)) or {'samples': part}
        if is_a(part, Subset):
            indices += _as_list(attributes.pop('indices', ()))
        highest_index = max(indices, default=math.inf)
        listed = [_listed_names(table) for table in (attributes, *attributes.values())]
        longest = max(listed, key=len)
        names += longest
        code = getattr(getattr(type(part), '__getitem__', None), '__code__', None)
        used_names = () if code is None else (*code.co_names, *code.co_freevars)
        depends_on_rank = depends_on_rank or any(map(_BY_RANK.search, used_names))
        settings.append(type(part).__qualname__)
        for key, value in attributes.items():
            if samples.is_name(value) or type(value) in (int, float, bool):
                settings.append(f'{key} = {value}')
            for table in _tables_in(value):
                tables.append(_checksum(table, _DEEPEST))
                has_table = has_table or len(table) == length or len(table) > highest_index
    are_distinct = 1 < len(names) == len(set(names))
    return Contents(
        length,
        _crc(settings),
        _crc([tables, names]),
        _crc(sorted(names)) if are_distinct else 0,
        _crc(indices) if indices else 0,
        _crc(sorted(indices)) if indices else 0,
        (has_table or are_distinct) and not depends_on_rank,
        names[0][-200:] if names else '',
    )


def _crc(values: object) -> int:
    return zlib.crc32(ascii(values).encode())


def _parts(dataset: object, depth: int) -> Iterator[object]:
    """Yield the data set, and those that it wraps."""
    yield dataset
    attributes = samples.attributes_of(dataset)
    for inner in (attributes.get('dataset'), *samples.items_of(attributes.get('datasets'))):
        if inner is not None and depth:
            yield from _parts(inner, depth - 1)


def _is_table(value: Any) -> bool:
    if backend.has_own_data(value) or samples.is_array(value):
        return bool(value.ndim)
    return type(value) in (list, tuple, range)


def _tables_in(value: Any) -> Sequence[Any]:
    """Return the value if it is a table. A ``TensorDataset`` has a tuple of them."""
    if type(value) is tuple and all(map(_is_table, value)):
        return value
    return [value] if _is_table(value) else []


def _as_list(table: Any) -> list[Any]:
    if type(table) in (list, tuple, range):
        return [value.item() if is_a(value, Tensor) else value for value in table]
    return list(table.tolist()) if _is_table(table) else []


def _checksum(value: Any, depth: int) -> int:
    """Return a checksum of evenly spaced rows. Objects of other types count only by their type."""
    if samples.is_name(value) or type(value) in (int, float, bool):
        return _crc(str(value))
    is_tensor = backend.has_own_data(value)
    if is_tensor and value.numel() <= _MOST_ROW_VALUES:
        return backend.checksum(value)
    if samples.is_array(value) and value.size <= _MOST_ROW_VALUES and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    table = value if _is_table(value) else list(samples.fields_of(value).values())
    rows = table[:: max(len(table) // _SAMPLED_ROWS, 1)] if depth else ()
    return _crc([type(value).__name__, len(table), [_checksum(row, depth - 1) for row in rows]])


def _listed_names(table: Any) -> list[str]:
    """Return the file of each entry of a list, or nothing unless all entries name one."""
    if type(table) is dict and samples.is_array(table.get('data_bytes')):  # MMEngine's pickles
        ends = _as_list(table.get('data_address'))[:_MOST_NAMES]
        data = memoryview(table['data_bytes'])
        matches = (_FILE_IN_PICKLE.search(data[a:b]) for a, b in zip([0, *ends], ends))
        return [match.group().decode() for match in matches if match]
    entries = samples.items_of(table)
    if not (0 < len(entries) <= _MOST_NAMES and _name_of(entries[0])):
        return []
    names = list(map(_name_of, entries))
    return names if all(names) else []


def _name_of(entry: object) -> str:
    for part in (entry, *samples.items_of(entry)[:2], samples.name_field(samples.fields_of(entry))):
        if samples.is_file(part):
            return str(part)
    return ''
