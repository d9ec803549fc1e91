"""The autograd engine, its functions and its nodes."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from mmddp_guard.patching import Patches

Node = Any  # an autograd node; torch names the type only from 2.0


class _EngineProxy:
    """Stands in for the autograd engine, whose own methods cannot be replaced."""

    def __init__(self, engine: Any) -> None:
        self._engine: Any = engine._engine if isinstance(engine, _EngineProxy) else engine

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.run_backward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def intercept_backward(patches: Patches, around: Callable[..., None]) -> None:
    """Send every ``backward()`` through ``around(run, roots, gradients, retain_graph)``.

    ``run(roots, gradients)`` does the work. Patching the engine also catches callers that
    imported ``backward`` by name. ``torch.autograd.grad`` fills no ``.grad`` and goes past.
    """

    def run_backward(original: Any, proxy: Any, *args: Any, **kwargs: Any) -> Any:
        # torch 1.7 has no accumulate_grad; there only grad() passes more than four arguments.
        if len(args) < 3 or not kwargs.get('accumulate_grad', len(args) == 4):
            return original(proxy, *args, **kwargs)

        def run(roots: Sequence[Any], gradients: Sequence[Any]) -> None:
            original(proxy, tuple(roots), tuple(gradients), *args[2:], **kwargs)

        return around(run, *args[:3])

    proxy = _EngineProxy(torch.autograd.Variable._execution_engine)
    patches.set(torch.autograd.Variable, '_execution_engine', proxy)
    patches.wrap(_EngineProxy, 'run_backward', run_backward)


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


def intercept_gradient_access(patches: Patches, notify: Callable[[Tensor], None]) -> None:
    """Call ``notify(parameter)`` before Python code reads or sets its ``.grad``."""
    inherited = inspect.getattr_static(Tensor, 'grad')

    def after_notifying(action: str) -> Callable[..., Any]:
        def access(parameter: Tensor, *value: Any) -> Any:
            notify(parameter)
            return getattr(inherited, action)(parameter, *value)

        return access

    actions = map(after_notifying, ('__get__', '__set__', '__delete__'))
    patches.set(nn.Parameter, 'grad', property(*actions))  # type: ignore[arg-type]


def outside_inference_mode() -> Any:
    return (
        torch.inference_mode(False) if hasattr(torch, 'inference_mode') else contextlib.ExitStack()
    )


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
