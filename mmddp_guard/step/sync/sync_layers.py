"""Keeps synchronised layers, such as SyncBN, in every rank's backward or in nobody's.

Such a layer communicates in backward too. If it feeds the loss on some ranks only, the others
must run its backward with a zero gradient. If it feeds no loss anywhere, nobody may: that would
alter a healthy run. So the ranks tell each other which layers their loss does not reach. Only a
rank that has such a layer waits for the answers.
"""

from __future__ import annotations

import functools
import hashlib
import threading
from typing import Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mmddp_guard import backend
from mmddp_guard.backend import Node
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.bitmask import Mask, mask_of
from mmddp_guard.comm.channel import Channel
from mmddp_guard.errors import GuardError, failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records import codec
from mmddp_guard.step.messages import UnusedLayers

Members = Mask  # the global ranks of a process group
_UNMATCHED = "a SyncBN layer that feeds only some ranks' losses stops the job"


class _SyncedCall(NamedTuple):
    """Describes an autograd function that communicated in forward.

    Under ``no_grad`` both fields are None.
    """

    node: Node | None
    root: Tensor | None  # empty, so it costs no memory, and its backward gives zeros


class _RunningFunction(threading.local):
    numbers: dict[Members, int] | None = None  # of its first collective in each group


class SyncLayers:
    """Finds the synchronised layers by what they do, so users' own are covered too.

    Args:
        may_be_in_forward: Tells whether a step's forward may be running.

    Attributes:
        met_new_function: a kind of autograd function ran for the first time, and nobody knows
            yet whether its backward communicates. The caller resets it.
    """

    def __init__(
        self,
        model: nn.Module,
        channel: Channel,
        patches: Patches,
        may_be_in_forward: Callable[[], bool],
    ) -> None:
        self._may_be_in_forward = may_be_in_forward
        self.met_new_function = False
        self._channel = channel
        self._members: dict[ProcessGroup, Members] = {}
        # All members launch a group's collectives in one order, so their count names a call.
        self._counts: dict[Members, int] = {}
        self._calls: dict[Members, dict[int, _SyncedCall]] = {}
        self._running = _RunningFunction()
        self._functions: set[tuple[str, str]] = set()
        TorchEvents.function_apply.subscribe(patches, Order.STEP, self._on_apply)
        backend.rebind_function_aliases(patches, model)

    @property
    def any_recorded(self) -> bool:
        return bool(self._calls)

    def forget(self) -> None:
        self._calls.clear()

    def restart(self) -> None:
        """Reset the counts after a failed step, in which the ranks counted different calls."""
        self._counts.clear()

    @failsafe(_UNMATCHED)
    def note_collective(self, group: ProcessGroup) -> None:
        members = self._members.get(group)
        if members is None:
            members = self._members[group] = mask_of(backend.group_ranks(group))
        number = self._counts[members] = self._counts.get(members, 0) + 1
        running = self._running.numbers
        if running is not None:
            running.setdefault(members, number)

    def unused_by(self, reached: set[Node]) -> dict[object, Tensor]:
        """Return a root for each layer not ``reached``, by its place among the collectives."""
        return {
            (members, number): call.root
            for members, calls in self._calls.items()
            for number, call in calls.items()
            if call.root is not None and call.node not in reached
        }

    def roots_for(self, reached: set[Node], retain_graph: bool) -> list[Tensor]:
        """Return the extra roots for a backward that is about to run the nodes ``reached``."""
        roots: dict[Node, Tensor] = {}
        for members, calls in list(self._calls.items()):
            unused = {number for number, call in calls.items() if call.node not in reached}
            left_out = self._unused_everywhere(members, unused)
            needed = [calls[number] for number in sorted(unused - left_out)]
            needed_roots = {call.node: call.root for call in needed if call.root is not None}
            if needed_roots and left_out:
                self._refuse_other_wiring(needed_roots, [calls[number] for number in left_out])
            roots.update(needed_roots)
            if not retain_graph:
                self._calls[members] = {number: calls[number] for number in left_out}
                if not left_out:
                    del self._calls[members]
        return list(roots.values())

    def nodes(self) -> set[Node]:
        return {call.node for calls in self._calls.values() for call in calls.values()} - {None}

    def _unused_everywhere(self, members: Members, unused: set[int]) -> set[int]:
        channel, now = self._channel, self._counts.get(members, 0)
        topic, peers = _topic(members), channel.peers & members
        channel.discard(topic, lambda data: _read(data).collectives_so_far < now)
        payload = codec.dumps(UnusedLayers(now, tuple(sorted(unused))))
        channel.post(topic, payload, peers, number=now)
        if all(self._calls[members][number].root is None for number in unused):
            return unused
        while peers:
            for message in channel.collect(topic, 'to start backward', peers):
                sent_at, theirs = _read(message.payload)
                if sent_at >= now:
                    unused = unused.intersection(theirs)
                    peers ^= message.senders
        return unused

    def _refuse_other_wiring(self, roots: dict[Node, Tensor], idle: list[_SyncedCall]) -> None:
        behind = nodes_behind(roots.values())
        if any(call.node in behind for call in idle):
            raise GuardError(
                f'on rank {self._channel.rank} one synchronised layer (SyncBN) feeds another, '
                'but not on the ranks whose loss uses the second. Their backward passes cannot '
                'be matched. Connect these layers in the same way on every rank.'
            )

    def _on_apply(self, proceed: Proceed, torch_call: TorchCall) -> object:
        function = torch_call.args[0]
        # By name, since some code defines its function anew for each call.
        name = (function.__module__, function.__qualname__)
        if name not in self._functions and self._may_be_in_forward():
            self._functions.add(name)
            self.met_new_function = True
        running = self._running
        if running.numbers is not None:  # a reentrant checkpoint stands for the layers inside it
            return proceed(torch_call)
        numbers = running.numbers = {}
        try:
            outputs = proceed(torch_call)
        finally:
            running.numbers = None
        if numbers:
            # Made even outside forward: a checkpoint's rerun must save what its first run did.
            call = _synced_call(outputs)
            if self._may_be_in_forward():
                for members, number in numbers.items():
                    self._calls.setdefault(members, {})[number] = call
        return outputs


@functools.lru_cache(maxsize=None)
def _topic(members: Members) -> str:
    return f'branches {hashlib.sha256(hex(members).encode()).hexdigest()[:16]}'


@functools.lru_cache(maxsize=16)
def _read(data: bytes) -> UnusedLayers:
    return codec.loads(UnusedLayers, data)


@failsafe(_UNMATCHED, lambda _: _SyncedCall(None, None))
def _synced_call(outputs: object) -> _SyncedCall:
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
