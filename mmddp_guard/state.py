"""What training changes, as the guard sees it: the weights, and the optimizers that update them."""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
import re
import threading
import time
import weakref
from typing import Any, Iterable, Iterator, Mapping, Sequence, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors
from mmddp_guard.backend.autograd import GradScaler
from mmddp_guard.backend.optimizers import inner_optimizers, optimizer_steps
from mmddp_guard.errors import failsafe

_AVERAGING_HOOKS = re.compile(r'ddp_comm_hooks\.(default_hooks|powerSGD_hook)$')
_gradient_of = operator.attrgetter('grad')


class Weights:
    """The model's parameters and buffers.

    Tensors that start out non-finite, such as masks, are not checked.

    Attributes:
        is_sharded: A wrapper other than DDP decides what each rank holds.
        has_units: That wrapper is FSDP2, whose shards can be read.
        reduced: The names of the parameters that DDP reduces.
        local_by_design: Those of embeddings whose rows each rank's forward rescales.
    """

    def __init__(self, wrapper: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.wrapper, self.is_sharded = wrapper, backend.is_sharded(wrapper)
        self.ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        has_inner = isinstance(wrapper, (DistributedDataParallel, nn.DataParallel))
        inner = cast(nn.Module, wrapper.module) if has_inner else wrapper
        self.has_units = bool(backend.fsdp_units(wrapper))
        self.module = nn.Module() if self.is_sharded and not self.has_units else inner
        self._optimizers = optimizers
        ddp, named = self.ddp, dict(self.module.named_parameters())
        self.parameters = list(named.values())
        self.reduced = {n for n, p in named.items() if ddp and backend.is_reduced(ddp, n, p)}
        self.local_by_design = [
            f'{name}.weight'.lstrip('.')
            for name, part in self.module.named_modules()
            if isinstance(part, (nn.Embedding, nn.EmbeddingBag)) and part.max_norm is not None
        ]
        self._never_finite: set[str] = set()
        self._never_finite.update(self.nonfinite_parameters(), self.nonfinite_buffers())
        self._masks = {id(named[name]) for name in self._never_finite.intersection(named)}

    @property
    def are_replicated(self) -> bool:
        """Whether every rank must hold the same parameters."""
        return self.ddp is not None and not self.is_sharded

    @property
    def has_equal_gradients(self) -> bool:
        """Whether DDP averages them. A user's communication hook may keep them local on purpose."""
        hooks = [] if self.ddp is None else backend.comm_hooks(self.ddp)
        modules = (str(getattr(hook, '__module__', '')) for hook in hooks)
        return self.are_replicated and all(map(_AVERAGING_HOOKS.search, modules))

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.module.parameters()), torch.device('cpu'))

    @property
    def accelerator(self) -> backend.Accelerator:
        return backend.accelerator_of(self.device)

    def gradients(self, optimizers: Sequence[object]) -> list[Tensor]:
        """Return these optimizers' gradients, or their shards. None stands for the whole model."""
        if self.is_sharded and not self.has_units:
            return []
        groups = [getattr(optimizer, 'param_groups', None) for optimizer in optimizers]
        lists = [self.parameters if g is None else backend.parameters_in(g) for g in groups]
        parameters: Iterable[Tensor] = lists[0]
        if len(lists) > 1 or self._masks:
            joined = list(itertools.chain(*lists))
            by_identity = dict(zip(map(id, joined), joined))
            for mask in self._masks:
                by_identity.pop(mask, None)
            parameters = by_identity.values()
        found = map(_gradient_of, parameters)
        return backend.plain_tensors(map(backend.local_part, found) if self.has_units else found)

    def first_gradient(self) -> Tensor | None:
        """Return the gradient of the first parameter that has one, which backward reaches last."""
        having = (p for p in backend.with_gradient(self.parameters) if id(p) not in self._masks)
        return next((backend.local_part(parameter.grad) for parameter in having), None)

    def groups(self) -> list[dict[str, Any]]:
        """Return the ``param_groups`` of all optimizers."""
        return [group for each in self._optimizers for group in getattr(each, 'param_groups', ())]

    def trained(self) -> list[Tensor]:
        """Return the model's parameters, and any others that the optimizers hold."""
        return [*self.module.parameters(), *backend.parameters_in(self.groups())]

    def is_trained_by(self, optimizer: object) -> bool:
        held = backend.parameters_in(getattr(optimizer, 'param_groups', ()))
        return not set(map(id, held)).isdisjoint(map(id, self.parameters))

    def nonfinite_parameters(self, on_host: bool = False) -> list[str]:
        """Return the trained ones that are not finite. A frozen one is the user's to set."""
        named = self.module.named_parameters()
        trained = ((name, backend.local_part(p)) for name, p in named if p.requires_grad)
        return self._nonfinite(trained, on_host)

    def diverged_parameters(self) -> list[str]:
        """Return those of them that hold more than ``-inf``, which is how logits are pruned."""
        names, named = self.nonfinite_parameters(), dict(self.module.named_parameters())
        return [n for n in names if not backend.is_only_masked(backend.local_part(named[n]))]

    def nonfinite_buffers(
        self, on_host: bool = False, instead: Mapping[nn.Module, Mapping[str, Tensor]] | None = None
    ) -> list[str]:
        """Return the buffers that are not finite. ``instead`` has other values for some."""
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

    def shared(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters that must be equal on all ranks."""
        ignored = {*getattr(self.ddp, 'parameters_to_ignore', ()), *self.local_by_design}
        named = self.module.named_parameters()
        return ((n, p) for n, p in named if n not in ignored and backend.has_own_data(p))


class WeightMarks:
    """Shows whether the weights have been replaced since ``note``, as by an EMA.

    A swap through ``.data`` changes no version counter, so a few values are kept too.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._marks = backend.edit_marks(parameters)
        self._chosen: list[Tensor] = []
        self._addresses: list[int] = []
        self._views: list[Tensor] = []
        self._values: Tensor | None = None

    @failsafe('there will be no emergency checkpoint')
    def note(self) -> None:
        marks, self._marks = backend.edit_marks(self._parameters), []
        if not self._chosen or self._addresses != list(map(Tensor.data_ptr, self._chosen)):
            plain = [p for p in self._parameters if p.requires_grad and backend.has_own_data(p)]
            alike = [p for p in plain if (p.device, p.dtype) == (plain[0].device, plain[0].dtype)]
            self._chosen = [p for p in alike[:: max(len(alike) // 8, 1)] if p.numel()]
            self._addresses = list(map(Tensor.data_ptr, self._chosen))
            self._views = [p.detach().as_strided([min(p.numel(), 16)], [1]) for p in self._chosen]
        self._values = torch.cat(self._views) if self._views else None
        self._marks = marks

    def versions_differ(self) -> bool:
        """Return whether most parameters have been edited. Clamping one or two is usual."""
        now = backend.edit_marks(self._parameters)
        return len(now) != len(self._marks) or tensors.most_differ(
            self._marks, now, self._parameters
        )

    def edited(self) -> frozenset[int]:
        """Return the identities of the parameters that have been edited."""
        pairs = zip(self._parameters, self._marks, backend.edit_marks(self._parameters))
        return frozenset(id(parameter) for parameter, old, new in pairs if old != new)

    def checksum(self) -> int:
        """Return a checksum of the kept values."""
        return 0 if self._values is None else tensors.checksum(self._values)

    def changed_values(self) -> list[bool]:
        """Return whether each of the kept values has changed. It launches no kernel."""
        if self._values is None:
            return []
        earlier = self._values.cpu().split([len(view) for view in self._views])
        return [tensors.checksum(a) != tensors.checksum(b) for a, b in zip(self._views, earlier)]

    def values_differ(self) -> bool:
        """Return whether most of the kept values have changed."""
        changed = self.changed_values()
        return 2 * sum(changed) > len(changed)


class Updates:
    """The optimizers that the guard follows, and whether the weights are between two updates.

    Attributes:
        auxiliary: Those that train something beside the model, such as a loss's centres or an
            adversarial input. Their steps are checked, but are no updates, and are not saved.
        given_optimizer: The one that the ``Guard`` was made with, if any.
        scaler: The latest ``GradScaler`` that has scaled a loss.
        given_scale: The latest scale that the program has passed to its ``update``, or 0.
        has_other_scaler: The job has a loss scaler that is not torch's.
        has_master_weights: The optimizers update copies, which the loop then copies to the model.
        lock: It is held during an update. Whoever else holds it keeps the weights still.
        is_whole: No update is under way, and none has failed half-way.
        end: An event that finishes with the latest update on a GPU, and ``stream`` its stream.
    """

    def __init__(self, weights: Weights, optimizers: list[Optimizer], given: object) -> None:
        self.optimizers, self.given_optimizer, self._weights = optimizers, given, weights
        self.auxiliary: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: set[int] = set()  # the optimizers that have stepped since the step began
        self.scaler: GradScaler | None = None
        self.given_scale = self.ended_at = 0.0
        self.has_other_scaler = self.has_master_weights = self._has_scaled_loss = False
        self.lock, self.is_whole = threading.RLock(), True
        self.marks = WeightMarks(weights.parameters)
        self.end: backend.StreamEvent | None = None
        self.stream: backend.Stream | None = None
        self._maybe_replaced = 0  # how many of the optimizers a newer one may have replaced

    @property
    def is_scaled(self) -> bool:
        """Whether the loss of the coming update is scaled. A later one's may not be."""
        return self.has_other_scaler or self._has_scaled_loss

    def note_scaling(self, scaler: GradScaler) -> None:
        self.scaler, self._has_scaled_loss = scaler, True

    def note_new_scale(self, scale: object) -> None:
        self._has_scaled_loss = False
        if type(scale) is float:
            self.given_scale = scale

    def includes(self, optimizer: object) -> bool:
        """Return whether this optimizer is followed, by itself or inside a wrapper."""
        followed = itertools.chain(self.optimizers, *map(inner_optimizers, self.optimizers))
        return any(optimizer is other for other in followed)

    def adopt(self, optimizer: Any) -> None:
        """Note an optimizer that the step's gradients feed, and that nobody has handed over."""
        is_trained_by = self._weights.is_trained_by
        if not is_trained_by(optimizer) and any(map(is_trained_by, self.optimizers)):
            self.auxiliary.add(optimizer)
        else:
            self.follow(optimizer)

    @property
    def have_all_stepped(self) -> bool:
        return len(self._stepped) >= len(self.optimizers)

    def follow(self, optimizer: Any) -> None:
        """Check this optimizer's updates from now on, and save its state with a checkpoint."""
        if not hasattr(optimizer, 'step') or any(optimizer is known for known in self.optimizers):
            return
        optimizer_steps.add(optimizer)
        self._maybe_replaced = len(self.optimizers)
        self.optimizers.append(optimizer)
        held = set(map(id, backend.parameters_in(self._weights.groups())))
        trained = {id(p) for p in self._weights.parameters if p.requires_grad}
        self.has_master_weights = 2 * min(len(held - trained), len(trained - held)) > len(trained)

    def begin_step(self) -> None:
        self._stepped.clear()
        if self.has_master_weights:  # the loop has copied them by now
            self.marks.note()
        if self._maybe_replaced:
            self._let_go_of_replaced()

    def _let_go_of_replaced(self) -> None:
        """Forget the optimizers that the program no longer holds, to free their state."""
        count, self._maybe_replaced = self._maybe_replaced, 0
        with self.lock, contextlib.suppress(TypeError):  # one may have no weak references
            references = list(map(weakref.ref, self.optimizers))
            newer = self.optimizers[count:]
            self.optimizers[:] = newer
            if any(ref() not in (None, self.given_optimizer) for ref in references[:count]):
                gc.collect()
            self.optimizers[:] = [
                each for each in (ref() for ref in references) if each is not None
            ]

    def finish(self, optimizer: object, was_whole: bool) -> None:
        """Note the end of an update. The caller holds the lock."""
        self._stepped.add(id(optimizer))
        self.marks.note()
        accelerator = self._weights.accelerator
        self.stream = accelerator.stream()
        self.end, self.ended_at = accelerator.record_event(self.stream), time.monotonic()
        self.is_whole = was_whole
