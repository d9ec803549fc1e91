"""Tells the listeners when the program saves the model with ``torch.save``."""

from __future__ import annotations

import os
import threading
from typing import Any

from torch import nn

from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.errors import failsafe
from mmddp_guard.step.listener import Listener, Listeners
from mmddp_guard.step.sync.base import SyncContext

_DEEPEST = 4


class SaveWatcher:
    """It looks only at the thread that made the guard, and never at an emergency checkpoint."""

    def __init__(self, context: SyncContext, listeners: Listeners) -> None:
        self._context, self._listeners = context, listeners
        self._owner = os.getpid(), threading.get_ident()
        TorchEvents.save.subscribe(context.patches, Order.STEP, self._on_save)

    def _on_save(self, proceed: Proceed, call: TorchCall) -> object:
        _, args, kwargs = call
        content, target = (*args, *(kwargs.get(name) for name in ('obj', 'f')[len(args) :]))[:2]
        step, is_owner = (
            self._context.progress.step,
            self._owner == (os.getpid(), threading.get_ident()),
        )
        is_users = is_owner and not self._context.stopper.is_publishing
        if not (is_users and step.run and self._holds_the_model(content)):
            return proceed(call)
        self._listeners.emit(Listener.before_save, step)
        result = proceed(call)
        if isinstance(target, (str, os.PathLike)):
            self._listeners.emit(Listener.after_save, step, os.path.abspath(target))
        return result

    @failsafe('weights that are not finite may be saved', lambda *_: False)
    def _holds_the_model(self, content: object) -> bool:
        module = self._context.weights.module
        name = next((name for name, _ in module.named_parameters()), None)
        return name is not None and _holds(content, module, name, _DEEPEST)


def _holds(content: Any, module: nn.Module, name: str, depth: int) -> bool:
    """Return whether the content has the module or its state, without running its code."""
    if issubclass(type(content), nn.Module):
        return any(part is module for part in content.modules())
    return (
        depth > 0
        and issubclass(type(content), dict)
        and any(
            (isinstance(key, str) and f'.{key}'.endswith(f'.{name}'))
            or _holds(part, module, name, depth - 1)
            for key, part in dict.items(content)
        )
    )
