"""This rank's parameters and buffers, as the checks and the emergency checkpoint see them."""

from __future__ import annotations

import platform
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import drift
from mmddp_guard.step import tensors


class Weights:
    """What is not finite from the start, such as a mask or an observer's bound, is meant to be.

    Attributes:
        is_sharded: a wrapper other than DDP decides what each rank holds.
        are_replicated: every rank must hold the same parameters.
    """

    def __init__(self, wrapper: Any, optimizers: Sequence[Any], is_sharded: bool) -> None:
        self._ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        has_inner = isinstance(wrapper, (DistributedDataParallel, nn.DataParallel))
        self.module = nn.Module() if is_sharded else wrapper.module if has_inner else wrapper
        self.is_sharded, self._optimizers = is_sharded, optimizers
        ddp, named = self._ddp, self.module.named_parameters()
        self._reduced = {name for name, p in named if ddp and torch_compat.is_reduced(ddp, name, p)}
        self._never_finite: set[str] = set()
        self._never_finite.update(self.nonfinite_parameters(), self.nonfinite_buffers())

    @property
    def are_replicated(self) -> bool:
        averages_later = any('LocalSGD' in type(own).__name__ for own in self._optimizers)
        return self._ddp is not None and not self.is_sharded and not averages_later

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.module.parameters()), torch.device('cpu'))

    def trained(self) -> Iterator[Tensor]:
        """The model's, and any others that the optimizers have."""
        yield from self.module.parameters()
        for group in self._groups():
            yield from group['params']

    def nonfinite_parameters(self, on_host: bool = False) -> list[str]:
        return self._nonfinite(self.module.named_parameters(), on_host)

    def nonfinite_buffers(self, on_host: bool = False) -> list[str]:
        return self._nonfinite(self.module.named_buffers(), on_host)

    def _nonfinite(self, named: tensors.Named, on_host: bool) -> list[str]:
        checked = ((name, tensor) for name, tensor in named if name not in self._never_finite)
        return tensors.nonfinite_names(checked, on_host)

    def fingerprint(self, with_frozen: bool = False) -> int:
        shared = self._shared()
        return tensors.fingerprint(pair for pair in shared if with_frozen or pair[1].requires_grad)

    def account(self, updates: int, local_updates: int) -> drift.Weights:
        parameters = {
            name: (tensors.checksum(p), p.detach().abs().double().sum().item(), self._role(name, p))
            for name, p in self._shared()
        }
        settings = [
            f'{key} = {value!r}' + f' in group {index}' * bool(index)
            for index, group in enumerate(self._groups())
            for key, value in group.items()
            if isinstance(value, (int, float, tuple))
        ]
        return drift.Weights(parameters, self._hardware(), settings, updates, local_updates)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for own in self._optimizers for group in getattr(own, 'param_groups', ())]

    def _shared(self) -> list[tuple[str, Tensor]]:
        ignored = getattr(self._ddp, 'parameters_to_ignore', ())
        named = self.module.named_parameters()
        return [(n, p) for n, p in named if n not in ignored and torch_compat.has_own_data(p)]

    def _role(self, name: str, parameter: Tensor) -> str:
        if name in self._reduced:
            return drift.REDUCED
        return drift.UNREDUCED if parameter.requires_grad else drift.FROZEN

    def _hardware(self) -> str:
        if self.device.type == 'cuda':
            return f'{torch.cuda.get_device_name(self.device)}, torch {torch.__version__}'
        return f'{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}'
