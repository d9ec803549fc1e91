"""Finds a model's loss parsers, and tells OpenMMLab's own from those that users wrote."""

from __future__ import annotations

import hashlib
import inspect
import re
from typing import Any

from torch import nn

from mmddp_guard.patching import unpatched

STOCK_MODULES = (
    'mmengine.model.base_model.base_model',
    'mmdet.models.detectors.base',
    'mmseg.models.segmentors.base',
)
# What fingerprint() gives for the parsers of these releases.
_STOCK_FINGERPRINTS = {
    '1ffa54dfaf5b',  # mmdet 2.11 to 2.18
    '35da52ec8974',  # mmdet 2.19 to 2.28
    '6040a2c8af77',  # mmseg 0.14
    '65b623f2c97d',  # mmseg 0.20 to 0.30
    '9006ddd1e170',  # mmengine 0.3 to 0.10
}


def parser_owners(model: nn.Module, name: str) -> list[Any]:
    """The classes and instances that define the method, for the model and models inside it."""
    owners: dict[int, Any] = {}
    for module in model.modules():
        own = [owner for owner in (module, *type(module).__mro__) if name in vars(owner)]
        if module is model or any(owner.__module__ in STOCK_MODULES for owner in own):
            owners.update((id(owner), owner) for owner in own)
    return list(owners.values())


def is_stock(owner: Any, name: str) -> bool:
    """Whether this definition may be replaced without losing anything.

    Users often edit the toolbox's own source, so the name of its module proves nothing. A parser
    that is not known by its text is run as an override, which is right too, only slower.
    """
    function = unpatched(getattr(owner, name))
    if not inspect.isfunction(function) or hasattr(function, '__wrapped__'):
        return False
    try:
        return fingerprint(inspect.getsource(function)) in _STOCK_FINGERPRINTS
    except OSError:
        return False


def fingerprint(source: str) -> str:
    """A digest of a function's text, without its docstring, comments and layout."""
    code = re.sub(r'""".*?"""|#[^\n]*|\s', '', source, flags=re.DOTALL)
    return hashlib.sha256(code.encode()).hexdigest()[:12]
