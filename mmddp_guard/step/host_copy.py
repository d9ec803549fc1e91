"""Brings scalars to the host without making the training thread wait for the GPU."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from mmddp_guard import torch_compat
from mmddp_guard.step.loss_values import Value


class HostCopier:
    """Reads CPU values at once, and CUDA values on a thread that waits for their copy."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None

    def read(self, values: Sequence[Value], then: Callable[[list[float]], Any]) -> Future[Any]:
        """Call ``then`` with the values as floats, whatever the calling thread does next."""
        floats = [0.0 if isinstance(value, Tensor) else float(value) for value in values]
        batches: dict[Any, dict[int, Tensor]] = {}
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                batches.setdefault((value.device, value.dtype), {})[index] = value
        with torch.no_grad():
            copies = [start_copy(torch.stack(list(batch.values()))) for batch in batches.values()]
        places = [list(batch) for batch in batches.values()]
        result: Future[Any] = Future()

        def finish() -> None:
            try:
                for indices, (on_host, wait) in zip(places, copies):
                    if wait is not None:
                        wait()
                    for index, number in zip(indices, on_host.tolist()):
                        floats[index] = number
                result.set_result(then(floats))
            except Exception as error:
                result.set_exception(error)

        if any(wait is not None for _, wait in copies):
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
            threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()
        self._jobs.put(job)


class PendingFloat:
    """A scalar on its way to the host. Reading it waits for no kernel that was queued later."""

    def __init__(self, scalar: Tensor) -> None:
        self._on_host, self._wait = start_copy(scalar.detach())

    def __float__(self) -> float:
        if self._wait is not None:
            self._wait()
        return float(self._on_host)


def _work(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()


def start_copy(values: Tensor) -> tuple[Tensor, Callable[[], None] | None]:
    """A tensor that will hold the values, and the call that waits until it does."""
    if not values.is_cuda:
        return values, None
    device, caller = values.device, threading.get_ident()
    with torch.cuda.device(device):  # a script need not have set the current device
        on_host = torch.empty(values.shape, dtype=values.dtype, device='cpu', pin_memory=True)
    on_host.copy_(values, non_blocking=True)
    done = torch.cuda.Event(blocking=True)
    done.record(torch.cuda.current_stream(device))

    def wait() -> None:
        if threading.get_ident() != caller:
            torch_compat.use_device(device)
        done.synchronize()

    return on_host, wait
