"""Describes a rank's weights so that other ranks can compare theirs, and judges the result."""

from __future__ import annotations

from typing import Iterator, Mapping

import torch
from torch import Tensor

from mmddp_guard.backend import tensors
from mmddp_guard.checks.base import CheckContext
from mmddp_guard.diagnosis import drift
from mmddp_guard.step.listener import Advice, Result
from mmddp_guard.step.record import StepRecord
from mmddp_guard.wording import indented

_PARTS = 7  # a prime, so that no part holds just one channel or one position of a kernel


class WeightSummarizer:
    def __init__(self, context: CheckContext) -> None:
        self._context, weights = context, context.weights
        named = weights.module.named_parameters()
        self._reduced = {id(parameter) for name, parameter in named if name in weights.reduced}
        recorder = context.recorder
        self._averaging = None if recorder is None else recorder.all_reduces.follow(weights.module)

    @property
    def may_differ(self) -> bool:
        """Whether the program averages its weights or gradients in some way of its own."""
        is_averaged = self._averaging is not None and self._averaging.was_seen
        return is_averaged or not self._context.weights.has_equal_gradients

    @property
    def has_let_nan_through(self) -> bool:
        """Whether the weights cannot be compared, since 'warn' has allowed a NaN in them."""
        only_warns = self._context.options.on_bad_step == 'warn'
        return only_warns and bool(self._context.weights.diverged_parameters())

    def is_reduced(self, parameter: Tensor) -> bool:
        return id(parameter) in self._reduced

    def summary(self, without: frozenset[int] = frozenset()) -> drift.WeightSummary:
        """Describe the weights, ``without`` the parameters that have these identities."""
        weights, update = self._context.weights, self._context.progress.update
        parameters = {n: self._describe(p) for n, p in weights.shared() if id(p) not in without}
        settings = [
            f'{key} = {value!r} in group {index}' if index else f'{key} = {value!r}'
            for index, group in enumerate(weights.groups())
            for key, value in group.items()
            if isinstance(value, (int, float, tuple))
        ]
        hardware = f'{weights.accelerator.name()}, torch {torch.__version__}'
        return drift.WeightSummary(parameters, hardware, settings, update.total, update.unaveraged)

    def _describe(self, parameter: Tensor) -> drift.ParameterSummary:
        host, role = parameter.detach().cpu(), self._role(parameter)
        if not (host.is_floating_point() or host.is_complex()):
            return drift.ParameterSummary(tensors.checksum(host), role)
        values = (torch.view_as_real(host) if host.is_complex() else host).flatten()
        precision, values = torch.finfo(values.dtype).eps, values.double()
        whole = len(values) - len(values) % _PARTS
        sums = values[:whole].view(whole // _PARTS, _PARTS).sum(0)
        sums[: len(values) - whole] += values[whole:]
        norm = values.norm().item()
        return drift.ParameterSummary(
            tensors.checksum(host), role, len(values), norm, tuple(sums.tolist()), precision
        )

    def _role(self, parameter: Tensor) -> str:
        if self.is_reduced(parameter):
            return drift.REDUCED
        return drift.UNREDUCED if parameter.requires_grad else drift.FROZEN


def judge_difference(
    ranks: Mapping[int, drift.WeightSummary],
    step: StepRecord,
    last_equal: int | None,
    excuse: str = '',
) -> Iterator[Result]:
    """Yield the finding for ranks whose weights differ, or a warning if that may be harmless.

    ``excuse`` is a reason that the caller knows for which it may be.
    """
    names = drift.differing(ranks)
    reason = drift.harmless_reason(ranks, names) or excuse
    if not reason:
        yield drift.explain(ranks, names, step.number, step.when, last_equal)
    first, *rest = drift.describe(names)
    yield Advice(indented([f'mmddp_guard: the ranks differ in {first}', *rest, reason]), reason)
