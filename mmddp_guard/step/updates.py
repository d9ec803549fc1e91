"""Stands between the gradients and the weights: at the optimizer's and the scaler's doors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
from typing import Any, Callable, Iterator

import torch

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.nonfinite import MOST_OVERFLOWS
from mmddp_guard.patching import Patches

_READ_OVERFLOWS_EVERY = 10  # reading waits for the device


class _Muted(BaseException):
    """Leaves an optimizer's step from inside its closure."""


class Updates:
    """Asks before each update, and knows whether the weights are between two of them.

    Attributes:
        may_update: asked before gradients are used. It may raise, or return False to mute.
        on_begin, on_done: called before and after each update.
        on_endless_overflow: called when the scaler no longer recovers.
        fence: held during an update. Whoever else holds it keeps the weights still.
        is_whole: no update is under way, and none has failed half-way.
    """

    def __init__(self, patches: Patches) -> None:
        self.optimizers: list[Any] = []
        self.may_update: Callable[[], bool] = lambda: True
        self.on_begin: Callable[[], None] = lambda: None
        self.on_done: Callable[[], None] = lambda: None
        self.on_endless_overflow: Callable[[], None] = lambda: None
        self.fence = threading.RLock()
        self.is_whole = True
        self.scaler: Any = None
        self._doors: dict[int, Patches] = {}
        self._active = True
        self._depth = self._scalings = 0
        self._overflows: Any = 0
        self._is_muted = self._is_scaling = False
        patches.on_undo(self._close)
        for kind in torch_compat.scaler_types():
            for name in {'scale', 'unscale_', 'step', 'update'}.intersection(vars(kind)):
                patches.wrap(kind, name, getattr(self, f'_scaler_{name.rstrip("_")}'))

    def follow(self, optimizer: Any) -> None:
        """On the instance, since a scheduler may have bound the class's method already."""
        if not (hasattr(optimizer, 'step') and hasattr(optimizer, '__dict__')) or self._follows(
            optimizer
        ):
            return
        self.optimizers.append(optimizer)
        original = optimizer.step

        @functools.wraps(original)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            if self._active and not self._depth and _has_closure(optimizer, args, kwargs):
                return self._update_with_closure(optimizer, original, args, kwargs)
            return self._update(lambda: original(*args, **kwargs))

        # Schedulers need a real method, and scalers read its signature.
        vars(step)['__wrapped__'] = getattr(type(optimizer), 'step', original)
        door = self._doors[id(optimizer)] = Patches()
        door.set(optimizer, 'step', types.MethodType(step, optimizer))

    def unfollow(self, optimizer: Any) -> None:
        if self._follows(optimizer):
            self.optimizers[:] = [own for own in self.optimizers if own is not optimizer]
            self._doors.pop(id(optimizer)).undo()

    def mute(self) -> None:
        """Until the next step, for a host whose loop updates after a drop all the same."""
        self._is_muted = True

    def _close(self) -> None:
        self._active = False
        while self._doors:
            self._doors.popitem()[1].undo()

    def begin_step(self) -> None:
        self._is_muted = False

    def _follows(self, optimizer: Any) -> bool:
        return any(optimizer is own for own in self.optimizers)

    def _is_allowed(self) -> bool:
        self._is_muted = self._is_muted or not self.may_update()
        return not self._is_muted

    def _update(self, run: Callable[[], Any]) -> Any:
        if self._depth or not self._active:
            return run()
        if not self._is_allowed():
            return None
        with self._updating():
            return run()

    def _update_with_closure(self, optimizer: Any, step: Any, args: Any, kwargs: Any) -> Any:
        """The gradients come only inside the update, so each call of the closure asks again."""
        closure, was_whole = args[0] if args else kwargs.pop('closure'), self.is_whole
        # torch's own optimizers touch no weight before the first call.
        is_untouched = type(optimizer).step.__module__.startswith('torch.optim')

        @functools.wraps(closure)
        def asking(*its_args: Any, **its_kwargs: Any) -> Any:
            nonlocal is_untouched
            is_first, is_untouched = is_untouched, False
            with self._pausing(was_whole) if is_first else contextlib.nullcontext():
                loss = closure(*its_args, **its_kwargs)
                if not self._is_allowed():
                    raise _Muted
            return loss

        if not (is_untouched or self._is_allowed()):
            return None
        with contextlib.suppress(_Muted), self._updating():
            return step(asking, *args[1:], **kwargs) if args else step(closure=asking, **kwargs)

    @contextlib.contextmanager
    def _pausing(self, was_whole: bool) -> Iterator[None]:
        """After an error in here, the weights stay whole."""
        self.is_whole, self._depth = was_whole, self._depth - 1
        self.fence.release()
        try:
            yield
        finally:
            self.fence.acquire()
            self._depth += 1
        self.is_whole = False

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        with self.fence:
            self.on_begin()
            was_whole, self.is_whole = self.is_whole, False
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
            self.is_whole = was_whole
            self.on_done()

    def _scaler_scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            self.scaler = scaler
        return original(scaler, *args, **kwargs)

    def _scaler_unscale(self, original: Any, scaler: Any, optimizer: Any) -> Any:
        if self._depth or self._is_scaling or not self._follows(optimizer) or self._is_allowed():
            original(scaler, optimizer)

    def _scaler_step(
        self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The weights stay whole while the scaler waits for the GPU, which may be for good."""
        if self._depth or not (self._active and self._follows(optimizer)):
            return original(scaler, optimizer, *args, **kwargs)
        if not self._is_allowed():
            return None
        with contextlib.ExitStack() as update:

            def begin() -> None:
                if not self._depth:
                    update.enter_context(self._updating())

            def step(run: Any, *its_args: Any, **its_kwargs: Any) -> Any:
                begin()
                return run(*its_args, **its_kwargs)

            # Anew, since accelerate puts a step of its own in the place of ours.
            patch = Patches()
            update.callback(patch.undo)
            patch.wrap(optimizer, 'step', step)
            self._is_scaling = True
            update.callback(setattr, self, '_is_scaling', False)
            result = original(scaler, optimizer, *args, **kwargs)
            begin()  # after an overflow too, the step is complete
            return result

    def _scaler_update(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_muted:
            return None
        found = torch_compat.overflow_of(scaler, self.optimizers)
        result = original(scaler, *args, **kwargs)
        if found is not None:
            self._scalings += 1
            with torch.no_grad():
                self._overflows = (self._overflows + 1) * found
            is_due = self._scalings % _READ_OVERFLOWS_EVERY == 0
            if is_due and self._overflows.item() >= MOST_OVERFLOWS:
                self.on_endless_overflow()
        return result


def _has_closure(optimizer: Any, args: Any, kwargs: Any) -> bool:
    """Some optimizers take another callable first, such as the model."""
    if not callable((*args, kwargs.get('closure'))[0]):
        return False
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        return not args or list(inspect.signature(type(optimizer).step).parameters)[1:2] == [
            'closure'
        ]
    return False
