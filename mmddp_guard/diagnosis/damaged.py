"""Samples that fail to load: how they are named, what takes their place, and how many may fail."""

from __future__ import annotations

import collections
import contextlib
import operator
import re
from typing import Any, NamedTuple, Sequence

from mmddp_guard.records.schema import Failure
from mmddp_guard.wording import at_most, indented, printable

MOST_RECENT, RECENT_READS = 20, 100
MOST_ATTEMPTS = 32  # for one place in a batch

FIX = (
    'if the file is damaged or missing, repair it or take it out of the data set. Otherwise start '
    'from the traceback above.'
)
_LOOK_FURTHER = (
    'so many failures point to a wrong path, a disk that is gone or a bug in the pipeline. Start '
    'from the traceback above.'
)
NOT_TRAINING = 'its loader has fed no training step, and another sample would falsify a metric'
OTHER_LOADER = "its loader is not torch's own, so the guard cannot make it read a batch again"
_MOSTLY_UNREADABLE = 'too much of the data set is unreadable'
NO_REPLACEMENT = f'{_MOSTLY_UNREADABLE}: no other sample loads in its place'

_NOTE = re.compile(r'mmddp_guard: (\w+) while loading (.*)')
_REFUSAL = re.compile(r'mmddp_guard: the sample is not skipped, because (.*)\.')
_NOTE_IN_TRACEBACK = re.compile(
    rf'^(?:{_NOTE.pattern}|{_REFUSAL.pattern})$\n?'
    r'|^[\w.]+\.SampleNote: .*\n\nDuring handling of .*\n\n',
    re.MULTILINE,
)


class Damage(NamedTuple):
    """Describes a batch in which a sample has failed to load.

    Attributes:
        dataset: The name of its class.
        is_batch: The data set's keys came as a list. Otherwise ``indices`` has the only one.
        position: The sample's place in ``indices``. It is None if they were all read in one call.
        paths: The file that failed, or those that may have. It is empty if none is known.
        worker: None if the rank itself has read the batch.
    """

    dataset: str
    indices: Sequence[Any]
    is_batch: bool
    position: int | None
    paths: Sequence[str]
    headline: str
    worker: int | None

    @property
    def sample(self) -> str:
        if self.position is not None:
            return f'sample {_spelled(self.indices[self.position])} of {self.dataset}'
        indices = at_most([_spelled(index) for index in self.indices], 8, 'samples')
        return f'one of the samples {", ".join(indices)} of {self.dataset}'

    @property
    def subject(self) -> str:
        return f'{" or ".join(self.paths)} ({self.sample})' if self.paths else self.sample

    @property
    def identity(self) -> str:
        """Return what is equal each time that this file fails, also for another sample's Mosaic."""
        return ' or '.join(self.paths) or self.sample


def _spelled(index: Any) -> str:
    with contextlib.suppress(TypeError):  # numpy's and torch's integers print their types
        index = operator.index(index)
    return repr(index)[:60]


# A note in the exception's traceback takes the sample to the verdict.


def note(damage: Damage, type_name: str) -> str:
    return printable(f'mmddp_guard: {type_name} while loading {damage.subject}')


def refusal(reason: str) -> str:
    return f'mmddp_guard: the sample is not skipped, because {reason}.'


class Named(NamedTuple):
    """What a verdict says of a sample. ``reason`` is why ``skip`` did not replace it."""

    subject: str
    reason: str
    traceback: str

    @property
    def fix(self) -> str:
        return _LOOK_FURTHER if self.reason.startswith(_MOSTLY_UNREADABLE) else FIX


def named_in(failure: Failure) -> Named | None:
    """Return the sample that has ended a rank. An error raised in handling that one has none."""
    notes, reasons = _NOTE.findall(failure.traceback), _REFUSAL.findall(failure.traceback)
    if not notes or notes[-1][0] != failure.type_name:
        return None
    traceback = _NOTE_IN_TRACEBACK.sub('', failure.traceback)
    return Named(notes[-1][1], reasons[-1] if reasons else '', traceback)


# Skipping.


def replacements(indices: Sequence[Any], position: int, population: Sequence[Any]) -> list[Any]:
    """Return the indices to try in the place of a damaged one, in order.

    The batch's other samples come first, because the sampler is known to allow them. Then come
    neighbours in ``population``, at growing distances, since damaged files often lie together.
    """
    found = [*indices[position + 1 :], *indices[:position]][: MOST_ATTEMPTS // 2]
    with contextlib.suppress(TypeError, ValueError):  # the index is no number, or not in there
        start = population.index(operator.index(indices[position]))
        found += [population[(start + 2**power) % len(population)] for power in range(24)]
    distinct = {_spelled(index): index for index in found}
    distinct.pop(_spelled(indices[position]), None)
    return list(distinct.values())


class Tally:
    """Counts the damaged samples that one rank has met in one data set."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._files: set[str] = set()
        self._samples: set[str] = set()
        self._recent: collections.deque[int] = collections.deque(maxlen=MOST_RECENT)

    def add(self, damage: Damage, read: int) -> str:
        """Count a failure at this rank's ``read``-th sample. Return why to stop, or ''."""
        self._files.add(damage.identity)
        if damage.sample not in self._samples:
            self._samples.add(damage.sample)
            self._recent.append(read)
            if len(self._recent) == MOST_RECENT and read - self._recent[0] < RECENT_READS:
                count = f'{MOST_RECENT} samples have failed within {RECENT_READS} reads'
                return f'{_MOSTLY_UNREADABLE}: {count}'
        if self._length and len(self._files) > max(2, self._length / 4):
            count = f'{len(self._files)} of its {self._length} samples have failed on this rank'
            return f'{_MOSTLY_UNREADABLE}: {count}'
        return ''


class Skipped(NamedTuple):
    """Tells the first rank of a sample that a rank has replaced."""

    identity: str
    path: str
    text: str

    @classmethod
    def of(cls, damage: Damage, rank: int) -> Skipped:
        text = f'rank {rank} could not load {damage.subject}: {damage.headline}'
        return cls(damage.identity, damage.paths[0] if len(damage.paths) == 1 else '', text)

    def describe(self, is_first: bool) -> str:
        lines = [f'mmddp_guard: skipped a sample, because {self.text}']
        if is_first:
            lines.append(
                'Another sample takes its place whenever it is drawn. Each file is listed once.'
            )
        return indented(lines)
