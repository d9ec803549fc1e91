"""DistributedDataParallel and its reducer."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard.patching import Patches
from mmddp_guard.torch_compat.autograd import accumulator
from mmddp_guard.torch_compat.compiling import never_compiled

_reduced_at_wrap: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
_ended_joins: dict[int, Any] = {}  # by identity, as equal ones may be in use


def twin_of_new(ddp: DistributedDataParallel) -> DistributedDataParallel:
    """A second object with the same state, which does not keep the first alive."""
    twin = object.__new__(type(ddp))
    object.__setattr__(twin, '__dict__', vars(ddp))
    _reduced_at_wrap[twin] = {id(p) for p in ddp.module.parameters() if p.requires_grad}
    return twin


def is_reduced(ddp: DistributedDataParallel, name: str, parameter: Tensor) -> bool:
    """Whether DDP's reducer waits for this parameter.

    ``requires_grad`` may have changed since the wrap, and the reducer has no public list. But
    it keeps its parameters' accumulators alive, whereas others are made anew on each request.
    """
    if name in getattr(ddp, 'parameters_to_ignore', ()):
        return False
    if ddp in _reduced_at_wrap:  # an earlier wrapper of the module may keep others alive
        return id(parameter) in _reduced_at_wrap[ddp]
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return False
    accumulator(parameter).metadata['mmddp_guard'] = True
    return bool(accumulator(parameter).metadata.pop('mmddp_guard', False))


def intercept_arming(
    patches: Patches, ddp: DistributedDataParallel, defer: Callable[[list[Tensor]], bool]
) -> Callable[[list[Tensor]], None]:
    """Ask ``defer(outputs)`` whenever DDP is about to arm its reducer, and skip that if told to.

    Unlike ``no_sync``, this leaves the buffer broadcast on. It also covers MMCV 1.x, which
    drives the reducer without calling ``forward``. Returns the call that does arm it.
    """
    reducer_type = type(ddp.reducer)
    arm = reducer_type.prepare_for_backward

    def prepare_for_backward(original: Any, reducer: Any, outputs: list[Tensor]) -> None:
        if not (reducer is ddp.reducer and defer(outputs)):
            original(reducer, outputs)

    patches.wrap(reducer_type, 'prepare_for_backward', prepare_for_backward)
    return lambda outputs: arm(ddp.reducer, outputs)


def watch_other_models(
    patches: Patches, ddp: DistributedDataParallel, notify: Callable[[], None]
) -> None:
    """Call ``notify`` whenever another DDP model starts a forward that may have a backward."""

    def rebuild(original: Any, reducer: Any) -> Any:
        if reducer is not ddp.reducer and torch.is_grad_enabled():
            notify()
        return original(reducer)

    patches.wrap(type(ddp.reducer), '_rebuild_buckets', rebuild)


def intercept_forwards(
    patches: Patches, ddp: DistributedDataParallel, notify: Callable[[], None]
) -> None:
    """Call ``notify`` whenever this model starts a forward that may have a backward."""

    def rebuild(original: Any, reducer: Any) -> Any:
        if reducer is ddp.reducer and torch.is_grad_enabled():
            notify()
        return original(reducer)

    patches.wrap(type(ddp.reducer), '_rebuild_buckets', rebuild)


def intercept_reducers(
    patches: Patches, arming: Callable[[Any], None], rebuild: Callable[..., Any]
) -> None:
    """Tell ``arming(reducer)``, and send rebuilds of buckets through ``rebuild(run, reducer)``."""

    def prepare_for_backward(original: Any, reducer: Any, *args: Any) -> None:
        arming(reducer)
        original(reducer, *args)

    reducer_type = vars(dist)['Reducer']
    patches.wrap(reducer_type, 'prepare_for_backward', prepare_for_backward)
    patches.wrap(
        reducer_type,
        '_rebuild_buckets',
        never_compiled(lambda run, it: rebuild(lambda: run(it), it)),
    )


def intercept_ddp_broadcasts(
    patches: Patches, broadcast: Callable[..., Any], check: Callable[..., Any]
) -> None:
    """Call ``broadcast(run, group, tensors)``, and ``check(run, group)`` as DDP compares models."""

    def around_broadcast(original: Any, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return broadcast(lambda: original(group, tensors, *args, **kwargs), group, tensors)

    def around_check(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        return check(lambda: original(group, *args, **kwargs), group)

    patches.wrap(dist, '_broadcast_coalesced', never_compiled(around_broadcast))
    for name in ('_verify_params_across_processes', '_verify_model_across_ranks'):
        if hasattr(dist, name):
            patches.wrap(dist, name, around_check)


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Do what DDP's forward does between two reductions. A collective."""
    ddp.reducer._rebuild_buckets()


def skip_rebuilds(patches: Patches, ddp: DistributedDataParallel, when: Callable[[], bool]) -> None:
    """That call is also where DDP refuses to go on after a reduction that never ended."""

    def rebuild(original: Any, reducer: Any) -> Any:
        return False if reducer is ddp.reducer and when() else original(reducer)

    patches.wrap(type(ddp.reducer), '_rebuild_buckets', rebuild)


def synced_buffers(ddp: DistributedDataParallel) -> list[Tensor]:
    ignored = getattr(ddp, 'parameters_to_ignore', ())
    buffers = [buffer for name, buffer in ddp.module.named_buffers() if name not in ignored]
    if hasattr(ddp, '_assign_modules_buffers'):
        return buffers
    known: Any = ddp.modules_buffers  # listed once, at the wrap, and at first for each replica
    return list(known[0] if known and isinstance(known[0], list) else known)


def sync_buffers(ddp: Any) -> None:
    """Do what DDP's forward does first. A collective."""
    (ddp._sync_buffers if hasattr(ddp, '_sync_buffers') else ddp._sync_params)()


def sync_buffers_next_time(ddp: DistributedDataParallel) -> None:
    """A forward that fails leaves this as it was, and one under ``no_sync`` turns it off."""
    ddp.require_forward_param_sync = True


def is_joining(model: nn.Module) -> bool:
    """Whether ``join()`` lets ranks leave the loop while others train on."""
    attributes = vars(model)
    if '_join_config' in attributes:  # from torch 1.10
        config = attributes['_join_config']
        return bool(config.enable) and id(config) not in _ended_joins
    if 'ddp_uneven_inputs_config' in attributes:  # 1.8 and 1.9
        return bool(attributes['ddp_uneven_inputs_config'].ddp_join_enabled)
    return bool(attributes.get('ddp_join_enabled'))


def reducer_mode(ddp: DistributedDataParallel) -> str | None:
    """The name of a DDP feature in use under which the reducer plays by other rules."""
    attributes = vars(ddp)
    if is_joining(ddp):
        return 'join()'
    for attribute, feature in (
        ('static_graph', 'static_graph'),
        ('_use_python_reducer', "DDP's Python reducer"),
        ('_delay_all_reduce_params', 'delay_all_reduce_named_params'),
        ('mixed_precision', "DDP's own mixed_precision"),
    ):
        if attributes.get(attribute):
            return feature
    return None


def steps_in_backward(model: nn.Module) -> bool:
    return any(hasattr(p, '_in_backward_optimizers') for p in model.parameters())


def allow_cpu_sync_batchnorm(patches: Patches) -> None:
    """Remove the check by which DDP's constructor refuses SyncBatchNorm on the CPU."""
    patches.set(DistributedDataParallel, '_passing_sync_batchnorm_handle', lambda *_: None)


def has_comm_hook_with_state(ddp: DistributedDataParallel) -> bool:
    states = (state for _, state in vars(ddp).get('_comm_hooks', ()))
    return any(state is not None and not isinstance(state, dist.ProcessGroup) for state in states)


def comm_hooks(ddp: DistributedDataParallel) -> list[Any]:
    """Torch lists them from 2.0."""
    return [hook for hook, _ in vars(ddp).get('_comm_hooks', ())]


def has_unfinished_reduction(ddp: DistributedDataParallel) -> bool:
    """What the next forward would raise for. Old torch tells no sooner."""
    try:
        getattr(ddp.reducer, '_check_reducer_finalized', bool)()
    except RuntimeError:
        return True
    return False


def watch_end_of_join(patches: Patches) -> None:
    """torch leaves its mark on the model when ``join()`` ends."""

    def leave(original: Any, join: Any, *args: Any) -> Any:
        result = original(join, *args)
        for model in join._joinables:
            _ended_joins[id(vars(model)['_join_config'])] = vars(model)['_join_config']
        while len(_ended_joins) > 64:
            del _ended_joins[next(iter(_ended_joins))]
        return result

    module = sys.modules.get('torch.distributed.algorithms.join')
    if module is not None:
        patches.wrap(module.Join, '__exit__', leave)
