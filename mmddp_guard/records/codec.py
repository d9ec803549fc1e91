"""Records as JSON: between a rank and its monitor, between monitors, and on disk."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import enum
import functools
import json
import typing
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple, TypeVar, Union

from mmddp_guard.records.schema import Call, Entry, Job, Objection, ProcessId, Record, Site, Timing

Json = Dict[str, Any]  # a stored document, such as a verdict

JOURNAL_FORMAT = 4  # one reader serves all: each format adds fields, and see _objection
MALFORMED = (
    *(ValueError, TypeError, KeyError, IndexError),
    *(AttributeError, OverflowError, RecursionError),
)

_JOURNALS_ONLY = ('installed', 'in_native_thread', 'unit')
_T = TypeVar('_T')
_Reader = Callable[[Any], Any]
_compact = json.JSONEncoder(separators=(',', ':')).encode


def plain(value: Any) -> Any:
    """Return the value in JSON's types.

    Named tuples become objects, without fields at their default.
    """
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if hasattr(value, '_fields'):
        defaults = value._field_defaults
        return {
            name: plain(part)
            for name, part in zip(value._fields, value)
            if name not in defaults or part != defaults[name]
        }
    if isinstance(value, (tuple, list)):
        return [plain(part) for part in value]
    if isinstance(value, dict):
        return {str(key): plain(part) for key, part in value.items()}
    return value


def in_format_1(value: object) -> object:
    """Convert as ``plain`` does, without the fields that only journals have.

    This is for verdicts and dropped steps.
    """
    return json.loads(
        json.dumps(plain(value)),
        object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k not in _JOURNALS_ONLY},
    )


def dumps(value: object) -> bytes:
    return _compact(plain(value)).encode()


def loads(kind: type[_T], data: bytes) -> _T:
    return read(kind, json.loads(data))


def read(kind: type[_T], value: object) -> _T:
    """Build a ``kind`` from what ``plain`` returned.

    Damaged input fails here, with one of ``MALFORMED``.
    """
    result: _T = _reader(kind)(value)  # type: ignore[arg-type]
    return result


@functools.lru_cache(maxsize=None)
def _reader(kind: Any) -> _Reader:
    origin, arguments = getattr(kind, '__origin__', None), getattr(kind, '__args__', ())
    parts = [_reader(argument) for argument in arguments if argument is not ...]
    if origin is Union:  # Optional
        return lambda value: None if value is None else parts[0](value)
    if origin in (dict, collections.abc.Mapping):
        return lambda value: {parts[0](key): parts[1](part) for key, part in value.items()}
    if origin is tuple and ... not in arguments:
        return lambda value: tuple(part(value[at]) for at, part in enumerate(parts))
    if origin is not None:
        return lambda value: tuple(map(parts[0], value))
    if kind is Any:
        return lambda value: value
    if issubclass(kind, enum.Enum):
        return lambda name: kind[name.upper()]
    return _fields(kind) if hasattr(kind, '_fields') else typing.cast(_Reader, kind)


def _fields(kind: type[_T], **special: _Reader) -> Callable[[Json], _T]:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    readers.update(special)
    return lambda data: kind(**{name: readers[name](part) for name, part in data.items()})


def _objection(value: str | Json | None) -> Objection | None:
    if isinstance(value, str):  # formats 1 and 2 stored one text, with the fix after the reason
        return Objection(*value.split('. ', 1)) if value else None
    return None if value is None else read(Objection, value)


def _timing(row: list[float]) -> Timing:
    if not all(0 <= float(part) < 1e9 for part in row[1:]):
        raise ValueError(f'{row!r} are no durations')
    return Timing(int(row[0]), *map(float, row[1:]))


_record = _fields(Record, objection=_objection)


def record_rows(record: Record) -> list[Json]:
    """Return the state, then the entries newest first: a cut-off list keeps what matters most.

    A call or a site is spelt out where it first occurs, and given by its index from then on.
    """
    names = [field.name for field in dataclasses.fields(record) if field.name != 'entries']
    rows = [{name: plain(getattr(record, name)) for name in names}]
    known: dict[str, dict[Call | Site, int]] = {'call': {}, 'site': {}}
    for entry in reversed(record.entries):
        row = plain(entry._replace(call=None, site=Site()))  # type: ignore[arg-type]
        for name, indices in known.items():
            value = getattr(entry, name)
            row[name] = indices[value] if value in indices else plain(value)
            indices.setdefault(value, len(indices))
        rows.append(row)
    return rows


def record_from_rows(rows: Iterable[Json], up_to_damage: bool = False) -> Record:
    rest, read_entry = iter(rows), _fields(Entry, call=_indexed(Call), site=_indexed(Site))
    record = _record(next(rest, {}))
    tolerated = MALFORMED if up_to_damage else ()
    with contextlib.suppress(*tolerated):
        for entry in map(read_entry, rest):
            if entry.lane not in record.lanes:
                raise ValueError(f'unknown lane {entry.lane!r}')
            record.entries.append(entry)
    record.entries.reverse()
    return record


def _indexed(kind: type[_T]) -> Callable[[int | Json], _T]:
    table: list[_T] = []

    def look_up(part: int | Json) -> _T:
        if isinstance(part, int):
            return table[part]
        table.append(read(kind, part))
        return table[-1]

    return look_up


class Journal(NamedTuple):
    """Holds a journal file's content. ``damage`` says what was left out, if anything."""

    job: Job
    record: Record
    written_at: float
    damage: str = ''
    timings: tuple[Timing, ...] = ()
    facts: Mapping[str, str] = {}
    process: ProcessId | None = None


def dump_journal(journal: Journal) -> str:
    rows = record_rows(journal.record)
    head = {
        'format': JOURNAL_FORMAT,
        'written_at': journal.written_at,
        'rows': len(rows),
        'job': plain(journal.job),
        'process': plain(journal.process),
        'facts': dict(journal.facts),
        'timings': journal.timings,
    }
    return ''.join(json.dumps(row) + '\n' for row in [head, *rows])


def load_journal(text: str) -> Journal:
    """Read a journal up to its first damaged line. Raises ``ValueError`` if nothing can be used."""
    first, *lines = text.split('\n')
    try:
        head = json.loads(first)
        version = int(head['format'])
    except MALFORMED:
        raise ValueError('it is empty, torn in its first line, or no journal') from None
    if version > JOURNAL_FORMAT:
        raise ValueError(newer_format(version, JOURNAL_FORMAT))
    try:
        record = record_from_rows(map(json.loads, lines), up_to_damage=True)
        lost = int(head['rows']) - 1 - len(record.entries)
        damage = f'it is torn or truncated, so its oldest {lost} entries are left out'
        written_at = float(head['written_at'])
        return Journal(
            read(Job, head['job']),
            record,
            written_at,
            damage if lost > 0 else '',
            tuple(map(_timing, head.get('timings', ()))),
            {str(name): str(value) for name, value in head.get('facts', {}).items()},
            read(ProcessId, head['process']) if head.get('process') else None,
        )
    except MALFORMED:
        raise ValueError("it is torn or truncated before the rank's state") from None


def newer_format(found: int, known: int) -> str:
    return f'it has format {found}, and this version reads up to {known}. Upgrade mmddp_guard'
