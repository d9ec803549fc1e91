"""The autograd graph, custom functions, and loss scaling."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from mmddp_guard.backend.accelerator import is_on_device
from mmddp_guard.errors import runs_the_jobs_code
from mmddp_guard.patching import Patches

GradScaler = torch.cuda.amp.GradScaler
Node = Any  # an autograd node; torch names the type only from 2.0
# By identity, since a metaclass may make its classes unhashable.
_METHODS = frozenset(map(id, (staticmethod, types.BuiltinMethodType, types.MethodType)))
# These hold most of a job's globals, so searching them would be most of Guard()'s time.
_WITHOUT_ALIASES = frozenset(['torch', 'sympy', 'scipy', 'numpy', 'matplotlib', 'pandas'])


def rebind_function_aliases(patches: Patches, model: nn.Module) -> None:
    """Bind the aliases of autograd functions' ``apply`` anew.

    A name bound earlier, as in ``all_reduce = AllReduce.apply``, goes past our patch of it.

    So those in modules' globals, and on the model's parts and their classes, are bound anew.
    """
    modules = [
        m for name, m in list(sys.modules.items()) if name.partition('.')[0] not in _WITHOUT_ALIASES
    ]
    parts = list(model.modules())
    for owner in (*modules, *parts, *{kind for part in parts for kind in type(part).__mro__}):
        if issubclass(type(owner), (types.ModuleType, nn.Module, type)):
            # Not vars(), which would wake a lazily loaded module.
            table = dict(object.__getattribute__(owner, '__dict__'))
            are_methods = map(_METHODS.__contains__, map(id, map(type, table.values())))
            for name, value in itertools.compress(table.items(), are_methods):
                function = _aliased_function(value)
                if function is not None:
                    alias = function.apply  # which is pickled by name, as the old one was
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


@runs_the_jobs_code
def run_backward(root: Tensor) -> None:
    root.backward()


def outside_inference_mode() -> Any:
    return (
        torch.inference_mode(False) if hasattr(torch, 'inference_mode') else contextlib.ExitStack()
    )


def root_node(root: Tensor) -> Node | None:
    """Return the node at which backward starts, for a tensor or a ``GradientEdge``."""
    if not isinstance(root, Tensor):
        return root.node
    return accumulator(root) if root.is_leaf and root.requires_grad else root.grad_fn


def accumulator(leaf: Tensor) -> Node:
    """Return the node that writes a leaf's ``.grad``. DDP's reducer hooks on to it."""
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


def nodes_behind(roots: Iterable[Tensor], known: Iterable[Node] = ()) -> set[Node]:
    """Return the nodes that a backward from these tensors runs, with the ``known`` ones.

    A reentrant checkpoint is one node. The walk ends at a known node.
    """
    seen = set(known)
    stack: list[Node] = list({root_node(root) for root in roots} - seen - {None})
    seen.update(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
    return seen


def custom_functions_in(nodes: Iterable[Node]) -> set[str]:
    """Return the names of the nodes that run Python, where a nested backward may begin."""
    custom = torch.autograd.function.BackwardCFunction
    return {kind.__name__ for kind in set(map(type, nodes)) if issubclass(kind, custom)}


def next_node_number() -> int | None:
    """Return the number that this thread's next autograd node gets, which torch tells from 2.1."""
    number: int | None = getattr(torch.autograd, '_get_sequence_nr', lambda: None)()
    return number


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def stands_for_a_collective(node: Node) -> bool:
    """Return whether recent torch has put this node in for an op that autograd does not know."""
    return 'NotImplemented' in node.name()


def inputs_of(node: Node) -> Iterator[Node]:
    """Yield the nodes whose results this one has used, also through such an op."""
    for earlier, _ in node.next_functions:
        if earlier is not None and stands_for_a_collective(earlier):
            yield from inputs_of(earlier)
        elif earlier is not None:
            yield earlier


def is_placeholder(nodes: Iterable[Node]) -> bool:
    """Return whether a graph's only leaves are bare scalars.

    One example is ``tensor(0., requires_grad=True)``.
    """
    leaves = (node.variable for node in nodes if type(node).__name__ == 'AccumulateGrad')
    return all(leaf.numel() == 1 and not isinstance(leaf, nn.Parameter) for leaf in leaves)


def scaler_types() -> list[type]:
    """Return ``GradScaler`` and its subclasses, such as FSDP's, which override some methods."""
    kinds = [getattr(getattr(torch, 'amp', None), 'GradScaler', torch.cuda.amp.GradScaler)]
    for kind in kinds:
        kinds += [sub for sub in kind.__subclasses__() if sub not in kinds]
    return kinds


def scale_marks(scaler: Any) -> tuple[float, ...]:
    """Return all that decides a scaler's course and is known without waiting for the GPU."""
    if scaler is None:
        return ()
    marks = (scaler._init_growth_tracker, scaler._growth_interval, scaler._growth_factor)
    return (first_scale(scaler) or 0, scaler._backoff_factor, *marks)


def first_scale(scaler: Any) -> float | None:
    """Return the scale that the scaler was made or loaded with.

    On the CPU this is the present scale, which costs nothing to read.
    """
    if scaler is None:
        return None
    is_at_hand = scaler._scale is not None and not is_on_device(scaler._scale)
    return float(scaler._scale if is_at_hand else scaler._init_scale)


def unscales_by_itself(optimizer: object) -> bool:
    """Return whether ``GradScaler`` calls this optimizer even after an overflow, as a fused one."""
    return bool(getattr(optimizer, '_step_supports_amp_scaling', False))


def reset_scaler(scaler: Any) -> None:
    """Make the scaler forget that it has unscaled, as its ``update()`` does. The scale stays."""
    getattr(scaler, '_per_optimizer_states', {}).clear()
