"""Wraps ``optimizer.step`` and ``GradScaler``, to ask before each update whether it may run."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
import weakref
from typing import Any, Dict, Iterator, List, Sequence, Tuple

from torch import Tensor
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.backend.optimizers import inner_optimizers, is_stock, optimizer_steps
from mmddp_guard.errors import Protocol, failsafe
from mmddp_guard.patching import Original, Patches
from mmddp_guard.state import Updates, Weights
from mmddp_guard.step.decide import Gradients
from mmddp_guard.step.host_copy import PendingValues
from mmddp_guard.step.record import Progress, StepPhase
from mmddp_guard.step.reporting import Reporter

_Tables = List[Tuple[Dict[str, object], Dict[str, object]]]  # each with a copy of its content
_UNCHECKED = 'a NaN may reach the weights'
_IN_BACKWARD = 'mmddp_guard: an optimizer steps inside backward, so a NaN may reach its weights.'
_gates: weakref.WeakSet[UpdateGate] = weakref.WeakSet()


class UpdateEvents(Protocol):
    """The controller's side of an update, in the order of the calls."""

    @property
    def on_bad_step(self) -> str: ...

    def before_update(self) -> bool: ...

    def may_apply(self, gradients: Gradients, optimizer: object) -> bool: ...

    def count_update(self) -> None: ...

    def after_update(self) -> None: ...


class _Refused(BaseException):
    """Leaves an optimizer's step from inside, as from its closure or its inner optimizer."""


class _Call:
    """One outermost call of ``optimizer.step`` or ``scaler.step``.

    Attributes:
        is_auxiliary: It updates something beside the model, so it is checked but not counted.
        unchecked: The optimizers that may still step in it, and whose gradients are then checked.
        wrapper_state: What the wrappers around those held before the call, such as a count.
        scaled: Under a ``GradScaler``, the check of what has happened since it unscaled.
        writing: Open from the first write to the weights until the call ends.
    """

    def __init__(self, optimizer: object, is_auxiliary: bool) -> None:
        self.unchecked, self.is_auxiliary = [optimizer], is_auxiliary
        self.wrapper_state: _Tables = []
        self.scaled: list[PendingValues] | None = None
        self.writing: contextlib.ExitStack | None = None

    def take(self, optimizer: object) -> bool:
        """Return whether this optimizer is still to be checked, and note that it now is."""
        others = [other for other in self.unchecked if other is not optimizer]
        is_unchecked, self.unchecked = len(others) < len(self.unchecked), others
        return is_unchecked


class UpdateGate:
    """Turns the many ways of making an update into one question: may this optimizer step?

    It asks at the last moment, since a wrapper or a hook may deal with a NaN by itself. That is
    where the host waits for the GPU. The weights count as whole during that wait, so that an
    emergency checkpoint can be saved if the GPU is stuck.
    """

    def __init__(
        self,
        weights: Weights,
        updates: Updates,
        progress: Progress,
        reporter: Reporter,
        events: UpdateEvents,
        patches: Patches,
    ) -> None:
        self._weights, self._updates, self._progress = weights, updates, progress
        self._reporter, self._events = reporter, events
        self._count_update = backend.never_compiled(events.count_update)
        self._after_update = backend.never_compiled(events.after_update)
        self._call: _Call | None = None
        self._unscaled: set[int] = set()  # the optimizers for which the loop has called unscale_
        _gates.add(self)
        patches.on_undo(lambda: _gates.discard(self))
        optimizer_steps.subscribe(patches, Order.STEP, self._on_step)
        TorchEvents.scaler.subscribe(patches, Order.STEP, self._on_scaler)
        TorchEvents.unscale_gradients.subscribe(patches, Order.STEP, self._on_unscale_gradients)

    # Which optimizers the step feeds.

    def _is_fed(self, optimizer: Any) -> bool:
        """Return whether this optimizer applies the step's gradients, and follow it if so."""
        step, updates = self._progress.step, self._updates
        if not (updates.includes(optimizer) or self._is_newly_fed(optimizer)):
            return False
        if step.phase is StepPhase.BACKWARD:
            self._reporter.warn(_IN_BACKWARD, topic=_IN_BACKWARD)
            return False
        if not updates.includes(optimizer):
            updates.adopt(optimizer)
        return True

    def _is_newly_fed(self, optimizer: Any) -> bool:
        """Master weights are not the model's. They count if its backward was the latest."""
        step = self._progress.step
        if inner_optimizers(optimizer):
            return False
        if self._weights.is_trained_by(optimizer):
            return step.has_backward or step.is_open  # a closure's backward is yet to come
        is_anothers = any(
            gate._updates.includes(optimizer) or gate._weights.is_trained_by(optimizer)
            for gate in _gates
        )
        return step.backward_is_latest and not is_anothers

    # optimizer.step

    def _on_step(self, proceed: Proceed, torch_call: TorchCall) -> object:
        optimizer, call = torch_call.args[0], self._call
        if call is not None:
            is_checked = call.take(optimizer)
            return self._step(call, proceed, torch_call) if is_checked else proceed(torch_call)
        if not self._is_fed(optimizer):
            return proceed(torch_call)
        with self._outermost_call(optimizer):
            if not _has_closure(torch_call):
                self._require(self._may_begin(optimizer))
            return self._on_step(proceed, torch_call)
        return None

    @contextlib.contextmanager
    def _outermost_call(self, optimizer: object) -> Iterator[_Call]:
        updates, was_whole = self._updates, self._updates.is_whole
        call = self._call = _Call(optimizer, not updates.includes(optimizer))
        try:
            yield call
            if call.is_auxiliary:
                return
            self._begin_writing(call)  # a step that wrote nothing, as after an overflow, counts too
            updates.finish(optimizer, was_whole)
            self._count_update()
        except _Refused:
            self._refuse_for_other_models(optimizer)
            return
        except BaseException:
            if self._events.on_bad_step == 'skip':  # a step that is dropped from inside a closure
                _put_back(call.wrapper_state)
            raise
        finally:
            self._call = None
            if call.writing is not None:
                call.writing.close()
        self._after_update()

    def _may_begin(self, optimizer: object) -> bool:
        if self._updates.includes(optimizer):
            return self._events.before_update()
        step = self._progress.step
        ends_dropped_window = step.in_dropped_window and step.phase is StepPhase.AGREED
        return not (step.was_rolled_back or ends_dropped_window)

    def _refuse_for_other_models(self, optimizer: object) -> None:
        """Drop the step of each other model that this optimizer trains, whose gate is not asked."""
        for gate in _gates:
            is_waiting = gate._call is None and gate._updates.includes(optimizer)
            if gate is not self and is_waiting and gate._events.before_update():
                gate._events.may_apply(Gradients.NONFINITE, optimizer)

    def _begin_writing(self, call: _Call) -> None:
        if call.writing is None and not call.is_auxiliary:
            call.writing = contextlib.ExitStack()
            call.writing.enter_context(self._updates.lock)
            self._updates.is_whole = False

    def _require(self, is_allowed: bool) -> None:
        if not is_allowed:
            raise _Refused

    def _ask(self, call: _Call, optimizer: object, gradients: Gradients | None = None) -> None:
        """Check the gradients and ask the controller. It returns only if the update may run."""
        # A wrapper has counted this update, which a checkpoint or a drop must not show.
        counted = [(table, dict(table)) for table, _ in call.wrapper_state]
        _put_back(call.wrapper_state)
        gradients = gradients or self._read_gradients(call, optimizer)
        self._require(self._events.may_apply(gradients, optimizer))
        _put_back(counted)
        self._begin_writing(call)

    def _step(self, call: _Call, proceed: Proceed, torch_call: TorchCall) -> object:
        optimizer = torch_call.args[0]
        inner = inner_optimizers(optimizer)
        if inner:
            groups = (group for part in inner for group in part.param_groups)
            call.wrapper_state += [(table, dict(table)) for table in (vars(optimizer), *groups)]
        if _has_closure(torch_call):
            return self._step_with_closure(call, proceed, torch_call)
        if inner:
            call.unchecked += inner
            return proceed(torch_call)
        if backend.has_step_pre_hooks(optimizer):
            with optimizer.register_step_pre_hook(lambda *_: self._ask(call, optimizer)):
                return proceed(torch_call)
        gradients = self._read_gradients(call, optimizer)
        may_handle_nan = isinstance(optimizer, Optimizer) and not is_stock(optimizer)
        if (
            gradients is Gradients.NONFINITE
            and may_handle_nan
            and self._events.on_bad_step == 'stop'
        ):
            return self._try_step(call, optimizer, functools.partial(proceed, torch_call))
        self._ask(call, optimizer, gradients)
        return proceed(torch_call)

    def _try_step(self, call: _Call, optimizer: Optimizer, step: Original) -> object:
        """Run a user's own ``step`` on a NaN, which it may skip. Undo the step if it does not."""
        parameters, updates = backend.parameters_in(optimizer.param_groups), self._updates
        weights, was_whole = [p.detach().clone() for p in parameters], updates.is_whole
        state = {key: copy.deepcopy(values) for key, values in optimizer.state.items()}
        tables = [(table, dict(table)) for table in (vars(optimizer), *optimizer.param_groups)]
        with updates.lock:
            updates.is_whole = False
            result = step()
            is_handled = backend.are_finite(parameters)
            if not is_handled:
                for parameter, earlier in zip(parameters, weights):
                    parameter.data.copy_(earlier)
                _put_back(tables)
                optimizer.state.clear()
                optimizer.state.update(state)
                updates.marks.note()
            updates.is_whole = was_whole
        self._ask(call, optimizer, Gradients.FINITE if is_handled else Gradients.NONFINITE)
        return result

    def _step_with_closure(self, call: _Call, proceed: Proceed, torch_call: TorchCall) -> object:
        """Run an update whose gradients come only inside it, and ask after the closure."""
        (optimizer, *args), kwargs = torch_call.args, torch_call.kwargs
        closure, step = args[0] if args else kwargs['closure'], self._progress.step
        # torch's optimizers touch no weight before the first call. SAM's does.
        groups = () if is_stock(optimizer) else getattr(optimizer, 'param_groups', ())
        parameters = backend.parameters_in(groups)
        if parameters and step.has_backward and not (step.has_updated or step.was_rolled_back):
            self._require(self._may_begin(optimizer))
            self._ask(call, optimizer)
        marks, calls = backend.edit_marks(parameters), 0

        @functools.wraps(closure)
        def asking(*its_args: object, **its_kwargs: object) -> object:
            nonlocal calls
            # A wrapper that has counted this update has begun it, so no checkpoint may be saved.
            if call.writing is None and (
                _has_changed(call.wrapper_state) or marks != backend.edit_marks(parameters)
            ):
                self._begin_writing(call)
            if call.writing is None:
                self._call = None  # so another optimizer that steps in there is checked
            try:
                loss = closure(*its_args, **its_kwargs)
            finally:
                self._call = call
            self._require(self._may_begin(optimizer))
            calls += 1
            if calls == 1:  # later calls may be a line search, which survives a NaN
                self._ask(call, optimizer)
            return loss

        if args:
            return proceed(torch_call._replace(args=(optimizer, asking, *args[1:])))
        return proceed(torch_call._replace(kwargs={**kwargs, 'closure': asking}))

    # The one read of the gradients.

    @failsafe(_UNCHECKED, lambda *_: [])
    def _start_check(self, optimizer: object) -> list[PendingValues]:
        optimizers = [optimizer]
        if self._events.on_bad_step == 'skip' and not self._progress.step.has_updated:
            # Once the first optimizer has stepped, it is too late to drop the step for another's.
            optimizers += [None, *self._updates.optimizers, *self._updates.auxiliary]
        gradients = self._weights.gradients(optimizers)
        return list(map(PendingValues, backend.finite_witnesses(gradients, may_rewrite=True)))

    def _read_gradients(self, call: _Call, optimizer: object) -> Gradients:
        """Wait for the GPU, unless a ``GradScaler`` has just done so."""
        if self._events.on_bad_step == 'warn':
            return Gradients.UNCHECKED
        check = self._start_check(optimizer) if call.scaled is None else call.scaled
        if call.scaled is not None and backend.unscales_by_itself(optimizer):
            overflow = getattr(optimizer, 'found_inf', None)
            if not isinstance(overflow, Tensor):  # old torch hands it the scaler instead
                return Gradients.UNCHECKED
            if float(PendingValues(overflow)):
                return Gradients.OVERFLOW
        if not _are_finite(check):
            return Gradients.NONFINITE
        return Gradients.OVERFLOW if self._model_will_overflow(call) else Gradients.FINITE

    def _model_will_overflow(self, call: _Call) -> bool:
        """Look ahead for an auxiliary optimizer that steps first, under a ``GradScaler``.

        Its gradients are not averaged, so it may overflow on one rank alone. The ranks agree on
        the model's gradients only.
        """
        is_first = call.is_auxiliary and not self._progress.step.has_updated
        return is_first and call.scaled is not None and not _are_finite(self._start_check(None))

    # GradScaler

    def _on_scaler(self, proceed: Proceed, torch_call: TorchCall) -> object:
        given: tuple[Any, ...] = (*torch_call.args, torch_call.kwargs.get('optimizer'))
        scaler, optimizer = given[:2]
        run = functools.partial(proceed, torch_call)
        if not scaler.is_enabled():
            return run()
        if torch_call.name == 'scale':
            self._updates.note_scaling(scaler)
        elif torch_call.name == 'step':
            return self._on_scaler_step(run, optimizer)
        elif torch_call.name == 'update':
            self._unscaled.clear()
            self._updates.note_new_scale((*given[1:-1], torch_call.kwargs.get('new_scale'))[0])
            if self._progress.step.was_rolled_back:
                return None
        elif self._call is None and self._is_fed(optimizer):  # unscale_
            if not self._may_begin(optimizer):
                return None
            self._unscaled.add(id(optimizer))
        return run()

    def _on_scaler_step(self, run: Original, optimizer: object) -> object:
        if self._call is not None:  # a wrapper of the optimizer calls the scaler, as accelerate's
            is_ours = any(optimizer is other for other in self._call.unchecked)
            return self._scaler_step(self._call, run, optimizer) if is_ours else run()
        if not self._is_fed(optimizer):
            return run()
        with self._outermost_call(optimizer) as call:
            self._require(self._may_begin(optimizer))
            return self._scaler_step(call, run, optimizer)
        return None

    def _scaler_step(self, call: _Call, run: Original, optimizer: object) -> object:
        # The scaler has looked for an overflow as it unscaled. Clipping may have made a NaN since.
        needs_check = id(optimizer) in self._unscaled and self._events.on_bad_step != 'warn'
        call.scaled = self._start_check(optimizer) if needs_check else []

        def step(original: Original, *args: object, **kwargs: object) -> object:
            torch_call = TorchCall('step', (optimizer, *args), kwargs)
            return self._on_step(lambda c: original(*c.args[1:], **c.kwargs), torch_call)

        patch = Patches()
        patch.wrap(optimizer, 'step', step)  # accelerate has put a step of its own in our place
        try:
            result = run()
        finally:
            patch.undo()
        if call.take(optimizer):  # the scaler has not called it
            self._ask(call, optimizer, Gradients.OVERFLOW)
        return result

    def _on_unscale_gradients(self, proceed: Proceed, call: TorchCall) -> object:
        """Let a step pass in which no rank had a loss, where ``GradScaler`` would assert."""
        checks, (_, optimizer, _, found_inf) = proceed(call), call.args[:4]
        is_empty = not checks and optimizer is self._updates.given_optimizer
        return {found_inf.device: found_inf} if is_empty else checks


def _are_finite(witnesses: Sequence[PendingValues]) -> bool:
    return all(map(math.isfinite, reversed(witnesses)))  # after the last, none needs a wait


def _has_changed(state: _Tables) -> bool:
    return any(table.get(key) is not content[key] for table, content in state for key in content)


def _put_back(state: _Tables) -> None:
    for table, content in state:
        table.update(content)


@failsafe(_UNCHECKED, lambda _: False)
def _has_closure(call: TorchCall) -> bool:
    """Return whether ``step`` is given a closure. Some take another callable, such as the model."""
    optimizer, *args = call.args
    if not callable((*args, call.kwargs.get('closure'))[0]):
        return False
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        names = list(inspect.signature(type(optimizer).step).parameters)
        return not args or names[1:2] == ['closure']
    return False
