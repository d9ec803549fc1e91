"""Compares the ranks' weights, and stops the job if they have drifted apart."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Optional

import torch
from torch import Tensor

from mmddp_guard.backend import tensors
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.diagnosis import drift
from mmddp_guard.errors import failsafe
from mmddp_guard.step.listener import Advice, Result, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.wording import by_module, indented

_GOAL = 'to compare its weights'
_PARTS = 7  # a prime, so that no part holds just one channel or one position of a kernel
_MAX_NORM = (
    'mmddp_guard: with max_norm, each rank changes these weights by itself, so they are left out '
    'of the comparison between ranks:'
)


class _Fingerprint(NamedTuple):
    """A rank's checksum, and whether the program averages the weights in some way of its own."""

    checksum: Optional[int]
    may_differ: bool


class DriftCheck(Check):
    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._equal_at: int | None = None
        self._noted: tuple[int | None, drift.WeightSummary] | None = None
        recorder, module = context.recorder, context.weights.module
        self._averaging = None if recorder is None else recorder.all_reduces.follow(module)

    def note_weights(self, step: StepRecord) -> Results:
        if self.context.channel.peers and self.context.weights.are_replicated:
            self._noted = self._checksum(), self._summary()
        return None

    def compare_weights(self, step: StepRecord) -> Iterator[Result]:
        weights, channel = self.context.weights, self.context.channel
        noted, self._noted = self._noted, None
        if not (channel.peers and weights.are_replicated):
            return
        if weights.local_by_design:
            yield Advice(indented([_MAX_NORM, *by_module(weights.local_by_design, 6)]), 'max_norm')
        is_averaged = self._averaging is not None and self._averaging.was_seen
        checksum = noted[0] if noted else self._checksum()
        local = _Fingerprint(checksum, is_averaged or not weights.has_equal_gradients)
        answers = channel.all_gather('weights', local, _GOAL).values()
        checksums = {answer.checksum for answer in answers}
        if len(checksums) > 1 and None not in checksums:
            ranks = channel.all_gather('drift', noted[1] if noted else self._summary(), _GOAL)
            names = drift.differing(ranks)
            reason = drift.harmless_reason(ranks, names, any(a.may_differ for a in answers))
            if not reason:
                yield drift.explain(ranks, names, step.number, step.when, self._equal_at)
            first, *rest = drift.describe(names)
            yield Advice(
                indented([f'mmddp_guard: the ranks differ in {first}', *rest, reason]), reason
            )
        self._equal_at = step.number

    @failsafe('drift goes unnoticed')
    def _checksum(self) -> int | None:
        """Return None for weights that cannot be compared, since 'warn' has let a NaN through."""
        weights = self.context.weights
        if self.context.options.on_bad_step == 'warn' and weights.diverged_parameters():
            return None
        return tensors.fingerprint(weights.shared())

    def _summary(self) -> drift.WeightSummary:
        weights, update = self.context.weights, self.context.progress.update
        parameters = {name: self._describe(name, p) for name, p in weights.shared()}
        settings = [
            f'{key} = {value!r} in group {index}' if index else f'{key} = {value!r}'
            for index, group in enumerate(weights.groups())
            for key, value in group.items()
            if isinstance(value, (int, float, tuple))
        ]
        hardware = f'{weights.accelerator.name()}, torch {torch.__version__}'
        return drift.WeightSummary(parameters, hardware, settings, update.total, update.unaveraged)

    def _describe(self, name: str, parameter: Tensor) -> drift.ParameterSummary:
        host, role = parameter.detach().cpu(), self._role(name, parameter)
        if not (host.is_floating_point() or host.is_complex()):
            return drift.ParameterSummary(tensors.checksum(host), role)
        values = (torch.view_as_real(host) if host.is_complex() else host).flatten()
        precision, values = torch.finfo(values.dtype).eps, values.double()
        padded = torch.cat([values, values.new_zeros(-len(values) % _PARTS)])
        sums = tuple(padded.view(-1, _PARTS).sum(0).tolist())
        return drift.ParameterSummary(
            tensors.checksum(host), role, len(values), values.norm().item(), sums, precision
        )

    def _role(self, name: str, parameter: Tensor) -> str:
        if name in self.context.weights.reduced:
            return drift.REDUCED
        return drift.UNREDUCED if parameter.requires_grad else drift.FROZEN
