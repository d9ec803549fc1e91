"""The one mechanism that applies and undoes a patch, now or once a module has been imported."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

Original = Callable[..., object]  # what ``Patches.wrap`` gives to its wrapper
_INHERITED = object()


class _Layer:
    """Records one patch of one attribute."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name = owner, name
        self.previous = vars(owner).get(name, _INHERITED)
        self.value: object = None
        self.around: Callable[..., object] | None = None
        self.original: Any = None
        _layers.add(self)

    def remove(self) -> bool:
        """Put back what was there, unless someone else's patch lies on top."""
        if vars(self.owner).get(self.name) is not self.value:
            return self._leave_from_under()
        if self.previous is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.previous)
        return True

    def _leave_from_under(self) -> bool:
        """Take this patch out from under a later one, and return whether that was possible.

        Else patches would pile up where each is made before the last one is undone.
        """
        for upper in list(_layers):
            if upper.previous is self.value and upper.owner is self.owner:
                if upper.original is not None and self.original is None:
                    return False  # it calls this value
                upper.previous = self.previous
                if upper.original is not None:
                    upper.original = self.original
                    vars(getattr(upper.value, '__func__', upper.value))['__wrapped__'] = (
                        self.original
                    )
                return True
        return False


# Undone while under someone else's patch. They pass calls through until they can be removed.
_covered: list[_Layer] = []
_layers: weakref.WeakSet[_Layer] = weakref.WeakSet()
_replacements: weakref.WeakSet[object] = weakref.WeakSet()


class Patches:
    """Collects changes that are undone together. Several sets may overlap and end in any order."""

    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._cleanups: list[Callable[[], object]] = []

    @property
    def are_applied(self) -> bool:
        return bool(self._layers or self._cleanups)

    def set(self, owner: object, name: str, value: object) -> None:
        """Replace an attribute of a module, class or instance."""
        self._install(_Layer(owner, name), value)

    def wrap(self, owner: object, name: str, around: Callable[..., object]) -> None:
        """Turn calls of ``owner.name(*args)`` into ``around(original, *args)``.

        When the owner is a class, ``args`` start with ``self`` or ``cls`` as in the method's
        own definition, and ``original`` expects the same.
        """
        layer = _Layer(owner, name)
        layer.around = around
        layer.original, describe = _unbound(owner, name)

        @functools.wraps(getattr(owner, name))
        def patched(*args: object, **kwargs: object) -> object:
            current = layer.around
            if current is not None:
                return current(layer.original, *args, **kwargs)
            return layer.original(*args, **kwargs)

        _replacements.add(patched)
        self._install(layer, describe(patched))

    def on_undo(self, cleanup: Callable[[], object]) -> None:
        """Add a change that is no attribute, such as a hook, by the call that removes it."""
        self._cleanups.append(cleanup)

    def undo(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()
        for layer in self._layers:
            layer.around = None  # which also frees what it holds, such as a model
        _covered.extend(self._layers)
        self._layers = []
        while True:
            removed = next((layer for layer in reversed(_covered) if layer.remove()), None)
            if removed is None:
                break
            _covered.remove(removed)
            _layers.discard(removed)
        _covered[:] = filter(_may_be_removed, _covered)

    def _install(self, layer: _Layer, value: object) -> None:
        layer.value = value
        setattr(layer.owner, layer.name, value)
        self._layers.append(layer)


def _may_be_removed(layer: _Layer) -> bool:
    """Return whether a covered patch is worth keeping, so as to remove it later.

    Waiting for someone else's patch of an instance to go would keep that instance for good.
    """
    is_lasting = isinstance(layer.owner, (type, types.ModuleType))
    return is_lasting or any(other.previous is layer.value for other in list(_layers))


def unpatched(function: object) -> object:
    """Return the function as it was before any ``Patches.wrap``. Other decorators stay on."""
    while inspect.isfunction(function) and function in _replacements:
        function = vars(function)['__wrapped__']
    return function


def _unbound(owner: object, name: str) -> tuple[Callable[..., object], Callable[[Any], object]]:
    """Return an attribute as a plain function, and what makes its replacement bind the same way."""
    raw = inspect.getattr_static(owner, name) if isinstance(owner, type) else None
    if isinstance(raw, staticmethod):
        return raw.__func__, staticmethod
    if isinstance(raw, classmethod):
        return raw.__func__, classmethod
    if isinstance(raw, types.ClassMethodDescriptorType):
        bind = raw.__get__
        return (lambda cls, *args, **kwargs: bind(None, cls)(*args, **kwargs)), classmethod
    return getattr(owner, name), lambda function: function


_waiting: dict[str, list[Callable[[object], object]]] = {}


def when_imported(name: str, action: Callable[[object], object]) -> None:
    """Call ``action(module)`` now if the module is loaded, or else right after it has loaded."""
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, 'find_spec'):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if hasattr(spec.loader, 'exec_module'):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # pkg_resources and others go by the type of a module's loader.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(module.__name__, ()):
            action(module)


_finder = _Finder()
