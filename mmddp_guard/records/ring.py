"""A rank's live journal: memory that it shares with its monitor, and that outlives it.

It is no file in the work folder. A full disk or a truncation there would kill the rank with
SIGBUS, and a slow network mount would hold it up. The monitor makes the copy on disk.
"""

from __future__ import annotations

import base64
import enum
import functools
import itertools
import json
import mmap
import os
import struct
import tempfile
import threading
import time
import zlib
from typing import Iterator, TypeVar

from mmddp_guard.bitmask import mask_of, numbers_in
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec, schema
from mmddp_guard.records.schema import Batch, Entry, Lane, Phase, Record, State, Timing

KEPT_ENTRIES, KEPT_TIMINGS = 1024, 200
MOST_LANES = 512
SITE_BYTES, CALL_BYTES = 1720, 300

_SLOTS, _SLOT = 2 * KEPT_ENTRIES, 2048  # twice as many, so that reading needs no lock
_LANE, _NOTE, _BATCH, _BATCHES = 1024, 65536, 8192, 4
_ENTRY = struct.Struct('=BBBxHHHqq')  # state, phase, flags, lane, two sizes, number, step
_TIMING = struct.Struct('=q4f')
_TEXT = struct.Struct('=II')  # size, checksum
UNWINDING, BACKGROUND = 1, 2
_T = TypeVar('_T')


class Note(enum.IntEnum):
    """Lists the fields of a ``Record`` that are written as a whole."""

    AWAITING = 0
    FAILURE = 1
    ABANDONED = 2
    OBJECTION = 3
    ENDING = 4
    FINDING = 5
    STACKED = 6
    REPAIRS = 7


# The counters at the start, by index. Two for each lane follow: its calls, and if it is loose.
_PROGRESS, _ENTRIES, _LANES, _STEP, _STEPS_RUN, _PHASE, _UNORDERED = range(7)
_DROPPED, _RECOVERING, _REPAIRED_STEPS, _DROPPED_STEPS, _TIMINGS, _FIRST_LANE = range(7, 13)
_LANES_AT = 8 * (_FIRST_LANE + 2 * MOST_LANES)
_NOTES_AT = _LANES_AT + MOST_LANES * _LANE
_BATCHES_AT = _NOTES_AT + len(Note) * _NOTE
_TIMINGS_AT = _BATCHES_AT + (_BATCHES + 1) * _BATCH
_SLOTS_AT = _TIMINGS_AT + 2 * KEPT_TIMINGS * _TIMING.size
_SIZE = _SLOTS_AT + _SLOTS * _SLOT


def _bitmap(ranks: tuple[int, ...]) -> bytes:
    return mask_of(ranks).to_bytes(max(ranks) // 8 + 1, 'little')


def nameless_file(size: int = 0) -> int:
    """Create a file of ``size`` bytes without a name, and return its descriptor.

    Without a name, nothing can be left behind. Filled now, so no later write lacks room.
    """
    if hasattr(os, 'memfd_create'):
        descriptor = os.memfd_create('mmddp_guard')
        os.ftruncate(descriptor, size)
        return descriptor

    def filled(folder: str | None) -> int:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(size))
            file.flush()
            return os.dup(file.fileno())

    try:
        return filled('/dev/shm')
    except OSError:
        return filled(None)


class JournalWriter:
    """Writes a rank's journal to shared memory. Any thread may write.

    Attributes:
        descriptor: for the monitor. Its taker closes it.
        waited: seconds that the training thread has spent waiting for peers. Others add to it.
        moment: differs between a step, the gap after it, and the next step.
    """

    def __init__(self) -> None:
        self.descriptor = nameless_file(_SIZE)
        self._memory = mmap.mmap(self.descriptor, _SIZE)
        self._words = memoryview(self._memory)[:_LANES_AT].cast('q')
        self._lock = threading.RLock()  # a signal handler may call a collective
        self.step, self.phase, self.moment, self.waited = 0, Phase.START, 0, 0.0
        self._gap_began: tuple[float, float] | None = None  # the clock, and ``waited``
        self._step_began = 0.0, 0.0

    @property
    def progress(self) -> int:
        return self._words[_PROGRESS]

    @failsafe(
        'a mismatch is now stopped only at stall_timeout', lambda self, *_: self.give_up_order()
    )
    def add_lane(
        self, name: str, members: tuple[int, ...], timeout: float | None, on_timeout: str = ''
    ) -> int | None:
        """Add a lane and return its index.

        That is None if it does not fit, and then no order is vouched for.
        """
        packed = base64.b64encode(zlib.compress(_bitmap(members), 9)).decode()
        with self._lock:
            index = self._words[_LANES]
            at = _LANES_AT + index * _LANE
            lane = codec.dumps([name, packed, timeout, on_timeout])
            if index == MOST_LANES or not self._put(at, _LANE, lane):
                self.give_up_order()
                return None
            self._words[_LANES] = index + 1
            return index

    def mark_unordered(self, lane: int) -> None:
        self._words[_FIRST_LANE + 2 * lane + 1] = 1

    def give_up_order(self) -> None:
        self._words[_UNORDERED] = 1

    def set_recovering(self, step: int, recovering: bool) -> None:
        self._words[_DROPPED], self._words[_RECOVERING] = step, recovering
        self._words[_PROGRESS] += 1

    def count(self, lane: int, change: int = 1) -> None:
        """Count a call that needs no entry, or take one back."""
        with self._lock:
            self._words[_FIRST_LANE + 2 * lane] += change
            self._words[_PROGRESS] += 1

    def append(self, lane: int, call: bytes, site: bytes, state: int, flags: int) -> int:
        """Record a collective, and return the entry's index, for ``set_state``."""
        words, counter = self._words, _FIRST_LANE + 2 * lane
        with self._lock:
            index, number = words[_ENTRIES], words[counter]
            head = _ENTRY.pack(
                state, self.phase, flags, lane, len(call), len(site), number, self.step
            )
            entry, at = head + call + site, _SLOTS_AT + index % _SLOTS * _SLOT
            self._memory[at : at + len(entry)] = entry
            words[_ENTRIES], words[counter] = index + 1, number + 1
            if not flags & BACKGROUND:
                words[_PROGRESS] += 1
        return index

    def set_state(self, index: int, state: int, background: bool = False) -> None:
        words = self._words
        if words[_ENTRIES] - index < _SLOTS:
            self._memory[_SLOTS_AT + index % _SLOTS * _SLOT] = state
        if not background:
            words[_PROGRESS] += 1

    def enter(self, phase: Phase) -> None:
        is_between = phase is Phase.BETWEEN
        if is_between and self.phase.in_step:
            self._note_timing()
        self.phase = self._words[_PHASE] = phase
        self.moment = 2 * self.step + 1 if is_between else 2 * self.step
        self._words[_PROGRESS] += 1

    def set_step(self, step: int) -> None:
        self.step = self._words[_STEP] = step

    def begin_step(self, step: int) -> None:
        self.set_step(step)
        self._words[_STEPS_RUN] += 1
        self._step_began = time.perf_counter(), self.waited
        self.enter(Phase.FORWARD)

    @failsafe('stragglers go unnoticed')
    def _note_timing(self) -> None:
        now, (began, waited) = time.perf_counter(), self._step_began
        since, waited_earlier = self._gap_began or self._step_began
        self._gap_began, count = (now, self.waited), self._words[_TIMINGS]
        at = _TIMINGS_AT + count % (2 * KEPT_TIMINGS) * _TIMING.size
        times = began - since, waited - waited_earlier, now - began, self.waited - waited
        _TIMING.pack_into(self._memory, at, self.step, *times)
        self._words[_TIMINGS] = count + 1

    def set_counts(self, repaired: int, dropped: int) -> None:
        self._words[_REPAIRED_STEPS], self._words[_DROPPED_STEPS] = repaired, dropped

    @failsafe('a hang or a crash may get no verdict')
    def write(self, note: Note, value: object) -> None:
        with self._lock:
            self._put(_NOTES_AT + note * _NOTE, _NOTE, b'' if value is None else codec.dumps(value))
            self._words[_PROGRESS] += 1

    @failsafe("a verdict may lack the batch's images")
    def write_batch(self, batch: Batch, keep: bool = False) -> None:
        """Record a step's batch.

        Drops images from the end until it fits. Later steps do not replace one to ``keep``.
        """
        at = _BATCHES_AT + (_BATCHES if keep else batch.step % _BATCHES) * _BATCH
        while not self._put(at, _BATCH, json.dumps(batch._asdict()).encode()) and batch.images:
            batch = batch._replace(images=batch.images[: len(batch.images) // 2])

    def _put(self, at: int, room: int, text: bytes) -> bool:
        framed = _TEXT.pack(len(text), zlib.crc32(text)) + text
        if len(framed) <= room:
            self._memory[at : at + len(framed)] = framed
        return len(framed) <= room


class JournalReader:
    """Reads a rank's journal in its monitor.

    The rank may be writing, so what is half-written counts as absent.
    """

    def __init__(self, descriptor: int, rank: int) -> None:
        self._memory = mmap.mmap(descriptor, _SIZE, access=mmap.ACCESS_READ)
        self._words = memoryview(self._memory)[:_LANES_AT].cast('q')
        self._rank = rank
        self._lanes: list[tuple[str, Lane]] = []

    @property
    def progress(self) -> int:
        return self._words[_PROGRESS]

    @property
    def stage(self) -> tuple[int, bool]:
        """Return a value that changes whenever the rank enters or leaves a step."""
        return self._words[_STEPS_RUN], Phase(self._words[_PHASE]).in_step

    @property
    def place(self) -> tuple[int, int]:
        """Return a value that changes with the step and with the phase."""
        return self._words[_STEPS_RUN], self._words[_PHASE]

    @property
    def is_urgent(self) -> bool:
        """Return whether the rank has ended, or has found a fault itself."""
        notes = (Note.ENDING, Note.OBJECTION, Note.FINDING)
        return any(self._get(_NOTES_AT + note * _NOTE, _NOTE, dict) for note in notes)

    def read(self, most: int = KEPT_ENTRIES) -> Record:
        words = self._words
        count = words[_ENTRIES]
        while len(self._lanes) < words[_LANES]:
            at = _LANES_AT + len(self._lanes) * _LANE
            name, members, *timeout = self._get(at, _LANE, list) or []
            bits = int.from_bytes(zlib.decompress(base64.b64decode(members)), 'little')
            self._lanes.append((name, Lane(tuple(numbers_in(bits)), 0, False, *timeout)))
        lanes = {}
        for index, (name, lane) in enumerate(self._lanes):
            calls, loose = words[_FIRST_LANE + 2 * index : _FIRST_LANE + 2 * index + 2]
            lanes[name] = lane._replace(calls=calls, loose=bool(loose))

        def note(which: Note, kind: type[_T]) -> _T | None:
            return self._get(_NOTES_AT + which * _NOTE, _NOTE, kind)

        batches = (self._get(at, _BATCH, Batch) for at in range(_BATCHES_AT, _TIMINGS_AT, _BATCH))
        return Record(
            self._rank,
            words[_STEP],
            words[_STEPS_RUN],
            Phase(words[_PHASE]),
            bool(words[_UNORDERED]),
            lanes,
            list(itertools.islice(self._entries(count, words[_STEP]), most))[::-1],
            tuple(sorted({batch.step: batch for batch in filter(None, batches)}.values())),
            note(Note.AWAITING, schema.Awaiting),
            note(Note.FAILURE, schema.Failure),
            note(Note.ABANDONED, schema.Failure),
            note(Note.OBJECTION, schema.Objection),
            note(Note.ENDING, schema.Ending),
            finding=note(Note.FINDING, schema.Finding),
            dropped=words[_DROPPED],
            recovering=bool(words[_RECOVERING]),
            stacked=note(Note.STACKED, schema.Stacked),
            repaired_steps=words[_REPAIRED_STEPS],
            dropped_steps=words[_DROPPED_STEPS],
            repairs=tuple(note(Note.REPAIRS, list) or ()),
        )

    def timings(self) -> tuple[Timing, ...]:
        """Return the timings of the latest steps, oldest first."""
        count = self._words[_TIMINGS]
        slots = (index % (2 * KEPT_TIMINGS) for index in range(max(count - KEPT_TIMINGS, 0), count))
        rows = (_TIMING.unpack_from(self._memory, _TIMINGS_AT + n * _TIMING.size) for n in slots)
        return tuple(Timing(step, *(round(part, 5) for part in times)) for step, *times in rows)

    def _entries(self, count: int, step: int) -> Iterator[Entry]:
        """Yield the entries, newest first: the last three steps, and at least a few entries."""
        for index in range(count - 1, max(count - KEPT_ENTRIES, 0) - 1, -1):
            at = _SLOTS_AT + index % _SLOTS * _SLOT
            slot = self._memory[at : at + _SLOT]
            state, phase, flags, lane, call_size, site_size, number, its_step = _ENTRY.unpack_from(
                slot
            )
            overwritten = self._words[_ENTRIES] - index >= _SLOTS
            if overwritten or (its_step < step - 2 and count - index > 32):
                return
            middle = _ENTRY.size + call_size
            yield Entry(
                self._lanes[lane][0],
                number,
                _decoded(schema.Call, slot[_ENTRY.size : middle]),
                _decoded(schema.Site, slot[middle : middle + site_size]),
                its_step,
                Phase(phase),
                State(state),
                bool(flags & UNWINDING),
                bool(flags & BACKGROUND),
            )

    def _get(self, at: int, room: int, kind: type[_T]) -> _T | None:
        size, checksum = _TEXT.unpack_from(self._memory, at)
        text = self._memory[at + _TEXT.size : at + min(_TEXT.size + size, room)]
        return codec.loads(kind, text) if text and zlib.crc32(text) == checksum else None


_decoded = functools.lru_cache(maxsize=2 * KEPT_ENTRIES)(codec.loads)
