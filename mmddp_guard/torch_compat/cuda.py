"""CUDA's streams, events and contexts."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch

_POOLED_STREAMS = 32


def is_on_device(tensor: Any) -> bool:
    """Whether waiting for a collective on this tensor leaves the host free to run ahead."""
    return tensor is not None and tensor.is_cuda


def use_device(device: torch.device) -> None:
    """For a thread of ours. Without this, it would open a context on GPU 0."""
    if device.type == 'cuda':
        torch.cuda.set_device(device)


def current_stream_id(device: torch.device) -> Any:
    """Much cheaper than the stream itself."""
    return torch._C._cuda_getCurrentStream(device.index)


def mark_stream(device: torch.device, stream: Any = None) -> Any:
    """An event that finishes with all that the stream has queued. None for the CPU."""
    if device.type != 'cuda':
        return None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device) if stream is None else stream)
    return event


@contextlib.contextmanager
def idle_stream(device: torch.device) -> Iterator[None]:
    """Copies on it do not queue up behind a collective that is stuck."""
    with contextlib.ExitStack() as stack:
        if device.type == 'cuda':
            stack.enter_context(torch.cuda.device(device))
            # A "new" stream comes from a pool, from which NCCL and the user have theirs too.
            for _ in range(_POOLED_STREAMS):
                stream = torch.cuda.Stream(device)
                if stream.query():
                    break
            stack.enter_context(torch.cuda.stream(stream))
        yield


def has_broken_context(device: torch.device) -> bool:
    """After a kernel has failed, every CUDA call does. Does not wait for the device."""
    try:
        if device.type == 'cuda':
            torch.cuda.current_stream(device).query()
    except RuntimeError:
        return True
    return False


def is_capturing() -> bool:
    """While a CUDA graph is captured, nothing may wait for the device, or ask about it."""
    ask = getattr(torch.cuda, 'is_current_stream_capturing', bool)
    return torch.cuda.is_initialized() and ask()


def all_streams(device: torch.device) -> list[Any]:
    """Going round each pool once leaves it as it was."""
    pooled = [
        torch.cuda.Stream(device, priority) for priority in (0, -1) for _ in range(_POOLED_STREAMS)
    ]
    return [torch.cuda.default_stream(device), *pooled]
