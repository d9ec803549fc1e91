"""Checks for mistakes that raise no error. To add one, write its file and list it here."""

from __future__ import annotations

from mmddp_guard.checks.averaging import AveragingCheck
from mmddp_guard.checks.base import Check
from mmddp_guard.checks.drift import DriftCheck
from mmddp_guard.checks.excused_nan import ExcusedNanCheck
from mmddp_guard.checks.finite_weights import FiniteWeightsCheck
from mmddp_guard.checks.norms import NormStatisticsCheck
from mmddp_guard.checks.sampling import SamplingCheck
from mmddp_guard.checks.settings import SettingsCheck

# In the order in which they get each event. Weights that are not finite also differ.
CHECKS: list[type[Check]] = [
    ExcusedNanCheck,
    FiniteWeightsCheck,
    DriftCheck,
    SettingsCheck,
    AveragingCheck,
    SamplingCheck,
    NormStatisticsCheck,
]
