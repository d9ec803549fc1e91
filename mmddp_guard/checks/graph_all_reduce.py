"""Warns of an all-reduce whose result feeds the loss, although autograd does not see it."""

from __future__ import annotations

from typing import Iterator

import torch

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward, Order, TorchCall, TorchEvents
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.diagnosis import places
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records.stacks import KnownSite
from mmddp_guard.step.listener import Advice, Result
from mmddp_guard.step.record import StepRecord
from mmddp_guard.tracing import calls
from mmddp_guard.wording import indented

_UNCHECKED = 'an all-reduce that autograd does not see goes unmentioned'
_MARK = 'mmddp_guard: all-reduced'
_MOST_SITES = 256


class GraphAllReduceCheck(Check):
    """Marks the reduced tensor's node, and looks for the mark in the graph of the next backward.

    That search takes time, so it is made once for each line.
    """

    lost = _UNCHECKED

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._examined: set[int] = set()
        self._marked: set[int] = set()
        self._found: list[tuple[KnownSite, int]] = []
        self._watching = Patches()
        context.patches.on_undo(self._watching.undo)
        # Old torch cannot tell a use after the call from one before it, so it offers no proof.
        if context.channel.peers and backend.next_node_number() is not None:
            TorchEvents.collective.listen(context.patches, Order.STEP, self._on_collective)

    def _on_collective(self, call: TorchCall) -> None:
        if call.name == 'allreduce' and len(call.args) > 1 and torch.is_grad_enabled():
            for tensor in calls.tensors_in(call.args[1]):
                if tensor.requires_grad and backend.reduce_operator(call.args[2:]) in ('', 'sum'):
                    self._mark(tensor, call.args[0].size())

    @failsafe(_UNCHECKED)
    def _mark(self, tensor: torch.Tensor, size: int) -> None:
        recorder, node = self.context.recorder, tensor.grad_fn
        if recorder is None or node is None or size < 2 or len(self._examined) > _MOST_SITES:
            return
        site, number = recorder.sites.here(), backend.next_node_number()
        if site.digest in self._examined:
            return
        node.metadata[_MARK] = site, number, size  # type: ignore[index]
        if not self._marked:
            TorchEvents.backward.listen(self._watching, Order.STEP, self._on_backward)
        self._marked.add(site.digest)

    @failsafe(_UNCHECKED)
    def _on_backward(self, call: Backward) -> None:
        self._watching.undo()
        for user in backend.nodes_behind(call.roots):
            if backend.stands_for_a_collective(user):
                continue
            for node in backend.inputs_of(user):
                site, number, size = node.metadata.get(_MARK, (None, 0, 0))
                is_new = site is not None and site.digest in self._marked
                if is_new and backend.node_number(user) >= number:
                    self._marked.remove(site.digest)
                    self._examined.add(site.digest)
                    self._found.append((site, size))
        self._examined.update(self._marked)
        self._marked.clear()

    def after_reduction(self, step: StepRecord) -> Iterator[Result]:
        while self._found:
            site, size = self._found.pop()
            lines = [
                'mmddp_guard: the result of this all_reduce feeds the loss, but autograd does not '
                f'see the call. So the gradient through it is 1/{size} of what one process gets.',
                *places.describe_site(site.site),
                'Fix: use `tensor = torch.distributed.nn.functional.all_reduce(tensor)`. If the '
                'value is only a normaliser, detach() it first.',
            ]
            yield Advice(indented(lines), f'all-reduce {site.site.frames[:1]}')
