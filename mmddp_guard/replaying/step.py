"""Runs one captured batch, or a part of it, and tells how it fails."""

from __future__ import annotations

import contextlib
import copy
import inspect
import pdb
import sys
from types import FrameType
from typing import Any, Callable, Mapping, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, nn

from mmddp_guard import backend, loss_values, samples
from mmddp_guard.records.schema import TOTAL, Site
from mmddp_guard.replaying import files
from mmddp_guard.replaying.origin import Tracer

LossesOf = Callable[[Any, Any], object]
INPUT, FORWARD, BACKWARD, EXCEPTION = 'input', 'forward', 'backward', 'exception'


class Fault(NamedTuple):
    """Describes how and where a replayed step fails.

    Two with the same first three fields are the same fault.

    Attributes:
        what: the function, the autograd node, or the type of the exception.
        call, line: by which a further run finds the place again.
    """

    phase: str
    module: Optional[str] = None
    what: str = ''
    call: int = -1
    line: int = 0
    site: Site = Site()
    error: Optional[BaseException] = None

    def is_like(self, other: Fault | None) -> bool:
        return other is not None and self[:3] == other[:3]


class CapturedStep:
    """Runs a captured batch through the model.

    ``losses_of`` gets the model and the batch. By default the model is called with the batch.
    """

    def __init__(
        self,
        kept: Mapping[str, Any],
        model: nn.Module,
        weights: files.StoredWeights,
        losses_of: LossesOf | None,
    ) -> None:
        self._kept, self._model, self._weights, self._losses_of = kept, model, weights, losses_of
        self._device = next(
            (parameter.device for parameter in model.parameters()), torch.device('cpu')
        )
        args, self._keywords = kept['batch'], kept['keywords']
        self._is_call = self._keywords is not None
        self.batch, self.gives_a_loss = args, False
        if self._is_call and self._keywords:
            self.batch = {**dict(enumerate(args)), **self._keywords}
        elif self._is_call and len(args) == 1:
            self.batch, self._is_call = args[0], False
        count = len(kept['names']) or samples.count_in(self.batch)
        self.names: list[str] = kept['names'] or [f'sample {at}' for at in range(count)]

    def select(self, indices: Sequence[int]) -> object:
        return samples.select(self.batch, indices, len(self.names))

    def _total(self, batch: Any) -> Tensor | None:
        if self._losses_of is not None:
            losses = self._losses_of(self._model, batch)
        elif self._is_call and self._keywords:
            args = [batch.pop(key) for key in list(batch) if isinstance(key, int)]
            losses = self._model(*args, **batch)
        elif self._is_call:
            losses = self._model(*batch)
        elif self._keywords is None:  # the loop or its framework has handed the batch over
            losses = _call_with_batch(self._model, batch)
        else:
            losses = self._model(batch)
        losses = losses[0] if isinstance(losses, tuple) and losses else losses
        named = losses if isinstance(losses, Mapping) else {TOTAL: losses}
        tensors = {key: loss for key, loss in named.items() if TOTAL in str(key)} or named
        has_key = named is losses and any(TOTAL in str(key) for key in named)
        # A bare scalar may be an output, which the loop compares with a target of its own.
        self.gives_a_loss = has_key or self._losses_of is not None
        total = sum(loss_values.means_by_key(tensors, 0).values())
        return total if isinstance(total, Tensor) else None

    def run(self, indices: Sequence[int] | None = None, **focus: Any) -> Fault | None:
        """Run forward and backward, and return the fault, or None if all is finite.

        The losses and the gradients are checked.
        """
        batch = copy.deepcopy(self.batch if indices is None else self.select(indices))
        batch = files.moved(batch, self._device)
        self._weights.load_into(self._model)
        backend.set_random_state(self._kept['random'], backend.accelerator_of(self._device))
        tracer = Tracer(self._model, batch, **focus)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.enable_grad())
                for dtype in self._kept['autocast']:
                    stack.enter_context(backend.autocast(self._device, dtype))
                stack.enter_context(tracer.following())
                total = self._total(batch)
            if total is None:
                return None
            if not backend.are_finite([total]):
                return _in_forward(tracer)
            found = tracer.backward(total) if total.requires_grad else None
        except Exception as error:
            module, site = tracer.place_of(error)
            return Fault(EXCEPTION, module, type(error).__name__, site=site, error=error)
        if found is None:
            return None
        (call, line), node = found
        return Fault(BACKWARD, call.module, node, call.number, line, tracer.sites.get(line, Site()))

    def locate(self, fault: Fault) -> Fault:
        """Return ``fault`` with its line, from a second run that traces the guilty call."""
        again = self.run(focus=fault.call) if fault.call > 0 else None
        return again if again is not None and fault.is_like(again) else fault

    def debug(self, fault: Fault) -> None:
        def interact(frame: FrameType) -> None:
            debugger = pdb.Pdb()
            debugger.reset()
            debugger.interaction(frame, None)

        if fault.error is not None:
            pdb.post_mortem(fault.error.__traceback__)
        elif fault.line:
            self.run(focus=fault.call, stop_at=fault.line, on_line=interact)
        else:
            batch, model = self.batch, self._model  # noqa: F841  (for the user to look at)
            interact(sys._getframe())

    def guilty_samples(self, fault: Fault) -> list[int]:
        """Return the samples that cause ``fault`` alone, or else a smallest group that does."""

        def causes_it(indices: list[int]) -> bool:
            # Twice, since BatchNorm may refuse a single sample.
            return fault.is_like(self.run(indices * 2 if len(indices) == 1 else indices))

        everyone = list(range(len(self.names)))
        alone = [at for at in everyone if len(everyone) == 1 or causes_it([at])]
        for at in [] if alone else list(everyone):
            rest = [other for other in everyone if other != at]
            everyone = rest if len(rest) > 1 and causes_it(rest) else everyone
        return alone or everyone


def _call_with_batch(model: Any, batch: Any) -> object:
    """Call the model as Lightning or the Hugging Face Trainer would, or else with the batch."""
    if any(kind.__name__ == 'LightningModule' for kind in type(model).__mro__):
        count = len(inspect.signature(model.training_step).parameters)
        return model.training_step(*(batch, 0)[:count])
    names = list(inspect.signature(model.forward).parameters.values())
    takes_any = any(name.kind is name.VAR_KEYWORD for name in names)
    keys, known = set(samples.fields_of(batch)), {name.name for name in names}
    return model(**batch) if keys & known and (takes_any or keys <= known) else model(batch)


def _in_forward(tracer: Tracer) -> Fault:
    call = tracer.root.origin()
    if call is None:
        return Fault(INPUT)
    site = tracer.sites.get(tracer.bad_line, Site())
    return Fault(FORWARD, call.module, call.function, call.number, tracer.bad_line, site)
