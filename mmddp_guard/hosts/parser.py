"""What the patched loss parsers of both generations share, and how a stock parser is recognised."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections import OrderedDict
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from mmddp_guard import backend, loss_values
from mmddp_guard.guard import Guard
from mmddp_guard.hosts.overrides import OverrideRunner, is_parsed
from mmddp_guard.loss_values import TOTAL
from mmddp_guard.patching import Original, Patches, unpatched

STOCK_MODULES = (
    'mmengine.model.base_model.base_model',
    'mmdet.models.detectors.base',
    'mmseg.models.segmentors.base',
)
# What fingerprint() gives for the parsers of these releases.
_STOCK_FINGERPRINTS = {
    '1ffa54dfaf5b',  # mmdet 2.11 to 2.18
    '35da52ec8974',  # mmdet 2.19 to 2.28
    '6040a2c8af77',  # mmseg 0.14
    '65b623f2c97d',  # mmseg 0.20 to 0.30
    '9006ddd1e170',  # mmengine 0.3 to 0.10
}


class LossParser:
    """Turns a dict of losses into ``(loss, log_vars)``.

    Args:
        guard: The guard to synchronise through. Without one, only this rank's losses count.
    """

    method_name: str

    def __init__(self, guard: Guard | None = None) -> None:
        self.guard = guard
        self._overrides = None if guard is None else OverrideRunner(guard)
        self._in_override = False
        self._lacked_graph = False

    def __call__(self, losses: Mapping[str, object] | None) -> tuple[Tensor, dict[str, object]]:
        raise NotImplementedError

    def install(self, model: nn.Module, patches: Patches, compiled: bool = False) -> None:
        """Replace the stock parser, and wrap each override of it.

        Classes are patched rather than the model, which an EMA hook may copy or pickle.
        """
        for owner in parser_owners(model, self.method_name):
            around = self._replace_stock if is_stock(owner, self.method_name) else self._override
            patches.wrap(
                owner, self.method_name, backend.never_compiled(around) if compiled else around
            )

    def parse_locally(
        self, losses: Mapping[str, object] | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's total and means, as tensors that keep their graph."""
        guard = self.guard
        means = loss_values.means_by_key(losses, 0 if guard is None else guard.rank)
        total = loss_values.total_of(means)
        if guard is None:
            tensors = (value for value in (total, *means.values()) if isinstance(value, Tensor))
            device = next(tensors, torch.empty(0)).device
            loss = loss_values.differentiable(total, device)
        else:
            device, loss = guard.device, self._adopt(guard, total, means)
        log_vars = OrderedDict({TOTAL: loss})
        for key, mean in means.items():
            log_vars.setdefault(key, loss_values.as_tensor(mean, device))
        return loss, log_vars

    def average(self, guard: Guard, log_vars: Mapping[str, Any]) -> dict[str, Any]:
        """Return the means over ranks of what users' code chose to log.

        Only scalars can have one.
        """
        scalars = {
            key: loss_values.as_floating(value).reshape(()) if isinstance(value, Tensor) else value
            for key, value in log_vars.items()
            if isinstance(key, str) and _is_scalar(value)
        }
        lacked_graph, self._lacked_graph = self._lacked_graph, False
        means = guard.average(scalars, lacked_graph)
        others = [(key, value) for key, value in log_vars.items() if key not in scalars]
        return OrderedDict([*means.items(), *others])

    def _is_synchronising(self) -> bool:
        """Return whether all ranks are known to make the current call."""
        return True

    def _logs_of_override(self, guard: Guard, log_vars: dict[str, object]) -> dict[str, object]:
        return log_vars

    def _adopt(self, guard: Guard, total: Any, parts: Mapping[str, Any]) -> Tensor:
        if torch.is_grad_enabled() and not getattr(total, 'requires_grad', False):
            self._lacked_graph = True
        scalars = {k: v for k, v in parts.items() if isinstance(k, str) and _is_scalar(v)}
        return guard.adopt_total(total, scalars)

    def _replace_stock(self, _: object, *args: Any, **kwargs: Any) -> object:
        # A static method in mmseg, an instance method elsewhere.
        return self(kwargs['losses'] if kwargs else args[-1])

    def _override(self, original: Original, *args: object, **kwargs: object) -> object:
        if args and args[-1] is None and not any(isinstance(value, Mapping) for value in args):
            args = (*args[:-1], {})  # a model that returned nothing
        candidates = (*args, *kwargs.values())
        losses = next((value for value in candidates if isinstance(value, Mapping)), None)
        guard = self.guard
        if self._in_override or losses is None or guard is None or self._overrides is None:
            return original(*args, **kwargs)

        def parse(prepared: Mapping[str, object]) -> object:
            return original(
                *(prepared if value is losses else value for value in args),
                **{key: prepared if value is losses else value for key, value in kwargs.items()},
            )

        self._in_override = True
        try:
            if self._is_synchronising():
                result = self._overrides.run(parse, losses)
            else:
                result = parse(self._overrides.in_stock_form(losses))
        finally:
            self._in_override = False
        if not is_parsed(result):
            return result
        return self._adopt(guard, *result), self._logs_of_override(guard, result[1])


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return loss_values.is_number(value)


def parser_owners(model: nn.Module, name: str) -> list[object]:
    """Return the classes and instances that define the method, for the model and inner models."""
    owners: dict[int, object] = {}
    for module in model.modules():
        definers = [owner for owner in (module, *type(module).__mro__) if name in vars(owner)]
        if module is model or any(owner.__module__ in STOCK_MODULES for owner in definers):
            owners.update((id(owner), owner) for owner in definers)
    return list(owners.values())


def is_stock(owner: object, name: str) -> bool:
    """Return whether this definition may be replaced without losing anything.

    Users often edit the toolbox's own source, so the name of its module proves nothing. A parser
    that is not known by its text is run as an override, which is right too, only slower.
    """
    function = unpatched(getattr(owner, name))
    if not inspect.isfunction(function) or hasattr(function, '__wrapped__'):
        return False
    try:
        return fingerprint(inspect.getsource(function)) in _STOCK_FINGERPRINTS
    except OSError:
        return False


def fingerprint(source: str) -> str:
    """Return a digest of a function's text, without its docstring, comments and layout."""
    code = re.sub(r'""".*?"""|#[^\n]*|\s', '', source, flags=re.DOTALL)
    return hashlib.sha256(code.encode()).hexdigest()[:12]
