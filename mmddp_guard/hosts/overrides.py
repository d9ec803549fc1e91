"""Runs a user's own loss parser on losses that differ between ranks."""

from __future__ import annotations

import functools
import math
from collections import OrderedDict
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.errors import GuardError
from mmddp_guard.guard import Guard
from mmddp_guard.loss_values import TOTAL, as_floating, as_tensor, is_number, present_parts
from mmddp_guard.patching import Patches
from mmddp_guard.tracing.calls import operation_of, tensors_in

_NO_DEFAULT = object()
_COMBINE: dict[str, Any] = {
    'max': torch.max,
    'min': torch.min,
    'product': torch.mul,
    'avg': lambda local, theirs: (local + theirs) / 2,
}

Parse = Callable[[Mapping[str, Any]], Any]


class _KeysDiffer(BaseException):
    """Cancels a parser's collective. It is no ``Exception``, which the parser might catch."""


class OverrideRunner:
    """Gives the parser this rank's own losses wherever that is safe.

    It is not safe for a parser that launches collectives, usually one for each key: they pair up
    only if all ranks have the same keys in the same order. On a step where they do not, such a
    parser gets zeros under the keys that its rank lacks. Those must not change its total, as they
    would in a parser that counts its keys.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._communicates = self._has_run = False
        self._sums_loss_keys = False  # rather than keys of its own choice, such as cls and box

    def run(self, parse: Parse, losses: Mapping[str, object]) -> Any:
        """Run the parser on this rank's losses. Every rank must call it."""
        if backend.default_group() is None:
            return parse(self.in_stock_form(losses))
        local_keys = tuple(key for key, value in losses.items() if present_parts(value))
        keys = self._gather(local_keys) if self._communicates or not self._has_run else {}
        self._has_run = True

        def require_same_keys(*_: object) -> None:
            self._communicates = True
            keys.update(keys or self._gather(local_keys))
            if any(theirs != local_keys for theirs in keys.values()):
                raise _KeysDiffer

        patches = Patches()
        try:
            if self._communicates:
                require_same_keys()
            TorchEvents.collective.listen(patches, Order.HOST, require_same_keys)
            return parse(self.in_stock_form(losses))
        except _KeysDiffer:
            pass
        finally:
            patches.undo()
        return self._run_padded(parse, losses, keys)

    def in_stock_form(self, losses: Mapping[str, object]) -> Mapping[str, object]:
        if names_a_loss(losses):
            self._sums_loss_keys = True
        return stock_form(losses, self._guard.device, self._sums_loss_keys)

    def _gather(self, local_keys: Sequence[str]) -> dict[int, tuple[str, ...]]:
        keys = self._guard.gather_keys(local_keys)
        if any(map(names_a_loss, keys.values())):
            self._sums_loss_keys = True
        return keys

    def _rehearse(self, parse: Parse, losses: Mapping[str, object]) -> object:
        """Return the total without the other ranks, or None. The model's state stays as it was."""
        model, patches = self._guard.model, Patches()
        modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        attributes = [dict(vars(module)) for module in modules]
        buffers = [(module, dict(module._buffers)) for module in modules]
        simulate_peers(patches, Order.HOST, lambda tensor, size: [tensor] * (size - 1))
        try:
            for module, earlier in buffers:
                module._buffers.update({name: _copied(value) for name, value in earlier.items()})
            result = parse(self.in_stock_form({key: _copied(loss) for key, loss in losses.items()}))
        except Exception:  # it reads a key that this rank lacks, so it needs the zero
            return None
        finally:
            patches.undo()
            for (module, earlier), saved in zip(buffers, attributes):
                vars(module).clear()
                vars(module).update(saved)
                module._buffers.update(earlier)
        return result[0] if is_parsed(result) else None

    def _without_zeros(self, total: object, trials: Sequence[object]) -> object:
        if not trials or any(trial is None for trial in trials) or _are_close(*trials):
            return total
        unpadded, padded = trials
        if _are_close(total, padded):  # the collectives serve only the logs
            return unpadded
        raise GuardError(
            f"rank {self._guard.rank} lacks some loss keys, and the total of this model's loss "
            "parser depends both on the number of keys and on the other ranks' values. Make the "
            'model return every key on every rank.'
        )

    def _run_padded(
        self, parse: Parse, losses: Mapping[str, object], keys: Mapping[int, tuple[str, ...]]
    ) -> object:
        holders: dict[str, int] = {}
        for rank in sorted(keys):
            for key in keys[rank]:
                holders[key] = holders.get(key, 0) + 1
        local_keys, zero = set(keys[self._guard.rank]), as_tensor(0, self._guard.device)
        padded = {key: losses[key] if key in local_keys else zero for key in holders}
        absent_everywhere = {key: value for key, value in losses.items() if key not in padded}
        padded.update(absent_everywhere)
        trials = [
            self._rehearse(parse, variant)
            for variant in (losses, padded)
            if local_keys and len(local_keys) < len(holders)
        ]
        result = parse(self.in_stock_form(padded))
        if is_parsed(result):
            result = self._without_zeros(result[0], trials), result[1]
            # The zeros must not count in a key's mean over the ranks.
            log_vars = result[1]
            for key, count in holders.items():
                if key != TOTAL and key in log_vars and count < len(keys):
                    log_vars[key] = log_vars[key] * (len(keys) / count)
        return result


def _copied(value: object) -> Any:
    """Return a copy of a loss with its graph, since a parser may change it in place."""
    if isinstance(value, (list, tuple)):
        return list(map(_copied, value))
    return value.clone() if isinstance(value, Tensor) else value


def _are_close(a: Any, b: Any) -> bool:
    a, b = (float(it.detach() if isinstance(it, Tensor) else it) for it in (a, b))
    return math.isclose(a, b, rel_tol=1e-6) or not math.isfinite(a + b)


def is_parsed(result: object) -> bool:
    """Return whether a parser returned ``(loss, log_vars)``, as the stock ones do."""
    return (
        isinstance(result, tuple)
        and len(result) == 2
        and (isinstance(result[0], Tensor) or is_number(result[0]))
        and isinstance(result[1], dict)
    )


def stock_form(
    losses: Mapping[str, object], device: torch.device, sums_loss_keys: bool
) -> Mapping[str, object]:
    """Return the losses in the form that a stock parser expects.

    Tensors are copied, so that a parser which scales them in place can be run twice.
    """
    form = _StockForm()
    form.device = device
    form.absent = {key: value for key, value in losses.items() if not present_parts(value)}
    for key, value in losses.items():
        if key not in form.absent:
            copy = _map_parts(lambda x: x.clone() if isinstance(x, Tensor) else x, value)
            form[key] = _as_tensors(copy, device) if names_a_loss([key]) else copy
    if not form or (sums_loss_keys and not names_a_loss(form)):
        form[TOTAL] = as_tensor(0, device)  # else the sum is an int, without .item()
    return form


class _StockForm(OrderedDict):  # type: ignore[type-arg]
    """Holds losses so that a loop sees tensors and lists of tensors, and no absent key.

    A parser that asks for an absent key or a metric by name knows what to expect, and gets what
    the model returned.
    """

    absent: Mapping[str, object] = {}
    device = torch.device('cpu')

    def items(self) -> Any:
        return [(key, _as_tensors(self[key], self.device)) for key in self]

    def values(self) -> Any:
        return [value for _, value in self.items()]

    def __missing__(self, key: str) -> object:
        return self.absent[key]

    def pop(self, key: str, default: object = _NO_DEFAULT) -> object:
        if key in self:
            return super().pop(key)
        return self.absent[key] if key in self.absent or default is _NO_DEFAULT else default


def _map_parts(convert: Callable[[object], object], value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [convert(part) for part in present_parts(value)]
    return convert(value)


def _as_tensors(value: object, device: torch.device) -> object:
    """Turn numbers and one-element tensors into float tensors.

    Values of other types stay, as the parser may know them.
    """

    def convert(part: Any) -> object:
        if isinstance(part, Tensor):
            return as_floating(part) if part.numel() == 1 else part
        return as_tensor(part, device) if is_number(part) else part

    return _map_parts(convert, value)


def names_a_loss(keys: Iterable[object]) -> bool:
    return any(TOTAL in str(key) for key in keys)


class FinishedWork:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)

    def wait(self, *_: object, **__: object) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> object:
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future


def simulate_peers(
    patches: Patches, order: Order, others: Callable[[Tensor, int], list[Tensor]]
) -> None:
    """Answer collectives locally, so that they send nothing.

    ``others(tensor, size)`` is what the other ranks would have given.
    """

    def answer(_: Proceed, call: TorchCall) -> FinishedWork:
        operation, (group, *values) = operation_of(call.name), (*call.args, *call.kwargs.values())
        first, second = (tensors_in(value) for value in (*values, None, None)[:2])
        with torch.no_grad():
            if operation in ('all_reduce', 'reduce'):
                combine = _COMBINE.get(backend.reduce_operator(values[1:]), torch.add)
                for tensor in first:
                    tensor.data.copy_(
                        functools.reduce(combine, others(tensor, group.size()), tensor)
                    )
            elif operation in ('all_gather', 'gather') and second:
                parts = [second[0], *others(second[0], group.size())]
                if len(first) == 1:
                    parts = [torch.cat([part.reshape(-1) for part in parts])]
                for output, part in zip(first, parts):
                    if output.numel() == part.numel():
                        output.data.copy_(part.reshape(output.shape))
            elif operation in ('reduce_scatter', 'scatter', 'all_to_all') and first and second:
                flat = torch.cat([part.reshape(-1) for part in second])
                for output in (tensor for tensor in first if tensor.numel() <= flat.numel()):
                    output.data.copy_(flat[: output.numel()].reshape(output.shape))
        return FinishedWork(first)

    TorchEvents.collective.subscribe(patches, order, answer)
