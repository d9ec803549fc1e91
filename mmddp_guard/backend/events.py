"""The one place where the guard patches torch to see what it does.

Each seam is patched when it gets its first subscriber, and restored when the last one leaves. Only
``optimizer.step`` is wrapped elsewhere, in ``optimizers.py``, since each class has its own.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import os
import sys
import traceback
from typing import Any, Callable, Generic, Iterable, NamedTuple, Sequence, TypeVar

import torch
import torch.distributed as dist
import torch.utils.data
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard.backend import accelerator, autograd, fsdp, groups
from mmddp_guard.backend.ddp import never_compiled
from mmddp_guard.patching import Original, Patches

_Call = TypeVar('_Call')
_Result = TypeVar('_Result')
_NO_REPAIR = 'gradients are not repaired'
_BASIC_COLLECTIVES = ('allreduce', 'allgather', 'broadcast', 'barrier')


class Order(enum.IntEnum):
    """Says who sees a call first. Among equals, the later subscriber does."""

    DEFERRED_REDUCTION = 0  # completed before anything can look at its gradients
    HOST = 1  # may begin or end a step, or cancel a loss parser's collective
    STEP = 2  # the StepController and its parts
    TRACER = 3  # records what is really launched
    SIMULATION = 4  # stands in for GPUs in CPU mode, or for the other ranks in `check`


class GraphCapture:
    """While a CUDA graph is being captured, every call goes straight to torch.

    A copy to the host or a question to the device would spoil the capture, and no Python runs
    when the graph is replayed.
    """

    is_on = has_training = False


class Event(Generic[_Call, _Result]):
    """Stands for a call that subscribers can watch, change or replace.

    A handler gets ``(proceed, call)``. ``proceed(call)`` runs the later handlers, and then torch.

    Args:
        is_training: A CUDA graph that has such a call is reported as not guarded.
    """

    def __init__(
        self,
        patch: Callable[[Patches, Event[_Call, _Result]], None] | None = None,
        is_training: bool = False,
    ) -> None:
        self.is_training = is_training
        self._patch, self._patches = patch, Patches()
        self._subscribers: list[tuple[Order, Callable[..., _Result]]] = []
        self._last_first: tuple[Callable[..., _Result], ...] = ()
        self.has_subscribers = False
        self.chains: dict[int, Callable[[_Call], _Result]] = {}  # by the id of the function

    def subscribe(
        self,
        patches: Patches,
        order: Order,
        handler: Callable[[Callable[[_Call], _Result], _Call], _Result],
    ) -> None:
        """Pass each call to ``handler`` until ``patches`` are undone."""
        entry = order, handler
        self._set([*self._subscribers, entry])
        patches.on_undo(
            lambda: self._set([other for other in self._subscribers if other is not entry])
        )

    def listen(self, patches: Patches, order: Order, listener: Callable[[_Call], object]) -> None:
        """Subscribe a listener that only acts before the call."""

        def handler(proceed: Callable[[_Call], _Result], call: _Call) -> _Result:
            listener(call)
            return proceed(call)

        self.subscribe(patches, order, handler)

    def emit(self, call: _Call, proceed: Callable[[_Call], _Result]) -> _Result:
        if GraphCapture.is_on:
            GraphCapture.has_training = GraphCapture.has_training or self.is_training
            return proceed(call)
        return self.chain(proceed)(call)

    def chain(self, proceed: Callable[[_Call], _Result]) -> Callable[[_Call], _Result]:
        for handler in self._last_first:
            proceed = functools.partial(handler, proceed)
        return proceed

    def _set(self, subscribers: list[tuple[Order, Callable[..., _Result]]]) -> None:
        if self._patch is not None and not self._subscribers:
            self._patch(self._patches, self)
        self._subscribers, self.has_subscribers = subscribers, bool(subscribers)
        self._last_first = tuple(handler for _, handler in sorted(subscribers, key=lambda s: -s[0]))
        self.chains.clear()
        if not subscribers:
            self._patches.undo()


class TorchCall(NamedTuple):
    """Describes a call of one of torch's functions. For a method, ``args[0]`` is ``self``."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Backward(NamedTuple):
    roots: Sequence[Tensor]
    gradients: Sequence[Tensor | None]
    retain_graph: bool


class NewGroup(NamedTuple):
    store: Any
    rank: int
    size: int
    is_default: bool


Proceed = Callable[[TorchCall], Any]  # what torch returns differs by function and version


def _emitter(event: Event[TorchCall, object], name: str) -> Callable[..., object]:
    """Return the wrapper that emits ``event`` for a function of torch.

    This runs twice for each collective, so the chain of handlers is built only once.
    """
    new, chains = tuple.__new__, event.chains

    def emit(*given: Any, **kwargs: object) -> object:  # any keyword may be the caller's
        original = given[0]
        if GraphCapture.is_on:
            return original(*given[1:], **kwargs)
        run = chains.get(id(original))
        if run is None:
            run = chains[id(original)] = event.chain(lambda call: original(*call[1], **call[2]))
        return run(new(TorchCall, (name, given[1:], kwargs)))

    return emit


class Seam(Event[TorchCall, object]):
    """The event for the calls of some of torch's functions.

    Args:
        targets: Gives owners and names. Those that this version of torch lacks are left out.
        lost: What the user loses if torch lacks one. It is empty if only some versions have them.
    """

    def __init__(
        self,
        targets: Callable[[], Iterable[tuple[object, str]]],
        lost: str = '',
        is_called_by_compiled_code: bool = False,
    ) -> None:
        def patch(patches: Patches, event: Event[TorchCall, object]) -> None:
            for owner, name in targets():
                if hasattr(owner, name):
                    emit = _emitter(event, name)
                    patches.wrap(
                        owner, name, never_compiled(emit) if is_called_by_compiled_code else emit
                    )

        super().__init__(patch)
        self._targets, self.lost = targets, lost

    def missing_names(self) -> list[str]:
        return [name for owner, name in self._targets() if not hasattr(owner, name)]


class _EngineProxy:
    """Stands in for the autograd engine, whose own methods cannot be replaced."""

    def __init__(self, engine: Any, event: Event[Backward, None]) -> None:
        self._engine, self._event = engine, event

    def run_backward(self, *args: Any, **kwargs: object) -> object:
        # torch 1.7 has no accumulate_grad; there only grad() passes more than four arguments.
        if len(args) < 3 or not kwargs.get('accumulate_grad', len(args) == 4):
            return self._engine.run_backward(*args, **kwargs)

        def run(call: Backward) -> None:
            self._engine.run_backward(tuple(call.roots), tuple(call.gradients), *args[2:], **kwargs)

        self._event.emit(Backward(*args[:3]), run)
        return None

    def __getattr__(self, name: str) -> object:
        return getattr(self._engine, name)


def _patch_engine(patches: Patches, event: Event[Backward, None]) -> None:
    """Patch the autograd engine, which also catches callers that imported ``backward`` by name."""
    variable = torch.autograd.Variable
    patches.set(variable, '_execution_engine', _EngineProxy(variable._execution_engine, event))


def _patch_grad(patches: Patches, event: Event[Tensor, object]) -> None:
    inherited = inspect.getattr_static(Tensor, 'grad')

    def accessor(action: str) -> Callable[..., object]:
        run = getattr(inherited, action)
        return lambda parameter, *value: event.emit(parameter, lambda tensor: run(tensor, *value))

    patches.set(
        nn.Parameter,
        'grad',
        property(*map(accessor, ('__get__', '__set__', '__delete__'))),  # type: ignore[arg-type]
    )


def _patch_group_creation(patches: Patches, event: Event[NewGroup, Any]) -> None:
    def create(original: Original, *args: Any, **kwargs: Any) -> object:
        size, rank, members, _, store = args[:5] if len(args) >= 5 else (0, 0, [0], None, None)
        if not members and groups.meets_stale_keys():
            prefix = f'restart {os.environ["TORCHELASTIC_RESTART_COUNT"]}'
            store = vars(dist)['PrefixStore'](prefix, store)
            args = (*args[:4], store, *args[5:])
        call = NewGroup(store, rank, size, not members)
        result = event.emit(call, lambda _: original(*args, **kwargs))
        group = result[0] if isinstance(result, tuple) else result
        with contextlib.suppress(TypeError, KeyError):  # this rank may be no member
            groups.note_creation_timeout(group, kwargs['timeout'])
        return result

    patches.wrap(dist.distributed_c10d, '_new_process_group_helper', create)


def _patch_shutdown(patches: Patches, event: Event[None, object]) -> None:
    """Emit ``event`` when the default group is shut down.

    The patch lies under ``destroy_process_group``, which programs import by name.
    """

    def shut_down(original: Original, *args: object, **kwargs: object) -> object:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            is_destroying = frame.f_code.co_name == 'destroy_process_group'
            if is_destroying and frame.f_locals.get('pg', False) is groups.default_group():
                return event.emit(None, lambda _: original(*args, **kwargs))
        return original(*args, **kwargs)

    for owner, name in (
        (dist.ProcessGroup, 'shutdown'),
        (dist.distributed_c10d, '_shutdown_backend'),
    ):
        if hasattr(owner, name):
            patches.wrap(owner, name, shut_down)


def _patch_graph_capture(patches: Patches, event: Event[None, object]) -> None:
    def begin(original: Original, *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        GraphCapture.is_on, GraphCapture.has_training = True, False

    def end(original: Original, *args: object, **kwargs: object) -> None:
        try:
            original(*args, **kwargs)
        finally:
            GraphCapture.is_on = False
        if GraphCapture.has_training:
            event.emit(None, lambda _: None)

    if accelerator.CudaGraph is not None:
        patches.wrap(accelerator.CudaGraph, 'capture_begin', begin)
        patches.wrap(accelerator.CudaGraph, 'capture_end', end)


def _scaler_methods() -> Iterable[tuple[object, str]]:
    names = {'scale', 'unscale_', 'step', 'update'}
    return [(kind, n) for kind in autograd.scaler_types() for n in names.intersection(vars(kind))]


def _join_class() -> object:
    return getattr(sys.modules.get('torch.distributed.algorithms.join'), 'Join', None)


def _fsdp_state() -> object:
    return fsdp.fsdp_class('_fsdp_state', 'FSDPState')


def _fsdp_unit() -> object:
    return fsdp.fsdp_class('_fsdp_param_group', 'FSDPParamGroup')


class TorchEvents:
    """Lists the seams, in the order in which a job passes them."""

    # Setting up.
    new_group: Event[NewGroup, object] = Event(_patch_group_creation)  # before any first barrier
    ddp_init = Seam(lambda: [(DistributedDataParallel, '__init__')])
    ddp_copy = Seam(lambda: [(DistributedDataParallel, '__setstate__')])
    ddp_verify = Seam(
        lambda: [(dist, '_verify_params_across_processes'), (dist, '_verify_model_across_ranks')]
    )
    optimizer_init = Seam(lambda: [(torch.optim.Optimizer, '__init__')])
    module_apply = Seam(lambda: [(nn.Module, '_apply')])  # under to(), half(), cuda() and the like
    module_train = Seam(lambda: [(nn.Module, 'train')])

    # Loading data.
    next_batch = Seam(
        lambda: [(torch.utils.data.dataloader._BaseDataLoaderIter, '__next__')],
        'batches are not named',
    )
    start_workers = Seam(
        lambda: [(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, '__init__')],
        "a loader's workers are not traced",
    )
    fetch = Seam(
        lambda: [(torch.utils.data._utils.fetch._MapDatasetFetcher, 'fetch')],
        'a sample that fails to load is not named',
    )
    sampler_iter = Seam(lambda: [(torch.utils.data.DistributedSampler, '__iter__')])

    # Forward. MMCV 1.x drives the reducer itself, so DDP's own forward is no seam.
    no_sync = Seam(lambda: [(DistributedDataParallel, 'no_sync')], 'accumulation is not seen')
    # DDP asks for this at the start of each forward that may have a backward.
    rebuild_buckets = Seam(
        lambda: [(vars(dist)['Reducer'], '_rebuild_buckets')], 'forwards are not seen', True
    )
    ddp_broadcast = Seam(
        lambda: [(dist, '_broadcast_coalesced')], "DDP's broadcasts are not traced", True
    )
    function_apply = Seam(lambda: [(torch.autograd.Function, 'apply')], 'SyncBN is not repaired')
    # ProcessGroup's methods, so that names imported earlier are seen. DDP's buckets are not.
    collective = Seam(
        lambda: [
            (dist.ProcessGroup, n) for n in {*groups.communication_methods(), *_BASIC_COLLECTIVES}
        ],
        'those collectives are not traced',
    )
    wait = Seam(
        lambda: [(groups.work_type(), 'wait'), (torch._C.Future, 'wait')], 'waits are not traced'
    )
    get_future = Seam(lambda: [(groups.work_type(), 'get_future')])
    prepare_for_backward = Seam(
        lambda: [(vars(dist)['Reducer'], 'prepare_for_backward')], _NO_REPAIR, True
    )

    fsdp_forward = Seam(lambda: [(_fsdp_state(), '_root_pre_forward')], _NO_REPAIR)
    fsdp_unshard = Seam(lambda: [(_fsdp_unit(), 'unshard')], _NO_REPAIR)

    # Backward. torch.autograd.grad fills no .grad, and goes past.
    backward: Event[Backward, None] = Event(_patch_engine, is_training=True)
    grad_access: Event[Tensor, object] = Event(_patch_grad)  # Python reads or sets a .grad
    fsdp_reduce = Seam(lambda: [(_fsdp_unit(), 'post_backward')], _NO_REPAIR)

    # The update.
    scaler = Seam(_scaler_methods)
    unscale_gradients = Seam(
        lambda: [(autograd.scaler_types()[0], '_unscale_grads_')],
        'a scaled step without any loss fails',
    )
    training_captured: Event[None, object] = Event(_patch_graph_capture)  # in a CUDA graph
    save = Seam(lambda: [(torch, 'save')])

    # The end. At the shutdown of all groups NCCL waits for the peers, though not in old torch.
    join_exit = Seam(lambda: [(_join_class(), '__exit__')])
    destroy_group = Seam(
        lambda: [(module, 'destroy_process_group') for module in (dist, dist.distributed_c10d)]
    )
    shutdown: Event[None, object] = Event(_patch_shutdown)

    @classmethod
    def describe_missing(cls, model: nn.Module) -> str:
        """Return a sentence for each seam that this torch lacks and this model needs."""
        seams = {name: seam for name, seam in vars(cls).items() if isinstance(seam, Seam)}
        if not fsdp.fsdp_units(model):
            seams = {name: seam for name, seam in seams.items() if not name.startswith('fsdp')}
        return ' '.join(
            f'It has no {", ".join(sorted(seam.missing_names()))}, so {seam.lost}.'
            for seam in seams.values()
            if seam.lost and seam.missing_names()
        )
