"""Finds every optimizer of the process, and announces each call of its ``step``."""

from __future__ import annotations

import functools
import gc
import inspect
import types
import weakref
from typing import Any

from torch.optim import Optimizer

from mmddp_guard.backend.events import Event, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.backend.fsdp import is_zero
from mmddp_guard.patching import Original, Patches


def all_optimizers() -> list[Optimizer]:
    """Return those that exist. It takes some tens of milliseconds, as torch keeps no list."""
    kinds: list[type] = [Optimizer]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [found for found in gc.get_referrers(*kinds) if issubclass(type(found), Optimizer)]


def inner_optimizers(optimizer: object) -> list[Optimizer]:
    """Return those that a wrapper holds. ZeRO's is left out, as it sees only a shard."""
    parts = () if is_zero(optimizer) else getattr(optimizer, '__dict__', {}).values()
    return [part for part in parts if issubclass(type(part), Optimizer)]


def is_stock(optimizer: object) -> bool:
    """Return whether the optimizer's ``step`` is torch's own."""
    step = getattr(type(optimizer), 'step', None)
    return str(getattr(step, '__module__', '')).startswith('torch.')


class OptimizerSteps(Event[TorchCall, object]):
    """The event of ``optimizer.step``. It keeps no optimizer alive."""

    def __init__(self) -> None:
        super().__init__(lambda patches, _: self._install(patches), is_training=True)
        self._classes: set[type] = set()
        self._methods: weakref.WeakSet[object] = weakref.WeakSet()

    def _install(self, patches: Patches) -> None:
        patches.on_undo(self._classes.clear)
        TorchEvents.optimizer_init.subscribe(patches, Order.STEP, self._on_init)
        for optimizer in all_optimizers():
            self.add(optimizer)

    def _on_init(self, proceed: Proceed, call: TorchCall) -> None:
        proceed(call)
        self.add(call.args[0])

    def add(self, optimizer: Any) -> None:
        """Announce this object's ``step`` too, even if it is no ``Optimizer``.

        The class is patched, as the instance's attributes may be saved and copied. Only a ``step``
        that the instance has already, as from a scheduler, is replaced there.
        """
        kind, attributes = type(optimizer), getattr(optimizer, '__dict__', {})
        is_method = inspect.isfunction(inspect.getattr_static(kind, 'step', None))
        if is_method and 'step' not in attributes:
            self._patch_class(kind)
        elif getattr(attributes.get('step'), '__func__', None) not in self._methods:
            self._patch_instance(optimizer)

    def _announce(self, step: Original, *args: object, **kwargs: object) -> object:
        return self.emit(TorchCall('step', args, kwargs), lambda c: step(*c.args, **c.kwargs))

    def _patch_class(self, kind: type) -> None:
        def step(original: Original, target: object, *args: object, **kwargs: object) -> object:
            if type(target) is not kind:  # a subclass calls super().step()
                return original(target, *args, **kwargs)
            return self._announce(original, target, *args, **kwargs)

        if kind not in self._classes:
            self._classes.add(kind)
            self._patches.wrap(kind, 'step', step)

    def _patch_instance(self, optimizer: Any) -> None:
        original = optimizer.step

        @functools.wraps(original)
        def step(_: object, *args: object, **kwargs: object) -> object:
            return self._announce(lambda _, *a, **k: original(*a, **k), optimizer, *args, **kwargs)

        # Schedulers need a real method, and scalers read its signature.
        vars(step)['__wrapped__'] = getattr(type(optimizer), 'step', original)
        vars(step)['replaced'] = vars(optimizer).get('step')
        optimizer.step = types.MethodType(step, optimizer)
        self._methods.add(step)
        self._patches.on_undo(
            functools.partial(_restore, weakref.ref(optimizer), weakref.ref(step))
        )


def _restore(optimizer: weakref.ref[Any], step: weakref.ref[Any]) -> None:
    """Take our ``step`` off an instance, unless someone else's lies on top of it."""
    attributes, ours = getattr(optimizer(), '__dict__', {}), step()
    if ours is not None and getattr(attributes.get('step'), '__func__', None) is ours:
        del attributes['step']
        if vars(ours)['replaced'] is not None:
            attributes['step'] = vars(ours)['replaced']


optimizer_steps = OptimizerSteps()
