"""Keeps CI within its time. What is marked slow runs with ``-m slow``."""

import pytest

from tests.support import launch, stack, toy


def slow_on_new_torch(test):
    """For what depends little on torch's version. CI runs it on the oldest, which is quicker."""
    test = pytest.mark.on_old_torch('it starts more quickly there')(test)
    return _slow_test_if(toy.TORCH >= (2, 0))(test)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def _slow_test_if(condition):
    return pytest.mark.slow if condition else lambda test: test


# CI runs a long toolbox case in one generation. Small models cover each generation's own hook.
slow_on_mmcv1 = _slow_test_if(stack.HAS_MMCV1)
slow_on_mmengine = _slow_test_if(not stack.HAS_MMCV1)
cuts_the_link = [pytest.mark.softgpu_only] * launch.on_gpu()
needs_agent = pytest.mark.skipif(toy.TORCH < (1, 9), reason='torchrun came with torch 1.9')
