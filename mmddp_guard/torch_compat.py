"""Every private torch name that the guard uses, and every difference between versions."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import re
import sys
import types
import weakref
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard.patching import Patches

Node = Any  # an autograd node; torch names the type only from 2.0

# --- Process groups ---

_COLLECTIVE = re.compile(
    r'_?(broadcast|all_?(reduce|gather|to_?all)|reduce|gather|scatter|barrier)'
)
POINT_TO_POINT = ('send', 'recv', 'recv_anysource')


def default_group() -> Any:
    """The job's process group, or None in a single process."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.distributed_c10d._get_default_group()


def default_store() -> Any:
    return dist.distributed_c10d._pg_map[default_group()][1]


def store_host(store: Any) -> str | None:
    """The host name that a TCP store was reached by, where torch tells it."""
    while hasattr(store, 'underlying_store'):
        store = store.underlying_store
    return getattr(store, 'host', None)


def group_ranks(group: Any) -> tuple[int, ...]:
    """The global ranks in a group, sorted. Empty for a group made behind torch's back."""
    if group is default_group():
        return tuple(range(dist.get_world_size()))
    return tuple(sorted(dist.distributed_c10d._pg_group_ranks.get(group, ())))


def group_timeout(group: Any, device: torch.device) -> float | None:
    """Seconds that torch lets a collective wait. None if it would wait for good, or won't tell."""
    if group is None:
        return None
    if 'nccl' in str(dist.get_backend(group)) and not _nccl_enforces_timeout():
        return None
    try:
        backend = group._get_backend(device) if hasattr(group, '_get_backend') else group
        return float(backend.options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return None


def _nccl_enforces_timeout() -> bool:
    def setting(name: str, default: str) -> str:
        return os.environ.get(f'TORCH_NCCL_{name}', os.environ.get(f'NCCL_{name}', default))

    on_by_default = tuple(map(int, torch.__version__.split('.')[:2])) >= (2, 2)
    handling = setting('ASYNC_ERROR_HANDLING', '1' if on_by_default else '0')
    return handling != '0' or setting('BLOCKING_WAIT', '0') != '0'


def nccl_version() -> tuple[int, ...]:
    """Raises in a build without NCCL. Asking does not make NCCL read its settings."""
    version: Any = importlib.import_module('torch.cuda.nccl').version()
    if not isinstance(version, int):
        return tuple(version[:3])
    unit = 1000 if version < 10000 else 10000  # 2708, and from 2.9 on 21003
    return version // unit, version % unit // 100, version % 100


def communication_methods(with_monitored: bool = False) -> list[str]:
    """The methods of ``ProcessGroup`` behind the functions of ``torch.distributed``."""
    others = (*POINT_TO_POINT, 'monitored_barrier') if with_monitored else POINT_TO_POINT
    return [name for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name) or name in others]


def rank_and_size() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def ranks_in_order(group: Any) -> tuple[int, ...]:
    """The global rank of each rank in a group. Empty for a group made behind torch's back."""
    places = dist.distributed_c10d._pg_group_ranks.get(group, {})
    return tuple(sorted(places, key=places.__getitem__))


def collective_device() -> torch.device:
    """Where a tensor must be for the default group to take it."""
    has_nccl = any(name in str(dist.get_backend()) for name in ('nccl', 'undefined'))
    on_gpu = has_nccl and torch.cuda.is_available()
    return torch.device('cuda', torch.cuda.current_device()) if on_gpu else torch.device('cpu')


def group_name(group: Any) -> str:
    """The same on all its members."""
    return str(dist.distributed_c10d._pg_names.get(group))


def group_named(name: str) -> Any:
    names = dist.distributed_c10d._pg_names
    return next((group for group in list(names) if str(names[group]) == name), None)


# Old versions of torch do not tell a group's timeout, so it is noted when the group is made.
_timeouts: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()


def longest_wait(group: Any) -> float | None:
    """Like ``group_timeout``, for whichever device the group serves."""
    if not ranks_in_order(group):
        return None
    if 'nccl' in str(dist.get_backend(group)):
        return group_timeout(group, torch.device('cuda'))
    return group_timeout(group, torch.device('cpu')) or _timeouts.get(group)


def intercept_group_creation(patches: Patches, around: Callable[..., Any]) -> None:
    """Send it through ``around(run, store, rank, size, is_default)``, before any first barrier."""

    def create(original: Any, *args: Any, **kwargs: Any) -> Any:
        size, rank, members, _, store = args[:5] if len(args) >= 5 else (0, 0, [0], None, None)
        if not members and _meets_stale_keys():
            prefix = f'restart {os.environ["TORCHELASTIC_RESTART_COUNT"]}'
            store = vars(dist)['PrefixStore'](prefix, store)
            args = (*args[:4], store, *args[5:])
        result = around(lambda: original(*args, **kwargs), store, rank, size, not members)
        with contextlib.suppress(TypeError, KeyError, AttributeError):
            _timeouts[result] = kwargs['timeout'].total_seconds()
        return result

    patches.wrap(dist.distributed_c10d, '_new_process_group_helper', create)


def pretend_two_ranks(patches: Patches) -> None:
    """Make a default group of one that reports a size of 2. Every new group is that one too."""
    dist.init_process_group('gloo', store=vars(dist)['HashStore'](), rank=0, world_size=1)
    group = default_group()
    dist.distributed_c10d._pg_group_ranks[group] = {0: 0, 1: 1}
    patches.wrap(dist.ProcessGroup, 'size', lambda *_: 2)
    patches.wrap(dist, 'new_group', lambda *_, **__: group)


def _meets_stale_keys() -> bool:
    """Restarted ranks find their dead predecessors' addresses in recent torchrun's store, and hang.

    Only on one node do all ranks count the same number of restarts.
    """
    variable = os.environ.get
    is_restart = variable('TORCHELASTIC_RESTART_COUNT', '0') != '0'
    return is_restart and variable('LOCAL_WORLD_SIZE') == variable('WORLD_SIZE')


def work_type() -> Any:
    """The class of what a collective returns."""
    return getattr(torch._C, '_distributed_c10d', dist).Work


def future_type() -> Any:
    return torch._C.Future


def reduce_operator(settings: Sequence[Any]) -> str:
    """From the arguments after the tensors: an options object, or the values themselves."""
    for setting in settings:
        chosen = getattr(setting, 'reduceOp', setting)
        chosen = getattr(chosen, 'op', chosen)
        names = _operator_names(chosen.__class__)
        if names:
            return names[int(chosen)]
    return 'sum'


@functools.lru_cache(maxsize=None)
def _operator_names(kind: Any) -> dict[int, str]:
    return {int(value): name.lower() for name, value in getattr(kind, '__members__', {}).items()}


def root_of(settings: Sequence[Any]) -> int | None:
    """The root's or the peer's rank within the group."""
    root = getattr(settings[0], 'rootRank', settings[0]) if settings else None
    return root if isinstance(root, int) else None


def tag_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    return int(args[2] if len(args) > 2 else kwargs.get('tag', 0))


def caller_asked_for_async() -> bool:
    """The group's methods are always asynchronous. It is torch's function that waits or not."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get('__name__', '').startswith('mmddp_guard.'):
        frame = frame.f_back
    return frame is None or frame.f_locals.get('async_op', True) is not False


def is_on_device(tensor: Any) -> bool:
    """Whether waiting for a collective on this tensor leaves the host free to run ahead."""
    return tensor is not None and tensor.is_cuda


def fence(device: torch.device) -> Any:
    """An event whose ``query()`` turns true once all that the device has queued is done."""
    with torch.cuda.device(device):
        event = torch.cuda.Event()
        event.record(torch.cuda.default_stream(device))
    return event


# --- Autograd ---


class _EngineProxy:
    """Stands in for the autograd engine, whose own methods cannot be replaced."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def intercept_backward(patches: Patches, around: Callable[..., None]) -> None:
    """Send every ``backward()`` through ``around(run, roots, gradients, retain_graph)``.

    ``run(roots, gradients)`` does the work. Patching the engine also catches callers that
    imported ``backward`` by name. ``torch.autograd.grad`` fills no ``.grad`` and goes past.
    """

    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        # torch 1.7 has no accumulate_grad; there only grad() passes more than four arguments.
        if len(args) < 3 or not kwargs.get('accumulate_grad', len(args) == 4):
            return original(*args, **kwargs)

        def run(roots: Sequence[Any], gradients: Sequence[Any]) -> None:
            original(tuple(roots), tuple(gradients), *args[2:], **kwargs)

        return around(run, *args[:3])

    proxy = _EngineProxy(torch.autograd.Variable._execution_engine)
    patches.set(torch.autograd.Variable, '_execution_engine', proxy)
    patches.wrap(proxy, 'run_backward', run_backward)


def intercept_functions(patches: Patches, model: nn.Module, around: Callable[..., Any]) -> None:
    """Send every custom autograd function through ``around(apply, function, *args)``.

    A name bound earlier, as in ``all_reduce = AllReduce.apply``, would go past the patch. Those
    in modules' globals, and on the model's parts and their classes, are bound anew.
    """
    patches.wrap(torch.autograd.Function, 'apply', around)
    modules = [m for name, m in list(sys.modules.items()) if name.partition('.')[0] != 'torch']
    parts = list(model.modules())
    for owner in (*modules, *parts, *{kind for part in parts for kind in type(part).__mro__}):
        if issubclass(type(owner), (types.ModuleType, nn.Module, type)):
            # Not vars(), which would wake a lazily loaded module.
            for name, value in list(object.__getattribute__(owner, '__dict__').items()):
                function = _aliased_function(value)
                if function is not None:
                    alias = functools.partial(_apply, function)
                    patches.set(
                        owner, name, staticmethod(alias) if isinstance(owner, type) else alias
                    )


def _aliased_function(value: Any) -> Any:
    if type(value) is staticmethod:
        value = value.__func__
    if type(value) not in (types.BuiltinMethodType, types.MethodType):
        return None
    is_function = issubclass(type(value.__self__), type(torch.autograd.Function))
    return value.__self__ if is_function and value.__name__ == 'apply' else None


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)


def root_node(root: Any) -> Node | None:
    """The node at which backward starts, for a tensor or a ``GradientEdge``."""
    if not isinstance(root, Tensor):
        return root.node
    return accumulator(root) if root.is_leaf and root.requires_grad else root.grad_fn


def accumulator(leaf: Tensor) -> Node:
    """The node that writes a leaf's ``.grad``. DDP's reducer hooks on to it."""
    with torch.enable_grad(), requiring_grad([leaf]):
        view: Any = leaf.expand_as(leaf)
        return view.grad_fn.next_functions[0][0]


@contextlib.contextmanager
def requiring_grad(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Thaw frozen leaves for a moment."""
    frozen = [leaf for leaf in leaves if not leaf.requires_grad]
    for leaf in frozen:
        leaf.requires_grad_(True)
    try:
        yield
    finally:
        for leaf in frozen:
            leaf.requires_grad_(False)


@contextlib.contextmanager
def tensor_hooks_off(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Silence the hooks that users put on these tensors. Hooks on their nodes still run."""
    names = ('_backward_hooks', '_post_accumulate_grad_hooks')
    tables = [getattr(leaf, name, None) for leaf in leaves for name in names]
    # C++ holds these very dicts, so they are emptied rather than replaced.
    saved = [(table, dict(table)) for table in tables if table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


# --- DistributedDataParallel ---


_reduced_at_wrap: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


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
    patches.wrap(reducer_type, '_rebuild_buckets', lambda run, it: rebuild(lambda: run(it), it))


def intercept_ddp_broadcasts(
    patches: Patches, broadcast: Callable[..., Any], check: Callable[..., Any]
) -> None:
    """Call ``broadcast(run, group, tensors)``, and ``check(run, group)`` as DDP compares models."""

    def around_broadcast(original: Any, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return broadcast(lambda: original(group, tensors, *args, **kwargs), group, tensors)

    def around_check(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        return check(lambda: original(group, *args, **kwargs), group)

    patches.wrap(dist, '_broadcast_coalesced', around_broadcast)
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
        return bool(attributes['_join_config'].enable)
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


# --- torch.compile ---


def is_compiled(target: Any) -> bool:
    """Whether this module, its ``forward``, or this function came from ``torch.compile``."""
    attributes = getattr(target, '__dict__', {})
    return (
        '_torchdynamo_orig_callable' in attributes
        or attributes.get('_compiled_call_impl') is not None
        or '_orig_mod' in attributes.get('_modules', ())
        or ('forward' in attributes and is_compiled(attributes['forward']))
    )


def uncompiled(model: Any) -> Any:
    return vars(model).get('_modules', {}).get('_orig_mod', model)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler out of a function that compiled code calls."""
    return torch._dynamo.disable(function)  # type: ignore[no-any-return]


# --- Loss scaling ---


def let_scaler_step_without_gradients(patches: Patches, optimizer: Any) -> None:
    """``GradScaler.step`` asserts that it saw a gradient. If no rank had a loss, there is none."""

    def unscale(
        original: Any, scaler: Any, target: Any, inv_scale: Any, found_inf: Any, *rest: Any
    ) -> Any:
        checks = original(scaler, target, inv_scale, found_inf, *rest)
        if not checks and target is optimizer:
            return {found_inf.device: found_inf}
        return checks

    patches.wrap(scaler_types()[0], '_unscale_grads_', unscale)


def scaler_types() -> list[type]:
    """Subclasses, such as FSDP's, override some of the methods."""
    kinds = [getattr(getattr(torch, 'amp', None), 'GradScaler', torch.cuda.amp.GradScaler)]
    for kind in kinds:
        kinds += [sub for sub in kind.__subclasses__() if sub not in kinds]
    return kinds


def overflow_of(scaler: Any, optimizers: Sequence[Any]) -> Tensor | None:
    """Before ``update()``: 1 if the scaler found these optimizers' gradients not finite, else 0."""
    states = getattr(scaler, '_per_optimizer_states', {})
    found = [
        flag
        for optimizer in optimizers
        for flag in states.get(id(optimizer), {}).get('found_inf_per_device', {}).values()
    ]
    return (sum(flag.to(found[0].device).sum() for flag in found) > 0).float() if found else None  # type: ignore[union-attr]


# --- Tensors and streams ---


def has_own_data(tensor: Any) -> bool:
    """False for None, a lazy layer's placeholder, a meta tensor, and a shard or other wrapper."""
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and not getattr(tensor, 'is_meta', False) and not tensor.is_quantized


def are_finite(batch: Sequence[Tensor]) -> Tensor:
    """For tensors of one device and dtype. Does not wait for the device."""
    if batch[0].is_cuda and tuple(map(int, torch.__version__.split('.')[:2])) >= (2, 3):
        largest: Sequence[Tensor] = torch._foreach_norm(list(batch), float('inf'))  # one kernel
    else:
        widens = not batch[0].is_cuda and batch[0].element_size() < 4  # old torch lacks these
        wide = (tensor.float() if widens else tensor for tensor in batch)
        largest = [end for tensor in wide for end in (tensor.min(), tensor.max())]
    return torch.isfinite(torch.stack(list(largest))).all()


_version_of = operator.attrgetter('_version')


def edit_marks(tensors: Collection[Tensor]) -> list[tuple[int, int]]:
    """Each changes when its tensor is edited, unless that is done in place through ``.data``."""
    if {nn.Parameter}.issuperset(map(type, tensors)):
        with contextlib.suppress(RuntimeError):  # this runs on every step, so it stays in C
            return list(zip(map(_version_of, tensors), map(Tensor.data_ptr, tensors)))
    return [
        (t._version, t.data_ptr()) if has_own_data(t) and not t.is_sparse else (0, 0)
        for t in tensors
    ]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def mark_stream(device: torch.device) -> Any:
    """An event that finishes with all that this thread has queued on a GPU. None for the CPU."""
    if device.type != 'cuda':
        return None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return event


@contextlib.contextmanager
def fresh_stream(device: torch.device) -> Iterator[None]:
    """Copies on it do not queue up behind a collective that is stuck."""
    with contextlib.ExitStack() as stack:
        if device.type == 'cuda':
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        yield
