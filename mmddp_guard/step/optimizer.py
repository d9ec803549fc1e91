"""Wraps ``optimizer.step`` and ``GradScaler``, so that an update can be checked or left out."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import types
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Tuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors
from mmddp_guard.backend.autograd import GradScaler
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.diagnosis.nonfinite import MOST_OVERFLOWS
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Original, Patches, unpatched
from mmddp_guard.state import Updates
from mmddp_guard.step.losses import PendingValues

if TYPE_CHECKING:
    from mmddp_guard.step.controller import StepController

_READ_OVERFLOWS_EVERY = 5  # each read is of the copy that the one before has started
_Tables = List[Tuple[Dict[str, object], Dict[str, object]]]  # each with a copy of its content
_UNCHECKED = 'a NaN may reach the weights, or stop an optimizer that would have dealt with it'


class _Skipped(BaseException):
    """Leaves an optimizer's step from inside its closure."""


class OptimizerGate:
    """Turns the many ways of making an update into calls of the controller.

    Attributes:
        is_skipping: The optimizer and the scaler do nothing, until the next step begins.
    """

    def __init__(self, updates: Updates, controller: StepController, patches: Patches) -> None:
        self._updates, self._controller = updates, controller
        self._on_start = backend.never_compiled(controller.on_update_start)
        self._on_done = backend.never_compiled(controller.after_update)
        self._on_released = backend.never_compiled(controller.check_averaging)
        self._patches: dict[int, Patches] = {}  # by optimizer
        self._always_steps: object = None
        self._active = True
        self._depth = self._scalings = 0
        self._overflows: Tensor | int = 0
        self._overflows_on_host: PendingValues | None = None
        self.is_skipping = self._is_scaling = False
        patches.on_undo(self._close)
        TorchEvents.scaler.subscribe(patches, Order.STEP, self._on_scaler)
        TorchEvents.unscale_gradients.subscribe(patches, Order.STEP, self._on_unscale_gradients)

    def follow(self, optimizer: Any, always_steps: bool = False) -> None:
        """On the class, as the instance's attributes may be saved and copied.

        Only a ``step`` that the instance has already, as from a scheduler, is replaced there.
        With ``always_steps``, a scaler lets it step although no rank had a loss.
        """
        attributes, kind = getattr(optimizer, '__dict__', {}), type(optimizer)
        if not hasattr(optimizer, 'step') or self._follows(optimizer):
            return
        self._updates.optimizers.append(optimizer)
        self._always_steps = optimizer if always_steps else self._always_steps
        own_patches = self._patches[id(optimizer)] = Patches()

        def of_class(
            original: Original, target: Optimizer, *args: object, **kwargs: object
        ) -> object:
            if target is not optimizer:
                return original(target, *args, **kwargs)
            return self._step(optimizer, functools.partial(original, target), args, kwargs)

        if 'step' not in attributes and inspect.isfunction(
            inspect.getattr_static(kind, 'step', None)
        ):
            own_patches.wrap(kind, 'step', of_class)
            return
        original = optimizer.step

        @functools.wraps(original)
        def step(_: object, *args: object, **kwargs: object) -> object:
            return self._step(optimizer, original, args, kwargs)

        # Schedulers need a real method, and scalers read its signature.
        vars(step)['__wrapped__'] = getattr(kind, 'step', original)
        own_patches.set(optimizer, 'step', types.MethodType(step, optimizer))

    def unfollow(self, optimizer: object) -> None:
        if self._follows(optimizer):
            self._updates.optimizers[:] = [
                own for own in self._updates.optimizers if own is not optimizer
            ]
            self._patches.pop(id(optimizer)).undo()

    def _close(self) -> None:
        self._active, self._overflows_on_host = False, None
        while self._patches:
            self._patches.popitem()[1].undo()

    def _follows(self, optimizer: object) -> bool:
        return any(optimizer is own for own in self._updates.optimizers)

    def _is_allowed(self) -> bool:
        self.is_skipping = self.is_skipping or not self._controller.before_update()
        return not self.is_skipping

    def _step(
        self,
        optimizer: Optimizer,
        step: Original,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if self._depth or not self._active or backend.is_capturing():
            return step(*args, **kwargs)
        if _has_closure(optimizer, args, kwargs):
            return self._update_with_closure(optimizer, step, args, kwargs)
        if not self._is_allowed():
            return None
        if self._controller.queue_check(optimizer):
            with self._updating():
                result = step(*args, **kwargs)
                self._controller.queue_undo()
            self._controller.check_unless_undo_is_queued()
            return result
        if _has_own_step(optimizer) and self._controller.would_refuse(optimizer):
            return self._try_update(optimizer, functools.partial(step, *args, **kwargs))
        with self._checking_gradients(optimizer), self._updating():
            return step(*args, **kwargs)

    def _try_update(self, optimizer: Optimizer, step: Original) -> object:
        """With gradients that are not finite, for a ``step`` that may deal with those itself."""
        parameters = backend.parameters_in(optimizer.param_groups)
        weights, was_whole = [p.detach().clone() for p in parameters], self._updates.is_whole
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
                self._controller.on_update_undone()
                with self._pausing(was_whole):
                    self._controller.check_gradients(optimizer)
        return result

    @contextlib.contextmanager
    def _checking_gradients(self, optimizer: Optimizer) -> Iterator[None]:
        """As late as can be: a wrapper or a hook may skip a NaN, or clear it, by itself."""
        inner = _inner_optimizers(optimizer)
        if not (inner or backend.has_step_pre_hooks(optimizer)):
            self._controller.check_gradients(optimizer)
            yield
            return
        is_whole, earlier = [self._updates.is_whole], _host_state(optimizer, inner)

        def check(target: Optimizer, *_: object) -> None:
            # A wrapper has counted this update, which a checkpoint from in here must not show.
            now = _host_state(optimizer, inner)
            _put_back(earlier)
            try:
                with self._pausing(bool(is_whole) and is_whole.pop()):
                    self._controller.check_gradients(target)
            finally:
                _put_back(now)

        def check_and_step(
            target: Optimizer, step: Original, *args: object, **kwargs: object
        ) -> object:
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

    def _update_with_closure(
        self, optimizer: Optimizer, step: Original, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """The gradients come only inside the update, so each call of the closure asks again."""
        closure, was_whole = args[0] if args else kwargs.pop('closure'), self._updates.is_whole
        # torch's own optimizers touch no weight before the first call. SAM's does, by gradients
        # that it has already.
        is_stock = type(optimizer).step.__module__.startswith('torch.optim')
        is_untouched, has_checked = is_stock or not self._controller.has_new_gradients, False
        groups = () if is_stock else getattr(optimizer, 'param_groups', ())
        parameters = backend.parameters_in(groups)
        marks = backend.edit_marks(parameters)

        @functools.wraps(closure)
        def asking(*its_args: object, **its_kwargs: object) -> object:
            nonlocal is_untouched, has_checked
            is_first, is_untouched = is_untouched and marks == backend.edit_marks(parameters), False
            with self._pausing(was_whole) if is_first else contextlib.nullcontext():
                loss = closure(*its_args, **its_kwargs)
                if not self._is_allowed():
                    raise _Skipped
                if not has_checked:  # later calls may be a line search, which survives a NaN
                    has_checked = True
                    self._controller.check_gradients(optimizer)
            return loss

        if not (is_untouched or self._is_allowed()):
            return None
        with contextlib.suppress(_Skipped), self._updating():
            return step(asking, *args[1:], **kwargs) if args else step(closure=asking, **kwargs)
        return None

    @contextlib.contextmanager
    def _pausing(self, was_whole: bool) -> Iterator[None]:
        """After an error in here, the weights stay whole."""
        self._updates.is_whole, self._depth = was_whole, self._depth - 1
        self._updates.lock.release()
        try:
            yield
        finally:
            self._updates.lock.acquire()
            self._depth += 1
        self._updates.is_whole = False

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        with self._updates.lock:
            self._on_start()
            was_whole, self._updates.is_whole = self._updates.is_whole, False
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
            self._updates.is_whole = was_whole
            self._on_done()
        self._on_released()

    def _on_scaler(self, proceed: Proceed, call: TorchCall) -> object:
        given: tuple[Any, ...] = (*call.args, call.kwargs.get('optimizer'))
        scaler, optimizer = given[:2]
        run = functools.partial(proceed, call)
        if call.name == 'step':
            return self._scaler_step(run, scaler, optimizer)
        if call.name == 'update':
            scale = (*call.args[1:], call.kwargs.get('new_scale'))[0]
            self._updates.given_scale = scale if type(scale) is float else self._updates.given_scale
            return self._scaler_update(run, scaler)
        if call.name == 'scale' and scaler.is_enabled():
            self._updates.scaler = scaler
        is_asked = call.name == 'unscale_' and not (self._depth or self._is_scaling)
        return None if is_asked and self._follows(optimizer) and not self._is_allowed() else run()

    def _on_unscale_gradients(self, proceed: Proceed, call: TorchCall) -> object:
        """``GradScaler.step`` asserts that it saw a gradient. If no rank had a loss, it has not."""
        checks, (_, optimizer, _, found_inf) = proceed(call), call.args[:4]
        is_empty = not checks and optimizer is self._always_steps
        return {found_inf.device: found_inf} if is_empty else checks

    def _scaler_step(self, run: Original, scaler: GradScaler, optimizer: Optimizer) -> object:
        """The weights stay whole while the scaler waits for the GPU, which may be for good."""
        if self._depth or not (self._active and self._follows(optimizer) and scaler.is_enabled()):
            return run()
        if not self._is_allowed():
            return None
        with contextlib.ExitStack() as update:

            def begin() -> None:
                if not self._depth:
                    update.enter_context(self._updating())

            def step(original: Original, *its_args: object, **its_kwargs: object) -> object:
                begin()
                return original(*its_args, **its_kwargs)

            # Anew, since accelerate puts a step of its own in the place of ours.
            patch = Patches()
            update.callback(patch.undo)
            patch.wrap(optimizer, 'step', step)
            self._is_scaling = True
            update.callback(setattr, self, '_is_scaling', False)
            result = run()
            begin()  # after an overflow too, the step is complete
            return result

    def _scaler_update(self, run: Original, scaler: GradScaler) -> object:
        if self.is_skipping:
            return None
        found = backend.overflow_of(scaler, self._updates.optimizers)
        result = run()
        if found is not None:
            self._scalings += 1
            with torch.no_grad():
                self._overflows = overflows = (self._overflows + 1) * found
            if self._scalings % _READ_OVERFLOWS_EVERY == 0:
                earlier, self._overflows_on_host = self._overflows_on_host, PendingValues(overflows)
                is_close = earlier and float(earlier) + _READ_OVERFLOWS_EVERY >= MOST_OVERFLOWS
                if is_close and float(overflows) >= MOST_OVERFLOWS:
                    self._controller.on_endless_overflow()
        return result


@failsafe(_UNCHECKED, lambda _: False)
def _has_own_step(optimizer: Optimizer) -> bool:
    """Not a wrapper, whose inner optimizer shows whether it updates."""
    if not isinstance(optimizer, torch.optim.Optimizer) or _inner_optimizers(optimizer):
        return False
    return not unpatched(type(optimizer).step).__module__.startswith('torch.')


@failsafe(_UNCHECKED, lambda _: [])
def _inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Not ZeRO's, which sees only a shard of the gradients."""
    parts = () if backend.is_zero(optimizer) else getattr(optimizer, '__dict__', {}).values()
    return [part for part in parts if isinstance(part, torch.optim.Optimizer)]


def _host_state(wrapper: Optimizer, inner: list[Optimizer]) -> _Tables:
    tables = [vars(wrapper), *(group for own in inner for group in own.param_groups)]
    return [(table, dict(table)) for table in tables if inner]


def _put_back(state: _Tables) -> None:
    for table, content in state:
        table.update(content)


@failsafe(_UNCHECKED, lambda *_: False)
def _has_closure(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Some optimizers take another callable first, such as the model."""
    if not callable((*args, kwargs.get('closure'))[0]):
        return False
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        return not args or list(inspect.signature(type(optimizer).step).parameters)[1:2] == [
            'closure'
        ]
    return False
