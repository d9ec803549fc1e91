"""Lets a rank ask its data loaders' workers which line they are on, and for their random state.

Each worker gets a thread that sleeps on a socket. A signal would not do: it cuts system calls
short, and it never reaches a worker that waits for a dead file server.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import socket
import sys
import threading
import weakref
from typing import Any, Callable, NamedTuple, Sequence

from mmddp_guard import backend
from mmddp_guard.backend import fetching
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.comm.connection import wait_for
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records.stacks import RawFrame, outwards
from mmddp_guard.tracing import damage, generators

_STACK, _GENERATORS = 'stack', 'generators'
_DEEPEST, _LONGEST_ANSWER = 64, 2**16
_STACK_SECONDS = 0.1
_UNTRACED = "a verdict may lack the line of a loader's worker"
_by_iterator: weakref.WeakKeyDictionary[Any, Workers] = weakref.WeakKeyDictionary()
_adopted: weakref.WeakSet[Any] = weakref.WeakSet()


class _StartWorker(NamedTuple):
    """Stands in for a loader's ``worker_init_fn``, and runs in each worker."""

    original: Callable[[int], object] | None
    sockets: Sequence[socket.socket]

    def __call__(self, worker_id: int) -> None:
        if self.original is not None:
            self.original(worker_id)
        damage.install_in_worker()
        with contextlib.suppress(Exception):  # the worker must run even without the thread
            given = self.sockets[worker_id], threading.get_ident(), generators.states()
            threading.Thread(target=_answer, args=given, name='mmddp_guard', daemon=True).start()


def _answer(link: socket.socket, loading_thread: int, first_states: dict[str, Any]) -> None:
    link.setblocking(True)
    with contextlib.suppress(Exception):
        while True:
            question = link.recv(64).decode()
            if question == _STACK:
                stack = outwards(sys._current_frames()[loading_thread])
                answer: object = list(itertools.takewhile(_is_of_the_worker, stack))[:_DEEPEST]
            elif question == _GENERATORS:
                answer = generators.drawn_from(first_states)
            else:
                return
            link.send(json.dumps([question, answer]).encode())


def _is_of_the_worker(frame: RawFrame) -> bool:
    """Return False where the rank's frames begin, which a forked worker still has below its own."""
    return frame[2] != '_worker_loop'


class Workers:
    """The rank's end of the sockets to one iterator's workers. Any thread may use it."""

    def __init__(self, links: Sequence[socket.socket]) -> None:
        self._links = links
        self._answers: dict[tuple[int, str], Any] = {}

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _ask(self, worker: int, question: str) -> None:
        self._read()
        self._answers.pop((worker, question), None)
        with contextlib.suppress(OSError):  # it has ended, or has not answered for long
            self._links[worker].send(question.encode())

    def _read(self) -> None:
        for worker, link in enumerate(self._links):
            with contextlib.suppress(OSError, ValueError):
                while True:
                    question, answer = json.loads(link.recv(_LONGEST_ANSWER))
                    self._answers[worker, question] = answer

    def stack_of(self, worker: int) -> list[RawFrame]:
        """Return the worker's stack. It is empty if compiled code holds the worker's GIL."""
        self._ask(worker, _STACK)
        with contextlib.suppress(OSError, ValueError):
            wait_for([self._links[worker]], _STACK_SECONDS)
        self._read()
        return list(map(tuple, self._answers.get((worker, _STACK), ())))

    def ask_for_generators(self) -> None:
        for worker in range(len(self._links)):
            self._ask(worker, _GENERATORS)

    def generators(self) -> dict[int, dict[str, int]]:
        """Return by worker the answers that have come. See ``generators.drawn_from``."""
        self._read()
        answers = dict(self._answers).items()
        return {worker: answer for (worker, question), answer in answers if question == _GENERATORS}


def install(patches: Patches) -> None:
    TorchEvents.start_workers.subscribe(patches, Order.TRACER, _on_start)
    damage.install(patches)


def adopt(iterator: object) -> None:
    """Have workers that began without ``_StartWorker`` name a failing sample from now on."""
    if iterator in _by_iterator or iterator in _adopted or not fetching.has_workers(iterator):
        return
    _adopted.add(iterator)
    if fetching.has_forked_workers(iterator) or fetching.can_be_imported():
        fetching.run_in_workers(iterator, damage.install_in_worker)


def of(iterator: object) -> Workers | None:
    return _by_iterator.get(iterator)


def loading(dataset: object) -> Workers | None:
    """Return the newest workers of this data set."""
    pairs = reversed(list(_by_iterator.items()))
    return next((found for it, found in pairs if backend.dataset_of(it) is dataset), None)


def _on_start(proceed: Proceed, call: TorchCall) -> object:
    with contextlib.ExitStack() as meanwhile:
        _connect(call, meanwhile)
        return proceed(call)


@failsafe(_UNTRACED)
def _connect(call: TorchCall, meanwhile: contextlib.ExitStack) -> None:
    """Give the loader our ``worker_init_fn`` while it starts its workers."""
    iterator, loader = (*call.args, *call.kwargs.values())[:2]
    settings = vars(loader)
    if iterator in _by_iterator or 'worker_init_fn' not in settings:
        return
    if not (backend.forks_workers(loader) or fetching.can_be_imported()):
        return
    try:
        pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(loader.num_workers)]
    except OSError:  # too many open files
        return
    for ours, theirs in pairs:
        ours.setblocking(False)
        meanwhile.callback(theirs.close)
    workers = _by_iterator[iterator] = Workers([ours for ours, _ in pairs])
    weakref.finalize(iterator, workers.close)
    original = settings['worker_init_fn']
    meanwhile.callback(settings.update, worker_init_fn=original)
    settings['worker_init_fn'] = _StartWorker(original, [theirs for _, theirs in pairs])
