"""Stands between the gradients and the weights: at the optimizer's and the scaler's doors."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
import types
from typing import Any, Callable, Iterator

import torch

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.nonfinite import MOST_OVERFLOWS
from mmddp_guard.patching import Patches, unpatched
from mmddp_guard.step import tensors

_READ_OVERFLOWS_EVERY = 10  # reading waits for the device


class _Muted(BaseException):
    """Leaves an optimizer's step from inside its closure."""


class Updates:
    """Asks before each update, and knows whether the weights are between two of them.

    Attributes:
        may_update: asked before gradients are used. It may raise, or return False to mute.
        check_gradients: given the optimizer that is about to use them. It may raise.
        would_refuse: whether that would raise for gradients that are not finite.
        on_undone: called when an update has been taken back.
        on_begin, on_done: called before and after each update.
        on_endless_overflow: called when the scaler no longer recovers.
        fence: held during an update. Whoever else holds it keeps the weights still.
        is_whole: no update is under way, and none has failed half-way.
    """

    def __init__(self, patches: Patches) -> None:
        self.optimizers: list[Any] = []
        self.may_update: Callable[[], bool] = lambda: True
        self.check_gradients: Callable[[Any], None] = lambda _: None
        self.would_refuse: Callable[[Any], bool] = lambda _: False
        self.on_undone: Callable[[], None] = lambda: None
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
        """On the class, as the instance's attributes may be saved and copied.

        Only a ``step`` that the instance has already, as from a scheduler, is replaced there.
        """
        attributes, kind = getattr(optimizer, '__dict__', {}), type(optimizer)
        if not hasattr(optimizer, 'step') or self._follows(optimizer):
            return
        self.optimizers.append(optimizer)
        door = self._doors[id(optimizer)] = Patches()

        def of_class(original: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            if target is not optimizer:
                return original(target, *args, **kwargs)
            return self._step(optimizer, functools.partial(original, target), args, kwargs)

        if 'step' not in attributes and inspect.isfunction(
            inspect.getattr_static(kind, 'step', None)
        ):
            door.wrap(kind, 'step', of_class)
            return
        original = optimizer.step

        @functools.wraps(original)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            return self._step(optimizer, original, args, kwargs)

        # Schedulers need a real method, and scalers read its signature.
        vars(step)['__wrapped__'] = getattr(kind, 'step', original)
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

    def _step(self, optimizer: Any, step: Any, args: Any, kwargs: Any) -> Any:
        if self._depth or not self._active or torch_compat.is_capturing():
            return step(*args, **kwargs)
        if _has_closure(optimizer, args, kwargs):
            return self._update_with_closure(optimizer, step, args, kwargs)
        if not self._is_allowed():
            return None
        if _has_own_step(optimizer) and self.would_refuse(optimizer):
            return self._try_update(optimizer, functools.partial(step, *args, **kwargs))
        with self._checking_gradients(optimizer), self._updating():
            return step(*args, **kwargs)

    def _try_update(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        """With gradients that are not finite, for a ``step`` that may deal with those itself."""
        parameters = [p for group in optimizer.param_groups for p in group['params']]
        weights, was_whole = [p.detach().clone() for p in parameters], self.is_whole
        state = {key: copy.deepcopy(own) for key, own in optimizer.state.items()}
        tables = [(table, dict(table)) for table in (vars(optimizer), *optimizer.param_groups)]
        with self._updating():
            result = step()
            if not tensors.are_finite(parameters):
                for parameter, earlier in zip(parameters, weights):
                    parameter.data.copy_(earlier)
                _put_back(tables)
                optimizer.state.clear()
                optimizer.state.update(state)
                self.on_undone()
                with self._pausing(was_whole):
                    self.check_gradients(optimizer)
        return result

    @contextlib.contextmanager
    def _checking_gradients(self, optimizer: Any) -> Iterator[None]:
        """As late as can be: a wrapper or a hook may skip a NaN, or clear it, by itself."""
        inner = _inner_optimizers(optimizer)
        if not (inner or torch_compat.has_step_pre_hooks(optimizer)):
            self.check_gradients(optimizer)
            yield
            return
        is_whole, earlier = [self.is_whole], _host_state(optimizer, inner)

        def check(target: Any, *_: Any) -> None:
            # A wrapper has counted this update, which a checkpoint from in here must not show.
            now = _host_state(optimizer, inner)
            _put_back(earlier)
            try:
                with self._pausing(bool(is_whole) and is_whole.pop()):
                    self.check_gradients(target)
            finally:
                _put_back(now)

        def check_and_step(target: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
            check(target)
            return step(*args, **kwargs)

        patches = Patches()
        for part in inner:
            patches.wrap(part, 'step', functools.partial(check_and_step, part))
        if not inner:
            patches.on_undo(optimizer.register_step_pre_hook(check).remove)
        try:
            yield
        finally:
            patches.undo()

    def _update_with_closure(self, optimizer: Any, step: Any, args: Any, kwargs: Any) -> Any:
        """The gradients come only inside the update, so each call of the closure asks again."""
        closure, was_whole = args[0] if args else kwargs.pop('closure'), self.is_whole
        # torch's own optimizers touch no weight before the first call.
        is_untouched = type(optimizer).step.__module__.startswith('torch.optim')

        has_checked = False

        @functools.wraps(closure)
        def asking(*its_args: Any, **its_kwargs: Any) -> Any:
            nonlocal is_untouched, has_checked
            is_first, is_untouched = is_untouched, False
            with self._pausing(was_whole) if is_first else contextlib.nullcontext():
                loss = closure(*its_args, **its_kwargs)
                if not self._is_allowed():
                    raise _Muted
                if not has_checked:  # later calls may be a line search, which survives a NaN
                    has_checked = True
                    self.check_gradients(optimizer)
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
        if self._depth or not (self._active and self._follows(optimizer) and scaler.is_enabled()):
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


def _has_own_step(optimizer: Any) -> bool:
    """Not a wrapper, whose inner optimizer shows whether it updates."""
    if not isinstance(optimizer, torch.optim.Optimizer) or _inner_optimizers(optimizer):
        return False
    return not unpatched(type(optimizer).step).__module__.startswith('torch.')


def _inner_optimizers(optimizer: Any) -> list[Any]:
    parts = getattr(optimizer, '__dict__', {}).values()
    return [part for part in parts if isinstance(part, torch.optim.Optimizer)]


def _host_state(wrapper: Any, inner: list[Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    tables = [vars(wrapper), *(group for own in inner for group in own.param_groups)]
    return [(table, dict(table)) for table in tables if inner]


def _put_back(state: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for table, content in state:
        table.update(content)


def _has_closure(optimizer: Any, args: Any, kwargs: Any) -> bool:
    """Some optimizers take another callable first, such as the model."""
    if not callable((*args, kwargs.get('closure'))[0]):
        return False
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        return not args or list(inspect.signature(type(optimizer).step).parameters)[1:2] == [
            'closure'
        ]
    return False
