"""Reads the config in a capture as data. None of it is run, as captures get passed around."""

from __future__ import annotations

import ast
import math
from typing import Any

from mmddp_guard.records.captures import CannotReplay

_KEYS = ('model', 'data_preprocessor', 'default_scope', 'custom_imports', 'train_cfg', 'test_cfg')
_NAMES = {'inf': math.inf, 'nan': math.nan}
_FUNCTIONS = {'dict': dict, 'range': range, 'float': float}


def read(text: str) -> dict[str, Any]:
    """Return the settings that the model is built from, out of a config as OpenMMLab prints it."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise CannotReplay(f"the capture's config cannot be read: {error}.") from None
    settings = {}
    for statement in statements:
        name = getattr(statement.targets[0], 'id', '') if isinstance(statement, ast.Assign) else ''
        if isinstance(statement, ast.Assign) and name in _KEYS:
            settings[name] = _value(statement.value)
    if not isinstance(settings.get('model'), dict):
        raise CannotReplay("the capture's config has no model.")
    return settings


def _value(node: Any) -> Any:
    if isinstance(node, (ast.List, ast.Tuple)):
        return (list if isinstance(node, ast.List) else tuple)(map(_value, node.elts))
    if isinstance(node, ast.Dict):
        return dict(zip(map(_value, node.keys), map(_value, node.values)))
    if isinstance(node, ast.Name) and node.id in _NAMES:
        return _NAMES[node.id]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.Call) and getattr(node.func, 'id', '') in _FUNCTIONS:
        keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        return _FUNCTIONS[vars(node.func)['id']](*map(_value, node.args), **keywords)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise CannotReplay(
            f"line {node.lineno} of the capture's config is code, which replay does not run. "
            'Build the model in Python, and call mmddp_guard.replay(folder, model).'
        ) from None
