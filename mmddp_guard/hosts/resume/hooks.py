"""Follows the hooks that change the training state after each iteration: EMAs and schedulers."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

from mmddp_guard import backend
from mmddp_guard.host import Host
from mmddp_guard.patching import Original


def is_averaging(hook: object) -> bool:
    return any(word in type(hook).__name__ for word in ('EMA', 'MeanTeacher'))


class StatefulHooks:
    """Knows up to which step each of these hooks has run, which need not be the saved step.

    An EMA also runs in the iterations of an accumulation window that a resumed run repeats. And a
    fault may come between an update and its hooks.

    Attributes:
        lock: Whoever holds it keeps every EMA still.
        swapped: The EMA hooks that have swapped the weights an odd number of times.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.hooks = [
            hook
            for hook in runner.hooks
            if is_averaging(hook) or type(hook).__name__ == 'ParamSchedulerHook'
        ]
        self.lock = threading.RLock()
        self.swapped: list[Any] = []
        # For each hook, its runs since the latest update, with events if a GPU may lag behind.
        self._runs: list[list[tuple[int, backend.StreamEvent | None]]] = []

    def follow(self, host: Host, has_updated: Callable[[], bool]) -> None:
        self._host, self._has_updated = host, has_updated
        self._accelerator = backend.accelerator_of(host.guard.device)
        self.start_from([host.guard.steps] * len(self.hooks))
        for number, hook in enumerate(self.hooks):
            host.patches.wrap(hook, 'after_train_iter', functools.partial(self._run, number))
        for hook in self._runner.hooks:
            if hasattr(hook, '_swap_ema_parameters'):
                host.patches.wrap(hook, '_swap_ema_parameters', functools.partial(self._swap, hook))
        host.patches.on_undo(self._runs.clear)  # a forked worker must never free an event

    def start_from(self, steps: list[int]) -> None:
        self._runs[:] = [[(step, None)] for step in steps]

    def ran_until(self) -> list[int]:
        """Return for each hook the last step whose effect its state holds."""
        return [
            max(step for step, event in runs if event is None or event.query())
            for runs in self._runs
        ]

    def _run(self, number: int, run: Original, *args: object, **kwargs: object) -> None:
        runs, step, hook = self._runs[number], self._runner.iter + 1, self.hooks[number]
        if step <= runs[-1][0]:
            return
        if not is_averaging(hook):
            run(*args, **kwargs)
            runs[:] = [(step, None)]
        elif not self._host.guard.dropped:
            with self.lock:
                run(*args, **kwargs)
                if self._has_updated():
                    runs[:] = [(step, None)]
                else:  # its kernels may wait behind a collective that never ends
                    runs.append((step, self._accelerator.record_event()))

    def _swap(self, hook: object, run: Original) -> None:
        with self.lock:
            run()
            others = [other for other in self.swapped if other is not hook]
            self.swapped = others if len(others) < len(self.swapped) else [*others, hook]
