"""Finds the call in which a NaN or an infinity first arises, in forward or in backward.

It follows Python's calls rather than forward hooks, since a head computes its losses in methods
other than ``forward``.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import traceback
import weakref
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from mmddp_guard import backend, samples
from mmddp_guard.backend import Node
from mmddp_guard.records.schema import Site
from mmddp_guard.records.stacks import is_users, outwards, site_of

_TAG = 'mmddp_guard call'
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Call:
    """Records one Python call in the forward pass.

    ``module`` is the innermost one whose method runs. ``bad_inputs`` and ``bad_outputs`` hold the
    tensors that are not finite.
    """

    def __init__(
        self, number: int, module: str | None, function: str, inputs: list[Tensor]
    ) -> None:
        self.number, self.module, self.function = number, module, function
        self.bad_inputs = inputs
        # Minus infinity alone may be a mask.
        self._is_spoiled = any((tensor.isnan() | (tensor == math.inf)).any() for tensor in inputs)
        self.bad_outputs: list[Tensor] = []
        self.children: list[Call] = []

    def origin(self) -> Call | None:
        """Return the innermost call that makes its output from finite inputs, or None."""
        for place, child in enumerate(self.children):
            if child.bad_outputs and not _is_absorbed(child, self.children[place + 1 :]):
                return child.origin() or (None if self._is_spoiled else self)
        return None if self._is_spoiled else self


def _is_absorbed(call: Call, later: list[Call]) -> bool:
    """Return whether the later calls that take this call's non-finite outputs give finite ones.

    That is what attention does with a mask of ``-inf``.
    """
    made = set(map(id, call.bad_outputs))
    users = [user for user in later if not made.isdisjoint(map(id, user.bad_inputs))]
    return bool(users) and not any(user.bad_outputs for user in users)


class Tag(NamedTuple):
    """Says where an autograd node was made. The line is known only in the call in focus."""

    call: Call
    line: int = 0


class Tracer:
    """Follows one forward.

    Args:
        focus: The number of a call whose lines are followed too.
        on_line: Called in that call's frame, after the line ``stop_at`` has run.

    Attributes:
        bad_line: The first line of that call which left a value that is not finite.
        sites: By line, the stack of that call.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: object,
        focus: int = -1,
        stop_at: int = 0,
        on_line: Callable[[FrameType], None] = lambda _: None,
    ) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._focus, self._stop_at, self._on_line = focus, stop_at, on_line
        self._known: dict[int, tuple[weakref.ref[Tensor], object, bool]] = {}
        self.root = Call(0, None, '', self._bad_in(batch))
        self._open, self._count = [self.root], 0
        self.bad_line = self._line = 0
        self.sites: dict[int, Site] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _bad_in(self, value: object) -> list[Tensor]:
        return [
            tensor
            for _, tensor in samples.tensors_by_key(value, depth=5)
            if not self._is_finite(tensor)
        ]

    def _is_finite(self, tensor: Tensor) -> bool:
        mark, known = backend.edit_marks([tensor]), self._known.get(id(tensor))
        if known is None or known[0]() is not tensor or known[1] != mark:
            with torch.no_grad():
                is_finite = not backend.has_own_data(tensor) or backend.are_finite([tensor])
            known = self._known[id(tensor)] = weakref.ref(tensor), mark, is_finite
        return known[2]

    def _tag(self, value: object, tag: Tag) -> None:
        nodes: list[Node] = [tensor.grad_fn for _, tensor in samples.tensors_by_key(value, depth=5)]
        while nodes:
            node = nodes.pop()
            if node is not None and _TAG not in node.metadata and not hasattr(node, 'variable'):
                node.metadata[_TAG] = tag
                nodes += [earlier for earlier, _ in node.next_functions]

    def _here(self) -> Tag:
        return Tag(self._open[-1], self._line if self._open[-1].number == self._focus else 0)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        is_plumbing = code.co_name.startswith(('__', '<')) or code.co_flags & _SUSPENDS
        is_user_code = is_users(code.co_filename)
        if code.co_name not in ('__call__', '<lambda>') and is_plumbing:
            return None
        if not (is_user_code or code.co_name == 'forward'):
            return None
        arguments = dict(frame.f_locals)
        self._tag(arguments, self._here())
        self._count += 1
        module = self._names.get(id(arguments.get('self')), self._open[-1].module)
        call = Call(self._count, module, code.co_name, self._bad_in(arguments))
        self._open[-1].children.append(call)
        self._open.append(call)
        frame.f_trace_lines = call.number == self._focus
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, value: object) -> object:
        call = self._open[-1]
        if event == 'exception':
            return self._on_event
        if call.number == self._focus:
            self._after_line(frame, [dict(frame.f_locals), value])
        if event == 'return':
            self._tag(value, self._here())
            self._open.pop().bad_outputs = self._bad_in(value)
        elif call.number == self._focus:
            self._line = frame.f_lineno
        return self._on_event

    def _after_line(self, frame: FrameType, values: object) -> None:
        if not self._line:
            return
        self._tag(values, self._here())
        outer = list(outwards(frame))
        self.sites[self._line] = site_of([(outer[0][0], self._line, outer[0][2]), *outer[1:]])
        if not self.bad_line and self._bad_in(values):
            self.bad_line = self._line
        if self._line == self._stop_at:
            self._stop_at = 0
            self._on_line(frame)

    def backward(self, total: Tensor) -> tuple[Tag, str] | None:
        """Run backward, and return where a parameter's NaN began, and that node's name."""
        self._tag(total, Tag(self.root))
        origins: dict[Node, Node] = {}

        def watch(node: Node) -> None:
            def after(made: Any, _: object) -> None:
                for gradient, (earlier, _) in zip(made, node.next_functions):
                    if earlier is not None and not backend.are_finite([gradient]):
                        origins.setdefault(earlier, origins.get(node, node))

            node.register_hook(after)

        nodes = backend.nodes_behind([total])
        for node in nodes:
            if not hasattr(node, 'variable'):
                watch(node)
        total.backward()
        first = next((origins[node] for node in origins if hasattr(node, 'variable')), None)
        return None if first is None else (first.metadata[_TAG], first.name())

    def place_of(self, error: BaseException) -> tuple[str | None, Site]:
        """Return the innermost module on an exception's stack, and its line."""
        walked = list(traceback.walk_tb(error.__traceback__))[::-1]
        names = (self._names.get(id(frame.f_locals.get('self'))) for frame, _ in walked)
        stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
        return next((name for name in names if name is not None), None), site_of(stack)
