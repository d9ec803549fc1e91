"""Many tensors at once: whether they are finite or were edited, and their checksums."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import itertools
import math
import operator
import sys
import zlib
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mmddp_guard.backend.accelerator import TORCH_VERSION, is_on_device

# Under find_unused_parameters, older DDP gives zeros to a parameter whose gradient is undefined.
UNDEFINED_MEANS_UNUSED = TORCH_VERSION >= (1, 10)


def has_own_data(tensor: Any) -> bool:
    """Return whether this is a plain, dense tensor with memory.

    It is False for None, a lazy layer's placeholder, a meta or sparse tensor, and a shard.
    """
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return (
        is_plain
        and not getattr(tensor, 'is_meta', False)
        and not tensor.is_quantized
        and tensor.layout is torch.strided
    )


def finite_flag(batch: Sequence[Tensor]) -> Tensor:
    """Return a flag that says whether tensors of one device and dtype are all finite.

    This does not wait for the device.
    """
    on_device, is_wide = is_on_device(batch[0]), batch[0].element_size() >= 4
    if on_device and TORCH_VERSION >= (2, 3):  # one kernel
        return torch.stack(torch._foreach_norm(list(batch), math.inf)).max() < math.inf
    if not on_device and is_wide and hasattr(torch, '_foreach_norm'):
        flag = torch.stack(torch._foreach_norm(list(batch))).max() < math.inf
        if flag:  # the quickest way on the CPU, but a norm can overflow
            return flag
    wide = (
        tensor if on_device or is_wide else tensor.float() for tensor in batch
    )  # old torch needs that
    return is_finite(torch.stack([end for tensor in wide for end in (tensor.min(), tensor.max())]))


def is_finite(values: Tensor) -> Tensor:
    """Return whether a few values are all finite, with fewer kernels than ``isfinite``."""
    return ((values * 0).sum() if values.dim() else values * 0) == 0


_version_of, _gradient_of, _requires_grad = map(
    operator.attrgetter, ('_version', 'grad', 'requires_grad')
)


def parameters_in(groups: Iterable[Mapping[str, object]]) -> list[Tensor]:
    """Return the parameters in an optimizer's ``param_groups``."""
    return list(itertools.chain.from_iterable(map(operator.itemgetter('params'), groups)))


def with_gradient(parameters: Sequence[Tensor]) -> Iterator[Tensor]:
    gradients = map(_gradient_of, parameters)
    return itertools.compress(parameters, map(operator.is_not, gradients, itertools.repeat(None)))


def plain_tensors(values: Iterable[object]) -> list[Tensor]:
    """Return the tensors among the values, without None or subclasses such as a ``DTensor``."""
    given: list[Any] = list(values)
    return list(
        itertools.compress(given, map(operator.is_, map(type, given), itertools.repeat(Tensor)))
    )


def edit_marks(tensors: Collection[Tensor]) -> list[tuple[int, int]]:
    """Return a mark for each tensor.

    Each changes when its tensor is edited, unless that is done in place through ``.data``.
    """
    if {nn.Parameter}.issuperset(map(type, tensors)):
        with contextlib.suppress(RuntimeError):  # this runs on every step, so it stays in C
            return list(zip(map(_version_of, tensors), map(Tensor.data_ptr, tensors)))
    return [(t._version, t.data_ptr()) if has_own_data(t) else (0, 0) for t in tensors]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def edit_state_dict(module: nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    """Run ``hook`` on the module's state dict until the result is called.

    OpenMMLab's own ``get_state_dict`` runs such hooks too.
    """
    return module._register_state_dict_hook(hook).remove  # type: ignore[no-any-return]


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, '__dict__', {}).get('_optimizer_step_pre_hooks'))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether hooks run before or after ``step``, of this or of all optimizers."""
    module = vars(sys.modules[Optimizer.__module__])
    tables = [vars(optimizer).get(f'_optimizer_step_{when}_hooks') for when in ('pre', 'post')]
    return any([*tables, *(module.get(f'_global_optimizer_{w}_hooks') for w in ('pre', 'post'))])


def copies_of(originals: list[Tensor]) -> list[Tensor]:
    """Return copies of tensors of one device and dtype, with a few kernels for all."""
    with torch.no_grad():
        return list(torch._foreach_mul(originals, 1))


def norms(originals: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors' norms with one kernel for all, or none where torch cannot do that."""
    is_one_device = len(set(map(operator.attrgetter('device'), originals))) == 1
    if TORCH_VERSION < (2, 3) or not (
        is_one_device and all(map(Tensor.is_floating_point, originals))
    ):
        return []
    with torch.no_grad():
        return list(torch._foreach_norm(list(originals)))


def copy_unless(flag: Tensor, targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy ``sources`` to ``targets`` unless ``flag`` is set, which the GPU reads.

    This may overwrite ``sources``.

    Fused SGD is torch's only such kernel for many tensors: its first step copies the gradients
    into the momentum buffers, and it obeys ``GradScaler``'s ``found_inf``.
    """
    settings: Any = dict(weight_decay=0.0, momentum=1.0, lr=0.0, dampening=0.0, is_first_step=True)
    with torch.no_grad():
        torch._fused_sgd_(
            sources,
            sources,
            targets,
            nesterov=False,
            maximize=False,
            found_inf=flag.float(),
            **settings,
        )


def can_copy_unless(targets: list[Tensor], sources: list[Tensor]) -> bool:
    is_dense = list(map(Tensor.stride, targets)) == list(map(Tensor.stride, sources))
    return is_dense and _copy_unless_works(targets[0].device, targets[0].dtype)


@functools.lru_cache(maxsize=None)
def _copy_unless_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether ``copy_unless`` works for this device and dtype.

    It is tried once, since a kernel that ignored the flag would undo every update.
    """
    if TORCH_VERSION < (2, 3) or dtype is not torch.float32:
        return False
    kept, replaced = (torch.full((5,), n, device=device, dtype=dtype) for n in (2.0, float('nan')))
    for target, flag in ((kept, True), (replaced, False)):
        copy_unless(torch.full((), flag, device=device), [target], [torch.full_like(target, 3)])
    return (kept.tolist(), replaced.tolist()) == ([2] * 5, [3] * 5)


def list_replicated_parameters(replica: nn.Module) -> None:
    """Make ``parameters()`` of one of ``DataParallel``'s replicas yield its copies."""
    for module in replica.modules():
        module._parameters.update(getattr(module, '_former_parameters', {}))


def loads_weights_only() -> bool:
    """Return whether ``torch.load`` refuses other objects by default."""
    return TORCH_VERSION >= (2, 6)


Named = Iterable['tuple[str, Tensor]']


def _floats(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    dense = (t.coalesce().values() if t.is_sparse else t for t in tensors if t is not None)
    return [
        t.detach() if t.requires_grad else t for t in dense if t.is_floating_point() and t.numel()
    ]


def _are_alike(tensors: list[Tensor]) -> bool:
    """Return whether all are dense floats of one device and dtype, without Python for each."""
    if set(map(type, tensors)) != {Tensor} or len(set(map(_kind_of, tensors))) > 1:
        return False
    first = tensors[0]
    is_plain = has_own_data(first) and first.is_floating_point() and not first.requires_grad
    return is_plain and all(map(Tensor.numel, tensors))


_kind_of = operator.attrgetter('device', 'dtype', 'layout', 'requires_grad')


def start_finite_check(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Start a check for NaN and infinity, and return flags for ``all(map(bool, ...))``.

    Only reading them waits for the device.
    """
    given: list[Any] = list(tensors)
    if _are_alike(given):  # as gradients usually are, on every step
        return [finite_flag(given)]
    batches: dict[object, list[Tensor]] = {}
    for tensor in _floats(given):
        batches.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return [finite_flag(batch) for batch in batches.values()]


def are_finite(tensors: Iterable[Tensor | None]) -> bool:
    return all(map(bool, start_finite_check(tensors)))


def nonfinite_names(named: Named, on_host: bool = False) -> list[str]:
    """Return the names of the tensors that are not finite.

    ``on_host`` launches no kernel, for a GPU that may be stuck.
    """
    pairs = [(name, tensor) for name, tensor in named if has_own_data(tensor)]
    if not on_host and are_finite(tensor for _, tensor in pairs):
        return []
    return [name for name, tensor in pairs if not are_finite([tensor.cpu() if on_host else tensor])]


def tensors_in(value: object, name: str = '') -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(part, f'{name}.{key}' if isinstance(key, (str, int)) else name)


def moved_to_host(content: object) -> Any:
    """Return the content with its tensors on the host, for ``torch.save``.

    In old torch that copies on the default stream, where a GPU is stuck.
    """
    copies: dict[object, Tensor] = {}

    def move(value: Any) -> object:
        if isinstance(value, Tensor) and is_on_device(value):
            if not has_own_data(value):
                return value.cpu()
            tied = value.data_ptr(), value.dtype, value.shape, value.stride()
            if tied not in copies:
                copies[tied] = value.detach().cpu()
            return copies[tied]
        if isinstance(value, dict):
            moved = copy.copy(value)  # a state dict has attributes
            moved.update({key: move(part) for key, part in value.items()})
            return moved
        return type(value)(map(move, value)) if type(value) in (list, tuple) else value

    return move(content)


def checksum(tensor: Tensor) -> int:
    """Return a checksum of the tensor's bytes.

    A sum on the device would round differently on other hardware.
    """
    host = tensor.detach().cpu()
    host = host.contiguous()
    size = host.numel() * host.element_size()
    return zlib.crc32((ctypes.c_char * size).from_address(host.data_ptr())) if size else 0


def fingerprint(named: Named) -> int:
    return zlib.crc32(repr([(name, checksum(tensor)) for name, tensor in named]).encode())


def most_differ(old: Sequence[object], new: Sequence[object], parameters: Iterable[Tensor]) -> bool:
    """Return whether the marks of most trainable parameters differ.

    Clamping one or two is part of a normal step.
    """
    trained = list(map(_requires_grad, parameters))
    return 2 * sum(itertools.compress(map(operator.ne, old, new), trained)) > sum(trained)
