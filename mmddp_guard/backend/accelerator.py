"""Streams, events and copies on one device. The core names CUDA and NCCL nowhere else."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import platform
import threading
import time
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

Stream = torch.cuda.Stream
StreamEvent = torch.cuda.Event
CudaGraph = getattr(torch.cuda, 'CUDAGraph', None)  # from torch 1.10
TORCH_VERSION = tuple(map(int, torch.__version__.split('.')[:2]))
_POOLED_STREAMS = 32


class Accelerator:
    """Stands for the CPU, on which every call has finished when it returns.

    A GPU overrides these methods.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        """Return the hardware's name. Ranks on which it differs may round differently."""
        return f'{platform.machine()}, {torch.get_num_threads()} threads'

    def set_device(self) -> None:
        """Select the device in a thread of ours, which would otherwise open a context on GPU 0."""

    def stream(self) -> Stream | None:
        return None

    def stream_id(self) -> object:
        """Return the current stream's id, which is much cheaper than the stream itself."""

    def all_streams(self) -> list[Stream]:
        return []

    def record_event(self, stream: Stream | None = None) -> StreamEvent | None:
        """Record an event that finishes with all that the stream has queued.

        By default that is the current stream.
        """
        return None

    @contextlib.contextmanager
    def idle_stream(self) -> Iterator[None]:
        """Switch to an idle stream, so that copies do not queue up behind a stuck collective."""
        yield

    def copy_to_host(self, values: Tensor) -> tuple[Tensor, StreamEvent | None]:
        """Return a tensor that will hold the values, and the event that finishes when it does."""
        return values, None

    def random_state(self) -> Tensor | None:
        """Return the state of the device's generator, without waiting for the device."""
        return None

    def set_random_state(self, state: Tensor) -> None:
        pass

    def prepare_for_questions(self) -> None:
        """Prepare ``seconds_locked``, on the training thread."""

    def seconds_locked(self, patience: float) -> float:
        """Return how long the device has refused calls, or 0 if it takes one within ``patience``.

        A driver holds a lock during a copy to pageable memory and during a kernel's first launch,
        which both wait for the GPU. Another thread's query would then block, and keep the GIL.
        """
        return 0

    def has_broken_context(self) -> bool:
        """Return whether a kernel has failed, after which every call does.

        This does not wait for the device.
        """
        return False


class Cuda(Accelerator):
    _earlier_event: StreamEvent | None = None
    _trial: tuple[threading.Thread, float] | None = None  # with its start

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def set_device(self) -> None:
        torch.cuda.set_device(self.device)

    def stream(self) -> Stream:
        return torch.cuda.current_stream(self.device)

    def stream_id(self) -> object:
        return torch._C._cuda_getCurrentStream(self.device.index)

    def all_streams(self) -> list[Stream]:
        """Return the default and the pooled streams.

        Going round each pool once leaves it as it was.
        """
        pooled = [Stream(self.device, rank) for rank in (0, -1) for _ in range(_POOLED_STREAMS)]
        return [torch.cuda.default_stream(self.device), *pooled]

    def record_event(self, stream: Stream | None = None) -> StreamEvent:
        event = StreamEvent()
        event.record(self.stream() if stream is None else stream)
        return event

    @contextlib.contextmanager
    def idle_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            # A "new" stream comes from a pool, from which NCCL and the user have theirs too.
            for _ in range(_POOLED_STREAMS):
                stream = Stream(self.device)
                if stream.query():
                    break
            with torch.cuda.stream(stream):
                yield

    def copy_to_host(self, values: Tensor) -> tuple[Tensor, StreamEvent]:
        with torch.cuda.device(self.device):  # a script need not have set the current device
            on_host = torch.empty(values.shape, dtype=values.dtype, device='cpu', pin_memory=True)
        on_host.copy_(values, non_blocking=True)
        done = StreamEvent(blocking=True)
        done.record(self.stream())
        return on_host, done

    def random_state(self) -> Tensor | None:
        return torch.cuda.get_rng_state(self.device)

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    def prepare_for_questions(self) -> None:
        if self._earlier_event is None:
            self._earlier_event = self.record_event()

    def seconds_locked(self, patience: float) -> float:
        trial = self._trial
        if trial is None or not trial[0].is_alive():
            thread = threading.Thread(target=self._try_a_call, name='mmddp_guard CUDA', daemon=True)
            thread.start()
            trial = self._trial = thread, time.monotonic()
        thread, started = trial
        thread.join(patience)
        return time.monotonic() - started if thread.is_alive() else 0

    def _try_a_call(self) -> None:
        with contextlib.suppress(RuntimeError):  # a broken context answers too
            self.set_device()
            if self._earlier_event is not None:
                self._earlier_event.synchronize()  # unlike a query, this releases the GIL

    def has_broken_context(self) -> bool:
        try:
            self.stream().query()
        except RuntimeError:
            return True
        return False


@functools.lru_cache(maxsize=None)
def accelerator_of(device: torch.device) -> Accelerator:
    return Cuda(device) if device.type == 'cuda' else Accelerator(device)


def is_on_device(value: object) -> bool:
    """Return whether this is a tensor for which the host runs ahead of the computation."""
    return getattr(value, 'is_cuda', False)


def first_gpu() -> torch.device | None:
    return torch.device('cuda', 0) if torch.cuda.is_available() else None


def autocast_dtypes() -> list[str]:
    """Return the name of the dtype in which autocast computes just now, or none if it is off."""
    if TORCH_VERSION >= (2, 4):
        found = [
            torch.get_autocast_dtype(k) for k in ('cuda', 'cpu') if torch.is_autocast_enabled(k)
        ]
    elif torch.is_autocast_enabled():
        found = [getattr(torch, 'get_autocast_gpu_dtype', lambda: torch.float16)()]
    else:
        is_on = getattr(torch, 'is_autocast_cpu_enabled', bool)()
        found = [torch.get_autocast_cpu_dtype()] if is_on else []
    return [str(dtype).rpartition('.')[2] for dtype in found[:1]]


def autocast(device: torch.device, dtype: str) -> Any:
    if TORCH_VERSION < (1, 10):
        return torch.cuda.amp.autocast()
    return torch.autocast(device.type, vars(torch)[dtype])


def device_facts() -> Iterator[tuple[str, str]]:
    """Yield facts about the GPU for a report. Nothing here starts CUDA."""
    if torch.cuda.is_initialized():
        yield 'GPU', torch.cuda.get_device_name()
        yield 'CUDA', str(torch.version.cuda)
        yield 'NCCL', '.'.join(map(str, nccl_version()))
        with open('/proc/driver/nvidia/version') as file:
            yield 'driver', ' '.join(file.readline().split())


def collective_device() -> torch.device:
    """Return where a tensor must be for the default group to take it."""
    has_nccl = any(name in str(dist.get_backend()) for name in ('nccl', 'undefined'))
    on_gpu = has_nccl and torch.cuda.is_available()
    return torch.device('cuda', torch.cuda.current_device()) if on_gpu else torch.device('cpu')


def backends_of(group: dist.ProcessGroup) -> list[object]:
    """Return the group's backends, NCCL's first. Before torch 2.0 a group is its own backend."""
    found: list[object] = [] if hasattr(group, '_get_backend') else [group]
    for kind in () if found else ('cuda', 'cpu'):
        with contextlib.suppress(RuntimeError):
            found.append(group._get_backend(torch.device(kind)))
    return [getattr(backend, 'wrapped_pg', backend) for backend in found]


def has_watchdog(backend: object) -> bool:
    """Return whether the backend has a watchdog.

    At its timeout a watchdog aborts the process, where gloo would raise.
    """
    return type(backend).__name__ == 'ProcessGroupNCCL'


def watchdog_enforces_timeout() -> bool:
    handling = _nccl_setting('ASYNC_ERROR_HANDLING', '1' if TORCH_VERSION >= (2, 1) else '0')
    return handling != '0' or _nccl_setting('BLOCKING_WAIT', '0') != '0'


def watchdog_error() -> str:
    """Return the name of what any group's watchdog has found. Old torch aborts at once instead."""
    for backend in _watched_backends():
        name = backend.get_error().name if hasattr(backend, 'get_error') else 'SUCCESS'
        if name != 'SUCCESS':
            return str(name)
    return ''


def may_have_aborted_collectives() -> bool:
    """Return whether a watchdog may have aborted a collective.

    After an abort, the GPU runs what was queued behind a collective, on any data.
    """
    is_untold = any(not hasattr(backend, 'get_error') for backend in _watched_backends())
    outlives_abort = _nccl_setting('ASYNC_ERROR_HANDLING', '') == '2'
    return bool(watchdog_error()) or (is_untold and outlives_abort)


def can_abort_collectives() -> bool:
    """Return whether NCCL can be aborted without its watchdog ending the process."""
    return TORCH_VERSION >= (2, 7) and not may_have_aborted_collectives()


def abort_collectives() -> None:
    """Begin to abort every NCCL group. The GPU then runs what was queued, on any data."""
    for backend in _watched_backends():  # an abort may wait for another group's collective
        threading.Thread(target=backend.abort, name='mmddp_guard abort', daemon=True).start()


def _watched_backends() -> list[Any]:
    groups = list(dist.distributed_c10d._pg_map) if dist.is_available() else []
    return [backend for group in groups for backend in backends_of(group) if has_watchdog(backend)]


def _nccl_setting(name: str, default: str) -> str:
    return os.environ.get(f'TORCH_NCCL_{name}', os.environ.get(f'NCCL_{name}', default))


def nccl_version() -> tuple[int, ...]:
    """Return NCCL's version, or raise in a build without NCCL.

    Asking does not make NCCL read its settings.
    """
    version = importlib.import_module('torch.cuda.nccl').version()
    if not isinstance(version, int):
        return tuple(version[:3])
    unit = 1000 if version < 10000 else 10000  # 2708, and from 2.9 on 21003
    return version // unit, version % unit // 100, version % 100
