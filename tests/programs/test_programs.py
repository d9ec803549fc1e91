"""A share of the sweep in ``python -m tests.programs``."""

import pytest

from tests.programs import features, properties
from tests.support import launch

BATCH = 3 if launch.on_gpu() else 8


@pytest.mark.on_old_torch('a healthy run must end on the same bits there too')
@pytest.mark.on_nccl('a healthy run must end on the same bits there too')
@pytest.mark.parametrize('first', range(0, 3 * BATCH, BATCH))
def test_healthy_programs_end_on_stocks_bits(first):
    assert properties.unaltered(list(map(features.draw, range(first, first + BATCH)))) == []


def test_what_the_sweep_has_found():
    """A function gives a parameter None, with find_unused_parameters, on top of a gradient."""
    kinds = dict(function='takes parameters', accumulation='steps without no_sync')
    programs = [features.Program(seed, find_unused=True, **kinds) for seed in range(2)]
    assert properties.unaltered(programs) == []


# 1606 spreads its NaN in backward. 2070 fails in a closure, after its wrapper has counted the step.
@pytest.mark.parametrize('seed', [*range(9), 1606, 2070])
def test_a_fault_gets_a_verdict_and_no_wrong_checkpoint(seed):
    assert properties.stopped_soundly(seed)[0] == []
