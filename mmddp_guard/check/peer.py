"""Makes one process look like rank 0 of two, so that models launch their collectives."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mmddp_guard import torch_compat
from mmddp_guard.patching import Patches
from mmddp_guard.watch.calls import operation_of, tensors_in

_COMBINE: dict[str, Any] = {
    'max': torch.max,
    'min': torch.min,
    'product': torch.mul,
    'avg': lambda own, theirs: (own + theirs) / 2,
}


class _Done:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future


def pretend_equal_peers(patches: Patches) -> None:
    """Collectives send nothing, and end as if every rank had given this one's values."""

    def answer(operation: str, _: Any, group: Any, *args: Any, **kwargs: Any) -> _Done:
        values = [*args, *kwargs.values()]
        first, second = (tensors_in(value) for value in (*values, None, None)[:2])
        if operation in ('all_reduce', 'reduce') and torch_compat.reduce_operator(values[1:]) in (
            '',
            'sum',
        ):
            for own in first:
                own.data.mul_(group.size())
        elif operation in ('all_gather', 'gather') and second:
            for output in first:
                output.data.view(-1, second[0].numel()).copy_(second[0].data.reshape(1, -1))
        return _Done(first)

    for method in torch_compat.communication_methods():
        patches.wrap(dist.ProcessGroup, method, functools.partial(answer, operation_of(method)))


class Peer:
    """Rank 1 has the ordinary batch: it adds what this process added when it ran that batch.

    So code that branches on a reduced value takes the branch that it would take in a real job.
    """

    def __init__(self, patches: Patches) -> None:
        self._ordinary: list[Tensor] = []
        self._is_ordinary, self._calls = True, 0
        torch_compat.pretend_two_ranks(patches)
        for method in torch_compat.communication_methods(with_monitored=True):
            patches.wrap(dist.ProcessGroup, method, functools.partial(self._answer, method))

    def begin(self, is_ordinary: bool) -> None:
        self._is_ordinary, self._calls = is_ordinary, 0
        if is_ordinary:
            self._ordinary = []

    def _theirs(self, own: Tensor) -> Tensor:
        if self._is_ordinary:
            self._ordinary.append(own.clone())
        index, self._calls = self._calls, self._calls + 1
        known = self._ordinary[index] if index < len(self._ordinary) else own
        return known if (known.shape, known.dtype) == (own.shape, own.dtype) else own.clone()

    def _answer(self, method: str, _: Any, group: Any, *args: Any, **kwargs: Any) -> _Done:
        operation, values = operation_of(method), [*args, *kwargs.values()]
        first, second = (tensors_in(value) for value in (*values, None, None)[:2])
        with torch.no_grad():
            if operation in ('all_reduce', 'reduce'):
                combine = _COMBINE.get(torch_compat.reduce_operator(values[1:]), torch.add)
                for own in first:
                    own.data.copy_(combine(own, self._theirs(own)))
            elif operation in ('all_gather', 'gather') and second:
                parts = [second[0], self._theirs(second[0])]
                if len(first) == 1:
                    parts = [torch.cat([part.reshape(-1) for part in parts])]
                for output, part in zip(first, parts):
                    if output.numel() == part.numel():
                        output.data.copy_(part.reshape(output.shape))
            elif operation in ('reduce_scatter', 'scatter', 'all_to_all') and first and second:
                flat = torch.cat([part.reshape(-1) for part in second])
                for output in (own for own in first if own.numel() <= flat.numel()):
                    output.data.copy_(flat[: output.numel()].reshape(output.shape))
        return _Done(first)
