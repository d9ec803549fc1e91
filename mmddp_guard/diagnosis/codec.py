"""Records as JSON: between a rank and its monitor, between monitors, and on disk."""

from __future__ import annotations

import dataclasses
import enum
import json
from typing import Any, Callable, Iterable, Mapping, NamedTuple, TypeVar

from mmddp_guard.diagnosis.records import (
    Awaiting,
    Batch,
    Call,
    Death,
    Ending,
    Entry,
    Failure,
    Finding,
    Frame,
    Job,
    Lane,
    Observation,
    Phase,
    Process,
    Record,
    Site,
    Stacked,
    State,
    Timing,
)
from mmddp_guard.diagnosis.salvage import Offer, Outcome

JOURNAL_FORMAT = 3  # each format only adds fields, so one reader serves all
MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError)

_JOURNALS_ONLY = ('installed', 'in_native_thread')
_T = TypeVar('_T')
_Reader = Callable[[Any], Any]


def plain(value: Any) -> Any:
    """The value in JSON's types. Named tuples become objects, without fields at their default."""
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


def in_format_1(value: Any) -> Any:
    """As ``plain``, for verdicts and dropped steps: without the fields that only journals have."""
    return json.loads(
        json.dumps(plain(value)),
        object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k not in _JOURNALS_ONLY},
    )


def _fields(make: Callable[..., _T], **readers: _Reader) -> Callable[[Any], _T]:
    """Converts every field, so that a damaged file fails here and not in the diagnosis."""
    return lambda data: make(**{name: readers[name](part) for name, part in data.items()})


def _each(read: _Reader) -> _Reader:
    return lambda parts: tuple(map(read, parts))


def _optional(read: _Reader) -> _Reader:
    return lambda part: None if part is None else read(part)


def _pairs(first: _Reader, second: _Reader) -> _Reader:
    return _each(lambda pair: (first(pair[0]), second(pair[1])))


def _duration(part: Any) -> float:
    if not 0 <= float(part) < 1e9:
        raise ValueError(f'{part!r} is no duration')
    return float(part)


def _phase(name: str) -> Phase:
    return Phase[name.upper()]


_ints, _seconds = _each(int), _optional(float)
site = _fields(
    Site,
    frames=_each(_fields(Frame, path=str, line=int, function=str, source=str, installed=bool)),
    via=str,
)
call = _fields(
    Call,
    operation=str,
    dtype=str,
    size=_ints,
    operator=str,
    root=_optional(int),
    shapes=_each(_ints),
)
awaiting = _fields(Awaiting, lane=str, goal=str, needs=_pairs(int, int), site=site)
batch = _fields(Batch, step=int, detail=str, images=_pairs(str, _optional(bool)), ends_epoch=bool)
failure = _fields(Failure, headline=str, traceback=str, site=site, step=int, follow_on=bool)
stacked = _fields(Stacked, lane=str, number=int, keys=_each(str))
repairs = _each(str)
timings = _each(lambda row: Timing(int(row[0]), *map(_duration, row[1:])))
_process = _optional(_fields(Process, host=str, pid=int, birth=str))
ending = _fields(Ending, how=str, site=site, status=_optional(int))
finding = _fields(
    Finding,
    kind=str,
    culprits=_ints,
    step=int,
    summary=str,
    paragraphs=_each(_each(str)),
    fix=str,
    provisional=bool,
)
offer = _fields(Offer, step=int, fingerprint=int, obstacle=str, last_good=str, resume=str)
outcome = _fields(Outcome, path=str, resume=str, step=int, rank=int, obstacle=str)
_death = _fields(
    Death, at=float, signal=str, status=_optional(int), out_of_memory=bool, in_native_thread=bool
)
observation = _fields(
    Observation,
    quiet=float,
    waited=float,
    stage=float,
    idle=float,
    stopped=bool,
    holds_gil=bool,
    stack=site,
    lock_file=str,
    device_pending=_seconds,
    severed=_ints,
    signalled_at=_seconds,
    death=_optional(_death),
    activity=str,
    in_phase=float,
    in_call=float,
    device_stuck=float,
    nccl_error=str,
)
job = _fields(
    Job,
    nodes=lambda nodes: {int(rank): str(name) for rank, name in nodes.items()},
    warn_after=float,
    stall_timeout=float,
    starting=bool,
    timeout_setting=str,
    can_skip=bool,
)
_lane = _fields(Lane, members=_ints, calls=int, loose=bool, timeout=_seconds, on_timeout=str)
_record = _fields(
    Record,
    rank=int,
    step=int,
    steps_run=int,
    phase=_phase,
    unordered=bool,
    lanes=lambda lanes: {str(name): _lane(lane) for name, lane in lanes.items()},
    batches=_each(batch),
    awaiting=_optional(awaiting),
    failure=_optional(failure),
    abandoned=_optional(failure),
    objection=str,
    ending=_optional(ending),
    seen=observation,
    finding=_optional(finding),
    dropped=int,
    recovering=bool,
    stacked=_optional(stacked),
    repaired_steps=int,
    dropped_steps=int,
    repairs=repairs,
)


def record_rows(record: Record) -> list[dict[str, Any]]:
    """The state, then the entries from the newest back: a cut-off list keeps what matters most.

    A call or a site is spelt out where it first occurs, and given by its index from then on.
    """
    names = [field.name for field in dataclasses.fields(record) if field.name != 'entries']
    rows = [{name: plain(getattr(record, name)) for name in names}]
    known: dict[str, dict[Any, int]] = {'call': {}, 'site': {}}
    for entry in reversed(record.entries):
        row = plain(entry._replace(call=None, site=Site()))  # type: ignore[arg-type]
        for name, indices in known.items():
            value = getattr(entry, name)
            row[name] = indices[value] if value in indices else plain(value)
            indices.setdefault(value, len(indices))
        rows.append(row)
    return rows


def record_from_rows(rows: Iterable[Any]) -> Record:
    reader = _RowReader()
    for row in rows:
        reader.read(row)
    return reader.finish()


class _RowReader:
    def __init__(self) -> None:
        self._record: Record | None = None
        self._entry = _fields(
            Entry,
            lane=str,
            number=int,
            call=_indexed(call),
            site=_indexed(site),
            step=int,
            phase=_phase,
            state=lambda name: State[name.upper()],
            unwinding=bool,
            background=bool,
        )

    def read(self, row: Any) -> None:
        if self._record is None:
            self._record = _record(row)
            return
        entry = self._entry(row)
        if entry.lane not in self._record.lanes:
            raise ValueError(f'unknown lane {entry.lane!r}')
        self._record.entries.append(entry)

    def finish(self) -> Record:
        if self._record is None:
            raise ValueError("it ends before the rank's state")
        self._record.entries.reverse()
        return self._record


def _indexed(read: _Reader) -> _Reader:
    table: list[Any] = []

    def look_up(part: Any) -> Any:
        if isinstance(part, int):
            return table[part]
        table.append(read(part))
        return table[-1]

    return look_up


class Journal(NamedTuple):
    """A journal file's content. ``damage`` says what was left out, if anything."""

    job: Job
    record: Record
    written_at: float
    damage: str = ''
    timings: tuple[Timing, ...] = ()
    facts: Mapping[str, str] = {}
    process: Process | None = None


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
    """Reads up to the first damaged line. Raises ``ValueError`` if nothing can be used."""
    first, *lines = text.split('\n')
    try:
        head = json.loads(first)
        version = int(head['format'])
    except MALFORMED:
        raise ValueError('it is empty, torn in its first line, or no journal') from None
    if version > JOURNAL_FORMAT:
        raise ValueError(newer_format(version, JOURNAL_FORMAT))
    reader, intact = _RowReader(), 0
    try:
        for line in lines:
            reader.read(json.loads(line))
            intact += 1
    except MALFORMED:
        pass
    try:
        lost = int(head['rows']) - intact
        damage = f'it is torn or truncated, so its oldest {lost} entries are left out'
        written_at = float(head['written_at'])
        return Journal(
            job(head['job']),
            reader.finish(),
            written_at,
            damage if lost > 0 else '',
            timings(head.get('timings', ())),
            {str(name): str(value) for name, value in head.get('facts', {}).items()},
            _process(head.get('process')),
        )
    except MALFORMED:
        raise ValueError("it is torn or truncated before the rank's state") from None


def newer_format(found: int, known: int) -> str:
    return f'it has format {found}, and this version reads up to {known}. Upgrade mmddp_guard'
