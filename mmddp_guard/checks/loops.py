"""Tells from its source whether a training loop runs over all of a loader's batches."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import traceback
from types import CodeType

from torch.utils.data import DataLoader

from mmddp_guard import samples
from mmddp_guard.tracing.all_reduces import variables_of

_EXITS = (ast.Break, ast.Return, ast.Yield, ast.While)


def runs_to_the_end(code: CodeType | None, line: int) -> bool:
    """Return whether this line of a running function is a ``for`` over a loader, with no exit.

    Any other loop may cycle its loader or count its own steps, and then lengths may well differ.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next((frame for frame in frames if frame.f_code is code), None)
    path = [] if frame is None else _iterated_name(frame.f_code.co_filename, line)
    if frame is None or not path:
        return False
    value = {**frame.f_globals, **variables_of(frame)}.get(path[0])
    for name in path[1:]:
        value = samples.attributes_of(value).get(name)
    return samples.is_a(value, DataLoader)


@functools.lru_cache(maxsize=8)
def _iterated_name(file: str, line: int) -> list[str]:
    """Return what a ``for`` without an exit runs over, such as ``['self', 'loader']``."""
    try:
        tree = ast.parse(''.join(linecache.getlines(file)))
    except SyntaxError:  # the file has been edited since
        return []
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For) and node.lineno == line)
    loop = next(loops, None)
    if loop is None or any(isinstance(node, _EXITS) for node in ast.walk(loop)):
        return []
    iterated, path = loop.iter, []  # type: ignore[var-annotated]
    if isinstance(iterated, ast.Call) and getattr(iterated.func, 'id', '') == 'enumerate':
        iterated = next(iter(iterated.args), iterated)
    while isinstance(iterated, ast.Attribute):
        path.insert(0, iterated.attr)
        iterated = iterated.value
    return [iterated.id, *path] if isinstance(iterated, ast.Name) else []
