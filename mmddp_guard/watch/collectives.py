"""Sees each collective that Python code launches, just before the launch."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch.distributed as dist

from mmddp_guard import torch_compat
from mmddp_guard.patching import Patches
from mmddp_guard.watch.recorder import Recorder

Listener = Callable[[Any, bool], None]  # (process group, is it a send or a receive)


class CollectiveWatch:
    """Patches the process groups' methods, so it also sees names imported earlier.

    DDP's reducer launches its buckets from C++ and is not seen.
    """

    def __init__(self, patches: Patches, recorder: Recorder | None = None) -> None:
        self.listeners: list[Listener] = []
        if recorder is not None:  # it has patched them already
            recorder.heralds.append(self._tell)
            patches.on_undo(lambda: recorder.heralds.remove(self._tell))
            return
        for name in torch_compat.communication_methods():
            pairwise = name in torch_compat.POINT_TO_POINT
            patches.wrap(dist.ProcessGroup, name, functools.partial(self._launch, pairwise))

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Add a listener for a while. It comes first, and may cancel a launch by raising."""
        self.listeners.insert(0, listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)

    def _launch(self, pairwise: bool, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        self._tell(group, pairwise)
        return original(group, *args, **kwargs)

    def _tell(self, group: Any, pairwise: bool) -> None:
        for listener in self.listeners:
            listener(group, pairwise)
