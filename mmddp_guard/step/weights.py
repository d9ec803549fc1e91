"""This rank's parameters and buffers, as the checks and the emergency checkpoint see them."""

from __future__ import annotations

import operator
import platform
import re
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import drift
from mmddp_guard.step import tensors

_AVERAGING_HOOKS = re.compile(r'ddp_comm_hooks\.(default_hooks|powerSGD_hook)$')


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
        # Each rank's forward rescales the rows that it looks up.
        self.local_by_design = [
            f'{name}.weight'.lstrip('.')
            for name, part in self.module.named_modules()
            if isinstance(part, (nn.Embedding, nn.EmbeddingBag)) and part.max_norm is not None
        ]
        self._never_finite.update(self.nonfinite_parameters(), self.nonfinite_buffers())
        named = self.module.named_parameters()
        self._masks = {id(parameter) for name, parameter in named if name in self._never_finite}
        self._parameters = list(self.module.parameters())

    @property
    def are_replicated(self) -> bool:
        return self._ddp is not None and not self.is_sharded

    @property
    def has_own_reduction(self) -> bool:
        """Whether a communication hook may give the ranks different gradients on purpose."""
        hooks = [] if self._ddp is None else torch_compat.comm_hooks(self._ddp)
        return any(not _AVERAGING_HOOKS.search(str(getattr(h, '__module__', ''))) for h in hooks)

    def gradients(self, optimizer: Any = None) -> list[Tensor | None]:
        """The optimizer's, or else the model's. Not of shards, which are wrappers."""
        groups = () if self.is_sharded else getattr(optimizer, 'param_groups', None)
        own = self._parameters if groups is None else [p for g in groups for p in g['params']]
        own = [p for p in own if id(p) not in self._masks] if self._masks else own
        found = map(operator.attrgetter('grad'), own)
        return [gradient for gradient in found if type(gradient) is Tensor]

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.module.parameters()), torch.device('cpu'))

    def trained(self) -> Iterator[Tensor]:
        """The model's, and any others that the optimizers have."""
        yield from self.module.parameters()
        for group in self._groups():
            yield from group['params']

    def nonfinite_parameters(self, on_host: bool = False) -> list[str]:
        """A frozen one is the user's to set, to ``-inf`` too."""
        named = self.module.named_parameters()
        return self._nonfinite(((name, p) for name, p in named if p.requires_grad), on_host)

    def spoilt_parameters(self) -> list[str]:
        """Nor is ``-inf`` in a trained one a reason to stop: it is how logits are pruned."""
        names, named = self.nonfinite_parameters(), dict(self.module.named_parameters())
        return [name for name in names if not bool((named[name] < float('inf')).all())]

    def nonfinite_buffers(self, on_host: bool = False, instead: Any = None) -> list[str]:
        """``instead`` has other values for some of them, by module and name."""
        named = (
            (f'{prefix}.{name}'.lstrip('.'), buffer)
            for prefix, part in self.module.named_modules()
            for name, buffer in {
                **torch_compat.buffer_table(part),
                **(instead or {}).get(part, {}),
            }.items()
        )
        return self._nonfinite(named, on_host)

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
        ignored = {*getattr(self._ddp, 'parameters_to_ignore', ()), *self.local_by_design}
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


class WeightSample:
    """Values from a few parameters. They show a swap through ``.data``, which leaves no mark."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._all = parameters
        self._chosen: list[Tensor] = []
        self._addresses: list[int] = []
        self._views: list[Tensor] = []
        self._values: Tensor | None = None

    def take(self) -> None:
        if not self._chosen or self._addresses != list(map(Tensor.data_ptr, self._chosen)):
            own = [p for p in self._all if p.requires_grad and torch_compat.has_own_data(p)]
            alike = [p for p in own if (p.device, p.dtype) == (own[0].device, own[0].dtype)]
            self._chosen = [p for p in alike[:: max(len(alike) // 8, 1)] if p.numel()]
            self._addresses = list(map(Tensor.data_ptr, self._chosen))
            self._views = [p.detach().as_strided([min(p.numel(), 16)], [1]) for p in self._chosen]
        self._values = torch.cat(self._views) if self._views else None

    def forget(self) -> None:
        self._values = None

    def has_changed(self) -> bool:
        """In most of them: clamping one or two is part of a normal step. Launches no kernel."""
        if self._values is None:
            return False
        earlier = self._values.cpu().split([len(view) for view in self._views])
        changed = [tensors.checksum(a) != tensors.checksum(b) for a, b in zip(self._views, earlier)]
        return 2 * sum(changed) > len(changed)
