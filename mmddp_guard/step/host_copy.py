"""Reads values from a GPU without waiting for the kernels that were queued after them."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future
from typing import Callable, Sequence, TypeVar

import torch
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.loss_values import Value

_T = TypeVar('_T')
_CLOSE_SECONDS = 1.0


class PendingValues:
    """A tensor on its way to the host. Reading it waits for no kernel that was queued later."""

    def __init__(self, values: Tensor) -> None:
        self._accelerator = backend.accelerator_of(values.device)
        self._on_host, self._done = self._accelerator.copy_to_host(values.detach())

    @property
    def is_asynchronous(self) -> bool:
        return self._done is not None

    @property
    def has_arrived(self) -> bool:
        return self._done is None or bool(self._done.query())

    def read(self) -> Tensor:
        if self._done is not None and not self._done.query():
            self._done.synchronize()
        return self._on_host

    def read_on_other_thread(self) -> Tensor:
        if self._done is not None:
            self._accelerator.set_device()
            self._done.synchronize()  # a query would keep the GIL while the driver is locked
        return self._on_host

    def __float__(self) -> float:
        return float(self.read())


class HostCopier:
    """Reads CPU values at once, and a GPU's on a thread that waits for their copy."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._thread: threading.Thread | None = None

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
                    for index, number in zip(indices, copy.read_on_other_thread().tolist()):
                        floats[index] = number
                result.set_result(then(floats))
            except Exception as error:
                result.set_exception(error)

        if self._jobs is not None or any(copy.is_asynchronous for copy in copies):
            self._submit(finish)
        else:
            finish()
        return result

    def close(self) -> None:
        if self._jobs is not None and self._thread is not None:
            self._jobs.put(None)
            # A thread that is still inside torch when Python shuts down aborts the process.
            self._thread.join(_CLOSE_SECONDS)
            self._jobs = self._thread = None

    def _submit(self, job: Callable[[], None]) -> None:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            # Not an executor: its threads are joined at exit, and a stuck GPU never lets go.
            self._thread = threading.Thread(
                target=_work, args=(self._jobs,), name='mmddp_guard losses', daemon=True
            )
            self._thread.start()
        self._jobs.put(job)


def _work(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # which would keep the model while this thread waits
