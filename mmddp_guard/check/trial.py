"""Runs one batch beside a simulated second rank, and records its collectives and gradients."""

from __future__ import annotations

import math
import os
import sys
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn

from mmddp_guard import backend, loss_values
from mmddp_guard.backend import tensors
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.backend.events import Order
from mmddp_guard.check.compare import Outcome
from mmddp_guard.comm.channel import Channel, WaitPolicy
from mmddp_guard.hosts.overrides import simulate_peers
from mmddp_guard.patching import Patches
from mmddp_guard.records.ring import JournalWriter
from mmddp_guard.records.schema import TOTAL, Entry, Frame, Phase, Site
from mmddp_guard.records.stacks import outwards, site_of
from mmddp_guard.step.sync.sync_layers import SyncLayers
from mmddp_guard.tracing import exits
from mmddp_guard.tracing.recorder import Launch, Recorder

Parser = Callable[[Any], Any]  # losses to their total, or to None for the default sum


class BatchRun:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._patches = model, Patches()
        self._entries: list[Entry] = []
        self._phase = Phase.FORWARD
        self._outside: tuple[Frame, ...] = ()  # the command's frames, left out of stacks
        journal = JournalWriter()
        os.close(journal.descriptor)
        self._recorder = Recorder(journal, exits.ExceptionLog(journal), 0)
        self._recorder.launches.listen(self._patches, Order.STEP, self._on_launch)
        self._in_forward, channel = True, Channel({}, WaitPolicy(0, 1, None))
        self._layers = SyncLayers(model, channel, self._patches, lambda: self._in_forward)
        self._recorder.install(self._patches)

    def run(
        self, forward: Callable[[], object], parse: Parser, ordinary: Outcome | None
    ) -> Outcome:
        self._outside = site_of(outwards(sys._getframe()), depth=64).frames
        try:
            losses = forward()
            self._in_forward = False
            return self._after_forward(losses, parse, ordinary)._replace(entries=self._entries)
        except (Exception, SystemExit) as error:
            failure = exits.describe(error, 1)
            return Outcome(
                entries=self._entries, failure=failure._replace(site=self._inside(failure.site))
            )
        finally:
            self._patches.undo()

    def _inside(self, site: Site) -> Site:
        return site._replace(frames=tuple(f for f in site.frames if f not in self._outside))

    def _on_launch(self, launch: Launch) -> None:
        lane, site = launch.entry.lane.name, self._inside(launch.entry.site.site)
        self._entries.append(
            Entry(lane, launch.entry.number, launch.entry.call.call, site, 1, self._phase)
        )
        self._layers.note_collective(backend.default_group())

    def _after_forward(self, losses: Any, parse: Parser, ordinary: Outcome | None) -> Outcome:
        means = loss_values.means_by_key(losses, 0)
        self._recorder.active = False  # the guard handles a parser's own collectives
        total = parse(losses)
        self._recorder.active = True
        total = loss_values.total_of(means) if total is None else total
        parts = {key: value for key, value in means.items() if TOTAL in key}
        floats = {key: float(value) for key, value in (parts or {TOTAL: total}).items()}
        return self._backward(total, ordinary)._replace(
            keys=tuple(means),
            unparsable=tuple(key for key, value in (losses or {}).items() if not _is_stock(value)),
            graphless=tuple(key for key, value in parts.items() if not _has_graph(value)),
            has_graph=_has_graph(total),
            nonfinite={key: value for key, value in floats.items() if not math.isfinite(value)},
        )

    def _backward(self, total: Any, ordinary: Outcome | None) -> Outcome:
        named = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        nodes = {backend.accumulator(parameter): name for name, parameter in named.items()}
        reached: set[str] = set()
        for node, name in nodes.items():
            node.register_hook(lambda *_, name=name: reached.add(name))
        roots = [total] if _has_graph(total) else []
        reached_nodes = nodes_behind(roots)
        unused_layers: Mapping[object, Tensor] = self._layers.unused_by(reached_nodes)
        sync_layers = [
            root
            for place, root in unused_layers.items()
            if ordinary and place not in ordinary.unused_layers
        ]
        behind_sync_layers = {
            nodes[node] for node in nodes_behind(sync_layers) - reached_nodes if node in nodes
        }
        self._phase, self._recorder.in_backward = Phase.BACKWARD, True
        if roots or sync_layers:
            gradients = [*map(torch.ones_like, roots), *map(torch.zeros_like, sync_layers)]
            torch.autograd.backward([*roots, *sync_layers], gradients)
        given = [(name, p.grad) for name, p in named.items() if p.grad is not None]
        return Outcome(
            nonfinite_gradients=tuple(tensors.nonfinite_names(given)),
            unused=tuple(
                name for name in named if name not in reached or name in behind_sync_layers
            ),
            sync_layers=len(sync_layers),
            behind_sync_layers=tuple(name for name in named if name in behind_sync_layers),
            unused_layers=frozenset(unused_layers),
        )


def _has_graph(value: object) -> bool:
    return bool(getattr(value, 'requires_grad', False))


def _is_stock(value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(isinstance(p, Tensor) and p.is_floating_point() for p in parts)


class SimulatedPeer:
    """Simulates rank 1, which has the ordinary batch.

    It adds what this process added when it ran that batch. So code that branches on a reduced value
    takes the branch that it would take in a real job.
    """

    def __init__(self, patches: Patches) -> None:
        self._ordinary: list[Tensor] = []
        self._latest: list[Tensor] = []
        self._calls = 0
        backend.pretend_two_ranks(patches)
        simulate_peers(patches, Order.SIMULATION, lambda tensor, _: [self._peer_tensor(tensor)])

    def begin(self, is_ordinary: bool) -> None:
        self._calls = 0
        self._latest = []
        if is_ordinary:
            self._ordinary = self._latest

    def take_latest_batch(self) -> None:
        """Let the peer have the batch that has just run."""
        self._ordinary = self._latest

    def _peer_tensor(self, tensor: Tensor) -> Tensor:
        self._latest.append(tensor.clone())
        index, self._calls = self._calls, self._calls + 1
        known = self._ordinary[index] if index < len(self._ordinary) else tensor
        return (
            known if (known.shape, known.dtype) == (tensor.shape, tensor.dtype) else tensor.clone()
        )
