"""DistributedDataParallel and its reducer."""

from __future__ import annotations

import enum
import sys
import weakref
from typing import Any, Callable, Dict, Tuple, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard.backend.accelerator import TORCH_VERSION
from mmddp_guard.backend.autograd import accumulator
from mmddp_guard.backend.fsdp import fsdp_units
from mmddp_guard.errors import runs_the_jobs_code
from mmddp_guard.patching import Patches, when_imported


class RepairOff(enum.Enum):
    """Why gradient repair is off. Each value can follow "gradient repair is off with"."""

    JOIN = 'join()'
    STATIC_GRAPH = 'static_graph'
    PYTHON_REDUCER = "DDP's Python reducer"
    DELAYED_ALL_REDUCE = 'delay_all_reduce_named_params'
    MIXED_PRECISION = "DDP's own mixed_precision"
    OPTIMIZER_IN_BACKWARD = 'an optimizer that steps inside backward'
    RPC = 'torch.distributed.rpc, whose backward runs outside Python'
    FSDP = 'FSDP'
    DEEPSPEED = 'DeepSpeed'
    NOT_WRAPPED = '{}, which is not a DistributedDataParallel'
    UNKNOWN_TORCH = 'this version of torch'
    WINDOWS = 'Windows'

    def of(self, model: object) -> str:
        return self.value.format(type(model).__name__)


# Found by name, since none of them need be installed.
_WRAPPERS = {
    'FullyShardedDataParallel': RepairOff.FSDP,
    'FSDPModule': RepairOff.FSDP,
    'DeepSpeedEngine': RepairOff.DEEPSPEED,
    'MMDeepSpeedEngineWrapper': RepairOff.DEEPSPEED,
}

Arguments = Tuple[Tuple[Any, ...], Dict[str, Any]]
_DEEPEST_FORWARD = 24
_T = TypeVar('_T')
_reduced_at_wrap: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
_ended_joins: dict[int, object] = {}  # by identity, as equal ones may be in use


def twin_of_new(ddp: DistributedDataParallel) -> DistributedDataParallel:
    """Return a second object with the same state, which does not keep the first alive."""
    twin = object.__new__(type(ddp))
    object.__setattr__(twin, '__dict__', vars(ddp))
    _reduced_at_wrap[twin] = {id(p) for p in ddp.module.parameters() if p.requires_grad}
    return twin


def ddp_parts(ddp: DistributedDataParallel) -> list[DistributedDataParallel]:
    """Return the DDP modules that have a reducer.

    MMEngine's separate-module wrapper leaves that to submodules.
    """
    if 'reducer' in vars(ddp):
        return [ddp]
    inner = (part for part in ddp.modules() if isinstance(part, DistributedDataParallel))
    return [part for part in inner if 'reducer' in vars(part)]


def forward_arguments() -> Arguments | None:
    """Return the arguments of the DDP forward that runs.

    Wrapping ``forward`` would change what the compiler sees.
    """
    frame: Any = sys._getframe(1)
    for _ in range(_DEEPEST_FORWARD):
        if frame is None:
            break
        if frame.f_code.co_name in ('_pre_forward', 'forward', 'train_step'):
            variables = frame.f_locals
            if isinstance(variables.get('self'), DistributedDataParallel):
                return variables.get('inputs', ()), variables.get('kwargs', {})
        frame = frame.f_back
    return None


def is_reduced(ddp: DistributedDataParallel, name: str, parameter: Tensor) -> bool:
    """Return whether DDP's reducer waits for this parameter.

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


@runs_the_jobs_code
def prepare_for_backward(ddp: DistributedDataParallel, outputs: list[Tensor]) -> None:
    """Do what DDP's forward does last. Buckets are launched as their gradients come from now on."""
    ddp.reducer.prepare_for_backward(outputs)


@runs_the_jobs_code
def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Rebuild the buckets, as DDP's forward does between two reductions. This is a collective."""
    ddp.reducer._rebuild_buckets()


def broadcasts_buffers(ddp: DistributedDataParallel) -> bool:
    return bool(vars(ddp).get('forward_sync_buffers', vars(ddp).get('broadcast_buffers')))


def paired_by_position(ddp: DistributedDataParallel) -> tuple[list[str], list[str]]:
    """Return the names of the parameters, and of the buffers, that DDP copies or reduces."""
    ignored = getattr(ddp, 'parameters_to_ignore', ())
    parameters = [name for name, _ in ddp.module.named_parameters() if name not in ignored]
    buffers = [name for name, _ in ddp.module.named_buffers() if name not in ignored]
    # Before torch 2.1, the constructor copies the buffers whatever broadcast_buffers says.
    are_copied = TORCH_VERSION < (2, 1) or any(map(broadcasts_buffers, ddp_parts(ddp)))
    return parameters, buffers if are_copied else []


def synced_buffers(ddp: DistributedDataParallel) -> list[Tensor]:
    ignored = getattr(ddp, 'parameters_to_ignore', ())
    buffers = [buffer for name, buffer in ddp.module.named_buffers() if name not in ignored]
    if hasattr(ddp, '_assign_modules_buffers'):
        return buffers
    known: Any = ddp.modules_buffers  # listed once, at the wrap, and at first for each replica
    return list(known[0] if known and isinstance(known[0], list) else known)


def sync_buffers(ddp: Any) -> None:
    """Broadcast the buffers, as DDP's forward does first. This is a collective."""
    (ddp._sync_buffers if hasattr(ddp, '_sync_buffers') else ddp._sync_params)()


def sync_buffers_next_time(ddp: DistributedDataParallel) -> None:
    """Make DDP's next forward broadcast the buffers.

    A forward that fails leaves this as it was, and one under ``no_sync`` turns it off.
    """
    ddp.require_forward_param_sync = True


def is_joining(model: nn.Module) -> bool:
    """Return whether ``join()`` lets ranks leave the loop while others train on."""
    attributes = vars(model)
    if '_join_config' in attributes:  # from torch 1.10
        config = attributes['_join_config']
        return bool(config.enable) and id(config) not in _ended_joins
    if 'ddp_uneven_inputs_config' in attributes:  # 1.8 and 1.9
        return bool(attributes['ddp_uneven_inputs_config'].ddp_join_enabled)
    return bool(attributes.get('ddp_join_enabled'))


def reducer_mode(ddp: DistributedDataParallel) -> RepairOff | None:
    """Return a DDP feature in use under which the reducer plays by other rules."""
    attributes = vars(ddp if 'reducer' in vars(ddp) else (*ddp_parts(ddp), ddp)[0])
    if is_joining(ddp):
        return RepairOff.JOIN
    if getattr(sys.modules.get('torch.distributed.rpc'), '_is_current_rpc_agent_set', bool)():
        return RepairOff.RPC
    for attribute, feature in (
        ('static_graph', RepairOff.STATIC_GRAPH),
        ('_use_python_reducer', RepairOff.PYTHON_REDUCER),
        ('_delay_all_reduce_params', RepairOff.DELAYED_ALL_REDUCE),
        ('mixed_precision', RepairOff.MIXED_PRECISION),
    ):
        if attributes.get(attribute):
            return feature
    return None


def skips_unused_buckets(ddp: DistributedDataParallel) -> bool:
    """Return whether a bucket stays on a rank that has used none of its parameters."""
    return bool(vars(ddp).get('skip_all_reduce_unused_params'))


def steps_in_backward(model: nn.Module) -> bool:
    return any(hasattr(p, '_in_backward_optimizers') for p in model.parameters())


def allow_cpu_sync_batchnorm(patches: Patches) -> None:
    """Remove the check by which DDP's constructor refuses SyncBatchNorm on the CPU."""
    patches.set(DistributedDataParallel, '_passing_sync_batchnorm_handle', lambda *_: None)


def has_comm_hook_with_state(ddp: DistributedDataParallel) -> bool:
    states = (state for _, state in _comm_hooks(ddp))
    return any(state is not None and not isinstance(state, dist.ProcessGroup) for state in states)


def comm_hooks(ddp: DistributedDataParallel) -> list[object]:
    """Return DDP's communication hooks, which torch lists from 2.0."""
    return [hook for hook, _ in _comm_hooks(ddp)]


def _comm_hooks(ddp: DistributedDataParallel) -> list[Any]:
    return [pair for part in ddp_parts(ddp) for pair in vars(part).get('_comm_hooks', ())]


def has_unfinished_reduction(ddp: DistributedDataParallel) -> bool:
    """Return whether a reduction is unfinished, for which the next forward would raise.

    Old torch tells no sooner.
    """
    try:
        getattr(vars(ddp).get('reducer'), '_check_reducer_finalized', bool)()
    except RuntimeError:
        return True
    return False


def note_end_of_join(join: Any) -> None:
    """Remember that ``join()`` has ended, since torch leaves its mark on the model."""
    for model in join._joinables:
        _ended_joins[id(vars(model)['_join_config'])] = vars(model)['_join_config']
    while len(_ended_joins) > 64:
        del _ended_joins[next(iter(_ended_joins))]


def is_compiled(target: object) -> bool:
    """Return whether this module, its ``forward``, or this function came from ``torch.compile``."""
    attributes = getattr(target, '__dict__', {})
    return (
        '_torchdynamo_orig_callable' in attributes
        or attributes.get('_compiled_call_impl') is not None
        or '_orig_mod' in attributes.get('_modules', ())
        or ('forward' in attributes and is_compiled(attributes['forward']))
    )


def uncompiled(model: object) -> Any:
    return vars(model).get('_modules', {}).get('_orig_mod', model)


def never_compiled(function: Callable[..., _T]) -> Callable[..., _T]:
    """Keep the compiler out of a function that compiled code calls."""
    dynamo = sys.modules.get('torch._dynamo')  # any optimizer has imported it, from torch 2.1
    return function if dynamo is None else dynamo.disable(function)


def hide_from_compiler() -> None:
    """Make torch.compile skip the guard's files.

    Around a graph break, it would otherwise compile our frames as the user's.
    """
    for name in ('trace_rules', 'skipfiles'):
        when_imported(f'torch._dynamo.{name}', _skip_our_files)


def _skip_our_files(rules: object) -> None:
    if hasattr(rules, 'add'):
        rules.add(sys.modules['mmddp_guard'])


def _parts(model: nn.Module) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else [model]


def _other_wrapper(model: nn.Module) -> RepairOff | None:
    bases = (base for kind in dict.fromkeys(map(type, _parts(model))) for base in kind.__mro__)
    return next((_WRAPPERS[base.__name__] for base in bases if base.__name__ in _WRAPPERS), None)


def is_sharded(model: nn.Module) -> bool:
    return _other_wrapper(model) is not None


def obstacle_to_repair(model: nn.Module) -> RepairOff | None:
    """Return what keeps gradient repair from working on this distributed model, if anything."""
    if fsdp_units(model):
        return None
    wrapper = _other_wrapper(model)
    if wrapper is not None:
        return wrapper
    if not (isinstance(model, DistributedDataParallel) and ddp_parts(model)):
        return RepairOff.NOT_WRAPPED
    if steps_in_backward(model):
        return RepairOff.OPTIMIZER_IN_BACKWARD
    return reducer_mode(model)
