"""A collective's arguments, which of them all ranks must share, and each lane's count."""

from __future__ import annotations

import collections
import functools
import operator
import re
import zlib
from typing import Callable, Mapping, NamedTuple, Sequence, Tuple

from torch import Tensor
from torch.distributed import ProcessGroup

from mmddp_guard import backend
from mmddp_guard.bitmask import mask_of
from mmddp_guard.diagnosis.digests import CollectiveDigest
from mmddp_guard.records import codec
from mmddp_guard.records.ring import CALL_BYTES
from mmddp_guard.records.schema import BUFFERS, GRADIENTS, Call
from mmddp_guard.records.stacks import KnownSite

_OPERATIONS = (
    ('all_reduce', r'all_?reduce'),
    ('all_gather', r'all_?gather'),
    ('all_to_all', r'all_?to_?all'),
    *((name, name) for name in ('reduce_scatter', 'monitored_barrier', 'recv_anysource')),
    *((name, name) for name in 'broadcast reduce gather scatter barrier send recv'.split()),
)
_REDUCING = ('all_reduce', 'reduce', 'reduce_scatter')
_ROOTED = ('broadcast', 'reduce', 'gather', 'scatter', 'send', 'recv')
_OUTPUT_FIRST = ('all_gather', 'gather', 'reduce_scatter', 'all_to_all')
_REDUCTION = codec.dumps(Call(GRADIENTS, size=(0,))).replace(b'0', b'%d')
_DIGESTED_SITES = 4096

Shape = Tuple[int, ...]


class KnownCall(NamedTuple):
    call: Call
    encoded: bytes
    digest: int


@functools.lru_cache(maxsize=4096)
def known(call: Call) -> KnownCall:
    digest = zlib.crc32(repr(call.signature).encode())
    call = call._replace(shapes=call.shapes[:4])
    if len(codec.dumps(call)) > CALL_BYTES:
        call = call._replace(size=(digest,), shapes=())
    return KnownCall(call, codec.dumps(call), digest)


def reduction(steps_run: int) -> KnownCall:
    """Return the call for a DDP reduction, without caching it.

    It is new on every step, so it would only push other calls out of the cache.
    """
    call = Call(GRADIENTS, size=(steps_run,))
    return KnownCall(call, _REDUCTION % steps_run, zlib.crc32(b'%d' % steps_run))


def buffer_broadcast(tensors: Sequence[Tensor]) -> Call:
    return Call(BUFFERS, size=(zlib.crc32(repr([t.numel() for t in tensors]).encode()),))


@functools.lru_cache(maxsize=None)
def operation_of(method: str) -> str:
    return next((name for name, pattern in _OPERATIONS if re.search(pattern, method)), method)


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        found = []
        for part in value:
            found += [part] if part.__class__ is Tensor else tensors_in(part)
        return found
    return [value] if isinstance(value, Tensor) else []


def read_call(
    operation: str, args: Sequence[object], kwargs: Mapping[str, object], ranks: Sequence[int]
) -> tuple[KnownCall, Tensor | None]:
    """Return the call, and one of its tensors.

    ``ranks`` gives the global rank for each in the group.
    """
    if operation == 'all_reduce' and args and args[0].__class__ is list and len(args[0]) == 1:
        tensor = args[0][0]  # by far the most common call, so it has a short way
        if isinstance(tensor, Tensor) and not kwargs:
            reducer = backend.reduce_operator(args[1:])
            return _known_call(operation, tensor.dtype, (tensor.shape,), (), reducer, None), tensor
    values = [*args, *kwargs.values()] if kwargs else args
    count = 2 if operation in (*_OUTPUT_FIRST, 'scatter') else 1
    groups = [tensors_in(value) for value in values[:count]]
    inputs = groups[-1 if operation in _OUTPUT_FIRST else 0] if groups else []
    if not inputs:
        return known(Call(operation)), None
    settings = values[count:]
    reducer = backend.reduce_operator(settings) if operation in _REDUCING else ''
    root = backend.root_of(settings) if operation in _ROOTED else None
    shapes = tuple([tensor.shape for tensor in inputs])
    outputs = tuple([tensor.shape for tensor in groups[0]]) if operation == 'all_gather' else ()
    if root is not None and 0 <= root < len(ranks):
        root = ranks[root]
    return _known_call(operation, inputs[0].dtype, shapes, outputs, reducer, root), inputs[0]


@functools.lru_cache(maxsize=4096)
def _known_call(
    operation: str,
    dtype: object,
    sizes: Sequence[Shape],
    outputs: Sequence[Shape],
    reducer: str,
    root: int | None,
) -> KnownCall:
    shapes = tuple(tuple(map(int, size)) for size in sizes)
    name = str(dtype).rpartition('.')[2]
    return known(
        Call(operation, name, shared_size(operation, shapes, outputs), reducer, root, shapes)
    )


def shared_size(operation: str, shapes: Sequence[Shape], outputs: Sequence[Shape] = ()) -> Shape:
    if operation == 'all_to_all':  # each rank has splits of its own
        return ()
    if len(shapes) == 1 and len(set(outputs)) > 1:  # NCCL gathers uneven parts
        return tuple(map(_elements, outputs))
    if len(shapes) > 1 or operation in ('broadcast', 'reduce_scatter', 'send', 'recv'):
        return (sum(map(_elements, shapes)),)  # may be received into a flat buffer
    return tuple(length for length in shapes[0] if length != 1)  # a scalar pairs with [1]


def _elements(shape: Shape) -> int:
    return int(functools.reduce(operator.mul, shape, 1))


_digest_of, _site_of = operator.attrgetter('digest'), operator.attrgetter('site')


class LaneState:
    """Holds this rank's side of a lane.

    Attributes:
        sites: those since the last ``Recorder.digests``.
        launches: torch's own count of the group's collectives, as last seen.
        has_pairs: this rank has sent or received in the group, which some versions of torch count.
        unseen: a digest of the positions of those that Python did not launch.
    """

    def __init__(self, name: str, index: int, ranks: Sequence[int], is_group: bool) -> None:
        self.name, self.index, self.ranks, self.is_group = name, index, ranks, is_group
        self.members = mask_of(ranks)
        self.is_unordered = self.launching = self.has_pairs = False
        self.calls = self.digest = self.digest_before = self.launches = self.unseen = 0
        self.group: Callable[[], ProcessGroup | None] = lambda: None
        self.sites: collections.deque[tuple[int, KnownSite]] = collections.deque(
            maxlen=_DIGESTED_SITES
        )

    @property
    def digest_name(self) -> str:
        """Return the lane's name in a digest.

        Ranks whose unseen collectives stand in other places cannot be compared.
        """
        return f'{self.name} {self.unseen:x}' if self.unseen else self.name

    def new_launches(self) -> int:
        """Return how many collectives torch has counted since the last call of this."""
        group, earlier = self.group(), self.launches
        if group is not None:
            self.launches = backend.launch_count(group) or earlier
        return self.launches - earlier

    def add_unseen(self, count: int) -> None:
        self.unseen = hash((self.unseen, self.calls, count))
        self.calls += count

    def summary(self) -> CollectiveDigest:
        windows, sites = zip(*self.sites) if self.sites else ((), ())
        digests = tuple(map(_digest_of, sites))
        return CollectiveDigest(
            self.calls,
            self.digest,
            tuple([window & 0xFFFFFFFF for window in windows]),
            digests,
            dict(zip(digests, map(_site_of, sites))),
        )
