"""Keeps synchronised layers, such as SyncBN, in every rank's backward or in nobody's.

Such a layer communicates in backward too. If it feeds the loss on some ranks only, the others
must run its backward with a zero gradient. If it feeds no loss anywhere, nobody may: that would
alter a healthy run. So the ranks tell each other which layers their loss does not reach. Only a
rank that has such a layer waits for the answers.
"""

from __future__ import annotations

import collections
import functools
import json
import threading
from typing import Any, NamedTuple, Tuple

import torch
from torch import Tensor, nn

from mmddp_guard import torch_compat
from mmddp_guard.errors import GuardError
from mmddp_guard.failsafe import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.graph import nodes_behind
from mmddp_guard.torch_compat import Node

Members = Tuple[int, ...]  # the sorted global ranks of a process group
_UNMATCHED = "a SyncBN layer that feeds only some ranks' losses stops the job"


class _SyncedCall(NamedTuple):
    """An autograd function that communicated in forward. Under ``no_grad`` both are None."""

    node: Node | None
    anchor: Tensor | None  # empty, so it costs no memory, and its backward gives zeros


class _RunningFunction(threading.local):
    clocks: dict[Members, int] | None = None  # of its first collective in each group


class SyncedBranches:
    """Finds the synchronised layers by what they do, so users' own are covered too.

    Attributes:
        recording: set by the caller while a step's forward may run.
        met_new_function: a kind of autograd function ran for the first time, and nobody knows
            yet whether its backward communicates. The caller resets it.
    """

    def __init__(self, model: nn.Module, channel: Channel, patches: Patches) -> None:
        self.recording = False
        self.met_new_function = False
        self._channel = channel
        self._members: dict[Any, Members] = {}
        # All members launch a group's collectives in one order, so their count names a call.
        self._clocks: collections.Counter[Members] = collections.Counter()
        self._calls: dict[Members, dict[int, _SyncedCall]] = {}
        self._running = _RunningFunction()
        self._functions: set[tuple[str, str]] = set()
        torch_compat.intercept_functions(patches, model, self._apply)

    @property
    def any_recorded(self) -> bool:
        return bool(self._calls)

    def forget(self) -> None:
        self._calls.clear()

    def restart(self) -> None:
        """After a failed step, in which the ranks counted different calls."""
        self._clocks.clear()

    @failsafe(_UNMATCHED)
    def note_collective(self, group: Any) -> None:
        members = self._members.get(group)
        if members is None:
            members = self._members[group] = torch_compat.group_ranks(group)
        clock = self._clocks[members] = self._clocks.get(members, 0) + 1
        running = self._running.clocks
        if running is not None:
            running.setdefault(members, clock)

    def unfed_by(self, fed: set[Node]) -> dict[object, Tensor]:
        """By its place among the collectives, the anchor of each layer that is not ``fed``."""
        return {
            (members, clock): call.anchor
            for members, calls in self._calls.items()
            for clock, call in calls.items()
            if call.anchor is not None and call.node not in fed
        }

    def anchors_for(self, fed: set[Node], retain_graph: bool) -> list[Tensor]:
        """The extra roots for a backward that is about to run the nodes ``fed``."""
        anchors: dict[Node, Tensor] = {}
        for members, calls in list(self._calls.items()):
            unfed = {clock for clock, call in calls.items() if call.node not in fed}
            left_out = self._unfed_everywhere(members, unfed)
            needed = [calls[clock] for clock in sorted(unfed - left_out)]
            own = {call.node: call.anchor for call in needed if call.anchor is not None}
            if own and left_out:
                self._refuse_other_wiring(own, [calls[clock] for clock in left_out])
            anchors.update(own)
            if not retain_graph:
                self._calls[members] = {clock: calls[clock] for clock in left_out}
                if not left_out:
                    del self._calls[members]
        return list(anchors.values())

    def _unfed_everywhere(self, members: Members, unfed: set[int]) -> set[int]:
        topic, now = f'branches {hash(members)}', self._clocks[members]
        peers = [peer for peer in self._channel.peers if peer in members]
        self._channel.discard(topic, lambda data: json.loads(data)[0] < now)
        self._channel.post(topic, json.dumps([now, sorted(unfed)]).encode(), peers)
        if all(self._calls[members][clock].anchor is None for clock in unfed):
            return unfed
        while peers:
            for peer, data in self._channel.collect(topic, 'to start backward', peers).items():
                sent_at, theirs = json.loads(data)
                if sent_at >= now:
                    unfed = unfed.intersection(theirs)
                    peers.remove(peer)
        return unfed

    def _refuse_other_wiring(self, anchors: dict[Node, Tensor], idle: list[_SyncedCall]) -> None:
        behind = nodes_behind(anchors.values())
        if any(call.node in behind for call in idle):
            raise GuardError(
                f'on rank {self._channel.rank} one synchronised layer (SyncBN) feeds another, '
                'but not on the ranks whose loss uses the second. Their backward passes cannot '
                'be matched. Connect these layers in the same way on every rank.'
            )

    def _apply(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        # By name, since some code defines its function anew for each call.
        name = (function.__module__, function.__qualname__)
        if self.recording and name not in self._functions:
            self._functions.add(name)
            self.met_new_function = True
        running = self._running
        if running.clocks is not None:  # a reentrant checkpoint stands for the layers inside it
            return original(function, *args, **kwargs)
        clocks = running.clocks = {}
        try:
            outputs = original(function, *args, **kwargs)
        finally:
            running.clocks = None
        if clocks:
            # Made even when not recording: a checkpoint's rerun must save what its first run did.
            call = _synced_call(outputs)
            if self.recording:
                for members, clock in clocks.items():
                    self._calls.setdefault(members, {})[clock] = call
        return outputs


@failsafe(_UNMATCHED, lambda _: _SyncedCall(None, None))
def _synced_call(outputs: Any) -> _SyncedCall:
    for output in outputs if isinstance(outputs, (tuple, list)) else [outputs]:
        if isinstance(output, Tensor) and output.grad_fn is not None and not output.is_sparse:
            # It saves its index. Inside a non-reentrant checkpoint, asking for that starts the
            # rerun, and its collectives, before this layer's backward, as on the peers.
            rows = output if output.dim() else output.unsqueeze(0)
            return _SyncedCall(output.grad_fn, rows.index_select(0, _no_rows(output.device)))
    return _SyncedCall(None, None)


@functools.lru_cache(maxsize=None)
def _no_rows(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.long, device=device)
