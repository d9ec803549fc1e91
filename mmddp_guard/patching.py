"""The one mechanism that applies and undoes every patch."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from typing import Any, Callable

_INHERITED = object()


class _Layer:
    """One patch of one attribute."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.previous = vars(owner).get(name, _INHERITED)
        self.value: Any = None
        self.around: Callable[..., Any] | None = None
        self.original: Any = None
        _layers.add(self)

    def lift(self) -> bool:
        """Put back what was there, unless someone else's patch lies on top."""
        if vars(self.owner).get(self.name) is not self.value:
            return self._leave_from_under()
        if self.previous is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.previous)
        return True

    def _leave_from_under(self) -> bool:
        """Else patches would pile up where each is made before the last one is undone."""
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


# Undone while under someone else's patch. They pass calls through until they can be lifted.
_buried: list[_Layer] = []
_layers: weakref.WeakSet[_Layer] = weakref.WeakSet()
_replacements: weakref.WeakSet[Any] = weakref.WeakSet()


class Patches:
    """Changes that are undone together. Several sets may overlap and end in any order."""

    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._cleanups: list[Callable[[], Any]] = []

    @property
    def are_applied(self) -> bool:
        return bool(self._layers)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute of a module, class or instance."""
        self._install(_Layer(owner, name), value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Turn calls of ``owner.name(*args)`` into ``around(original, *args)``.

        When the owner is a class, ``args`` start with ``self`` or ``cls`` as in the method's
        own definition, and ``original`` expects the same.
        """
        layer = _Layer(owner, name)
        layer.around = around
        layer.original, describe = _unbound(owner, name)

        @functools.wraps(getattr(owner, name))
        def patched(*args: Any, **kwargs: Any) -> Any:
            current = layer.around
            if current is not None:
                return current(layer.original, *args, **kwargs)
            return layer.original(*args, **kwargs)

        _replacements.add(patched)
        self._install(layer, describe(patched))

    def on_undo(self, cleanup: Callable[[], Any]) -> None:
        """Add a change that is no attribute, such as a hook, by the call that removes it."""
        self._cleanups.append(cleanup)

    def undo(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()
        for layer in self._layers:
            layer.around = None  # which also frees what it holds, such as a model
        _buried.extend(self._layers)
        self._layers = []
        while True:
            lifted = next((layer for layer in reversed(_buried) if layer.lift()), None)
            if lifted is None:
                break
            _buried.remove(lifted)
            _layers.discard(lifted)
        _buried[:] = filter(_may_be_lifted, _buried)

    def _install(self, layer: _Layer, value: Any) -> None:
        layer.value = value
        setattr(layer.owner, layer.name, value)
        self._layers.append(layer)


def _may_be_lifted(layer: _Layer) -> bool:
    """Waiting for someone else's patch of an instance to go would keep that instance for good."""
    is_lasting = isinstance(layer.owner, (type, types.ModuleType))
    return is_lasting or any(other.previous is layer.value for other in list(_layers))


def unpatched(function: Any) -> Any:
    """The function as it was before any ``Patches.wrap``. Other decorators stay on."""
    while inspect.isfunction(function) and function in _replacements:
        function = vars(function)['__wrapped__']
    return function


def _unbound(owner: Any, name: str) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """An attribute as a plain function, and what makes its replacement bind the same way."""
    raw = inspect.getattr_static(owner, name) if isinstance(owner, type) else None
    if isinstance(raw, staticmethod):
        return raw.__func__, staticmethod
    if isinstance(raw, classmethod):
        return raw.__func__, classmethod
    if isinstance(raw, types.ClassMethodDescriptorType):
        bind = raw.__get__
        return (lambda cls, *args, **kwargs: bind(None, cls)(*args, **kwargs)), classmethod
    return getattr(owner, name), lambda function: function
