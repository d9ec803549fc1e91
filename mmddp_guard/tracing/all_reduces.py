"""What a step's all-reduces tell: where a NaN came in, local SGD, and the keys of a dict."""

from __future__ import annotations

import collections
import inspect
import itertools
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple, Sequence

from torch import Tensor, nn

from mmddp_guard import backend
from mmddp_guard.diagnosis import nonfinite
from mmddp_guard.errors import failsafe
from mmddp_guard.records.ring import JournalWriter, Note
from mmddp_guard.records.schema import BY_KEY, Call, Finding, Site, Stacked
from mmddp_guard.records.stacks import KnownSite, is_users

_MOST_KEPT, _LARGEST_KEPT = 256, 2**14
_CALLERS = 2
_JOINERS = frozenset(['stack', 'cat', 'tensor', 'as_tensor'])
_KEY_NAMES, _DEEPEST_KEY = ('key', 'k', 'name'), 16
_MOST_KEYS, _MOST_SITES = 500, 8192


class _AllReduce(NamedTuple):
    given: Tensor
    result: Tensor
    call: Call
    site: Site
    ranks: Sequence[int]
    step: int


class WeightAveraging:
    """Notes in ``was_seen`` that a model's parameter, or a flat copy of all, was all-reduced."""

    def __init__(self, model: nn.Module) -> None:
        trained = [p for p in model.parameters() if p.requires_grad and backend.has_own_data(p)]
        self.addresses = {p.data_ptr() for p in trained}
        self.size = sum(map(Tensor.numel, trained))
        self.was_seen = False


class AllReduceHistory:
    """Keeps the forward's small all-reduces until their step is known to be finite.

    Only a verdict reads them.

    Attributes:
        keeps_earlier: The steps so far have not all been checked yet.
    """

    def __init__(self, rank: int) -> None:
        self._rank, self.keeps_earlier = rank, False
        self._kept: collections.deque[_AllReduce] = collections.deque(maxlen=2 * _MOST_KEPT)
        self._models: list[WeightAveraging] = []
        self._step = self._room = 0

    def begin_step(self, step: int) -> None:
        self._step, self._room = step, _MOST_KEPT
        if not self.keeps_earlier:
            self.forget()

    def forget(self) -> None:
        self._kept.clear()

    def note_in_forward(self, tensor: Tensor, call: Call, site: Site, ranks: Sequence[int]) -> None:
        if self._room and tensor.numel() <= _LARGEST_KEPT and tensor.is_floating_point():
            self._room -= 1
            tensor = tensor.detach()  # with a graph, it would keep the step's activations
            self._kept.append(_AllReduce(tensor.clone(), tensor, call, site, ranks, self._step))

    def note_after_update(self, tensor: Tensor) -> None:
        for model in self._models:
            is_parameter = backend.has_own_data(tensor) and tensor.data_ptr() in model.addresses
            if is_parameter or tensor.numel() == model.size:
                model.was_seen = True

    def follow(self, model: nn.Module) -> WeightAveraging:
        self._models = [*self._models[-15:], WeightAveraging(model)]
        return self._models[-1]

    @failsafe('a verdict may not say where a NaN came from', lambda _, finding: finding)
    def explain_nan(self, finding: Finding) -> Finding:
        for kept in self._kept:
            if kept.step == finding.step and not bool(kept.result.isfinite().all()):
                # A rank that reduces its own NaN loss, for a log, is rightly blamed.
                is_source = not bool(kept.given.isfinite().all())
                if is_source != (self._rank in finding.culprits):
                    return nonfinite.through_collective(finding, kept.call, kept.site, kept.ranks)
                break
        return finding


class DictKeyFinder:
    """Finds the keys of the dict whose values a collective carries.

    Reading a frame's variables is slow, so a line that has no such dict is asked only once.

    Attributes:
        summed: The key and the line of the latest all-reduces that had a key. A check takes them.
    """

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self.sites_without_dict: set[int] = set()
        self.sites_without_key: set[int] = set()
        self._with_dict: set[int] = set()
        self._with_key: set[int] = set()
        self.summed: collections.deque[tuple[str, KnownSite]] = collections.deque(maxlen=_MOST_KEYS)
        self._loop: tuple[object, Stacked] = (None, Stacked('', 0, ()))

    def note(self, lane: str, number: int, length: int, site: KnownSite) -> None:
        """Record the keys of the dict that was stacked for this collective.

        Call it before the launch, since gloo aborts the process when sizes differ.
        """
        if length <= _MOST_KEYS:
            keys = _keys_nearby(length)
            _sort_once(site, bool(keys), self._with_dict, self.sites_without_dict)
            if keys:
                self._journal.write(Note.STACKED, Stacked(lane, number, keys))

    @failsafe('a verdict may lack the keys of a dict')
    def note_key(self, lane: str, number: int, site: KnownSite, is_sum: bool) -> None:
        """Record the current key, for a line that may run once for each key.

        The note has the first call's number.
        """
        key = _key_nearby()
        _sort_once(site, bool(key), self._with_key, self.sites_without_key)
        if key and is_sum:
            self.summed.append((key, site))
        place, note = self._loop
        if place != (lane, self._journal.moment):
            place, note = (lane, self._journal.moment), Stacked(lane + BY_KEY, number, ())
        if key and len(note.keys) < _MOST_KEYS and key not in note.keys:
            self._loop = place, note._replace(keys=(*note.keys, key))
            self._journal.write(Note.STACKED, self._loop[1])


def _sort_once(site: KnownSite, has_one: bool, having: set[int], lacking: set[int]) -> None:
    if site.digest not in having and len(having) + len(lacking) < _MOST_SITES:
        (having if has_one else lacking).add(site.digest)


def _key_nearby() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    users = (frame for frame in frames if is_users(frame.f_code.co_filename))
    for frame in itertools.islice(users, _DEEPEST_KEY):
        names = [name for name in _KEY_NAMES if name in frame.f_code.co_varnames]
        values = map(variables_of(frame).get, names) if names else ()
        key = next((value for value in values if type(value) is str), '')
        if key:
            return key[:100]
    return ''


def _keys_nearby(length: int) -> tuple[str, ...]:
    frame: FrameType | None = sys._getframe(1)
    left = _CALLERS
    while frame is not None and left:
        if is_users(frame.f_code.co_filename):
            left -= 1
            found = () if _JOINERS.isdisjoint(frame.f_code.co_names) else _keys_in(frame, length)
            if found:
                return found
        frame = frame.f_back
    return ()


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    found = dict(variables)
    # Up to Python 3.12 this is a copy that the frame keeps, and it would keep tensors alive.
    is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3:  # else the program holds its locals()
        variables.clear()
    return found


def _keys_in(frame: FrameType, length: int) -> tuple[str, ...]:
    for value in variables_of(frame).values():
        if issubclass(type(value), dict) and dict.__len__(value) == length:
            items = list(dict.items(value))
            if all(type(key) is str and isinstance(part, Tensor) for key, part in items):
                return tuple(key[:100] for key, _ in items)
    return ()
