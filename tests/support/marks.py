"""Keeps CI within its time. What is marked slow runs with ``-m slow``."""

import pytest

from tests.support import launch, toy


def slow_on_new_torch(test):
    """For what depends little on torch's version. CI runs it on the oldest, which is quicker."""
    test = pytest.mark.on_old_torch('it starts more quickly there')(test)
    return pytest.mark.slow(test) if toy.TORCH >= (2, 0) else test


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


cuts_the_link = [pytest.mark.softgpu_only] * launch.on_gpu()
needs_agent = pytest.mark.skipif(toy.TORCH < (1, 9), reason='torchrun came with torch 1.9')
