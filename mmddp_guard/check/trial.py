"""Runs one batch under the guard's own interception."""

from __future__ import annotations

import math
import os
import sys
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn

from mmddp_guard import torch_compat
from mmddp_guard.check.outcome import Outcome
from mmddp_guard.diagnosis.records import TOTAL, Entry, Frame, Phase, Site
from mmddp_guard.patching import Patches
from mmddp_guard.step import loss_values, tensors
from mmddp_guard.step.branches import SyncedBranches
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.graph import nodes_behind
from mmddp_guard.step.patience import Patience
from mmddp_guard.watch import failures
from mmddp_guard.watch.journal import JournalWriter
from mmddp_guard.watch.recorder import Launch, Recorder
from mmddp_guard.watch.sites import outwards, site_of

Parser = Callable[[Any], Any]  # the model's own way to a total, or None for the usual one


class Trial:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._patches = model, Patches()
        self._entries: list[Entry] = []
        self._phase = Phase.FORWARD
        self._outside: tuple[Frame, ...] = ()  # the command's own
        journal = JournalWriter()
        os.close(journal.descriptor)
        self._recorder = Recorder(journal, failures.Failures(journal), 0)
        self._recorder.listeners.append(self._note)
        self._branches = SyncedBranches(model, Channel({}, Patience(0, 1, None)), self._patches)
        self._recorder.install(self._patches)

    def run(self, forward: Callable[[], Any], parse: Parser, ordinary: Outcome | None) -> Outcome:
        self._outside = site_of(outwards(sys._getframe()), depth=64).frames
        try:
            self._branches.recording = True
            losses = forward()
            self._branches.recording = False
            return self._after_forward(losses, parse, ordinary)._replace(entries=self._entries)
        except (Exception, SystemExit) as error:
            failure = failures.describe(error, 1)
            return Outcome(
                entries=self._entries, failure=failure._replace(site=self._inside(failure.site))
            )
        finally:
            self._patches.undo()

    def _inside(self, site: Site) -> Site:
        return site._replace(frames=tuple(f for f in site.frames if f not in self._outside))

    def _note(self, launch: Launch) -> None:
        lane, site = launch.track.name, self._inside(launch.site)
        self._entries.append(Entry(lane, launch.number, launch.call, site, 1, self._phase))
        self._branches.note_collective(torch_compat.default_group())

    def _after_forward(self, losses: Any, parse: Parser, ordinary: Outcome | None) -> Outcome:
        means = loss_values.means_by_key(losses, 0)
        self._recorder.active = False  # the guard sees to a parser's own collectives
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
        nodes = {torch_compat.accumulator(parameter): name for name, parameter in named.items()}
        reached: set[str] = set()
        for node, name in nodes.items():
            node.register_hook(lambda *_, name=name: reached.add(name))
        roots = [total] if _has_graph(total) else []
        fed = nodes_behind(roots)
        unfed: Mapping[object, Tensor] = self._branches.unfed_by(fed)
        anchors = [own for place, own in unfed.items() if ordinary and place not in ordinary.unfed]
        anchored = {nodes[node] for node in nodes_behind(anchors) - fed if node in nodes}
        self._phase, self._recorder.in_backward = Phase.BACKWARD, True
        if roots or anchors:
            gradients = [*map(torch.ones_like, roots), *map(torch.zeros_like, anchors)]
            torch.autograd.backward([*roots, *anchors], gradients)
        given = [(name, p.grad) for name, p in named.items() if p.grad is not None]
        return Outcome(
            nonfinite_gradients=tuple(tensors.nonfinite_names(given)),
            unused=tuple(name for name in named if name not in reached or name in anchored),
            anchors=len(anchors),
            anchored=tuple(name for name in named if name in anchored),
            unfed=frozenset(unfed),
        )


def _has_graph(value: Any) -> bool:
    return bool(getattr(value, 'requires_grad', False))


def _is_stock(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(isinstance(p, Tensor) and p.is_floating_point() for p in parts)
