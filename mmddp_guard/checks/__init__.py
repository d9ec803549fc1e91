"""Checks for mistakes that raise no error. To add one, write its file and list it here."""

from __future__ import annotations

from mmddp_guard.checks.averaging import AveragingCheck
from mmddp_guard.checks.base import Check
from mmddp_guard.checks.casts import CastCheck
from mmddp_guard.checks.damaged_samples import DamagedSampleCheck
from mmddp_guard.checks.drift import DriftCheck
from mmddp_guard.checks.early_drift import EarlyDriftCheck
from mmddp_guard.checks.excused_nan import ExcusedNanCheck
from mmddp_guard.checks.finite_weights import FiniteWeightsCheck
from mmddp_guard.checks.graph_all_reduce import GraphAllReduceCheck
from mmddp_guard.checks.key_order import KeyOrderCheck
from mmddp_guard.checks.no_update import NoUpdateCheck
from mmddp_guard.checks.norms import NormStatisticsCheck
from mmddp_guard.checks.sampling import SamplingCheck
from mmddp_guard.checks.settings import SettingsCheck
from mmddp_guard.checks.tensor_order import TensorOrderCheck
from mmddp_guard.checks.worker_seeds import WorkerSeedCheck

# In the order in which they get each event. Weights that are not finite also differ.
CHECKS: list[type[Check]] = [
    TensorOrderCheck,
    ExcusedNanCheck,
    FiniteWeightsCheck,
    DriftCheck,
    SettingsCheck,
    CastCheck,
    AveragingCheck,
    EarlyDriftCheck,
    NoUpdateCheck,
    SamplingCheck,
    WorkerSeedCheck,
    DamagedSampleCheck,
    NormStatisticsCheck,
    GraphAllReduceCheck,
    KeyOrderCheck,
]
