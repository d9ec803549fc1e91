"""``torch.compile``."""

from __future__ import annotations

import sys
from typing import Any, Callable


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
    dynamo = sys.modules.get('torch._dynamo')  # any optimizer has imported it, from torch 2.1
    return function if dynamo is None else dynamo.disable(function)
