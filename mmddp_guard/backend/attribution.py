"""Gives a warning the file and line that it would have without the guard's wrappers."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from types import FrameType

from mmddp_guard.backend.events import Order, Proceed, Seam, TorchCall
from mmddp_guard.patching import Patches

_PACKAGE = __name__.partition('.')[0]
_shown = Seam(lambda: [(warnings, '_showwarnmsg')])


def install(patches: Patches) -> None:
    _shown.subscribe(patches, Order.TRACER, _on_warning)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get('__name__')).partition('.')[0] == _PACKAGE


def _on_warning(proceed: Proceed, call: TorchCall) -> None:
    """Warn again from the frame that lies as many calls up, if the guard's are not counted."""
    (warning,) = call.args
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    names = [frame.f_code.co_name for frame in stack]
    stack = stack[names.index('patched') + 1 :]  # from the frame that has warned
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack]
    place, others = (warning.filename, warning.lineno), list(itertools.filterfalse(_is_ours, stack))
    level = places.index(place) if place in places else len(stack)
    if level >= len(others) or not _is_ours(stack[level]):
        proceed(call)
        return
    frame = others[level]
    warnings.warn_explicit(
        warning.message,
        warning.category,
        frame.f_code.co_filename,
        frame.f_lineno,
        frame.f_globals.get('__name__'),
        frame.f_globals.setdefault('__warningregistry__', {}),
    )
