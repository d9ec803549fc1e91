"""Gives every rank the same logged values: from one message, or by ``reduce_dict``."""

from __future__ import annotations

import math
import queue
import threading
from concurrent.futures import Future
from typing import Callable, Dict, Mapping, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis.repairs import Kind, Repair, key_repairs
from mmddp_guard.errors import DisagreementError, GuardError, is_the_jobs
from mmddp_guard.step import loss_values
from mmddp_guard.step.loss_values import TOTAL, Value
from mmddp_guard.step.messages import Losses, columns_by_key, mean_over_ranks
from mmddp_guard.wording import name_ranks

_TOPIC = 'losses'
_T = TypeVar('_T')
_METHODS = (
    '__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ '
    '__reversed__ __ror__ __setitem__ clear copy get items keys pop popitem setdefault '
    'update values'
)


class LossExchange:
    """``start`` sends this rank's values, and ``finish`` waits for those of the others.

    A message leaves without further help from the training thread. That is why one rank can
    read its ``log_vars`` while its peers are blocked in backward.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._copier = channel, HostCopier()
        self.keys: dict[int, tuple[str, ...]] = {}  # in each rank's latest message
        self._pending: tuple[Future[Losses], LogVars] | None = None
        self._failure: GuardError | None = None
        self._send_lock, self._attempt = threading.Lock(), 0

    def start(
        self, log_vars: LogVars, place: int, lacks_graph: bool = False, batch: bytes = b''
    ) -> None:
        """The previous exchange must have been finished."""
        keys, attempt, channel = tuple(log_vars.local), self._attempt, self._channel
        previous_keys = self.keys.get(channel.rank, ())

        def send(floats: list[float]) -> Losses:
            own = Losses(place, lacks_graph, keys, tuple(floats), batch)
            with self._send_lock:
                if attempt == self._attempt:
                    channel.post(_TOPIC, own.encode(previous_keys))
            return own

        sent = self._copier.read(list(log_vars.local.values()), send)
        if sent.done():
            sent.result()  # raise now, before peers wait for a message that never left
        sent.add_done_callback(self._release_peers)
        self.keys[channel.rank], self._pending = keys, (sent, log_vars)

    def _release_peers(self, sent: Future[Losses]) -> None:
        """After a bug in the sending thread. This rank may be blocked in backward by then."""
        error = sent.exception()
        if error is not None and not is_the_jobs(error):
            self._channel.announce_disabled()

    def finish(self) -> dict[int, Losses] | None:
        """Fill the latest ``log_vars``, and return every rank's values. None if that is done."""
        if self._failure is not None:
            raise self._failure
        if self._pending is None:
            return None
        sent, log_vars = self._pending
        try:
            losses = self._gather(sent.result())
        except GuardError as error:
            self._failure = error  # later messages would pair up wrongly
            raise
        self._pending = None
        means = mean_over_ranks(losses)
        if TOTAL in means:
            means[TOTAL] = means.pop(TOTAL)
        log_vars.fill(means)
        return losses

    def repairs(self, losses: Mapping[int, Losses]) -> list[Repair]:
        repairs = [Repair(Kind.NO_LOSS, rank) for rank in losses if losses[rank].lacks_graph]
        return repairs + (key_repairs(self.keys) if len(set(self.keys.values())) > 1 else [])

    def abandon(self) -> None:
        """Start afresh. What has not been sent yet never will be."""
        with self._send_lock:
            self._attempt += 1
            if self._pending is not None:
                self._pending[1].fill({})
            self._pending, self.keys = None, {}

    def close(self) -> None:
        self._copier.close()

    def _gather(self, own: Losses) -> dict[int, Losses]:
        losses = {self._channel.rank: own}
        for peer, data in self._channel.collect(_TOPIC, 'to parse its losses').items():
            losses[peer] = Losses.decode(data, self.keys.get(peer, ()))
            self.keys[peer] = losses[peer].keys
        elsewhere = [rank for rank in losses if losses[rank].place != own.place]
        if elsewhere:
            error = DisagreementError(
                f'rank {self._channel.rank} and {name_ranks(elsewhere)} are out of step',
                'For each batch, every rank must run the model, call parse_losses and call '
                'backward() equally often, in validation too. A rank without a loss lets its model '
                'return None or no key, rather than skip a call.',
            )
            self._channel.fail(error)
        return losses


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
        """Call ``then`` with the values as floats, whatever the calling thread does next."""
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

        if any(copy.wait is not None for copy in copies):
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
    own = Losses(0, False, tuple(means), floats)
    tensors = [value for value in means.values() if isinstance(value, Tensor)]
    device = backend.collective_device() if is_distributed else torch.device('cpu')
    if device.type != 'cpu':  # a script need not have set the current device
        device = next((tensor.device for tensor in tensors if backend.is_on_device(tensor)), device)
    columns = columns_by_key(_gather(own, device) if is_distributed else {rank: own})
    keys, divides = sorted(columns), avg if average is None else average
    results = [sum(columns[key]) / (len(columns[key]) if divides else 1) for key in keys]
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    stacked = torch.tensor(results, dtype=torch.float64 if is_double else torch.float32)
    return dict(zip(keys, stacked.to(tensors[0].device if tensors else device)))


def _gather(own: Losses, device: torch.device) -> dict[int, Losses]:
    data = own.encode(())
    longest = torch.tensor([len(data)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padded = torch.tensor(list(data.ljust(int(longest), b'\0')), dtype=torch.uint8, device=device)
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    # All zeros, as from a rank that is dropping the step, read as no keys.
    rows = torch.stack(parts).tolist()
    return {rank: Losses.decode(bytes(row), ()) for rank, row in enumerate(rows)}
