"""Finds a model's loss parsers, and tells OpenMMLab's own from those that users wrote."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any

from torch import nn

from mmddp_guard.patching import unpatched

_STOCK_MODULES = (
    'mmengine.model.base_model.base_model',
    'mmdet.models.detectors.base',
    'mmseg.models.segmentors.base',
    'mmcls.models.classifiers.base',
)
_STOCK_NAMES = frozenset(
    """OrderedDict Tensor TypeError AssertionError all_reduce append clone data device dist div_
    get_rank get_world_size insert is_available is_initialized is_list_of isinstance item items join
    keys len list mean sum tensor torch""".split()
)
_STOCK_CONSTANTS = (None, 0, 'loss', ',', ('device',))


def parser_owners(model: nn.Module, name: str) -> list[Any]:
    """The classes and instances that define the method, for the model and models inside it."""
    owners: dict[int, Any] = {}
    for module in model.modules():
        own = [owner for owner in (module, *type(module).__mro__) if name in vars(owner)]
        if module is model or any(owner.__module__ in _STOCK_MODULES for owner in own):
            owners.update((id(owner), owner) for owner in own)
    return list(owners.values())


def is_stock(owner: Any, name: str) -> bool:
    """Whether this definition may be replaced without losing anything.

    Users often edit the toolbox's own source, so the right module is not enough: the code may
    use no name or constant that the stock parsers do not. In doubt, it counts as an override.
    """
    function = unpatched(getattr(owner, name))
    return (
        inspect.isfunction(function)
        and function.__module__ in _STOCK_MODULES
        and not hasattr(function, '__wrapped__')
        and _has_stock_vocabulary(function.__code__)
    )


def _has_stock_vocabulary(code: CodeType) -> bool:
    return _STOCK_NAMES.issuperset(code.co_names) and all(map(_is_stock_constant, code.co_consts))


def _is_stock_constant(value: Any) -> bool:
    if isinstance(value, CodeType):
        return _has_stock_vocabulary(value)
    if isinstance(value, str) and any(mark in value for mark in ' \n<'):
        return True  # a docstring, a message or a generator's name
    return any(type(value) is type(known) and value == known for known in _STOCK_CONSTANTS)
