"""Gives every rank the same logged values: from one message, or by ``reduce_dict``."""

from __future__ import annotations

import collections
import json
import math
import queue
import struct
import threading
import time
import zlib
from concurrent import futures
from concurrent.futures import Future
from typing import Callable, Dict, Mapping, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.bitmask import lowest, numbers_in
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.diagnosis.repairs import Kind, Repair, key_repairs
from mmddp_guard.errors import DisagreementError, GuardError, is_the_jobs
from mmddp_guard.state import Step
from mmddp_guard.step import loss_values
from mmddp_guard.step.loss_values import TOTAL, Value
from mmddp_guard.step.messages import Losses, reduce_over_ranks
from mmddp_guard.wording import name_ranks

MOST_PENDING = 64
_TOPIC = 'losses'
_BATCH_HASH = struct.Struct('!II')  # a rank, and a hash of its losses
_T = TypeVar('_T')
_METHODS = (
    '__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ '
    '__reversed__ __ror__ __setitem__ clear copy get items keys pop popitem setdefault '
    'update values'
)


class Exchange:
    """One round of losses, or only of keys.

    Attributes:
        total: This rank's, if it has one.
        losses: Every rank's. Empty until they have come.
        causes, missing: By rank, a total that is not finite, and the loss keys that it lacks.
    """

    def __init__(self, log_vars: LogVars, step: Step, are_losses: bool) -> None:
        self.log_vars, self.step, self.are_losses = log_vars, step, are_losses
        self.is_training = are_losses and step.is_inside and torch.is_grad_enabled()
        self.total = log_vars.local.get(TOTAL)
        self.losses: list[Losses] = []
        self.notes = b''
        self.causes: dict[int, Cause] = {}
        self.missing: dict[int, list[str]] = {}

    def keys_by_rank(self) -> dict[int, tuple[str, ...]]:
        return {rank: own.keys for own in self.losses for rank in numbers_in(own.ranks)}

    @property
    def keys_differ(self) -> bool:
        return any(own.keys != self.losses[0].keys for own in self.losses)

    def repairs(self) -> list[Repair]:
        without = [rank for own in self.losses if own.lacks_graph for rank in numbers_in(own.ranks)]
        of_keys = key_repairs(self.keys_by_rank()) if self.keys_differ else []
        return [Repair(Kind.NO_LOSS, rank) for rank in without] + of_keys

    def batch_hashes(self) -> dict[int, int]:
        """By rank. Complete on the first rank, and empty if no two are equal."""
        hashes = memoryview(self.notes).cast('I')[1::2]
        return dict(_BATCH_HASH.iter_unpack(self.notes)) if len(set(hashes)) < len(hashes) else {}


class LossExchange:
    """``start`` sends this rank's values, and ``finish`` waits for those of the others.

    A message leaves without further help from the training thread. That is why one rank can
    read its ``log_vars`` while its peers are blocked in backward.

    Args:
        on_nonfinite: Called before a total that is not finite is sent, on any thread.

    Attributes:
        lock: For its callers, since a logging thread may be the one that reads ``log_vars``.
    """

    def __init__(
        self, channel: Channel, copier: HostCopier, on_nonfinite: Callable[[Step], None]
    ) -> None:
        self._channel, self._copier, self._on_nonfinite = channel, copier, on_nonfinite
        self._pending: collections.deque[tuple[Exchange, int, Future[None]]] = collections.deque()
        self._failure: GuardError | None = None
        self.lock = threading.RLock()
        self._send_lock, self._attempt = threading.Lock(), 0

    @property
    def pending(self) -> list[Step]:
        """Oldest first."""
        return [exchange.step for exchange, _, _ in self._pending]

    def start(self, exchange: Exchange, place: int, lacks_graph: bool = False) -> None:
        local, attempt, channel = exchange.log_vars.local, self._attempt, self._channel
        keys = tuple(local)

        def send(floats: list[float]) -> None:
            own = Losses(1 << channel.rank, place, lacks_graph, keys, tuple(floats))
            if (
                exchange.is_training
                and TOTAL in keys
                and not math.isfinite(floats[keys.index(TOTAL)])
            ):
                self._on_nonfinite(exchange.step)
            hashed = zlib.crc32(struct.pack(f'{len(floats)}d', *floats))
            notes = _BATCH_HASH.pack(channel.rank, hashed)
            with self._send_lock:
                if attempt == self._attempt:
                    channel.post(_TOPIC, own.encode(), sums=own.sums, notes=notes)

        sent = self._copier.read(list(local.values()), send)
        if sent.done():
            sent.result()  # raise now, before peers wait for a message that never left
        else:
            sent.add_done_callback(self._release_peers)
        self._pending.append((exchange, place, sent))

    def _release_peers(self, sent: Future[None]) -> None:
        """After a bug in the sending thread. This rank may be blocked in backward by then."""
        error = sent.exception()
        if error is not None and not is_the_jobs(error):
            self._channel.announce_disabled()

    def finish(self, up_to: float) -> Exchange | None:
        """Fill and return the oldest one, unless none is left of the first ``up_to`` steps."""
        if self._failure is not None:
            raise self._failure
        if not self._pending or self._pending[0][0].step.run > up_to:
            return None
        exchange, place, sent = self._pending[0]
        try:
            sent.result()
            self._gather(exchange, place)
        except GuardError as error:
            self._failure = error  # later messages would pair up wrongly
            raise
        self._pending.popleft()
        means = reduce_over_ranks(exchange.losses)
        if TOTAL in means:
            means[TOTAL] = means.pop(TOTAL)
        exchange.log_vars.fill(means)
        return exchange

    def abandon(self) -> None:
        """Start afresh. What has not been sent yet never will be."""
        with self._send_lock:
            self._attempt += 1
            while self._pending:
                self._pending.pop()[0].log_vars.fill({})

    def close(self, seconds: float) -> None:
        """A peer may have yet to read its logs, for which this rank must send, and relay."""
        deadline, channel = time.monotonic() + seconds, self._channel
        while self._pending and self._failure is None:
            sent = self._pending.popleft()[2]
            futures.wait([sent], max(deadline - time.monotonic(), 0))
            if channel.relay is not None:
                channel.collect_within(deadline - time.monotonic(), _TOPIC, lambda _: False)

    def _gather(self, exchange: Exchange, place: int) -> None:
        channel = self._channel
        messages = channel.collect(_TOPIC, 'to parse its losses', channel.peers | 1 << channel.rank)
        messages.sort(key=lambda own: lowest(own.senders))
        losses = [Losses.decode(own.senders, own.payload, own.sums or ()) for own in messages]
        elsewhere = sum(own.ranks for own in losses if own.place != place)
        if elsewhere:
            error = DisagreementError(
                f'rank {channel.rank} and {name_ranks(numbers_in(elsewhere))} are out of step',
                'For each batch, every rank must run the model, call parse_losses and call '
                'backward() equally often, in validation too. A rank without a loss lets its model '
                'return None or no key, rather than skip a call.',
            )
            channel.fail(error)
        exchange.losses, exchange.notes = losses, b''.join([own.notes for own in messages])


class LogVars(Dict[str, float]):
    """A real dict, as loggers expect, that delays the wait for the device and the peers."""

    local: Mapping[str, Value] = {}  # this rank's values, until it is filled
    _wait: Callable[[], None] | None = None

    @classmethod
    def pending(
        cls, local: Mapping[str, Value], wait: Callable[[], None] = lambda: None
    ) -> LogVars:
        """If ``wait`` returns and has not called ``fill``, this rank's own values stand."""
        # json skips a dict that looks empty from C, without calling any of its methods.
        log_vars = cls({TOTAL: math.nan})
        log_vars.local = {k: v.detach() if isinstance(v, Tensor) else v for k, v in local.items()}
        log_vars._wait = wait
        return log_vars

    def fill(self, values: Mapping[str, float]) -> None:
        dict.clear(self)
        dict.update(self, values)
        self._wait, self.local = None, {}

    def _require_filled(self) -> None:
        if self._wait is not None:
            self._wait()
        if self._wait is not None:
            self.fill({key: float(value) for key, value in self.local.items()})

    def __reduce_ex__(self, _: object) -> tuple[type, tuple[object]]:
        return dict, (dict(self),)


def _filling_first(method: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        for operand in args:
            if isinstance(operand, LogVars):
                operand._require_filled()
        return method(*args, **kwargs)

    return call


for _name in _METHODS.split():
    if hasattr(dict, _name):
        setattr(LogVars, _name, _filling_first(getattr(dict, _name)))


class PendingValues:
    """A tensor on its way to the host. Reading it waits for no kernel that was queued later."""

    def __init__(self, values: Tensor) -> None:
        self._on_host, self.wait = backend.accelerator_of(values.device).copy_to_host(
            values.detach()
        )

    def read(self) -> Tensor:
        if self.wait is not None:
            self.wait()
        return self._on_host

    def __float__(self) -> float:
        return float(self.read())


class HostCopier:
    """Reads CPU values at once, and a GPU's on a thread that waits for their copy."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None

    def read(self, values: Sequence[Value], then: Callable[[list[float]], _T]) -> Future[_T]:
        """Call ``then`` with the values as floats, in the order of the calls of this."""
        floats = [0.0 if isinstance(value, Tensor) else float(value) for value in values]
        batches: dict[object, dict[int, Tensor]] = {}
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                batches.setdefault((value.device, value.dtype), {})[index] = value
        with torch.no_grad():
            copies = [
                PendingValues(torch.stack(list(batch.values()))) for batch in batches.values()
            ]
        places = [list(batch) for batch in batches.values()]
        result: Future[_T] = Future()

        def finish() -> None:
            try:
                for indices, copy in zip(places, copies):
                    for index, number in zip(indices, copy.read().tolist()):
                        floats[index] = number
                result.set_result(then(floats))
            except Exception as error:
                result.set_exception(error)

        if self._jobs is not None or any(copy.wait is not None for copy in copies):
            self._submit(finish)
        else:
            finish()
        return result

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _submit(self, job: Callable[[], None]) -> None:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            # Not an executor: its threads are joined at exit, and a stuck GPU never lets go.
            threading.Thread(
                target=_work, args=(self._jobs,), name='mmddp_guard losses', daemon=True
            ).start()
        self._jobs.put(job)


def _work(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # which would keep the model while this thread waits


def reduce_dict(
    data: Mapping[str, object] | None, avg: bool = True, *, average: bool | None = None
) -> dict[str, Tensor]:
    """Each key's mean over the ranks that have it, for logging. Every rank must call it.

    It needs no ``Guard``. Like the function that it replaces, it uses the default group.

    Args:
        data: Tensors, numbers, ``None``, or lists or tuples of those, by key.
        avg: False gives sums. ``average`` is the same, under the name that DETR uses.

    Returns:
        Scalar tensors without a graph, by sorted key. A key that no rank has is left out.
    """
    is_distributed = backend.default_group() is not None
    rank = dist.get_rank() if is_distributed else 0
    with torch.no_grad():
        means = loss_values.means_by_key(data, rank)
    copier = HostCopier()
    try:
        floats = copier.read(list(means.values()), tuple).result()
    finally:
        copier.close()
    own = Losses(1 << rank, 0, False, tuple(means), floats)
    tensors = [value for value in means.values() if isinstance(value, Tensor)]
    device = backend.collective_device() if is_distributed else torch.device('cpu')
    if device.type != 'cpu':  # a script need not have set the current device
        device = next((tensor.device for tensor in tensors if backend.is_on_device(tensor)), device)
    everyones = _gather(own, device) if is_distributed else [own]
    reduced = reduce_over_ranks(everyones, avg if average is None else average)
    keys = sorted(reduced)
    results = [reduced[key] for key in keys]
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    stacked = torch.tensor(results, dtype=torch.float64 if is_double else torch.float32)
    return dict(zip(keys, stacked.to(tensors[0].device if tensors else device)))


def _gather(own: Losses, device: torch.device) -> list[Losses]:
    data = json.dumps([own.keys, own.sums]).encode()
    longest = torch.tensor([len(data)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padded = torch.tensor(list(data.ljust(int(longest), b'\0')), dtype=torch.uint8, device=device)
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    # All zeros, as from a rank that is dropping the step, read as no keys.
    rows = [
        json.loads(bytes(row).rstrip(b'\0') or '[[],[]]') for row in torch.stack(parts).tolist()
    ]
    return [Losses(1 << rank, 0, False, keys, sums) for rank, (keys, sums) in enumerate(rows)]
