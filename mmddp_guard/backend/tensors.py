"""Many tensors at once: whether they are finite or were edited, and their checksums."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import itertools
import math
import operator
import zlib
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mmddp_guard.backend.accelerator import TORCH_VERSION, is_on_device

# Under find_unused_parameters, older DDP gives zeros to a parameter whose gradient is undefined.
UNDEFINED_MEANS_UNUSED = TORCH_VERSION >= (1, 10)
# These two versions take a parameter for unused that only a backward under no_sync has reached.
SEARCH_COUNTS_ACCUMULATION = not (1, 9) <= TORCH_VERSION < (1, 11)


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


def _finite_witness(batch: Sequence[Tensor], may_rewrite: bool) -> Tensor:
    """Return a scalar that is finite only if all these tensors of one device and dtype are."""
    on_device, is_wide = is_on_device(batch[0]), batch[0].element_size() >= 4
    if on_device and TORCH_VERSION >= (2, 3):  # one kernel
        return torch.stack(torch._foreach_norm(list(batch), math.inf)).max()
    if on_device and may_rewrite and batch[0].dtype != torch.bfloat16 and TORCH_VERSION >= (1, 8):
        # Older torch has only GradScaler's check in one kernel. It multiplies each value by 1.
        found = torch.zeros(1, dtype=torch.float32, device=batch[0].device)
        torch._amp_foreach_non_finite_check_and_unscale_(list(batch), found, torch.ones_like(found))
        return found[0].neg_().log1p_()  # 0, or -inf
    if not on_device and is_wide and hasattr(torch, '_foreach_norm'):
        largest = torch.stack(torch._foreach_norm(list(batch))).max()
        if largest < math.inf:  # the quickest way on the CPU, but a norm can overflow
            return largest
    if not (on_device or is_wide):  # old torch has no such reduction for 16 bits on the CPU
        batch = [tensor.float() for tensor in batch]
    return (torch.stack([end for part in batch for end in (part.min(), part.max())]) * 0).sum()


def wide_sum(tensor: Tensor) -> Tensor:
    """Return the sum of all values, in a dtype in which 16-bit values cannot overflow."""
    values = _floats([tensor]) or [tensor.new_zeros((), dtype=torch.float32)]
    return values[0].sum(dtype=torch.promote_types(values[0].dtype, torch.float32))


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


@contextlib.contextmanager
def buffers_in_state_dict(buffers: Mapping[nn.Module, Mapping[str, Tensor]]) -> Iterator[None]:
    """Make ``state_dict()`` give these buffers. The model keeps its own, which a forward may use.

    OpenMMLab's ``get_state_dict`` runs such hooks too.
    """

    def replace(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
        for name, value in buffers[module].items():
            if prefix + name in state:
                state[prefix + name] = value

    with contextlib.ExitStack() as stack:
        for module in buffers:
            stack.enter_context(module._register_state_dict_hook(replace))
        yield


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, '__dict__', {}).get('_optimizer_step_pre_hooks'))


def list_replicated_parameters(replica: nn.Module) -> None:
    """Make ``parameters()`` of one of ``DataParallel``'s replicas yield its copies."""
    for module in replica.modules():
        module._parameters.update(getattr(module, '_former_parameters', {}))


def loads_weights_only() -> bool:
    """Return whether ``torch.load`` refuses other objects by default."""
    return TORCH_VERSION >= (2, 6)


Named = Iterable['tuple[str, Tensor]']


def _floats(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Return the values that can be NaN as dense, real tensors without a graph.

    None is empty, as torch 1.13's kernels for many tensors skip some if the last one is.
    """
    dense = (t.coalesce().values() if t.is_sparse else t for t in tensors if t is not None)
    detached = (t.detach() if t.requires_grad else t for t in dense if t.numel())
    real = (_as_real(t) if t.is_complex() else t for t in detached)
    return [t for t in real if t.is_floating_point()]


def _as_real(tensor: Tensor) -> Tensor:
    is_lazy_conjugate = hasattr(tensor, 'is_conj') and tensor.is_conj()
    return torch.view_as_real(tensor.conj() if is_lazy_conjugate else tensor)


def is_only_masked(tensor: Tensor) -> bool:
    """Return whether ``-inf`` is the only value in this tensor that is not finite."""
    return not tensor.is_complex() and bool((tensor < math.inf).all())


def _are_alike(tensors: list[Tensor]) -> bool:
    """Return whether all are dense floats of one device and dtype, without Python for each."""
    if set(map(type, tensors)) != {Tensor} or len(set(map(_kind_of, tensors))) > 1:
        return False
    first = tensors[0]
    is_plain = has_own_data(first) and first.is_floating_point() and not first.requires_grad
    return is_plain and all(map(Tensor.numel, tensors))


_kind_of = operator.attrgetter('device', 'dtype', 'layout', 'requires_grad')


def finite_witnesses(tensors: Iterable[Tensor | None], may_rewrite: bool = False) -> list[Tensor]:
    """Return a few scalars that are finite only if all tensors are. It does not wait for a GPU.

    Args:
        may_rewrite: Nothing else uses the tensors just now, so their values may be written back.
    """
    given: list[Any] = list(tensors)
    if _are_alike(given):  # as gradients usually are, on every step
        return [_finite_witness(given, may_rewrite)]
    batches: dict[object, list[Tensor]] = {}
    for tensor in _floats(given):
        batches.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return [_finite_witness(batch, may_rewrite) for batch in batches.values()]


def are_finite(tensors: Iterable[Tensor | None]) -> bool:
    return all(map(math.isfinite, finite_witnesses(tensors)))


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
            for key, part in value.items():  # a Counter's update() would add
                moved[key] = move(part)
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
