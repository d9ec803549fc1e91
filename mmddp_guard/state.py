"""What the parts of a step share: where training stands, the optimizers, and the weights."""

from __future__ import annotations

import math
import operator
import re
import threading
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors
from mmddp_guard.backend.autograd import GradScaler
from mmddp_guard.diagnosis import drift
from mmddp_guard.records.schema import Batch

_AVERAGING_HOOKS = re.compile(r'ddp_comm_hooks\.(default_hooks|powerSGD_hook)$')


class Step(NamedTuple):
    """Where something happened, for what is only learnt a few steps later."""

    number: int
    run: int
    label: str
    batch: Batch
    is_inside: bool


class Progress:
    """Where training stands.

    Attributes:
        steps: the latest step's number, as messages show it.
        steps_run: the steps begun under this guard.
        updated_at: the step of the latest update, or 0.
        local_updates: the updates that no reduction of gradients came before.
        is_local: the latest update was one of them.
        fits: the collectives just ahead of the coming update are known to fit the peers'.
        is_verified: that held for the latest update.
    """

    def __init__(self) -> None:
        self.steps = self.steps_run = 0
        self.updates = self.local_updates = self.updated_at = 0
        self.in_step = self.is_local = False
        self.fits = self.is_verified = True
        self.batch = Batch(0)
        self._reductions: int | None = 0

    @property
    def label(self) -> str:
        detail = self.batch.detail
        return f'step {self.steps} ({detail})' if detail else f'step {self.steps}'

    @property
    def when(self) -> str:
        return f'{"at" if self.in_step else "after"} {self.label}'

    @property
    def now(self) -> Step:
        label = self.label if self.in_step else f'a batch after step {self.steps}'
        return Step(self.steps, self.steps_run, label, self.batch, self.in_step)

    def begin_step(self, detail: str) -> None:
        self.steps += 1
        self.steps_run += 1
        self.in_step, self.batch = True, Batch(self.steps, str(detail)[:200])

    def note_update(self, reductions: int | None) -> None:
        """``reductions`` is the count so far, where it is known. A step counts once."""
        if self.updated_at != self.steps or not self.steps:
            self.is_local = reductions is not None and reductions == self._reductions
            self.updates += 1
            self.local_updates += self.is_local
        self.is_verified = self.fits
        self.updated_at, self._reductions = self.steps, reductions


class Updates:
    """The optimizers that the guard follows, and whether the weights are between two updates.

    Attributes:
        scaler: The ``GradScaler``, once it has scaled a loss.
        given_scale: The latest that the program has passed to its ``update``, or 0.
        lock: Held during an update. Whoever else holds it keeps the weights still.
        is_whole: No update is under way, and none has failed half-way.
    """

    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self.scaler: GradScaler | None = None
        self.given_scale = 0.0
        self.lock, self.is_whole = threading.RLock(), True


class Weights:
    """What is not finite from the start, such as a mask or an observer's bound, is meant to be.

    Attributes:
        is_sharded: a wrapper other than DDP decides what each rank holds.
        has_units: that wrapper is FSDP2, whose shards can be read.
        are_replicated: every rank must hold the same parameters.
    """

    def __init__(self, wrapper: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        is_sharded = backend.is_sharded(wrapper)
        self.ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        has_inner = isinstance(wrapper, (DistributedDataParallel, nn.DataParallel))
        inner = cast(nn.Module, wrapper.module) if has_inner else wrapper
        self.has_units = bool(backend.fsdp_units(wrapper))
        self.module = nn.Module() if is_sharded and not self.has_units else inner
        self.is_sharded, self._optimizers = is_sharded, optimizers
        ddp, named = self.ddp, self.module.named_parameters()
        self._reduced = {name for name, p in named if ddp and backend.is_reduced(ddp, name, p)}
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
        self.is_on_device = any(map(backend.is_on_device, self._parameters[:1]))

    @property
    def are_replicated(self) -> bool:
        return self.ddp is not None and not self.is_sharded

    @property
    def has_own_reduction(self) -> bool:
        """Whether a communication hook may give the ranks different gradients on purpose."""
        hooks = [] if self.ddp is None else backend.comm_hooks(self.ddp)
        return any(not _AVERAGING_HOOKS.search(str(getattr(h, '__module__', ''))) for h in hooks)

    def gradients(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        """The optimizer's, or else the model's. Under FSDP2, this rank's shards of them."""
        is_opaque = self.is_sharded and not self.has_units
        groups = () if is_opaque else getattr(optimizer, 'param_groups', None)
        own = self._parameters if groups is None else backend.parameters_in(groups)
        own = [p for p in own if id(p) not in self._masks] if self._masks else own
        found = map(operator.attrgetter('grad'), own)
        return backend.plain_tensors(map(backend.local_part, found) if self.has_units else found)

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.module.parameters()), torch.device('cpu'))

    @property
    def accelerator(self) -> backend.Accelerator:
        return backend.accelerator_of(self.device)

    def trained(self) -> Iterator[Tensor]:
        """The model's, and any others that the optimizers have."""
        yield from self.module.parameters()
        for group in self._groups():
            yield from group['params']

    def nonfinite_parameters(self, on_host: bool = False) -> list[str]:
        """A frozen one is the user's to set, to ``-inf`` too."""
        named = self.module.named_parameters()
        trained = ((name, backend.local_part(p)) for name, p in named if p.requires_grad)
        return self._nonfinite(trained, on_host)

    def diverged_parameters(self) -> list[str]:
        """Nor is ``-inf`` in a trained one a reason to stop: it is how logits are pruned."""
        names, named = self.nonfinite_parameters(), dict(self.module.named_parameters())
        return [name for name in names if not (backend.local_part(named[name]) < math.inf).all()]

    def nonfinite_buffers(
        self, on_host: bool = False, instead: Mapping[nn.Module, Mapping[str, Tensor]] | None = None
    ) -> list[str]:
        """``instead`` has other values for some of them, by module and name."""
        named = (
            (f'{prefix}.{name}'.lstrip('.'), buffer)
            for prefix, part in self.module.named_modules()
            for name, buffer in {
                **backend.buffer_table(part),
                **(instead or {}).get(part, {}),
            }.items()
        )
        return self._nonfinite(named, on_host)

    def _nonfinite(self, named: tensors.Named, on_host: bool) -> list[str]:
        checked = ((name, tensor) for name, tensor in named if name not in self._never_finite)
        return tensors.nonfinite_names(checked, on_host)

    def fingerprint(self, with_frozen: bool = False, only_reduced: bool = False) -> int:
        shared = (pair for pair in self._shared() if pair[0] in self._reduced or not only_reduced)
        return tensors.fingerprint(pair for pair in shared if with_frozen or pair[1].requires_grad)

    def reduced_groups(self) -> dict[str, dict[str, object]]:
        """The optimizers' groups that DDP reduces, by a name that is the same on every rank."""
        names = {id(p): name for name, p in self.module.named_parameters() if name in self._reduced}
        found = {}
        for index, group in enumerate(self._groups()):
            first = next(filter(None, map(names.get, map(id, group['params']))), None)
            found.update({} if first is None else {f'group {index} ({first})': group})
        return found

    def unreduced_parameters(self) -> dict[str, Tensor]:
        """Those of the optimizers that this DDP neither reduces nor was told to ignore."""
        names = {id(p): name for name, p in self.module.named_parameters()}
        meant = {*getattr(self.ddp, 'parameters_to_ignore', ()), *self._reduced}
        found = {}
        for number, group in enumerate(self._groups()):
            for at, own in enumerate(group['params']):
                outside = f'outside the model.param_groups[{number}][{at}] of {list(own.shape)}'
                name = names.get(id(own), outside)
                is_trained = own.requires_grad and backend.has_own_data(own)
                if name not in meant and is_trained:
                    found[name] = own
        return found

    def local_norm_statistics(self, most: int) -> tuple[tuple[float, float], ...]:
        """Equally many channels of each BatchNorm that trains. Empty if DDP broadcasts them."""
        parts = [] if self.ddp is None else backend.ddp_parts(self.ddp)
        layers = [
            layer
            for layer in self.module.modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
            and not isinstance(layer, nn.SyncBatchNorm)
            and backend.has_own_data(layer.running_mean)
            and bool(layer.num_batches_tracked)
        ]
        if not (layers and parts) or backend.broadcasts_buffers(parts[0]):
            return ()
        each = max(most // len(layers), 1)
        pairs = [torch.stack([own.running_mean, own.running_var], 1)[:each] for own in layers]  # type: ignore[list-item]
        return tuple(map(tuple, torch.cat([pair.float() for pair in pairs]).tolist()))

    def summary(self, updates: int, local_updates: int) -> drift.WeightSummary:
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
        hardware = f'{self.accelerator.name()}, torch {torch.__version__}'
        return drift.WeightSummary(parameters, hardware, settings, updates, local_updates)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for own in self._optimizers for group in getattr(own, 'param_groups', ())]

    def _shared(self) -> list[tuple[str, Tensor]]:
        ignored = {*getattr(self.ddp, 'parameters_to_ignore', ()), *self.local_by_design}
        named = self.module.named_parameters()
        return [(n, p) for n, p in named if n not in ignored and backend.has_own_data(p)]

    def _role(self, name: str, parameter: Tensor) -> str:
        if name in self._reduced:
            return drift.REDUCED
        return drift.UNREDUCED if parameter.requires_grad else drift.FROZEN


class TrainingState(NamedTuple):
    weights: Weights
    updates: Updates
    progress: Progress
